"""Notices about an ODE model's open-loop scores. A cause is named only after a test for it."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.base import Model
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.metrics import Metrics, Scores
from kan_engine.tasks.ode.config import SEARCH_CONFIG
from kan_engine.tasks.ode.selection_metrics import compute_windowed_mse

POOR_R2 = 0.5
DIVERGENCE_RANGES = 3.0
"""A path diverges if it leaves the measured range by this many times that range."""


def find_divergent_samples(data: Trajectories, path: Array) -> Array:
    """Return a mask of the samples of each trajectory whose `path` stops or diverges."""
    is_measured = data.observed.any(axis=0)
    values, path = data.values[:, is_measured], path[:, is_measured]
    low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    margins = DIVERGENCE_RANGES * np.where(high > low, high - low, np.inf)
    is_inside = ((path >= low - margins) & (path <= high + margins)).all(axis=1)
    return data.repeat_per_sample(~np.logical_and.reduceat(is_inside, data.offsets[:-1]))


def diagnose_scores(
    fit: FitState,
    metrics: Metrics,
    inlier_scores: Scores,
    columns: tuple[ModelColumn, ...],
    is_chaotic: bool | None,
) -> list[str]:
    """Return the notices. `inlier_scores` are the training scores without the outliers."""
    notices = [
        f"A free simulation stopped before the last {name} time, so it has no score."
        for name, scores in (("training", metrics.train), ("held-out", metrics.held_out))
        if scores and scores.rmse is None
    ]
    names = [c.name for c in columns if c.role == "state" and c.minimum != c.maximum]
    r2_values = (inlier_scores.columns[name].r2 for name in names)
    best = max((r2 for r2 in r2_values if r2 is not None), default=1.0)
    if best < POOR_R2:
        advice = 'Check the task, including whether it needs "hidden_states" or "controls".'
        variance = np.nanvar(fit.data.values[:, fit.data.observed.any(axis=0)], axis=0).mean()
        if (
            is_chaotic is None
            and compute_windowed_mse(fit) < SEARCH_CONFIG.tracking_mse_fraction * variance
        ):
            advice = (
                "Simulations that restart every few oscillations do follow it, so small errors "
                "grow with time, as under chaos. The rates may still be right."
            )
        notices.append(
            f"A free simulation follows the training data poorly (R2 {best:.2f} at best). {advice}"
        )
    return notices


def check_usable_model(model: Model, *, is_continued: bool = False) -> None:
    """Raise `InputError` for a model that was never trained, or has no finite training score.

    A canceled run keeps what it has. `is_continued` says that the model started from a parent.
    """
    metrics = model.card.metrics
    if metrics.stop_reason == "canceled":
        return
    is_cut_short = metrics.stop_reason in ("max_seconds", "max_steps")
    remedy = f'Raise "training.{metrics.stop_reason}".'
    if is_cut_short and not metrics.steps and not is_continued:
        raise InputError(
            "no_usable_model", f"The time ran out before the first training step. {remedy}"
        )
    if metrics.train.rmse is None:
        if not is_cut_short:
            remedy = 'Check "known" and "guesses", leave "network" out, or set "formula" to true.'
        raise InputError(
            "no_usable_model",
            "The fitted rates cannot be simulated to the end of the training data, because "
            f"the solution diverges or needs too many steps. {remedy}",
        )
