"""Events: instantaneous changes of a state, such as doses."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.expression import Expression, collect_variables
from kan_engine.spec.parsing import parse_expression

MAX_EVENT_COLUMNS = 256
MAX_EVENTS = 100_000
"""In one simulation, with each repetition counted."""

EventKind = Literal["bolus", "reset"]


class EventColumn(Spec):
    """A column whose cells change a state at their row's time. An empty cell is no event."""

    column: ColumnName
    state: ColumnName
    kind: EventKind = "bolus"
    """A bolus adds the cell to the state, and a reset sets the state to it."""
    factor: Annotated[str, Field(max_length=1000)] | None = None
    """Multiplies a bolus: an expression of constants to fit, such as `1/V`."""


class Event(Spec):
    """A change of a state during a simulation."""

    time: Annotated[float | datetime, Field(union_mode="left_to_right")]
    state: ColumnName | None = None
    """Optional if the task's events all change one state."""
    amount: float
    """A bolus is multiplied by the task's `factor` for that state."""
    kind: EventKind = "bolus"
    every: Annotated[float, Field(gt=0)] | None = None
    """Repeats the event at this period, which is in seconds for timestamps."""
    count: Annotated[int, Field(ge=1, le=MAX_EVENTS)] | None = None
    """The total number of occurrences, with `every`. Default: until the last time."""


def parse_bolus_factors(
    events: Sequence[EventColumn], variables: Sequence[str], constants: Mapping[str, float]
) -> dict[str, Expression]:
    """Return the factors by state, or raise `InputError`.

    Args:
        variables: The task's columns and states, none of which a factor may read.
        constants: The starting values of the constants.
    """
    factors: dict[str, Expression | None] = {}
    for event in events:
        factor = parse_expression(event.factor, variables, constants) if event.factor else None
        if factor and event.kind == "reset":
            raise InputError("invalid_task", f'The reset of {event.state!r} takes no "factor".')
        if factor and (names := collect_variables([factor])):
            raise InputError(
                "invalid_task",
                f'The "factor" of {event.column!r} reads {names[0]!r}, but may hold only numbers '
                "and constants to fit. Apply a column to the amounts in the dataset.",
            )
        if event.kind == "bolus" and factors.setdefault(event.state, factor) != factor:
            raise InputError(
                "invalid_task", f'The boluses into {event.state!r} must have the same "factor".'
            )
    return {state: factor for state, factor in factors.items() if factor}
