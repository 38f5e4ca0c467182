"""The network that a table's formula is compared with, trained only as long as it could win."""

import math
from collections.abc import Callable

from kan_engine.models.base import Model
from kan_engine.tasks.base import Job
from kan_engine.tasks.formula_run import get_scores, is_no_worse

MIN_EXACT_R2 = 1 - 1e-10
EXACT_BASELINE_STEPS = 5
MIN_NEARLY_EXACT_R2 = 0.995
MAX_CONSTANTS_PER_TARGET = 6
SHORT_BASELINE_STEPS = 40
MIN_CLOSE_FIT_R2 = 0.95


def fit_baseline(formula: Model | None, job: Job, fit_network: Callable[[Job], Model]) -> Model:
    """Train the network: briefly, if the formula is nearly exact and the run sets no effort."""
    has_explicit_effort = job.spec.network or job.spec.training.max_steps or job.parent
    if formula and not has_explicit_effort and (steps := _select_step_limit(formula)):
        with job.progress.limit_budget(steps=steps):
            network = fit_network(job)
        if is_no_worse(formula, network) or is_undefeated(formula, network):
            return network.with_notices(
                "This network trained only briefly, since a formula explains the data."
            )
    return fit_network(job)


def is_undefeated(formula: Model, network: Model) -> bool:
    """Return whether a short, close formula is within two standard errors of the network's RMSE.

    On few validation rows, a network that was selected on them is often ahead by chance.
    """
    scores, network_errors = get_scores(formula), get_scores(network).columns
    max_ratio = 1 + 2 / math.sqrt(2 * max(scores.rows, 1))
    is_short = formula.card.parameters <= MAX_CONSTANTS_PER_TARGET * len(scores.columns)
    return is_short and all(
        (errors.r2 or 0.0) > MIN_CLOSE_FIT_R2
        and (errors.rmse or 0.0) <= max_ratio * (network_errors[name].rmse or 0.0)
        for name, errors in scores.columns.items()
    )


def _select_step_limit(formula: Model) -> int | None:
    columns = get_scores(formula).columns.values()
    min_r2 = min(errors.r2 or 0.0 for errors in columns)
    if min_r2 > MIN_EXACT_R2:
        return EXACT_BASELINE_STEPS
    has_few_constants = formula.card.parameters <= MAX_CONSTANTS_PER_TARGET * len(columns)
    return SHORT_BASELINE_STEPS if has_few_constants and min_r2 > MIN_NEARLY_EXACT_R2 else None
