"""The points at which an operator reads an input function, and the function's values there."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from kan_engine.arrays import FloatArray
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.operator.interpolation import (
    interpolate_values,
    measure_gaps,
    measure_spacing,
    select_spread_points,
)
from kan_engine.data.operator.samples import SampleTable, index_points, iter_patterns
from kan_engine.spec.base import InputError

MIN_GAP_LIMIT = 0.1
"""Distances are in coordinates that span [-1, 1], so this is 5% of a coordinate's range."""
MAX_TRAINING_GAP = 0.7
MIN_REPORTED_GAP = 1e-5
"""A shorter distance comes from rounding the coordinates."""
MAX_SPREAD_POINTS = 1_024


class Sensors(NamedTuple):
    """The fixed points at which one input function is read."""

    name: str
    axes: tuple[int, ...]
    """The coordinates that the function depends on, such as x alone for an initial condition."""
    points: FloatArray
    """(sensors, axes), scaled to [-1, 1]."""
    max_gap: float
    """The largest accepted distance from a sensor to a sample's nearest point."""

    @classmethod
    def fit(cls, name: str, table: SampleTable, coordinates: FloatArray) -> Self:
        """Choose the sensors. `coordinates` are the table's, scaled to [-1, 1]."""
        is_given = np.isfinite(table.values[name])
        if not is_given.any():
            raise InputError("empty_column", f"Column {name!r} has no values in these samples.")
        samples, coordinates = table.sample_indices[is_given], coordinates[is_given]
        axes = _find_axes(samples, coordinates, table.values[name][is_given])
        points, keys = index_points(coordinates[:, axes])
        patterns = list(iter_patterns(samples, keys, np.zeros(len(keys))))
        counts = np.concatenate([np.full(len(p.samples), len(p.keys)) for p in patterns])
        sensors = select_reference_points(points, int(np.median(counts)))
        training_gap = max(measure_gaps(points[p.keys], sensors).max() for p in patterns)
        gap_limit = min(1.5 * float(training_gap), MAX_TRAINING_GAP)
        return cls(name, axes, sensors, max(gap_limit, measure_spacing(sensors), MIN_GAP_LIMIT))

    def read_values(
        self, table: SampleTable, coordinates: FloatArray, diagnostics: list[Diagnostic]
    ) -> FloatArray:
        """Return (samples, sensors), interpolated where a sample has other points."""
        points, keys = index_points(coordinates[:, self.axes])
        values = np.full((table.sample_count, len(self.points)), np.nan)
        interpolated_count = 0
        for pattern in iter_patterns(table.sample_indices, keys, table.values[self.name]):
            gap = measure_gaps(points[pattern.keys], self.points).max()
            if gap > self.max_gap * (1 + 1e-9):
                raise InputError(
                    "input_function_not_covered",
                    f"{table.describe_sample(pattern.samples[0])} gives {self.name!r} at "
                    f"{len(pattern.keys):,} point(s), which leave out part of the domain: one of "
                    f"the model's {len(self.points):,} sensors is {gap / 2:.1%} of the coordinate "
                    f"range from the nearest, and the limit is {self.max_gap / 2:.1%}. Give the "
                    "function over the whole domain, with all rows of a sample in one request.",
                )
            values[pattern.samples] = interpolate_values(
                points[pattern.keys], pattern.values, self.points
            )
            interpolated_count += len(pattern.samples) * bool(gap > MIN_REPORTED_GAP)
        if (is_blank := np.isnan(values[:, 0])).any():
            sample = table.describe_sample(int(is_blank.argmax()))
            detail = f"{sample} has no value of the input function {self.name!r}. Give its values."
            raise InputError("input_function_not_covered", detail)
        if interpolated_count:
            message = (
                f"{self.name!r} was interpolated to the model's {len(self.points):,} sensors in "
                f"{interpolated_count:,} sample(s), which give it at other points."
            )
            diagnostics.append(Diagnostic("interpolated_function", self.name, message))
        return values


def select_reference_points(points: FloatArray, typical_count: int) -> FloatArray:
    """Return all distinct `points` if the samples mostly share them, or else a spread subset."""
    if len(points) <= 1.5 * typical_count:
        return points
    return select_spread_points(points, min(typical_count, MAX_SPREAD_POINTS))


def _find_axes(samples: np.ndarray, coordinates: FloatArray, values: FloatArray) -> tuple[int, ...]:
    """Return one of two coordinates if the values show that the other has no effect."""
    if coordinates.shape[1] == 1:
        return (0,)
    for axis in (0, 1):
        groups = pd.Series(values).groupby([samples, coordinates[:, axis]])
        is_repeated = 2 * groups.ngroups <= len(values) and (groups.max() == groups.min()).all()
        if is_repeated or np.ptp(coordinates[:, 1 - axis]) == 0:
            return (axis,)
    return (0, 1)
