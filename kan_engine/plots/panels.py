"""The contents of a curve figure, in the user's units, whatever kind of model they come from."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.plots.canvas import format_label
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard
from kan_engine.spec.dynamics import format_names

MAX_PANELS = 9


class Points(NamedTuple):
    """Measurements. Every array has one value for each."""

    x: Array
    y: Array
    residuals: Array
    sigma: Array
    """NaN without a column of standard deviations."""
    is_held_out: NDArray[np.bool_]
    is_outlier: NDArray[np.bool_]

    def select_points(self, index: NDArray[np.bool_] | slice) -> Self:
        return type(self)(*(array[index] for array in self))


class Band(NamedTuple):
    label: str
    lower: Array
    upper: Array


class Series(NamedTuple):
    """One fitted curve with its measurements."""

    label: str | None
    points: Points
    x: Array
    y: Array
    bands: Sequence[Band]
    """Widest first."""


class Panel(NamedTuple):
    x_name: str
    y_name: str
    series: Sequence[Series]


class CurvePanels(NamedTuple):
    panels: Sequence[Panel]
    notes: Sequence[str]
    """Sentences for the footnote. Empty ones are omitted."""


def select_names(field: str, given: Sequence[str], available: Sequence[str]) -> Sequence[str]:
    """Return the `given` names without repeats, or else all that are `available`."""
    for name in given:
        if name not in available:
            detail = f'"{field}" is {name!r:.80}, but it must be one of {format_names(available)}.'
            raise InputError("unknown_column", detail)
    return list(dict.fromkeys(given)) or available


def format_axis_label(card: ModelCard, name: str) -> str:
    """Return the column's name with its unit, unless the name already has it."""
    unit = getattr(card.task, "units", {}).get(name)
    has_unit = not unit or any(f"{bracket}{unit}" in name for bracket in "([")
    return format_label(name if has_unit else f"{name} ({unit})")


def format_band_label(coverage: float, kind: str) -> str:
    return f"{100 * coverage:g}% {kind} band"
