"""From a trained function to a model, with its scores, intervals and importances."""

import numpy as np

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.decoding import RegressionDecoding
from kan_engine.data.encoding import Encoding
from kan_engine.models.lineage import has_fitted_part
from kan_engine.models.table import TableModel, evaluate_cells
from kan_engine.networks.ensemble import get_networks
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LocalCorrection
from kan_engine.spec.card import ModelCard
from kan_engine.spec.metrics import Metrics, Scores
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.stats.intervals import ErrorBand
from kan_engine.stats.scores import compute_scores
from kan_engine.tasks.table.dataset import subsample_rows
from kan_engine.tasks.table.posterior import fit_posterior
from kan_engine.tasks.table.problem import TableProblem

IMPORTANCE_ROWS = 1000
BAND_COVERAGE = 0.9
"""The coverage at which the widths of two error bands are compared."""
MAX_SCORED_ROWS = 200_000
"""More rows than this would not move a score."""


def build_table_model(
    problem: TableProblem, function: Function, polished: Function | None = None
) -> TableModel:
    """Score a function that trained on the training rows, and make the model.

    `polished` is the same function after it went on to train on the validation rows. It is the
    one delivered, and only test rows can score it.
    """
    dataset, split, progress = problem.dataset, problem.dataset.split, problem.job.progress
    delivered = polished or function
    networks = get_networks(delivered)
    held_out, scored = (split.test, delivered) if len(split.test) else (split.validation, function)
    metrics = Metrics(
        parameters=len(delivered.weights),
        train=_score_rows(
            problem,
            delivered,
            subsample_rows(split.non_test if polished else split.train, MAX_SCORED_ROWS),
        ),
        held_out=_score_rows(problem, scored, held_out) if len(held_out) else None,
        held_out_from="test" if len(split.test) else "validation" if len(held_out) else None,
        polished=polished is not None,
        optimizer=problem.create_optimizer(networks[0] if networks else delivered).name,
        steps=progress.step,
        seconds=progress.seconds,
        stop_reason=progress.stop_reason or problem.stop_reason,
    )
    card = ModelCard(
        task=problem.job.spec.task,
        parameters=metrics.parameters,
        edges=sum(
            network.spec.count_parameters(network.input_count, network.output_count).edges
            for network in networks
        ),
        members=max(len(networks), 1),
        network=networks[0].spec if networks else None,
        columns=(*problem.encoding.columns, *dataset.targets),
        metrics=metrics,
        importance=_compute_permutation_importance(problem, delivered),
        likelihoods=_describe_likelihoods(problem),
        notices=(*dataset.notices, *_describe_correction(delivered)),
    )
    encoding = Encoding(card.columns, problem.encoding.features)
    bands = _calibrate_error_bands(
        problem, function, subsample_rows(split.validation, MAX_SCORED_ROWS)
    )
    model = TableModel(card, encoding, delivered.cpu(), problem.decoding, bands)
    model.posterior = fit_posterior(dataset, model)
    return model


def evaluate_rows(problem: TableProblem, function: Function, rows: IndexArray) -> FloatArray:
    return evaluate_cells(
        problem.encoding, function, problem.dataset.get_cells(problem.encoding.columns, rows)
    )


def _score_rows(problem: TableProblem, function: Function, rows: IndexArray) -> Scores:
    actual, weights = problem.dataset.get_targets(rows), problem.dataset.get_row_weights(rows)
    outputs = evaluate_rows(problem, function, rows)
    predicted = problem.decoding.decode_values(outputs)
    if isinstance(problem.decoding, RegressionDecoding):
        return compute_scores(actual, predicted, problem.decoding.targets, weights)
    is_correct = actual.argmax(axis=1) == predicted.argmax(axis=1)
    accuracy, log_loss = (
        np.average(is_correct, weights=weights),
        problem.compute_row_losses(outputs, rows).mean(),
    )
    return Scores(rows=len(rows), accuracy=accuracy, log_loss=log_loss)


def _describe_correction(function: Function) -> list[str]:
    if not isinstance(function, LocalCorrection):
        return []
    return [
        f"A local correction stores {function.center_count:,} training rows' rounded inputs, and "
        'edge plots do not show it. For smooth networks alone, leave out "training.max_centers".'
    ]


def _describe_likelihoods(problem: TableProblem) -> dict[str, LikelihoodSummary]:
    """Without noise weights, least squares on a logarithm is the model of relative noise."""
    summaries = dict(problem.dataset.likelihoods)
    if summaries and not problem.dataset.noise_weights:
        assert isinstance(problem.decoding, RegressionDecoding)
        for name, scaling in zip(problem.decoding.targets, problem.decoding.scalings, strict=True):
            if scaling.nonlinearity == "log":
                summaries[name] = summaries[name].model_copy(update={"noise": "relative"})
    return summaries


def _calibrate_error_bands(
    problem: TableProblem, function: Function, rows: IndexArray
) -> list[ErrorBand]:
    if not isinstance(problem.decoding, RegressionDecoding) or not len(rows):
        return []
    predicted = problem.decoding.decode_values(evaluate_rows(problem, function, rows)).T
    actual = problem.dataset.get_targets(rows).T
    observed_mask = np.isfinite(predicted - actual)
    if not observed_mask.any(axis=1).all():
        return []
    bands = [
        ErrorBand.from_predictions(p[s], a[s])
        for p, a, s in zip(predicted, actual, observed_mask, strict=True)
    ]
    job, parent = problem.job, problem.job.parent
    is_descendant = get_networks(function) or job.spec.edits
    if not (is_descendant and isinstance(parent, TableModel) and parent.error_bands):
        return bands
    if not has_fitted_part(parent, job.frame, job.spec.split, "validation"):
        return bands
    # Errors on rows that the parent fitted are too small, so its own band is a lower limit.
    return [
        max(pair, key=lambda band: band.compute_half_width(values, BAND_COVERAGE).mean())
        for *pair, values in zip(bands, parent.error_bands, predicted, strict=True)
    ]


def _compute_permutation_importance(problem: TableProblem, function: Function) -> dict[str, float]:
    """Return each input's fraction of the squared output change when its column is permuted."""
    encoding = problem.encoding
    cells = problem.dataset.get_cells(
        encoding.columns, subsample_rows(problem.dataset.split.non_test, IMPORTANCE_ROWS)
    )
    order = np.random.default_rng(0).permutation(len(cells))

    def predict_cells() -> FloatArray:
        return problem.decoding.decode_values(evaluate_cells(encoding, function, cells))

    baseline, squared_changes = predict_cells(), np.zeros(len(encoding.columns))
    stds = problem.dataset.target_stds if isinstance(problem.decoding, RegressionDecoding) else 1.0
    with np.errstate(all="ignore"):
        for index, column in enumerate(cells.T):
            original, column[:] = column.copy(), column[order]
            change = ((predict_cells() - baseline) / stds) ** 2
            squared_changes[index], column[:] = change[np.isfinite(change)].sum(), original
    fractions = squared_changes / (squared_changes.sum() or 1.0)
    return {
        encoding.columns[k].name: float(fractions[k]) for k in np.argsort(-fractions, kind="stable")
    }
