"""Convert a model's input columns to a float matrix: numbers, Unix seconds and category codes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from kan_engine.arrays import FloatArray
from kan_engine.data.columns.inference import TableScanner, list_time_columns
from kan_engine.data.profile import convert_series, convert_to_seconds
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column

type Columns = pd.DataFrame | Mapping[str, ArrayLike]


UNSEEN_CODE = -1.0
"""The code of a category that is not in `Column.categories`. A missing value is NaN."""


def read_cells(data: Columns, columns: Sequence[Column]) -> FloatArray:
    """Return shape (rows, columns), with `columns` looked up in `data` by name.

    Text is parsed as in training. A category's code is its index in `column.categories`.
    """
    missing_names = [repr(column.name) for column in columns if column.name not in data]
    if missing_names:
        raise InputError(
            "missing_column", f"The model needs the column(s) {', '.join(missing_names)}. Add them."
        )
    arrays: dict[str, FloatArray] = {}
    unparsed: list[Column] = []
    for column in columns:
        if column.type in ("category", "text"):
            arrays[column.name] = _encode_categories(data[column.name], column)
        elif column.type == "number" and (array := _get_numbers(data[column.name])) is not None:
            arrays[column.name] = array
        else:
            unparsed.append(column)
    if unparsed:
        arrays |= _parse_columns(data, unparsed)
    _check_shapes([array.shape for array in arrays.values()])
    cells = np.array([arrays[column.name] for column in columns]).T
    cells[np.isinf(cells)] = np.nan
    return cells


def format_label(value: object) -> str:
    """Return the category label of `value`. As in JSON, 4.0 and 4 are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_shapes(shapes: Sequence[tuple[int, ...]]) -> None:
    if any(len(shape) != 1 or shape != shapes[0] for shape in shapes):
        raise InputError("ragged_columns", "Every column must be a list with one value a row.")


def _get_numbers(values: Any) -> FloatArray | None:
    """Return `values` as float64 if they are all numbers or None, so that no parsing is needed."""
    try:
        array = np.asarray(values)
        is_numeric = array.dtype.kind in "fiub" or (
            array.dtype == object and not any(isinstance(value, str) for value in array.flat)
        )
        return array.astype(np.float64, copy=False) if is_numeric else None
    except (ValueError, TypeError, OverflowError):
        return None


def _parse_columns(data: Columns, columns: Sequence[Column]) -> dict[str, FloatArray]:
    """Parse number and datetime columns together, since they share one notation."""
    scanner = TableScanner.from_model_inputs(columns)
    names = [column.name for column in columns]
    names += [name for name in list_time_columns(columns) if name in data]
    cells, numbers = {}, {}
    for name in names:
        cells[name], numbers[name] = _split_numbers(data[name], scanner.types[name] == "number")
    _check_shapes([(len(array),) for array in cells.values()])
    scanner.update(cells, 0)
    plans = scanner.plan_columns()[1]
    for plan in plans:
        if plan.stray:
            expected = "a number" if plan.type == "number" else "a date such as 2024-03-01T12:00"
            raise InputError(
                f"text_in_{plan.type}_column",
                f"Column {plan.name!r} holds {plan.stray.value!r} in row {plan.stray.row}, where "
                f"the model needs {expected}. Correct that cell or leave it blank.",
            )
    arrays = {}
    for plan in plans:
        values = plan.extract_values(cells.__getitem__)
        if plan.type == "datetime":
            values = convert_to_seconds(values)
        array = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        arrays[plan.name] = np.where(np.isnan(array), numbers[plan.name], array)
    return arrays


def _split_numbers(values: Any, expects_numbers: bool) -> tuple[pa.Array, FloatArray | float]:
    """Return the cells to parse, and the numbers mixed in among them (NaN elsewhere).

    Numbers bypass the parser, which could take 1.234 among decimal commas for 1234.
    """
    if not pd.api.types.is_list_like(values) or getattr(values, "ndim", 1) != 1:
        _check_shapes([()])
    series, numbers = pd.Series(values), np.nan
    if expects_numbers and series.dtype == object:
        is_float = series.map(lambda value: isinstance(value, float)).to_numpy(bool)
        is_int = series.map(lambda value: type(value) is int and abs(value) < 2**63).to_numpy(bool)
        if (is_number := is_float | is_int).any():
            numbers = series.where(is_number).to_numpy(np.float64)
            series = series.mask(is_number)
    cells = convert_series(series)
    is_parsed = cells.type in (pa.int64(), pa.float64()) if expects_numbers else False
    if not is_parsed and not pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.string())
    return cells, numbers


def _encode_categories(values: Any, column: Column) -> FloatArray:
    codes = {name: code for code, name in enumerate(column.categories or ())}
    normalized_codes = {normalize_label(name): code for name, code in codes.items()}

    def encode_value(value: Any) -> float:
        if pd.isna(value) is True or value == "":
            return np.nan
        name = format_label(value)
        return codes.get(name, normalized_codes.get(normalize_label(name), UNSEEN_CODE))

    if isinstance(values, pd.Series):
        indices, uniques = pd.factorize(values)
        return np.array([*map(encode_value, uniques), np.nan])[indices]
    return np.array([encode_value(v) for v in np.asarray(values, dtype=object).ravel()], float)


def normalize_label(name: str) -> str:
    """Remove the differences in how file formats write True and 1."""
    return name.lower().removesuffix(".0")
