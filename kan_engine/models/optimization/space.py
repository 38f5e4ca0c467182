"""The inputs that a request allows, as the unit cube."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from kan_engine.arrays import Array, FloatArray
from kan_engine.data.cells import UNSEEN_CODE, read_cells
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.dynamics import format_names
from kan_engine.spec.number_text import format_distinct
from kan_engine.spec.optimization import InputValue, OptimizationSpec

MIN_LOG_RATIO = 100.0
"""A positive input whose bounds have a larger ratio is searched on a log scale."""
MAX_MAGNITUDE = 1e300
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class SearchSpace:
    """Maps points (rows, columns) in [0, 1] to cells. Choices divide their axis equally."""

    def __init__(self, columns: Sequence[ModelColumn], request: OptimizationSpec) -> None:
        self.columns = columns
        self.choices: dict[int, Array] = {}
        """The cell values of each discrete or fixed input, by column index."""
        limits = np.zeros((len(columns), 2))
        for index, column in enumerate(columns):
            if (choices := _list_choices(column, request)) is not None:
                self.choices[index] = choices
            else:
                limits[index] = _resolve_limits(column, request)
        self._lower, self._upper = limits.T
        self.continuous = np.flatnonzero(self._lower < self._upper)
        self.discrete = [index for index, values in self.choices.items() if len(values) > 1]
        self._is_log = (self._lower > 0) & (self._upper > MIN_LOG_RATIO * self._lower)
        limits = limits.copy()
        limits[self._is_log] = np.log(limits[self._is_log])
        self._origins, self._spans = limits[:, 0], limits[:, 1] - limits[:, 0]

    def to_cells(self, points: Array) -> FloatArray:
        cells = self._origins + points * self._spans
        cells[:, self._is_log] = np.exp(cells[:, self._is_log])
        cells = np.where(points <= 0, self._lower, np.where(points >= 1, self._upper, cells))
        for index, values in self.choices.items():
            cells[:, index] = values.take((points[:, index] * len(values)).astype(int), mode="clip")
        return cells

    def compute_slopes(self, cells: FloatArray) -> Array:
        """Return d cell / d coordinate, which is zero for a discrete or fixed input."""
        return np.where(self._is_log, cells, 1.0) * self._spans

    def list_levels(self, index: int, count: int) -> Array:
        """Return the coordinates of each choice of an input, or `count` that span its bounds."""
        if index in self.choices:
            return (np.arange(len(self.choices[index])) + 0.5) / len(self.choices[index])
        return np.linspace(0, 1, count)

    def describe_point(self, point: Array) -> dict[str, float | str]:
        """Return the inputs as `predict` accepts them."""
        cells = self.to_cells(point[None])[0].tolist()
        return {
            column.name: _format_cell(column, cell)
            for column, cell in zip(self.columns, cells, strict=True)
        }


def _list_choices(column: ModelColumn, request: OptimizationSpec) -> Array | None:
    name = column.name
    if name in request.fixed:
        return _read_values(column, [request.fixed[name]])
    if name in request.choices:
        return np.unique(_read_values(column, request.choices[name]))
    if not column.is_numeric:
        if name in request.bounds:
            raise _make_error(f'{name!r} is a category. Give it in "choices", not in "bounds".')
        return np.arange(max(len(column.categories or ()), 1), dtype=float)
    # Training saw nothing between the two values of a flag.
    if column.distinct == 2 and name not in request.bounds:
        return np.array([column.minimum, column.maximum], dtype=float)
    return None


def _resolve_limits(column: ModelColumn, request: OptimizationSpec) -> tuple[float, float]:
    given, defaults = (
        request.bounds.get(column.name, (None, None)),
        (column.minimum, column.maximum),
    )
    lower, upper = (
        default if value is None else float(_read_values(column, [value])[0])
        for value, default in zip(given, defaults, strict=True)
    )
    if lower is None or upper is None:
        raise _make_error(f'{column.name!r} has no training range. Give both its "bounds".')
    if lower > upper:
        lower_text, upper_text = format_distinct(lower, upper)
        raise _make_error(
            f"The lower bound {lower_text} of {column.name!r} exceeds its upper bound "
            f"{upper_text}. A null bound is the end of the training range."
        )
    return lower, upper


def _read_values(column: ModelColumn, values: Sequence[InputValue]) -> Array:
    cells = read_cells({column.name: np.array(values, dtype=object)}, [column])[:, 0]
    is_invalid = ~(np.abs(cells) < MAX_MAGNITUDE) if column.is_numeric else ~(cells > UNSEEN_CODE)
    if is_invalid.any():
        known = f" It has {format_names(column.categories)}." if column.categories else ""
        value = values[int(is_invalid.argmax())]
        raise _make_error(f"{value!r} is no value of {column.name!r}.{known}")
    return cells


def _format_cell(column: ModelColumn, cell: float) -> float | str:
    if column.type == "datetime":
        return (_EPOCH + timedelta(seconds=cell)).isoformat()
    return column.categories[int(cell)] if column.categories else cell


def _make_error(detail: str) -> InputError:
    return InputError("invalid_optimization", detail)
