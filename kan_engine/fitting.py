"""Train models from a table and a run spec."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch

from kan_engine.data.profile import parse_frame, profile_frame
from kan_engine.models.base import Model
from kan_engine.optim.progress import Progress
from kan_engine.simplify.inspection import attach_attributions
from kan_engine.spec.base import InputError
from kan_engine.spec.lineage import check_parent
from kan_engine.spec.run import RunSpec
from kan_engine.spec.validation import FoldResult
from kan_engine.tasks.base import Fitted, Job, SupportsEdits, SupportsFormulas, Task
from kan_engine.tasks.edited_formula import attach_formula
from kan_engine.tasks.formula_run import fit_with_formula
from kan_engine.tasks.registry import TASKS
from kan_engine.tasks.results import finalize_models
from kan_engine.threads import limit_threads
from kan_engine.validation.cross_validation import (
    attach_cross_validation,
    remove_folds,
    validate_fold,
)
from kan_engine.verification import verify_cuda_backend


def fit(
    frame: pd.DataFrame | None,
    spec: RunSpec | Mapping[str, Any],
    *,
    progress: Progress | None = None,
    parent: Model | None = None,
    fold_results: Sequence[FoldResult] | None = None,
) -> Fitted:
    """Train as `spec` says. Raises `InputError` if the table or the spec cannot be used.

    A run that exhausts its budget or is canceled still returns: see `card.metrics.stop_reason`.
    One that ends without a usable model raises `InputError` with the code `no_usable_model`.

    Args:
        frame: None for a PDE without measurements.
        progress: Receives each step's metrics and the checkpoints, and can cancel the run.
        parent: A model to continue training from, or to apply `spec.edits` to.
        fold_results: The result of `fit_fold` for each of `split.folds`, in order. Without them,
            the folds are fitted here, one after another, and report no steps or checkpoints.
    """
    job = _create_job(frame, spec, progress, parent)
    if not (fold_count := job.spec.split.folds):
        return _fit_job(job)
    if fold_results is None:
        fold_results = _validate_folds(job, fold_count)
    elif len(fold_results) != fold_count:
        raise ValueError(f"fold_results must have {fold_count} items, got {len(fold_results)}.")
    fitted = _fit_job(remove_folds(job))
    return attach_cross_validation(fitted, fold_results) if fold_results else fitted


def fit_fold(
    frame: pd.DataFrame,
    spec: RunSpec | Mapping[str, Any],
    fold: int,
    *,
    progress: Progress | None = None,
    parent: Model | None = None,
) -> FoldResult:
    """Fit and score one of `split.folds`, counted from 0, so that folds can run in parallel."""
    job = _create_job(frame, spec, progress, parent)
    if fold not in range(job.spec.split.folds or 0):
        raise ValueError(f"fold must be below split.folds = {job.spec.split.folds}, got {fold}.")
    return validate_fold(job, fold, _fit_job)


def _validate_folds(job: Job, fold_count: int) -> list[FoldResult]:
    """Give each fold its own budget, as a worker does. A canceled run has no results."""

    def is_canceled() -> bool:
        return job.progress.stop_reason == "canceled"

    results = []
    for fold in range(fold_count):
        fold_job = replace(job, progress=Progress(canceled=is_canceled))
        results.append(validate_fold(fold_job, fold, _fit_job))
        if is_canceled():
            return []
    return results


def _create_job(
    frame: pd.DataFrame | None,
    spec: RunSpec | Mapping[str, Any],
    progress: Progress | None,
    parent: Model | None,
) -> Job:
    frame = parse_frame(pd.DataFrame() if frame is None else frame)
    profile = profile_frame(frame)
    run = RunSpec.model_validate(spec).resolve_columns(profile)
    check_parent(run, profile, parent.card if parent else None)
    return Job(frame, profile, run, progress or Progress(), _select_device(run), parent)


def _fit_job(job: Job) -> Fitted:
    run, profile, parent = job.spec, job.profile, job.parent
    parameter_count = run.count_given_parameters(profile, parent.card.parameters if parent else 0)
    budget = job.progress.limit_budget(run.training.max_steps, run.training.max_seconds)
    with limit_threads(parameter_count, profile.rows, is_cpu=run.device != "cuda"), budget:
        return finalize_models(job, _fit_models(TASKS[run.task.kind], job))


def _fit_models(task: Task, job: Job) -> Fitted:
    if job.spec.formula:
        if not isinstance(task, SupportsFormulas):
            raise InputError("invalid_formula", _describe_unsupported(job.spec, "formula"))
        return fit_with_formula(task, job, partial(_fit_network_model, task))
    model = _fit_network_model(task, job)
    if job.spec.edits and isinstance(task, SupportsFormulas):
        return attach_formula(task, job, model)
    return Fitted(model, None, model)


def _fit_network_model(task: Task, job: Job) -> Model:
    """Train or edit the network model, and attach the attributions that edge listings need."""
    if not job.spec.edits:
        model = task.fit_model(job)
    elif isinstance(task, SupportsEdits):
        model = task.edit_model(job)
    else:
        raise InputError("invalid_edit", _describe_unsupported(job.spec, "edits"))
    return attach_attributions(model, job.frame)


def _describe_unsupported(spec: RunSpec, field: str) -> str:
    return f'A task of kind {spec.task.kind!r} does not support "{field}". Leave it out.'


def _select_device(spec: RunSpec) -> torch.device:
    if spec.device != "cuda":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("no_gpu", 'PyTorch finds no CUDA device here. Set "device" to "cpu".')
    verify_cuda_backend()
    return torch.device("cuda")
