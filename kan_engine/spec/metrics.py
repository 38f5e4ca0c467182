"""What a run reports: one line a step while it trains, and scores when it ends."""

import math
from typing import Literal

from pydantic import Field

from kan_engine.spec.base import Spec

StopReason = Literal["converged", "early_stop", "max_steps", "max_seconds", "canceled", "diverged"]
FoldMethod = Literal["random", "group", "time"]


class StepMetrics(Spec):
    """One optimiser step. Losses are mean squared errors in the user's units, or log losses."""

    step: int
    """Counts from 1 over all stages of a run."""
    stage: str
    seconds: float
    train_loss: float | None
    held_out_loss: float | None = None


class Errors(Spec):
    """Errors in the user's units. Those that do not apply, or are not finite, are null."""

    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None


class Scores(Errors):
    """How well a model does on some rows, over all targets and for each."""

    rows: int
    accuracy: float | None = None
    log_loss: float | None = None
    columns: dict[str, Errors] = Field(default_factory=dict)


class CrossValidation(Scores):
    """The scores of all out-of-fold predictions together."""

    method: FoldMethod
    """`group` keeps groups or trajectories whole. `time` predicts each fold from earlier rows."""
    folds: tuple[Scores, ...]
    standard_error: float | None
    """Of the mean of the folds' RMSE, or of their log loss."""


class Metrics(Spec):
    """A trained model's scores and cost."""

    parameters: int
    train: Scores
    held_out: Scores | None
    """From rows that the scored weights did not fit: test rows, else folds, else validation."""
    held_out_from: Literal["test", "folds", "validation"] | None
    cross_validation: CrossValidation | None = None
    """With `split.folds`."""
    polished: bool = False
    """Whether the delivered weights went on to train on the validation rows."""
    optimizer: str
    steps: int
    seconds: float
    stop_reason: StopReason


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
