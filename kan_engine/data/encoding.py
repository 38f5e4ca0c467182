"""Encode a user's columns as a function's inputs."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.data.cells import UNSEEN_CODE, Columns, read_cells
from kan_engine.data.column_scaling import ColumnScaling, MatrixScaling
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.spec.base import Spec
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.expression import Expression, Variable
from kan_engine.spec.number_text import format_distinct

RANGE_MARGIN = 0.02
"""An input may exceed its training range by this fraction of it without a warning."""


class Feature(Spec):
    """One input of a function: `scaling` applied to a cell's value, or to an indicator."""

    name: str
    """The display name, such as `mass`, `island = Dream` or `mass is missing`."""
    column: str
    category: str | None = None
    """If set, the value is 1 for this category, and 0 for any other or a missing one."""
    is_missing_flag: bool = False
    """If set, the value is 1 for a missing or infinite cell and 0 otherwise."""
    fill_value: float = 0.0
    """Otherwise the value is the cell (a datetime's seconds since 1970), or this if missing."""
    scaling: ColumnScaling = ColumnScaling()

    @property
    def is_number(self) -> bool:
        return self.category is None and not self.is_missing_flag

    @property
    def expression(self) -> Expression | None:
        """The input in terms of its column, or None for an indicator."""
        return self.scaling.transform_expression(Variable(self.column)) if self.is_number else None


class Encoding:
    """A list of features, computed together so that a one-row prediction is fast."""

    def __init__(self, columns: Sequence[ModelColumn], features: Sequence[Feature]) -> None:
        used_names = {feature.column for feature in features}
        self.columns = tuple(column for column in columns if column.name in used_names)
        self.features = tuple(features)
        indices_by_name = {column.name: index for index, column in enumerate(self.columns)}
        self.column_indices = np.array(
            [indices_by_name[feature.column] for feature in features], dtype=np.intp
        )
        """The index in `columns` of each feature's column."""
        self._scaling = MatrixScaling([feature.scaling for feature in features])
        self._fill_values = np.array([feature.fill_value for feature in features])
        self._codes = np.array(
            [self._get_category_code(f, indices_by_name[f.column]) for f in features]
        )
        self._indicator_mask = _make_mask([feature.category is not None for feature in features])
        self._missing_flag_mask = _make_mask([feature.is_missing_flag for feature in features])
        self._lower_bounds, self._upper_bounds = np.array(
            [_get_expected_range(column) for column in self.columns]
        ).T.copy()

    def drop_columns(self, columns: Collection[str]) -> "Encoding":
        """Return an encoding without the features of `columns`, in the same order."""
        return Encoding(self.columns, [f for f in self.features if f.column not in columns])

    def encode_columns(self, data: Columns) -> FloatArray:
        """Return the features, (rows, features), of columns matched by name."""
        return self.encode_cells(read_cells(data, self.columns))

    def encode_cells(self, cells: FloatArray) -> FloatArray:
        """Return the features, (rows, features), of `read_cells(data, self.columns)`."""
        x = cells.take(self.column_indices, axis=1)
        missing_mask = np.isnan(x)
        np.copyto(x, self._fill_values, where=missing_mask)
        if self._indicator_mask is not None:
            np.copyto(x, (x == self._codes) & ~missing_mask, where=self._indicator_mask)
        if self._missing_flag_mask is not None:
            np.copyto(x, missing_mask, where=self._missing_flag_mask)
        return self._scaling.transform_in_place(x)

    def collect_warnings(self, cells: FloatArray) -> list[Diagnostic]:
        """Warn about values that are out of range, unseen or unexpectedly missing."""
        in_range_mask = (cells >= self._lower_bounds) & (cells <= self._upper_bounds)
        if in_range_mask.all():
            return []
        return [
            warning
            for index in np.flatnonzero(~in_range_mask.all(axis=0))
            for warning in _make_column_warnings(
                self.columns[index], cells[~in_range_mask[:, index], index]
            )
        ]

    def _get_category_code(self, feature: Feature, index: int) -> float:
        categories = self.columns[index].categories or ()
        return categories.index(feature.category) if feature.category in categories else np.nan


def _make_mask(flags: list[bool]) -> np.ndarray | None:
    return np.array(flags) if any(flags) else None


def _get_expected_range(column: ModelColumn) -> tuple[float, float]:
    if column.minimum is None or column.maximum is None:
        return (0.0 if column.categories else -np.inf), np.inf
    margin = RANGE_MARGIN * (column.maximum - column.minimum)
    return column.minimum - margin, column.maximum + margin


def _make_column_warnings(column: ModelColumn, flagged_values: FloatArray) -> list[Diagnostic]:
    missing_mask, name, warnings = np.isnan(flagged_values), repr(column.name), {}
    if missing_mask.any() and not column.missing:
        warnings["unexpected_missing"] = (
            f"Column {name} is blank in {missing_mask.sum():,} row(s), but never was in "
            "training, so those predictions are guesses."
        )
    if column.categories and (unseen_count := (flagged_values == UNSEEN_CODE).sum()):
        known = ", ".join(column.categories[:10]) + ", ..." * (len(column.categories) > 10)
        warnings["unseen_category"] = (
            f"Column {name} has a category that training never saw in {unseen_count:,} row(s). "
            f"The model knows: {known}."
        )
    elif not missing_mask.all():
        low, high, example = _format_values(
            column, column.minimum or 0.0, column.maximum or 0.0, flagged_values[~missing_mask][0]
        )
        warnings["out_of_range"] = (
            f"Column {name} is outside its training range, {low} to {high}, in "
            f"{(~missing_mask).sum():,} row(s), such as {example}. "
            "Those predictions are extrapolations."
        )
    return [Diagnostic(code, column.name, message) for code, message in warnings.items()]


def _format_values(column: ModelColumn, *values: float) -> list[str]:
    if column.type != "datetime":
        return format_distinct(*values)
    epoch = datetime(1970, 1, 1, tzinfo=UTC)
    return [f"{epoch + timedelta(seconds=value):%Y-%m-%d %H:%M:%S}" for value in values]
