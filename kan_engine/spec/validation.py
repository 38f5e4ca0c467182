"""The scores of one part of a dataset, in a form that pools exactly with those of other parts."""

from typing import Literal

from pydantic import Field

from kan_engine.spec.base import Spec
from kan_engine.spec.metrics import FoldMethod, Metrics, Scores

type ModelRole = Literal["network", "formula"]


class Moments(Spec):
    """The weighted moments of one target's observed values. Those that overflow are null."""

    weight: float
    """The sum of the weights."""
    mean: float | None = None
    variance: float | None = None


class PartialScores(Spec):
    """The scores of a batch of rows or of a fold."""

    scores: Scores
    moments: dict[str, Moments] = Field(default_factory=dict)
    """By target. A target with no observed value is absent."""


class FoldResult(Spec):
    """What a cross-validation keeps of the models that were fitted without one fold."""

    method: FoldMethod
    metrics: Metrics
    """Of the recommended model, with the fold as its test rows."""
    scores: dict[ModelRole, PartialScores]
    """A role for which the fit returned no model has the scores of the recommended one."""
