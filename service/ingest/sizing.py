"""Measure what Arrow data will occupy once decoded, and split batches to bound it.

Dictionary, run-end and view encodings store a repeated value once, so `nbytes` can understate the
decoded size by any factor.
"""

import pyarrow as pa
import pyarrow.compute as pc

from service.ingest.limits import check_decoded_size
from service.ingest.source import Batches

MAX_BATCH_BYTES = 32 * 2**20

_MAX_ROW_BYTES = 128 * 2**20
_CELL_BYTES = 8
_NESTED_OVERHEAD = 4
"""Nested values become text by way of Python objects, which are this many times larger."""


def measure_batch(batch: pa.RecordBatch) -> int:
    """Return an upper estimate of the batch's decoded size in bytes."""
    return sum(map(_measure_array, batch.columns))


def split_batch(batch: pa.RecordBatch, byte_count: int | None = None) -> Batches:
    """Bisect `batch`, whose size is `byte_count`, into slices of at most `MAX_BATCH_BYTES`."""
    byte_count = measure_batch(batch) if byte_count is None else byte_count
    if byte_count > MAX_BATCH_BYTES and len(batch) > 1:
        yield from split_batch(batch.slice(0, len(batch) // 2))
        yield from split_batch(batch.slice(len(batch) // 2))
    else:
        check_decoded_size(byte_count, _MAX_ROW_BYTES)
        yield batch


def _measure_array(array: pa.Array) -> int:
    data_type, size = array.type, _CELL_BYTES * len(array)
    if isinstance(array, pa.ExtensionArray):
        return _measure_array(array.storage)
    if pa.types.is_dictionary(data_type):
        if (lengths := _get_lengths(array.dictionary)) is None:
            return len(array) * _bound_value_size(array.dictionary)
        return size + (pc.sum(lengths.take(array.indices)).as_py() or 0)
    if pa.types.is_run_end_encoded(data_type):
        return len(array) * _bound_value_size(array.values)
    if pa.types.is_struct(data_type):
        return size + _NESTED_OVERHEAD * sum(map(_measure_array, array.flatten()))
    if pa.types.is_list_view(data_type) or pa.types.is_large_list_view(data_type):
        return size + (pc.sum(array.sizes).as_py() or 0) * _bound_value_size(array.values)
    if pa.types.is_map(data_type) and len(array):
        start, stop = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return size + _measure_array(array.values[start:stop])
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and len(array):
        return size + _NESTED_OVERHEAD * _measure_array(array.flatten())
    if pa.types.is_union(data_type):
        children = map(array.field, range(data_type.num_fields))
        return len(array) * max(map(_bound_value_size, children), default=_CELL_BYTES)
    if pa.types.is_string_view(data_type) or pa.types.is_binary_view(data_type):
        # Each 16-byte view starts with its length.
        views = pa.Array.from_buffers(
            pa.int32(), 4 * (array.offset + len(array)), [None, array.buffers()[1]]
        )
        return size + int(views.to_numpy()[4 * array.offset :: 4].sum(dtype="int64"))
    lengths = _get_lengths(array)
    return size if lengths is None else size + (pc.sum(lengths).as_py() or 0)


def _bound_value_size(values: pa.Array) -> int:
    """Return an upper bound on the decoded size of any one of `values`."""
    if pa.types.is_primitive(values.type):
        return _CELL_BYTES
    if (lengths := _get_lengths(values)) is not None:
        return _CELL_BYTES + (pc.max(lengths).as_py() or 0)
    return _measure_array(values)


def _get_lengths(array: pa.Array) -> pa.Array | None:
    """Return the byte length of each value of a string or binary array; None for other types."""
    is_binary = array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    is_binary |= pa.types.is_fixed_size_binary(array.type)
    return pc.binary_length(array) if is_binary else None
