"""Measurement noise: the task fields that describe it, and what a model's card reports of it."""

from collections.abc import Collection
from typing import Literal

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.columns import Profile

MAX_SIGMA_COLUMNS = 4096
MAX_LISTED_OUTLIERS = 100

NoiseName = Literal["auto", "constant", "relative", "poisson"]
NoiseKind = Literal["constant", "relative", "poisson", "sigma"]


class NoiseFields(Spec):
    """The fields of a task whose targets or states are measurements."""

    noise: NoiseName = "auto"
    """How the noise depends on the value. `auto` selects it from the residuals."""
    sigma: dict[ColumnName, ColumnName] = Field(default_factory=dict, max_length=MAX_SIGMA_COLUMNS)
    """The column of standard deviations for a target or state. It is never an input."""

    def check_sigma(
        self, profile: Profile, outputs: Collection[str], used_columns: Collection[str]
    ) -> None:
        """Raise `InputError` unless `sigma` maps `outputs` to positive columns of no other role."""
        for output, name in self.sigma.items():
            if output not in outputs:
                raise InputError(
                    "invalid_sigma", f'"sigma" has the key {output!r}, which is no target or state.'
                )
            if name in used_columns:
                raise InputError(
                    "repeated_column",
                    f'Column {name!r} is in "sigma" and has another role. Use it once.',
                )
            minimum = profile.get_number_column(name).minimum
            if minimum is not None and minimum <= 0:
                raise InputError(
                    "invalid_sigma",
                    f"Column {name!r} goes down to {minimum:g}, but a standard deviation must be "
                    "above 0. Correct those cells, or leave them empty.",
                )


class Outlier(Spec):
    """A measurement that the robust loss down-weighted."""

    row: int
    """The dataset's row, counted from 1 without the header."""
    value: float
    predicted: float
    weight: float
    """Its weight in the fit, where a typical measurement has 1."""


class LikelihoodSummary(Spec):
    """The noise model and the loss with which one target or state was fitted."""

    noise: NoiseKind
    loss: str
    outlier_count: int = 0
    outliers: tuple[Outlier, ...] = ()
    """Up to 100 of the down-weighted measurements, lowest weight first."""
