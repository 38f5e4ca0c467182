"""Read parts of a table that is either in memory or in a Parquet file."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kan_engine.arrays import IndexArray
from kan_engine.data.profile import parse_frame
from kan_engine.spec.base import InputError

type Source = pd.DataFrame | pq.ParquetFile
"""A table whose columns are parsed: see `parse_source`."""

_SAMPLING_BATCH_SIZE = 8192


def parse_source(source: Source) -> Source:
    """Parse a DataFrame's text columns as for an upload. A Parquet file is already typed."""
    return parse_frame(source) if isinstance(source, pd.DataFrame) else source


def count_rows(source: Source) -> int:
    return len(source) if isinstance(source, pd.DataFrame) else source.metadata.num_rows


def list_columns(source: Source) -> list[str]:
    return list(source.columns) if isinstance(source, pd.DataFrame) else source.schema_arrow.names


def check_columns(source: Source, names: Sequence[str]) -> None:
    available = set(list_columns(source))
    if missing := [name for name in names if name not in available]:
        quoted = ", ".join(map(repr, missing[:20]))
        raise InputError("missing_column", f"The dataset lacks {quoted}. Choose another dataset.")


def iter_frames(source: Source, names: Sequence[str], batch_size: int) -> Iterator[pd.DataFrame]:
    """Yield the columns `names` in consecutive frames of at most `batch_size` rows."""
    if isinstance(source, pd.DataFrame):
        for start in range(0, len(source), batch_size):
            yield source[list(names)].iloc[start : start + batch_size].reset_index(drop=True)
    else:
        for batch in source.iter_batches(batch_size, columns=list(names), use_threads=False):
            yield batch.to_pandas()


def read_rows(source: Source, names: Sequence[str], rows: IndexArray | None = None) -> pd.DataFrame:
    """Return the columns `names` at the ascending indices `rows`, or at all rows."""
    if isinstance(source, pd.DataFrame):
        return (
            source[list(names)].iloc[slice(None) if rows is None else rows].reset_index(drop=True)
        )
    if rows is None:
        return source.read(list(names), use_threads=False).to_pandas()
    parts, start = [], 0
    for batch in source.iter_batches(_SAMPLING_BATCH_SIZE, columns=list(names), use_threads=False):
        first, last = np.searchsorted(rows, (start, start + len(batch)))
        parts.append(batch.take(rows[first:last] - start))
        start += len(batch)
        if last == len(rows):
            break
    return pa.Table.from_batches(parts).to_pandas()
