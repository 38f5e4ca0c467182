"""Normalize Arrow arrays to five types: int64, float64, timestamp, string and category."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from kan_engine.spec.columns import MAX_CATEGORIES

TIMESTAMP = pa.timestamp("us")
CATEGORY = pa.dictionary(pa.int32(), pa.string())
PERIOD_EXTENSION = "pandas.period"
_INT64_DIGITS = 18
_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


def normalize_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert `array` to a normalized type. Durations become seconds, and NaN becomes null."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    data_type = array.type
    if data_type in (pa.string(), pa.int64(), TIMESTAMP):
        return array
    if isinstance(data_type, pa.ExtensionType) and data_type.extension_name == PERIOD_EXTENSION:
        return convert_periods(array.storage, data_type.__arrow_ext_serialize__())
    if pa.types.is_decimal(data_type):
        # Arrow rounds correctly from text to float64, but not from decimal to float64.
        is_integer = data_type.scale == 0 and data_type.precision <= _INT64_DIGITS
        return array.cast(pa.string()).cast(pa.int64() if is_integer else pa.float64())
    if pa.types.is_floating(data_type):
        array = array.cast(pa.float64())
        is_nan = pc.is_nan(array)
        return pc.if_else(is_nan, None, array) if pc.any(is_nan).as_py() else array
    if pa.types.is_integer(data_type):
        fits_int64 = data_type != pa.uint64() or (pc.max(array).as_py() or 0) < 2**63
        return array.cast(pa.int64() if fits_int64 else pa.float64(), safe=False)
    if pa.types.is_timestamp(data_type) or pa.types.is_date(data_type):
        return array.cast(TIMESTAMP, safe=False)
    if pa.types.is_duration(data_type):
        ticks = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, _TICKS_PER_SECOND[data_type.unit])
    if pa.types.is_dictionary(data_type):
        return pc.dictionary_encode(convert_to_labels(array.dictionary).take(array.indices))
    if pa.types.is_boolean(data_type):
        return pc.dictionary_encode(array.cast(pa.string()))
    try:
        return array.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
        return convert_to_strings(array.to_pylist())


def convert_periods(ordinals: pa.Array, extension_metadata: bytes) -> pa.Array:
    """Convert the ordinals of pandas periods to the timestamps at which the periods start."""
    import pandas as pd

    frequency = json.loads(extension_metadata)["freq"]
    periods = pd.PeriodIndex.from_ordinals(ordinals.fill_null(0).to_numpy(), freq=frequency)
    return pc.if_else(ordinals.is_valid(), normalize_array(pa.array(periods.start_time)), None)


def try_cast(cells: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Cast strings to `data_type` with correct rounding; None if any is not in canonical form."""
    try:
        # A cast that fails still visits every cell, so try a prefix first.
        if len(cells) > 4096:
            cells.slice(0, 64).cast(data_type)
        return cells.cast(data_type)
    except pa.ArrowInvalid:
        return None


def convert_to_labels(array: pa.Array) -> pa.Array:
    """Convert values to category labels: 1 and 1.0 are both "1"."""
    return normalize_array(array).cast(pa.string())


def convert_to_strings(values: list[Any]) -> pa.Array:
    """Convert Python objects to a string array."""
    return pa.array([None if value is None else str(value) for value in values], pa.string())


class DistinctValues:
    """Accumulates the distinct values of a stream of arrays, up to `MAX_CATEGORIES`."""

    def __init__(self) -> None:
        self.values: pa.Array | None = None
        self.has_overflowed = False

    def update(self, array: pa.Array) -> None:
        # Most columns of measurements exceed the limit within a short prefix.
        prefix_length = 4 * MAX_CATEGORIES
        for part in (array.slice(0, prefix_length), array.slice(prefix_length)):
            if self.has_overflowed or not len(part):
                return
            unique = pc.unique(part).drop_null()
            if unique.type == CATEGORY:
                unique = unique.cast(pa.string())
            if self.values is not None:
                unique = pc.unique(
                    pa.concat_arrays([self.values.cast(unique.type, safe=False), unique])
                )
            self.has_overflowed = len(unique) > MAX_CATEGORIES
            self.values = None if self.has_overflowed else unique

    @property
    def count(self) -> int | None:
        return None if self.has_overflowed else len(self.values or ())
