"""A run with a formula: compare the formula with the network, and recommend one of them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from kan_engine.models.base import Model
from kan_engine.optim.progress import Progress
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.metrics import Errors, Scores
from kan_engine.tasks.base import Fitted, Job, SupportsFormulas

MIN_R2_RATIO = 0.85
"""A formula is offered only if its R2 is at least this fraction of the network's."""
MIN_R2 = 0.1
MAX_RMSE_EXCESS = 0.05


def fit_with_formula(
    task: SupportsFormulas, job: Job, fit_network: Callable[[Job], Model]
) -> Fitted:
    spec = job.spec.formula if isinstance(job.spec.formula, FormulaSpec) else FormulaSpec()
    result = task.search_formula(job, spec, fit_network)
    formula, network, notices = result.formula_model, result.network_model, result.timeout_notices
    if network is None:
        assert formula is not None
        formula = formula.with_notices(*notices)
        return Fitted(formula, formula, None)
    if not formula or not (
        spec.expressions
        or result.is_preferred
        or (result.fits_training_data and _fits_well(formula, network))
    ):
        network = network.with_notices(*notices, _describe_rejection(formula))
        return Fitted(network, None, network)
    metrics = formula.card.metrics.model_copy(
        update={
            "steps": job.progress.step,
            "seconds": job.progress.seconds,
            "optimizer": "lm",
            "stop_reason": "max_seconds" if notices else "converged",
        }
    )
    formula = formula.with_card(metrics=metrics).with_notices(*notices)
    is_recommended = result.is_preferred or is_no_worse(formula, network)
    return Fitted(formula if is_recommended else network, formula, network)


@contextmanager
def limit_search_time(progress: Progress, spec: FormulaSpec) -> Iterator[list[str]]:
    """Apply `spec.max_seconds`. On exit, the yielded list holds a notice if it was reached."""
    notices: list[str] = []
    # Candidate formulas routinely overflow or leave their domains.
    with progress.limit_budget(seconds=spec.max_seconds), np.errstate(all="ignore"):
        yield notices
        if progress.seconds_left <= 0:
            notices.append('The formula search ran out of time. Raise "max_seconds" to go on.')


def get_scores(model: Model) -> Scores:
    """Return the held-out scores, or the training scores if no rows were held out."""
    return model.card.metrics.held_out or model.card.metrics.train


def is_no_worse(formula: Model, network: Model) -> bool:
    """Return whether the mean RMSE ratio is 1 within sampling error, with no column far above."""
    max_ratio = 1 + min(MAX_RMSE_EXCESS, 1 / math.sqrt(2 * max(get_scores(formula).rows, 1)))
    ratios = [
        _compute_error_ratio(formula_errors.rmse, network_errors.rmse)
        for formula_errors, network_errors in _pair_errors(formula, network)
    ]
    return sum(ratios) <= max_ratio * len(ratios) and max(ratios) <= max_ratio**4


def _pair_errors(formula: Model, network: Model) -> list[tuple[Errors, Errors]]:
    network_errors = get_scores(network).columns
    return [(errors, network_errors[name]) for name, errors in get_scores(formula).columns.items()]


def _fits_well(formula: Model, network: Model) -> bool:
    r2_pairs = [(a.r2 or 0.0, b.r2 or 0.0) for a, b in _pair_errors(formula, network)]
    is_comparable = all(
        formula_r2 >= MIN_R2_RATIO * network_r2 or network_r2 < MIN_R2
        for formula_r2, network_r2 in r2_pairs
    )
    explains_data = (formula.card.metrics.train.r2 or 0.0) > MIN_R2 / len(r2_pairs)
    return explains_data and (is_comparable or is_no_worse(formula, network))


def _compute_error_ratio(formula_rmse: float | None, network_rmse: float | None) -> float:
    """Return formula_rmse / network_rmse, where None stands for an error that is not finite."""
    if network_rmse is None or formula_rmse == network_rmse:
        return 0.0 if formula_rmse is not None else 1.0
    return formula_rmse / network_rmse if formula_rmse is not None and network_rmse else math.inf


def _describe_rejection(formula: Model | None) -> str:
    if not formula or not formula.card.formula or (formula.card.metrics.train.r2 or 0.0) < MIN_R2:
        return "No formula was found that explains the data, so there is only the network."
    closest = "; ".join(f"{name}: {text}" for name, text in formula.card.formula.display.items())
    r2 = get_scores(formula).r2
    score = "no finite score" if r2 is None else f"an R2 of {r2:.3g}"
    return f"No formula fits well, so there is only the network. The closest has {score}: {closest}"
