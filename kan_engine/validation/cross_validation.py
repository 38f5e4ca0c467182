"""K-fold cross-validation of a whole run: each fold repeats the preprocessing and the search."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kan_engine.data.folds import Folds, assign_row_folds, assign_trajectory_folds
from kan_engine.data.profile import profile_frame
from kan_engine.data.sources import read_rows
from kan_engine.data.trajectory_splits import read_and_split
from kan_engine.models.base import Model
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.metrics import CrossValidation, finite_or_none
from kan_engine.spec.operator import OperatorTask
from kan_engine.spec.tables import TableTask
from kan_engine.spec.validation import FoldResult, ModelRole, PartialScores
from kan_engine.tasks.base import Fitted, Job
from kan_engine.tasks.table.dataset import TableDataset
from kan_engine.validation.pooling import pool_scores
from kan_engine.validation.residuals import compute_residuals


def remove_folds(job: Job) -> Job:
    """Return the job that fits the delivered model."""
    return _replace_split(job, folds=None)


def assign_folds(job: Job) -> Folds:
    """Assign the rows outside the test set. The result depends on `split.seed` alone."""
    task, split, frame = job.spec.task, job.spec.split, job.frame
    rows, unvalidated = np.arange(len(frame)), _replace_split(job, validation=0.0)
    if isinstance(task, TableTask):
        dataset = TableDataset(unvalidated)
        classes = dataset.get_targets(rows).argmax(axis=1) if dataset.classes else None
        return assign_row_folds(frame, split, dataset.split.train, classes, task.columns)
    if isinstance(task, OdeTask):
        if split.test is not None:
            rows = rows[~_find_trajectory_test_rows(unvalidated, task)]
        return assign_trajectory_folds(frame, task, split, rows)
    if split.test is not None:
        detail = f'A task of kind {task.kind!r} takes "split.test" or "split.folds". Remove one.'
        raise InputError("invalid_split", detail)
    if isinstance(task, OperatorTask) and not split.group:
        split = split.model_copy(update={"group": task.sample})
    return assign_row_folds(frame, split, rows)


def validate_fold(job: Job, fold: int, fit_job: Callable[[Job], Fitted]) -> FoldResult:
    """Fit the job without the rows of `fold`, and score its models on them."""
    _check_parent(job)
    folds = assign_folds(job)
    training_rows, scored_rows = folds.split_fold(fold)
    frame = read_rows(job.frame, job.spec.columns, training_rows)
    fold_job = replace(
        _replace_split(job, folds=None, test=None), frame=frame, profile=profile_frame(frame)
    )
    # A forecast starts from the beginning of its trajectory.
    is_forecast = folds.method == "time" and isinstance(job.spec.task, OdeTask)
    rows = np.union1d(training_rows, scored_rows) if is_forecast else scored_rows
    scored_frame = read_rows(job.frame, job.spec.columns, rows)

    def score_fold(model: Model) -> PartialScores:
        return compute_residuals(model, scored_frame).score_rows(np.isin(rows, scored_rows))

    try:
        fitted = fit_job(fold_job)
        recommended = score_fold(fitted.model)
        scores = {
            role: recommended if model in (None, fitted.model) else score_fold(model)
            for role, model in _get_models_by_role(fitted).items()
        }
    except InputError as error:
        detail = f"In fold {fold + 1} of {job.spec.split.folds}: {error.detail}"
        raise InputError(error.code, detail) from error
    changes = {"held_out": recommended.scores, "held_out_from": "test"}
    metrics = fitted.model.card.metrics.model_copy(update=changes)
    return FoldResult(method=folds.method, metrics=metrics, scores=scores)


def attach_cross_validation(fitted: Fitted, results: Sequence[FoldResult]) -> Fitted:
    """Put the pooled scores of each kind of model on the card of the delivered one."""
    models = {
        id(model): _attach_scores(model, role, results)
        for role, model in _get_models_by_role(fitted).items()
        if model
    }
    return Fitted._make(model and models[id(model)] for model in fitted)


def _get_models_by_role(fitted: Fitted) -> dict[ModelRole, Model | None]:
    return {"network": fitted.network_model, "formula": fitted.formula_model}


def _replace_split(job: Job, **changes: object) -> Job:
    split = job.spec.split.model_copy(update=changes)
    return replace(job, spec=job.spec.model_copy(update={"split": split}))


def _check_parent(job: Job) -> None:
    parent = job.parent
    if parent and (
        not parent.provenance or any(p.shares_rows(job.frame) for p in parent.provenance)
    ):
        raise InputError(
            "folds_seen_by_parent",
            "The parent model may have been fitted to these rows, so no fold would be unseen. "
            'Leave "split.folds" out, or train a new model.',
        )


def _find_trajectory_test_rows(job: Job, task: OdeTask) -> np.ndarray:
    """Return a mask of the rows in the test samples, or in trajectories that only test."""
    parsed, sample_split = read_and_split(job.frame, task, job.spec.split)
    observations, is_test = parsed.observations, np.zeros(len(job.frame), bool)
    is_test[observations.row_indices] = sample_split.test[observations.sample_indices]
    is_test[parsed.row_indices] |= sample_split.test
    if task.series:
        trained_series = job.frame[task.series].iloc[parsed.row_indices[~sample_split.test]]
        is_test |= ~job.frame[task.series].isin(trained_series).to_numpy()
    return is_test


def _attach_scores(model: Model, role: ModelRole, results: Sequence[FoldResult]) -> Model:
    parts = [result.scores[role] for result in results]
    pooled, folds = pool_scores(parts), tuple(part.scores for part in parts)
    errors = np.array([each.rmse if each.columns else each.log_loss for each in folds], float)
    summary = CrossValidation(
        **dict(pooled),
        method=results[0].method,
        folds=folds,
        standard_error=finite_or_none(float(errors.std(ddof=1) / np.sqrt(len(errors)))),
    )
    changes: dict[str, object] = {"cross_validation": summary}
    if model.card.metrics.held_out_from != "test":
        changes |= {"held_out": pooled, "held_out_from": "folds"}
    model = model.with_card(metrics=model.card.metrics.model_copy(update=changes))
    if any(each.outlier_count for each in model.card.likelihoods.values()):
        model = model.with_notices("The cross-validated scores include the down-weighted rows.")
    if timeout_count := sum(result.metrics.stop_reason == "max_seconds" for result in results):
        model = model.with_notices(f"{timeout_count} fold(s) reached the time limit.")
    return model
