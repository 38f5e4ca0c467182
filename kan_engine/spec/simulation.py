"""Requests to an ODE model, and its replies."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from kan_engine.spec.base import Spec
from kan_engine.spec.events import MAX_EVENTS, Event

MAX_TIMES = 1_000_000
MAX_STARTS = 10_000
MAX_HISTORY = 10_000
MAX_VALUES = 10_000_000
"""In one request: starts x times x (states, controls and constants)."""

_NONEMPTY_LIST = Field(min_length=1, max_length=MAX_TIMES, fail_fast=True)

Times = Annotated[
    Annotated[list[float], _NONEMPTY_LIST] | Annotated[list[datetime], _NONEMPTY_LIST],
    Field(union_mode="left_to_right"),
]
Status = Literal["completed", "diverged", "step_limit"]


def _is_none(value: object) -> bool:
    return value is None


class History(Spec):
    """Measurements up to the start of a simulation."""

    times: Times
    """Rising, and none after the simulation's first time."""
    states: dict[str, list[float | None]]
    """One value for each of `times`; null where there is none."""
    controls: dict[str, list[float]] = Field(default_factory=dict)


class _Course(Spec):
    times: Times
    """Rising numbers, or timestamps."""
    controls: dict[str, list[float]] = Field(default_factory=dict)
    """One value for each of `times`."""
    tolerance: float = Field(default=1e-7, ge=1e-12, le=1e-2)
    """The error allowed in a step, as a share of each state's training range."""
    events: list[Event] = Field(default_factory=list, max_length=MAX_EVENTS)
    """Boluses and resets, also those during a `history`. Outputs at their times include them."""
    constants: dict[str, float] = Field(default_factory=dict)
    """Values that replace those of fitted constants."""
    series: str | int | float | None = None
    """A fitted trajectory, whose `per_series` constants replace the population's."""
    interval: Annotated[float, Field(gt=0, lt=1)] | None = None
    """A coverage such as 0.9, which adds `lower` and `upper` around the true path."""
    include_noise: bool = False
    """Whether `interval` is to cover new measurements, with their noise."""


class SimulationSpec(_Course):
    """A start and the times at which to report the path from it."""

    initial: dict[str, float] = Field(default_factory=dict)
    """The states at `times[0]`, and the trajectory's constants. Hidden states may be left out."""
    history: History | None = None
    """The states that `initial` leaves out are estimated from this."""


class SimulationsSpec(_Course):
    """Many starts that share their times and controls."""

    starts: list[dict[str, float]] = Field(min_length=1, max_length=MAX_STARTS)
    """Each is like a simulation's `initial`."""


class Simulation(Spec):
    """A path. Unless `completed`, it is the part that was computed."""

    status: Status
    times: Times
    states: dict[str, list[float]]
    """Hidden states too."""
    lower: dict[str, list[float | None]] | None = Field(default=None, exclude_if=_is_none)
    """With `interval`, shaped like `states`. Null where the bound is not finite."""
    upper: dict[str, list[float | None]] | None = Field(default=None, exclude_if=_is_none)
    constants: dict[str, float] | None = Field(default=None, exclude_if=_is_none)
    """For a model with `per_series` constants, the values of them that were simulated."""
    warnings: list[str]


class Simulations(Spec):
    """One path for each start."""

    data: list[Simulation]


class RatesSpec(Spec):
    """Points at which to evaluate the model's rates."""

    rows: list[dict[str, float]] = Field(min_length=1, max_length=MAX_TIMES)
    """The states, and any controls, constants and time that the rates depend on."""
    derivatives: bool = False
    """Whether to add the Jacobian of the rates."""


class Rates(Spec):
    """Each state's change in a unit of time. Null where a formula is undefined."""

    rates: list[dict[str, float | None]]
    derivatives: list[dict[str, dict[str, float | None]]] | None = Field(
        default=None, exclude_if=_is_none
    )
    """By row, state and variable: the derivative of that state's rate by that variable."""
    warnings: list[str]
