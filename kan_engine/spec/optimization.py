"""A request for the inputs that maximise, minimise or match a prediction, and its reply."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from kan_engine.spec.base import ColumnName, Spec

MAX_NAMES = 1000
MAX_CHOICES = 1000
DEFAULT_INTERVAL = 0.95

type InputValue = bool | float | str
type Limit = float | str | None

Choices = Annotated[tuple[InputValue, ...], Field(min_length=1, max_length=MAX_CHOICES)]


class OptimizationSpec(Spec):
    """Give one of `maximize`, `minimize` and `match`. They name targets or probability columns."""

    maximize: ColumnName | None = None
    minimize: ColumnName | None = None
    match: dict[ColumnName, float] = Field(default_factory=dict, max_length=MAX_NAMES)
    """The value that each of these predictions should have."""
    bounds: dict[ColumnName, tuple[Limit, Limit]] = Field(
        default_factory=dict, max_length=MAX_NAMES
    )
    """`[lower, upper]` by number or date input. Default, also for null: the training range."""
    fixed: dict[ColumnName, InputValue] = Field(default_factory=dict, max_length=MAX_NAMES)
    """Inputs that are held at a value."""
    choices: dict[ColumnName, Choices] = Field(default_factory=dict, max_length=MAX_NAMES)
    """The values that an input may take. A category's default is all that training saw."""
    interval: float | None = Field(default=None, gt=0, lt=1)
    """The coverage of the intervals. Default: 0.95, if the model has intervals."""

    @model_validator(mode="after")
    def _check_objective(self) -> Self:
        if sum(map(bool, (self.maximize, self.minimize, self.match))) != 1:
            raise ValueError('Give exactly one of "maximize", "minimize" and "match".')
        names = [*self.bounds, *self.fixed, *self.choices]
        if len(set(names)) < len(names):
            repeated = next(name for name in names if names.count(name) > 1)
            raise ValueError(f'Give {repeated!r} in only one of "bounds", "fixed" and "choices".')
        return self


class Optimum(Spec):
    """The best inputs that were found, in the user's units."""

    inputs: dict[str, float | str]
    prediction: dict[str, float | str | None]
    """A row as `predict` gives it, with the bounds of its interval."""
    interval: float | None = None
    """The coverage of the intervals, or null if there are none."""
    input_intervals: dict[str, tuple[Limit, Limit]] = Field(default_factory=dict)
    """For a match with one free input, the values whose prediction interval holds the target
    (inverse calibration). Null on a side where the interval reaches the input's bound."""
    alternatives: tuple[dict[str, float | str], ...] = ()
    """Other inputs that match, if one input is free."""
    at_bounds: tuple[str, ...] = ()
    """The inputs that ended at a bound."""
    warnings: tuple[str, ...] = ()
