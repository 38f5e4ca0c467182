"""Encode samples for an operator: features for the branch, and coordinates for the trunk."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.operator.components import Truncation, compute_components
from kan_engine.data.operator.samples import SampleTable
from kan_engine.data.operator.sensors import Sensors
from kan_engine.spec.base import InputError
from kan_engine.spec.operator import OperatorTask

MIN_LOG_COORDINATE_RATIO = 30.0
NOVELTY_FACTOR = 1.5
"""An input function is reported if a norm exceeds the largest in training by this factor."""
MIN_NOVEL_RESIDUAL = 0.05


@dataclass(frozen=True)
class OperatorEncoding:
    """The features are the input functions' principal components, then the scalar inputs."""

    task: OperatorTask
    scalings: Mapping[str, ColumnScaling]
    """Of every column but the sample's."""
    sensors: Sequence[Sensors]
    mean: FloatArray
    """(all sensors,), of the scaled values."""
    components: FloatArray
    """(all sensors, components), orthonormal."""
    feature_scale: float
    """The standard deviation of the first component. Smaller components stay smaller."""
    max_norms: tuple[float, float]
    """The largest norms in training of the features, and of the part that they discard."""

    @property
    def feature_count(self) -> int:
        return self.components.shape[1] + len(self.task.inputs)

    @classmethod
    def fit(
        cls,
        task: OperatorTask,
        scalings: Mapping[str, ColumnScaling],
        sensors: Sequence[Sensors],
        readings: Mapping[str, FloatArray],
        truncation: Truncation,
        log_columns: Collection[str] = (),
    ) -> Self:
        """Fit to the training samples' `readings`, given the scalings of the other columns."""
        scalings = dict(scalings)
        for name, values in readings.items():
            scaling = ColumnScaling(nonlinearity="log" if name in log_columns else "linear")
            transformed = scaling.transform_values(values)
            # A function is scaled by the norm of its variation, so its sensor count has no weight.
            norm = np.sqrt(transformed.var(axis=0).sum())
            scalings[name] = scaling.with_shift_and_scale(transformed.mean(), norm)
        if not sensors:
            return cls(task, scalings, (), np.zeros(0), np.zeros((0, 0)), 1.0, (0.0, 0.0))
        values = _scale_readings(task.functions, scalings, readings)
        mean = values.mean(axis=0)
        vectors, variances, _ = compute_components(values - mean, truncation)
        scale = float(np.sqrt(variances[0])) or 1.0
        kept, discarded = _measure_norms((values - mean) / scale, vectors).max(axis=1).tolist()
        return cls(task, scalings, sensors, mean, vectors, scale, (kept, discarded))

    def encode_readings(
        self, readings: Mapping[str, FloatArray], diagnostics: list[Diagnostic] | None = None
    ) -> FloatArray:
        """Return the features, (samples, features)."""
        parts = []
        if self.sensors:
            values = _scale_readings(self.task.functions, self.scalings, readings)
            values = (values - self.mean) / self.feature_scale
            parts.append(values @ self.components)
            if diagnostics is not None:
                diagnostics += self._check_novelty(values)
        if self.task.inputs:
            parts.append(_scale_readings(self.task.inputs, self.scalings, readings))
        return np.hstack(parts)

    def _check_novelty(self, values: FloatArray) -> list[Diagnostic]:
        limits = np.maximum(NOVELTY_FACTOR * np.array(self.max_norms), MIN_NOVEL_RESIDUAL)
        is_novel = (_measure_norms(values, self.components) > limits[:, None]).any(axis=0)
        message = (
            f"The input functions of {is_novel.sum():,} sample(s) are larger than those in "
            "training, or of another shape, so their predictions are extrapolations."
        )
        return [Diagnostic("novel_function", None, message)] if is_novel.any() else []


def read_branch_inputs(
    table: SampleTable,
    task: OperatorTask,
    scalings: Mapping[str, ColumnScaling],
    sensors: Sequence[Sensors],
    diagnostics: list[Diagnostic],
) -> dict[str, FloatArray]:
    """Return each function at its sensors, and each scalar input, as (samples, values)."""
    coordinates = scale_coordinates(table.coordinates, task, scalings)
    readings = {each.name: each.read_values(table, coordinates, diagnostics) for each in sensors}
    return readings | {name: table.read_scalars(name)[:, None] for name in task.inputs}


def scale_coordinates(
    coordinates: FloatArray, task: OperatorTask, scalings: Mapping[str, ColumnScaling]
) -> FloatArray:
    columns = {name: coordinates[:, [axis]] for axis, name in enumerate(task.coordinates)}
    return _scale_readings(task.coordinates, scalings, columns)


def fit_coordinate_scaling(values: FloatArray) -> ColumnScaling:
    """Map the range to [-1, 1], on a log scale if the points are spaced evenly on one."""
    values = np.unique(values)
    scaling = ColumnScaling()
    if values[0] > 0 and values[-1] > MIN_LOG_COORDINATE_RATIO * values[0]:
        uniform = np.linspace(0, 1, len(values))
        linear_distance, log_distance = (
            np.abs((each - each[0]) / np.ptp(each) - uniform).max()
            for each in (values, np.log(values))
        )
        if log_distance < 0.5 * linear_distance:
            scaling = ColumnScaling(nonlinearity="log")
    low, high = scaling.transform_values(values[[0, -1]])
    return scaling.with_shift_and_scale((low + high) / 2, (high - low) / 2)


def _scale_readings(
    names: Sequence[str], scalings: Mapping[str, ColumnScaling], readings: Mapping[str, FloatArray]
) -> FloatArray:
    for name in names:
        if not scalings[name].is_linear and (readings[name] <= 0).any():
            raise InputError(
                "nonpositive_value",
                f"The model reads the logarithm of {name!r}, which was positive in training, but "
                f"it has the value {readings[name].min():g}.",
            )
    return np.hstack([scalings[name].transform_values(readings[name]) for name in names])


def _measure_norms(values: FloatArray, components: FloatArray) -> FloatArray:
    """Return (2, samples): the norm inside the components' span, and that outside it."""
    kept = values @ components
    return np.stack([np.linalg.norm(part, axis=1) for part in (kept, values - kept @ components.T)])
