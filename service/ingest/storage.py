"""A dataset's Parquet file: written together with its profile, and read back in batches."""

import io
import json
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from kan_engine.data.profile import FORMATS_ATTRIBUTE, ColumnProfiler, serialize_formats
from kan_engine.spec.base import InputError, Spec
from kan_engine.spec.columns import Profile
from service.ingest.notices import list_value_notices
from service.ingest.options import ReadAs, ReadOptions
from service.ingest.reading import read_table
from service.ingest.sizing import split_batch
from service.ingest.source import Batches

if TYPE_CHECKING:  # The process that reads uploads starts sooner without them.
    from kan_store.blobs import Blobs
    from kan_store.tables import Dataset

_MAX_NOTICES = 50
_READ_BATCH_SIZE = 4096


class DatasetMetadata(Spec):
    """What is known of a table once it has been written."""

    profile: Profile
    read_as: ReadAs
    notices: list[str]


def write_parquet(upload_path: Path, options: ReadOptions, target_path: Path) -> DatasetMetadata:
    """Convert an uploaded file to the Parquet file of a dataset."""
    table = read_table(upload_path, options)
    if not table.plans:
        raise InputError("empty_table", "The table has no values. Send one with some.")
    profilers, row_count = [ColumnProfiler(plan) for plan in table.plans], 0
    category_names = [plan.name for plan in table.plans if plan.type == "category"]
    first_batch = next(table.batches)
    # Arrow restores `attributes` as `DataFrame.attrs`, where training finds the cell formats.
    attributes = {FORMATS_ATTRIBUTE: serialize_formats(table.plans)}
    pandas_metadata = {"index_columns": [], "columns": [], "attributes": attributes}
    schema = first_batch.schema.with_metadata({"pandas": json.dumps(pandas_metadata)})
    with pq.ParquetWriter(
        target_path, schema, use_dictionary=category_names, write_statistics=False
    ) as writer:
        for batch in chain([first_batch], table.batches):
            writer.write_batch(batch)
            row_count += len(batch)
            for profiler, values in zip(profilers, batch.columns, strict=True):
                profiler.update(values)
    profile = Profile(rows=row_count, columns=tuple(p.to_column() for p in profilers))
    notices = list(table.notices)
    for profiler, column in zip(profilers, profile.columns, strict=True):
        notices += list_value_notices(column, profiler.infinite)
    if len(notices) > _MAX_NOTICES:
        notices[_MAX_NOTICES:] = [f"And {len(notices) - _MAX_NOTICES:,} more."]
    return DatasetMetadata(profile=profile, read_as=table.read_as, notices=notices)


def open_dataset(blobs: Blobs, dataset: Dataset) -> pq.ParquetFile:
    """Open a dataset's file. Only the byte ranges that are read are fetched."""
    return pq.ParquetFile(_BlobFile(blobs, dataset), pre_buffer=False)


def read_dataset_batches(blobs: Blobs, dataset: Dataset, start: int = 0) -> Batches:
    """Yield a dataset's rows from the index `start`, in batches of bounded size."""
    file = open_dataset(blobs, dataset)
    for group_index in range(file.num_row_groups):
        row_count = file.metadata.row_group(group_index).num_rows
        if start >= row_count:
            start -= row_count
            continue
        for batch in file.iter_batches(_READ_BATCH_SIZE, [group_index], use_threads=False):
            if start < len(batch):
                yield from split_batch(batch.slice(start))
            start = max(start - len(batch), 0)


class _BlobFile(io.RawIOBase):
    """A seekable, read-only file over a blob."""

    def __init__(self, blobs: Blobs, dataset: Dataset) -> None:
        self._blobs, self._name, self._size, self._offset = blobs, dataset.blob, dataset.bytes, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        content = self._blobs.read_range(self._name, self._offset, size) if size else b""
        self._offset += len(content)
        return content
