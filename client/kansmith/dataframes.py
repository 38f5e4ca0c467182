"""Conversions between in-memory tables and the Parquet and Arrow wire formats.

This module loads pandas and pyarrow, so other modules import it lazily.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kansmith.errors import RequestRefused

CHUNK_BYTES = 32 * 2**20
MAX_JSON_CELLS = 500


class Chunk(NamedTuple):
    """Some rows of a table, as an Arrow stream."""

    row_indices: range | np.ndarray
    content: bytes


def to_dataframe(data: Any, columns: Sequence[str] | None = None) -> pd.DataFrame:
    """Convert an Arrow or Polars table, a dict of columns, a list of rows, or an array.

    An array's columns are named by `columns`, or else `x0`, `x1` and so on.
    """
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if isinstance(data, pd.Series) and columns and columns[0] in data.index:
        data = data.to_dict()  # The Series is a row, not a column.
    if isinstance(data, Mapping):
        is_one_row = all(np.ndim(value) == 0 for value in data.values())
        data = [data] if is_one_row else dict(data)
    frame = pd.DataFrame(data)
    if not isinstance(frame.columns, pd.RangeIndex):
        return frame.rename(columns=str)
    if columns is None:
        return frame.add_prefix("x")
    if len(columns) != frame.shape[1]:
        raise RequestRefused(
            "wrong_shape",
            f"The array has {frame.shape[1]} column(s), but needs {len(columns)}: "
            f"{', '.join(map(repr, columns))}. Give those in that order, or a DataFrame.",
        )
    return frame.set_axis(list(columns), axis="columns")


def join_targets(data: Any, values: Any) -> tuple[pd.DataFrame, list[str]]:
    """Join inputs and targets row by row. A target replaces an input of the same name."""
    inputs, targets = to_dataframe(data), pd.DataFrame(values)
    if isinstance(targets.columns, pd.RangeIndex):
        names = ["y"] if targets.shape[1] == 1 else [f"y{index}" for index in targets.columns]
        while any(name in inputs for name in names):
            names = [f"{name}_" for name in names]
        targets.columns = names
    if len(inputs) != len(targets):
        raise RequestRefused(
            "wrong_shape", f"There are {len(inputs):,} rows of inputs and {len(targets):,} targets."
        )
    targets = targets.rename(columns=str).set_axis(inputs.index)
    return inputs.assign(**dict(targets.items())), list(targets.columns)


def get_category_types(frame: pd.DataFrame) -> dict[str, str]:
    """Return `types` for the categorical columns, since Parquet drops a numeric categorical."""
    return dict.fromkeys(frame.select_dtypes("category").columns, "category")


def reset_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn each named index level into a column, unless a column has its name."""
    index_levels = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(index_levels) if index_levels else frame


def to_arrow(frame: pd.DataFrame, selected_names: Sequence[str] = ()) -> pa.Table:
    """Convert the columns and named index levels, or only `selected_names` if all are present."""
    frame = reset_named_index(frame)
    has_selection = selected_names and set(selected_names) <= set(frame.columns)
    included_names = set(selected_names if has_selection else frame.columns)
    columns = [column for name, column in frame.items() if name in included_names]
    arrays = [pa.array(_unify_type(column)) for column in columns]
    return pa.table(arrays, names=[str(column.name) for column in columns])


def to_parquet(frame: pd.DataFrame) -> bytes:
    sink = BytesIO()
    pq.write_table(to_arrow(frame), sink, use_dictionary=False)
    return sink.getvalue()


def to_json_rows(table: pa.Table) -> list[dict[str, float]]:
    """Return the rows of a small table of finite numbers, or an empty list for other tables."""
    if table.num_rows * table.num_columns > MAX_JSON_CELLS or not all(
        kind in (pa.float64(), pa.int64()) for kind in table.schema.types
    ):
        return []
    rows = table.to_pylist()
    is_finite = all(
        cell is not None and math.isfinite(cell) for row in rows for cell in row.values()
    )
    return rows if is_finite and len(set(table.column_names)) == table.num_columns else []


def split_into_streams(table: pa.Table, sample_column: str | None = None) -> Iterator[Chunk]:
    """Yield chunks of about `CHUNK_BYTES`. Rows that share `sample_column` stay in one chunk."""
    row_count = table.num_rows
    chunk_rows = max(1, row_count * CHUNK_BYTES // max(1, table.nbytes))
    if sample_column not in table.column_names or chunk_rows >= row_count:
        for start in range(0, max(1, row_count), chunk_rows):
            yield Chunk(
                range(start, start + chunk_rows), _serialize(table.slice(start, chunk_rows))
            )
        return
    samples = table.column(table.column_names.index(sample_column)).to_pandas()
    sample_codes, _ = pd.factorize(samples, use_na_sentinel=False)
    sample_sizes = np.bincount(sample_codes)
    chunk_codes = ((np.cumsum(sample_sizes) - sample_sizes) // chunk_rows)[sample_codes]
    for row_indices in samples.groupby(chunk_codes).indices.values():
        yield Chunk(np.asarray(row_indices), _serialize(table.take(row_indices)))


def read_arrow_streams(
    streams: Sequence[bytes], row_indices: Sequence[np.ndarray] | None = None
) -> pd.DataFrame:
    """Concatenate the streams. `row_indices` gives the result's row for each row of each stream."""
    table = pa.concat_tables(pa.ipc.open_stream(part).read_all() for part in streams)
    if row_indices:
        table = table.take(np.argsort(np.concatenate(row_indices)))
    return table.to_pandas()


def _serialize(table: pa.Table) -> bytes:
    sink = BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _unify_type(column: pd.Series) -> pd.Series:
    """Convert a mixed-type column to strings, which the server parses like a file's cells."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.dtype == "interval":
        return column.cat.rename_categories(str)  # The bins of `pd.cut`.
    is_mixed = column.dtype == object and pd.api.types.infer_dtype(column).startswith("mixed")
    return column.astype("string") if is_mixed else column
