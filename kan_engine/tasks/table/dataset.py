"""A run's table: its usable rows, its split, and its targets in the user's units."""

import copy
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.cells import UNSEEN_CODE, format_label, read_cells
from kan_engine.data.decoding import ClassDecoding
from kan_engine.data.profile import profile_frame
from kan_engine.data.splits import Split, split_rows
from kan_engine.losses.registry import LOSSES
from kan_engine.models.table import TableModel
from kan_engine.optim.progress import Progress
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.columns import Column
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.spec.run import RunSpec
from kan_engine.spec.tables import ClassificationTask, TableTask
from kan_engine.tasks.base import Job


class NoiseWeights(NamedTuple):
    """What a noise model or a robust loss adds to a table. Arrays are (table rows, targets)."""

    factors: FloatArray
    """Multiplies a residual in the user's units. Predicting the mean gives a mean square of 1."""
    levels: FloatArray
    """Approximate predictions, at which a nonlinear target scaling is linearised."""
    stds: FloatArray
    """Each target's weighted standard deviation, which `factors` divide by."""
    loss_scales: FloatArray
    """Each target's standard deviation of the residuals times `factors`."""


class TableDataset:
    def __init__(self, job: Job) -> None:
        task = job.spec.task
        assert isinstance(task, TableTask)
        self.job = job
        self.task = task
        self.notices = [
            f"Column {name!r} {reason}, so it is not an input."
            for name, reason in task.skipped.items()
        ]
        self.classes = (
            _find_classes(job, task.target) if isinstance(task, ClassificationTask) else None
        )
        self._target_values = self._read_targets()
        self._row_weights = self._read_columns([task.weight])[:, 0] if task.weight else None
        rows, strata = self._find_usable_rows(), self._target_values[:, 0] if self.classes else None
        self.split = split_rows(job.frame, job.spec.split, rows, strata, task.columns)
        if job.spec.split.auto_group and job.spec.split.group:
            self.notices.append(
                f"Rows that share a value of {job.spec.split.group!r} stay on one side of the "
                'split. To split them freely, set "split.auto_group" to false.'
            )
        non_test_rows = self.split.non_test
        self.inputs = tuple(
            self._describe_column(name, "input", non_test_rows) for name in task.inputs or ()
        )
        self.targets = tuple(
            self._describe_column(name, "target", non_test_rows) for name in task.target_names
        )
        self.target_stds = np.array(
            [compute_std(y[~np.isnan(y)]) or 1.0 for y in self._target_values[non_test_rows].T]
        )
        """Each number target's standard deviation."""
        self.loss = LOSSES["squared"]
        self.noise_weights: NoiseWeights | None = None
        self.likelihoods: dict[str, LikelihoodSummary] = {}
        """These three are set by `build_screened_dataset`."""
        self.notices += [
            f"Column {column.name!r} is blank or infinite in {column.missing:,} row(s). "
            + ("Blanks count as a category." if column.categories else "Its median stands in.")
            for column in self.inputs
            if column.missing
        ]

    def get_cells(self, columns: Sequence[Column], rows: IndexArray) -> FloatArray:
        cells = {column.name: _take_rows(self.job.frame[column.name], rows) for column in columns}
        return read_cells(cells, columns)

    def get_targets(self, rows: IndexArray) -> FloatArray:
        """Return (rows, targets) with NaN for missing cells, or one-hot (rows, classes)."""
        if self.classes is None:
            return self._target_values[rows]
        return (self._target_values[rows] == np.arange(len(self.classes.classes))).astype(float)

    def get_row_weights(self, rows: IndexArray) -> FloatArray | None:
        """Return the weights of `rows`, scaled to a mean of 1."""
        return (
            None
            if self._row_weights is None
            else self._row_weights[rows] / self._row_weights[rows].mean()
        )

    def remove_target_cells(self, target_index: int, rows: IndexArray) -> None:
        """Treat these cells of a number target as missing, also in its range and its scale."""
        if not len(rows):
            return
        self._target_values = self._target_values.copy()
        self._target_values[rows, target_index] = np.nan
        values = self._target_values[self.split.non_test, target_index]
        values = values[~np.isnan(values)]
        self.target_stds[target_index] = compute_std(values) or 1.0
        value_range = {"minimum": float(values.min()), "maximum": float(values.max())}
        self.targets = tuple(
            column.model_copy(update=value_range) if index == target_index else column
            for index, column in enumerate(self.targets)
        )

    def subsample(self, max_rows: int) -> Self:
        """Return a copy with at most `max_rows` training rows and as many validation rows."""
        dataset = copy.copy(self)
        train, validation, test = self.split
        dataset.split = Split(
            subsample_rows(train, max_rows), subsample_rows(validation, max_rows), test
        )
        return dataset

    def select_inputs(self, names: Collection[str]) -> Self:
        """Return a copy that has only the inputs in `names`."""
        dataset = copy.copy(self)
        dataset.inputs = tuple(column for column in self.inputs if column.name in names)
        return dataset

    def _read_columns(self, names: Sequence[str]) -> FloatArray:
        return read_cells(self.job.frame, [self.job.profile.get_column(name) for name in names])

    def _read_targets(self) -> FloatArray:
        if self.classes is None:
            return self._read_columns(self.task.target_names)
        names = tuple(map(format_label, self.classes.classes))
        column = Column(name=self.classes.target, type="category", categories=names)
        cells = self.job.frame[column.name].replace([np.inf, -np.inf], np.nan)
        codes = read_cells({column.name: cells}, [column])
        if (unknown_rows := np.flatnonzero(codes == UNSEEN_CODE)).size:
            row = unknown_rows[0]
            raise InputError(
                "unknown_class",
                f"Row {row + 1} has the class {format_label(cells.iloc[row])!r}, which "
                "the parent model does not know. Train a new model instead.",
            )
        return codes

    def _find_usable_rows(self) -> IndexArray:
        usable = np.isfinite(self._target_values).any(axis=1)
        if not usable.all():
            self.notices.append(f"{(~usable).sum():,} row(s) without a target were left out.")
        if (
            self._row_weights is not None
            and (is_unweighted := usable & ~(self._row_weights > 0)).any()
        ):
            self.notices.append(
                f"{is_unweighted.sum():,} row(s) with a blank or zero weight were left out."
            )
            usable &= ~is_unweighted
        if usable.sum() < 2:
            raise InputError(
                "too_few_rows", f"Training needs 2 rows or more, but {usable.sum()} can be used."
            )
        return np.flatnonzero(usable)

    def _describe_column(self, name: str, role: str, rows: IndexArray) -> ModelColumn:
        """Return the column with the range or categories that it has in `rows`."""
        column = self.job.profile.get_column(name)
        cells = self.get_cells([column], rows)[:, 0]
        values = cells[~np.isnan(cells)]
        updates: dict[str, object] = {"role": role, "missing": len(cells) - len(values)}
        if not len(values):
            raise InputError(
                "empty_column", f"Column {name!r} has no values in the rows to train on."
            )
        if column.categories:
            updates["categories"] = [column.categories[int(code)] for code in np.unique(values)]
        elif column.type != "text":
            updates |= {"minimum": values.min(), "maximum": values.max()}
        return ModelColumn.model_validate(column.model_dump() | updates)


