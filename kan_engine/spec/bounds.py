"""Bounds on fitted constants, as every spec with `guesses` accepts them."""

import math
from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from kan_engine.spec.base import ColumnName, InputError
from kan_engine.spec.number_text import format_distinct

MAX_BOUNDS = 4096

type Interval = tuple[float | None, float | None]


def _check_order(interval: Interval) -> Interval:
    lower, upper = interval
    if lower is not None and upper is not None and lower > upper:
        lower_text, upper_text = format_distinct(lower, upper)
        raise ValueError(f"The lower bound {lower_text} exceeds the upper bound {upper_text}.")
    return interval


Bounds = Annotated[
    dict[ColumnName, Annotated[tuple[float | None, float | None], AfterValidator(_check_order)]],
    Field(max_length=MAX_BOUNDS),
]
"""`[lower, upper]` by constant. Null leaves a side open, and equal bounds fix the constant."""


def get_limits(bounds: Mapping[str, Interval], name: str) -> tuple[float, float]:
    """Return the bounds of the constant `name`, with infinity for an open side."""
    lower, upper = bounds.get(name, (None, None))
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


def check_bounds(
    bounds: Mapping[str, Interval],
    guesses: Mapping[str, float],
    constants: Collection[str],
    error_code: str,
) -> None:
    """Raise `InputError` if `bounds` names none of `constants`, or excludes a guess."""
    for name in bounds:
        if name not in constants:
            raise InputError(error_code, f'"bounds" names {name!r}, which is no fitted constant.')
        lower, upper = get_limits(bounds, name)
        if name in guesses and not lower <= guesses[name] <= upper:
            guess_text, lower_text, upper_text = format_distinct(guesses[name], lower, upper)
            raise InputError(
                error_code,
                f"The guess {guess_text} for {name!r} is outside its bounds "
                f"[{lower_text}, {upper_text}]. Change one of them.",
            )
