"""Arrange a file's named arrays as one table, by matching their shapes."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kan_engine.spec.base import InputError
from service.ingest.columnar import normalize_batches
from service.ingest.formats import translate_errors
from service.ingest.limits import MAX_COLUMNS, check_column_count, compute_batch_size
from service.ingest.source import Batches, Source

type Array = NDArray[Any]
type Arrays = Mapping[str, Array | None]
"""None stands for a variable of an unsupported type."""
type Shape = tuple[int, ...]

_BATCH_CELLS = 2**20
_MIN_COORDINATE_LENGTH = 5
_SPLIT_NAME = re.compile(
    r"(?:(train|test|val|valid|validation)_(.+)|(.+)_(train|test|val|valid|validation))"
)


def tabulate_arrays(source: Source, raw_arrays: Arrays) -> Batches:
    """Yield the table that the largest array implies, with the other arrays that fit it.

    - Vectors and matrices with a common length are placed side by side.
    - An array with a coordinate vector for each axis becomes one row for each grid point.
    - Any other array of three or more axes has its last axis as columns.
    """
    arrays = {name: array.squeeze() for name, array in _expand_records(raw_arrays)}
    skipped = [name for name, array in arrays.items() if not array.ndim]
    skipped += [
        name for name, array in raw_arrays.items() if array is None or not _is_supported(array)
    ]
    arrays = _stack_splits({name: a for name, a in arrays.items() if a.ndim and _is_supported(a)})
    if not arrays:
        raise InputError(
            "empty_table",
            "The file holds no array of numbers or strings. A MATLAB table cannot be read: save "
            "it with writetable.",
        )
    row_shape = _choose_row_shape(arrays)
    columns: list[tuple[str, Array]] = []
    for name, array in arrays.items():
        if new_columns := list(_extract_columns(name, array, row_shape)):
            columns += new_columns
            check_column_count(len(columns))
        else:
            skipped.append(name)
    if len(row_shape) > 1:
        columns = [*_list_axis_numbers(arrays, row_shape), *columns]
        source.notices.append(f"Read a grid of shape {row_shape} as one row for each point.")
    if skipped:
        source.notices.append(
            f"Skipped {skipped!r:.300}, whose shape or type does not fit the table. To read one "
            "variable or group, give sheet=NAME."
        )
    with translate_errors(source.read_as["format"], pa.ArrowException, UnicodeError):
        yield from normalize_batches(source, _build_batches(columns, row_shape), pa.schema([]))


def _expand_records(arrays: Arrays) -> Iterator[tuple[str, Array]]:
    """Yield each field of a structured array, and each part of a complex one, separately."""
    for name, array in arrays.items():
        if array is None:
            continue
        if array.dtype.names:
            prefix = f"{name}." if len(arrays) > 1 else ""
            yield from _expand_records({prefix + key: array[key] for key in array.dtype.names})
        elif array.dtype.kind == "c":
            yield name, array.real
            yield f"{name}_imag", array.imag
        else:
            yield name, array


def _is_supported(array: Array) -> bool:
    if array.dtype.kind == "O":
        return bool(array.size) and all(isinstance(item, str | bytes) for item in array.flat)
    return bool(array.size) and (array.dtype.kind in "biufcmMSU" or bool(array.dtype.names))


def _stack_splits(arrays: dict[str, Array]) -> dict[str, Array]:
    """Stack `train_input` on `test_input` and so on, as pykan names them, and add `split`."""
    splits: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        if not (match := _SPLIT_NAME.fullmatch(name)):
            return arrays
        splits.setdefault(match[1] or match[4], {})[match[2] or match[3]] = array
    parts = list(splits.values())
    signatures = [{name: (a.shape[1:], a.dtype.kind) for name, a in p.items()} for p in parts]
    lengths = [{len(array) for array in part.values()} for part in parts]
    if len(parts) < 2 or any(s != signatures[0] for s in signatures) or max(map(len, lengths)) > 1:
        return arrays
    stacked = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return stacked | {"split": np.repeat(list(splits), [min(length) for length in lengths])}


def _choose_row_shape(arrays: Mapping[str, Array]) -> Shape:
    """Return the shape whose elements become the rows."""
    largest = max(arrays.values(), key=lambda array: array.size)
    others = [array for array in arrays.values() if array is not largest]
    coordinate_lengths = {len(array) for array in others if _is_coordinate(array)}
    # Axes of equal length could only be matched with their coordinates by guessing.
    if len(coordinate_lengths.intersection(largest.shape)) == largest.ndim:
        return largest.shape
    if largest.ndim != 2:
        return largest.shape[:-1] or largest.shape
    first, second = largest.shape
    match_counts = [sum(length in array.shape for array in others) for length in (first, second)]
    has_vector = any(array.shape == (second,) for array in others)
    is_transposed = second > first and (
        second > MAX_COLUMNS or (has_vector and match_counts[1] >= match_counts[0])
    )
    return (second if is_transposed else first,)


def _is_coordinate(array: Array) -> bool:
    if array.ndim != 1 or len(array) < _MIN_COORDINATE_LENGTH or array.dtype.kind not in "iuf":
        return False
    return bool((array[1:] > array[:-1]).all() or (array[1:] < array[:-1]).all())


def _extract_columns(name: str, array: Array, row_shape: Shape) -> Iterator[tuple[str, Array]]:
    """Yield views of `array` that have `row_shape`; nothing if it does not fit."""
    if array.ndim == 2 and array.shape[:1] != row_shape and array.shape[1:] == row_shape:
        array = array.T
    if array.shape == row_shape:
        yield name, array
    elif array.shape[:-1] == row_shape:
        check_column_count(array.shape[-1])
        for index in range(array.shape[-1]):
            yield name and f"{name}_{index + 1}", array[..., index]
    elif array.ndim == 1 and row_shape.count(len(array)) == 1:
        yield name, _broadcast_along(array, row_shape.index(len(array)), row_shape)


def _list_axis_numbers(arrays: Mapping[str, Array], row_shape: Shape) -> list[tuple[str, Array]]:
    """Number the positions along each axis that has no coordinate vector."""
    lengths = {len(array) for array in arrays.values() if _is_coordinate(array)}
    return [
        (f"axis_{axis + 1}", _broadcast_along(np.arange(length), axis, row_shape))
        for axis, length in enumerate(row_shape)
        if length not in lengths or row_shape.count(length) > 1
    ]


def _broadcast_along(vector: Array, axis: int, shape: Shape) -> Array:
    return np.broadcast_to(vector.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def _build_batches(columns: list[tuple[str, Array]], row_shape: Shape) -> Batches:
    row_count = math.prod(row_shape)
    cell_count = sum(max(array.itemsize // 8, 1) for _, array in columns)
    batch_size, names = compute_batch_size(cell_count, _BATCH_CELLS), [name for name, _ in columns]
    for start in range(0, row_count, batch_size):
        rows = slice(start, min(start + batch_size, row_count))
        is_flat = len(row_shape) == 1
        index = rows if is_flat else np.unravel_index(np.arange(rows.start, rows.stop), row_shape)
        yield pa.RecordBatch.from_arrays([_convert_array(a[index]) for _, a in columns], names)


def _convert_array(array: Array) -> pa.Array:
    if array.dtype.kind in "SO":
        return pa.array(array.tolist(), pa.binary()).cast(pa.string())
    # Arrow has no extended precision, and fewer time units than NumPy.
    data_type = {"f": "f8", "M": "M8[us]", "m": "m8[ns]"}.get(array.dtype.kind)
    return pa.array(array.astype(data_type or array.dtype.newbyteorder("=")))
