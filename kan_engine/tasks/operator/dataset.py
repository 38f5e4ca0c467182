"""An operator's training data: samples, their split, and the values that the branch reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from kan_engine.arrays import FloatArray
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.operator.encoding import (
    OperatorEncoding,
    fit_coordinate_scaling,
    read_branch_inputs,
    scale_coordinates,
)
from kan_engine.data.operator.samples import (
    Pattern,
    SampleTable,
    index_points,
    iter_patterns,
    read_samples,
)
from kan_engine.data.operator.sensors import Sensors
from kan_engine.data.splits import Split, select_marked_rows, split_rows
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column
from kan_engine.spec.operator import OperatorTask
from kan_engine.spec.training import Marked, SplitSpec

MIN_POINTS_PER_AXIS = 5
"""With fewer target values, a sample's output function can be neither interpolated nor normed."""
NORM_FLOOR = 0.1
"""The fraction of the mean squared norm that keeps the weight of a near-zero sample bounded."""


@dataclass(frozen=True)
class OperatorDataset:
    task: OperatorTask
    table: SampleTable
    split: Split
    """Sample indices."""
    scalings: Mapping[str, ColumnScaling]
    """Of the coordinates and the targets."""
    sensors: Sequence[Sensors]
    readings: Mapping[str, FloatArray]
    """Each function at its sensors, and each scalar input: (samples, values)."""
    points: FloatArray
    """The distinct scaled coordinates of the target values."""
    patterns: Sequence[Pattern]
    """The scaled target values. A key is `point index * target count + target index`."""
    notices: Sequence[str]

    @classmethod
    def read(
        cls,
        frame: pd.DataFrame,
        task: OperatorTask,
        split_spec: SplitSpec,
        parent: OperatorEncoding | None = None,
    ) -> Self:
        """Read `frame`, with the scalings and the sensors of `parent` if there is one."""
        table = read_labeled_samples(frame, task)
        if table.sample_count < 2:
            raise InputError(
                "too_few_samples",
                f"{table.sample_count} sample(s) have coordinates and targets, and an operator "
                "needs at least 2.",
            )
        split = split_samples(frame, table, split_spec)
        scalings = parent.scalings if parent else _fit_scalings(table, task, split)
        coordinates = scale_coordinates(table.coordinates, task, scalings)
        sensors = (
            parent.sensors
            if parent
            else [Sensors.fit(name, table, coordinates) for name in task.functions]
        )
        diagnostics: list[Diagnostic] = []
        readings = read_branch_inputs(table, task, scalings, sensors, diagnostics)
        targets = np.stack([scalings[n].transform_values(table.values[n]) for n in task.targets], 1)
        has_target = np.isfinite(targets).any(axis=1)
        points, point_indices = index_points(coordinates[has_target])
        target_count = len(task.targets)
        patterns = iter_patterns(
            table.sample_indices[has_target].repeat(target_count),
            (point_indices[:, None] * target_count + np.arange(target_count)).ravel(),
            targets[has_target].ravel(),
        )
        notices = [each.message for each in diagnostics]
        if dropped_count := len(frame) - len(table.rows):
            notices.append(
                f"{dropped_count:,} row(s) were left out: they lack the sample or a coordinate, "
                "or their sample has no target values."
            )
        return cls(task, table, split, scalings, sensors, readings, points, [*patterns], notices)

    @property
    def typical_point_count(self) -> int:
        """The median over the samples of the number of points with a target value."""
        counts = [len(np.unique(each.keys // len(self.task.targets))) for each in self.patterns]
        return int(np.median(np.repeat(counts, [len(each.samples) for each in self.patterns])))

    @property
    def is_sparse(self) -> bool:
        """Whether the samples have target values at only a few points, which differ."""
        min_count = MIN_POINTS_PER_AXIS ** len(self.task.coordinates)
        return self.typical_point_count < min(min_count, len(self.points) / 1.5)

    def compute_sample_weights(self) -> FloatArray:
        """Return weights with mean 1 that turn the squared error into a relative L2 error."""
        if self.is_sparse:
            return np.ones(self.table.sample_count)
        scalings = [self.scalings[name] for name in self.task.targets]
        offsets = np.array([scaling.shift / scaling.scale for scaling in scalings])
        squared_norms = np.empty(self.table.sample_count)
        for samples, keys, values in self.patterns:
            squared_norms[samples] = np.square(values + offsets[keys % len(offsets)]).mean(axis=1)
        weights = 1 / (squared_norms + (NORM_FLOOR * squared_norms[self.split.train].mean() or 1))
        return weights / weights[self.split.train].mean()


def read_labeled_samples(frame: pd.DataFrame, task: OperatorTask) -> SampleTable:
    """Return the samples that have at least one target value."""
    columns = [Column(name=name, type="number") for name in task.columns[1:]]
    table = read_samples(frame, task, columns)
    has_target = np.isfinite([table.values[name] for name in task.targets]).any(axis=0)
    return table.select_samples(np.unique(table.sample_indices[has_target]))


def split_samples(frame: pd.DataFrame, table: SampleTable, spec: SplitSpec) -> Split:
    """Split the samples as `spec` would split a table with one row for each of them."""
    if isinstance(spec.test, Marked):
        is_marked = select_marked_rows(frame[spec.test.column], spec.test.value)[table.rows]
        _check_constant(table, is_marked, spec.test.column)
    if spec.group:
        _check_constant(table, pd.factorize(frame[spec.group])[0][table.rows], spec.group)
    rows = table.rows
    if spec.time:
        rows = rows[np.argsort(pd.factorize(frame[spec.time].iloc[rows], sort=True)[0])[::-1]]
    sample_indices = pd.Series(table.sample_indices, table.rows)[rows].to_numpy()
    latest_rows = rows[np.unique(sample_indices, return_index=True)[1]]
    return split_rows(frame.iloc[latest_rows], spec, np.arange(table.sample_count))


def _check_constant(table: SampleTable, codes: np.ndarray, name: str) -> None:
    is_mixed = pd.Series(codes).groupby(table.sample_indices).nunique().to_numpy() > 1
    if is_mixed.any():
        raise InputError(
            "split_within_sample",
            f"{table.describe_sample(int(is_mixed.argmax()))} has several values of {name!r}, but "
            "a split holds out whole samples. Give all rows of a sample the same value.",
        )


def _fit_scalings(table: SampleTable, task: OperatorTask, split: Split) -> dict[str, ColumnScaling]:
    scalings = dict(
        zip(task.coordinates, map(fit_coordinate_scaling, table.coordinates.T), strict=True)
    )
    is_training = np.isin(table.sample_indices, split.train)
    for name in task.targets:
        values = table.values[name][is_training & np.isfinite(table.values[name])]
        if not len(values):
            raise InputError("empty_column", f"Column {name!r} is blank in the training samples.")
        scalings[name] = ColumnScaling().with_shift_and_scale(values.mean(), values.std())
    return scalings
