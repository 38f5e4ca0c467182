"""Read Parquet and Arrow IPC files, whose columns are typed."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kan_engine.data.columns.arrays import PERIOD_EXTENSION, convert_periods, normalize_array
from service.ingest.formats import translate_errors
from service.ingest.limits import check_column_count, check_decoded_size, compute_batch_size
from service.ingest.sizing import MAX_BATCH_BYTES, measure_batch, split_batch
from service.ingest.source import Batches, Source

_BATCH_CELLS = 2**20
_PREFIX_ENCODED_BATCH_SIZE = 1024
"""Prefix encoding repeats a value at no cost, and hides its length until it is decoded."""
_UNNAMED_INDEX_PREFIX = "__index_level_"
_ZSTANDARD_MAGIC, _LZ4_MAGIC = 0xFD2FB528, 0x184D2204
_SCANNED_WORDS = 2**16
_READ_ERRORS = (pa.ArrowException, OSError, UnicodeError)


def read_parquet(source: Source) -> Batches:
    with translate_errors("Parquet", *_READ_ERRORS):
        metadata = pq.read_metadata(source.path)
        check_column_count(metadata.num_columns)
        batch_size, dictionary_paths = _plan_parquet_batches(metadata, source.max_decoded_bytes)
        schema = metadata.schema.to_arrow_schema()
        selected = [n for n in schema.names if source.is_selected(n) or _is_unnamed_index(n)]
        # With none of a model's inputs present, read any column, so that the error can name them.
        columns = None if source.model_inputs is None else selected or None
        with pq.ParquetFile(
            source.path,
            metadata=metadata,
            read_dictionary=dictionary_paths,
            buffer_size=2**18,
            pre_buffer=False,
        ) as file:
            batches = file.iter_batches(batch_size, None, columns, use_threads=False)
            yield from normalize_batches(source, batches, schema)


def _plan_parquet_batches(metadata: pq.FileMetaData, max_bytes: int) -> tuple[int, list[str]]:
    """Return the rows in a batch, and the string columns to keep dictionary-encoded."""
    batch_size = compute_batch_size(metadata.num_columns, _BATCH_CELLS)
    dictionary_paths, delta_paths, total_bytes = set(), set(), 0
    widths = [max(column.length, 4) for column in metadata.schema]
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        group_bytes = 0
        for index, width in enumerate(widths):
            chunk = group.column(index)
            group_bytes += max(chunk.total_uncompressed_size, width * chunk.num_values)
            if chunk.physical_type != "BYTE_ARRAY":
                continue
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                batch_size = min(batch_size, _PREFIX_ENCODED_BATCH_SIZE)
            if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                delta_paths.add(chunk.path_in_schema)
            elif any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings):
                dictionary_paths.add(chunk.path_in_schema)
        total_bytes += group_bytes
        if group_bytes > MAX_BATCH_BYTES:
            batch_size = min(batch_size, 4 * MAX_BATCH_BYTES * group.num_rows // group_bytes + 1)
    check_decoded_size(total_bytes, max_bytes)
    return batch_size, sorted(dictionary_paths - delta_paths)


def read_arrow(source: Source) -> Batches:
    with translate_errors("Arrow", *_READ_ERRORS), pa.OSFile(str(source.path)) as file:
        check_decoded_size(_sum_compressed_buffers(source), source.max_decoded_bytes)
        is_file_format = file.read_at(6, 0) == b"ARROW1"
        file.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(file)
        yield from normalize_batches(source, batches, reader.schema)


def _sum_compressed_buffers(source: Source) -> int:
    """Return the decompressed size of an IPC file's buffers, which Arrow allocates unchecked.

    A compressed buffer is 8-byte aligned, and is its int64 size followed by a compression frame.
    """
    if (word_count := source.path.stat().st_size // 8) < 2:
        return 0
    words = np.memmap(source.path, "<i8", "r", shape=word_count).view(np.ndarray)
    total = 0
    for start in range(0, word_count - 1, _SCANNED_WORDS):
        chunk = words[start : start + _SCANNED_WORDS + 1]
        magics = chunk[1:].astype(np.uint32)
        is_frame = (magics == _ZSTANDARD_MAGIC) | (magics == _LZ4_MAGIC)
        total += sum(size for size in chunk[:-1][is_frame].tolist() if 0 < size < 2**40)
    return total


def normalize_batches(
    source: Source, batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Batches:
    """Yield batches of bounded size and normalized types, with a pandas index as columns.

    `schema` is the file's own: a column is a category only if it is a dictionary there.
    """
    categories = {field.name for field in schema if pa.types.is_dictionary(field.type)}
    range_index, names, row_offset, total_bytes = _get_range_index(schema), None, 0, 0
    for whole_batch in batches:
        # Arrow trusts a file's offsets, and would otherwise read outside its buffers.
        whole_batch.validate(full=True)
        fields = [(i, f) for i, f in enumerate(whole_batch.schema) if not _is_row_numbers(f)]
        raw_names = ["index" if _is_unnamed_index(f.name) else f.name for _, f in fields]
        names = names or source.name_columns(raw_names + [range_index[0]] * bool(range_index[1]))
        byte_count = measure_batch(whole_batch)
        total_bytes += byte_count
        check_decoded_size(total_bytes, source.max_decoded_bytes)
        for batch in split_batch(whole_batch, byte_count) if fields else ():
            columns = [
                _normalize_column(batch.column(i), f, f.name in categories) for i, f in fields
            ]
            if range_index[1]:
                labels = range_index[1][row_offset : row_offset + len(batch)]
                columns.append(pa.array(labels.start + labels.step * np.arange(len(batch))))
            row_offset += len(batch)
            yield pa.RecordBatch.from_arrays(columns, names)


def _normalize_column(array: pa.Array, field: pa.Field, is_category: bool) -> pa.Array:
    metadata = field.metadata or {}
    # Until pandas registers its extension types, a period is an int64 with metadata.
    if metadata.get(b"ARROW:extension:name") == PERIOD_EXTENSION.encode():
        with translate_errors("Arrow", ValueError, LookupError, TypeError, AttributeError):
            return convert_periods(array, metadata[b"ARROW:extension:metadata"])
    if pa.types.is_dictionary(array.type) and not is_category:
        array = array.dictionary_decode()
    # As text, so that all of the column's rows decide between int64 and float64.
    return array.cast(pa.string()) if array.type == pa.uint64() else normalize_array(array)


def _is_unnamed_index(name: str) -> bool:
    return name.startswith(_UNNAMED_INDEX_PREFIX)


def _is_row_numbers(field: pa.Field) -> bool:
    """An unnamed integer index is what filtering or sorting leaves of the default one."""
    is_period = b"ARROW:extension:name" in (field.metadata or {})
    return _is_unnamed_index(field.name) and pa.types.is_integer(field.type) and not is_period


def _get_range_index(schema: pa.Schema) -> tuple[str, range]:
    """Return the name and values of a `RangeIndex`, which pandas stores as metadata only.

    The range is empty if there is none, or if it only numbers the rows.
    """
    try:
        index: dict[str, Any] = json.loads(schema.metadata[b"pandas"])["index_columns"][0]
        values = range(index["start"], index["stop"], index["step"])
        name, is_int64 = index["name"], max(abs(values.start), abs(values.stop)) < 2**62
    except ValueError, LookupError, TypeError:
        return "", range(0)
    is_row_numbers = name is None and (
        values.step < 0 or (values.start, values.step) in ((0, 1), (1, 1))
    )
    return "index" if name is None else str(name), range(
        0
    ) if is_row_numbers or not is_int64 else values