def compute_split(frame: pd.DataFrame, spec: RunSpec) -> Split:
    """Return the rows that a resolved run trained on and held out."""
    return TableDataset(
        Job(frame, profile_frame(frame), spec, Progress(), torch.device("cpu"), None)
    ).split


def compute_std(values: FloatArray) -> float:
    """Return the standard deviation without overflow in the squares."""
    magnitude = np.abs(values).max() or 1.0
    return float(magnitude * (values / magnitude).std())


def subsample_rows(rows: IndexArray, max_rows: int) -> IndexArray:
    """Return at most `max_rows` of `rows`, drawn with a fixed seed."""
    if len(rows) <= max_rows:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))


def _take_rows(column: pd.Series, rows: IndexArray) -> pd.Series | FloatArray:
    """NumPy is several times faster than `iloc`, which also builds an index."""
    is_number = isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu"
    return column.to_numpy().take(rows) if is_number else column.iloc[rows]


def _find_classes(job: Job, target: str) -> ClassDecoding:
    if isinstance(job.parent, TableModel) and isinstance(job.parent.decoding, ClassDecoding):
        return job.parent.decoding
    values = pd.unique(job.frame[target].dropna())
    if job.profile.get_column(target).type != "number":
        return ClassDecoding(target=target, classes=tuple(sorted(map(format_label, values))))
    numbers = sorted(float(value) for value in values if np.isfinite(value))
    is_integral = all(number.is_integer() for number in numbers)
    return ClassDecoding(
        target=target, classes=tuple(map(int, numbers)) if is_integral else tuple(numbers)
    )
