"""Write batches as JSON, CSV, Arrow or Parquet."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Literal

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

OutputFormat = Literal["json", "csv", "arrow", "parquet"]

MEDIA_TYPES: dict[OutputFormat, str] = {
    "json": "application/json",
    "csv": "text/csv",
    "arrow": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
}
# Converting rows to Python objects holds the GIL, which is released between slices.
_JSON_SLICE_CELLS = 4096
_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_NUMBER_PATTERN = r"^[+-]?[0-9]*\.?[0-9]+$"


def write_batches(batches: Iterator[pa.RecordBatch], output: OutputFormat, file: IO[bytes]) -> None:
    """Write at least one batch. JSON is a list of records."""
    if output in ("json", "csv"):
        file.writelines((encode_json if output == "json" else encode_csv)(batches))
        return
    first_batch = next(batches)
    if output == "arrow":
        writer = pa.ipc.new_stream(file, first_batch.schema)
    else:
        writer = pq.ParquetWriter(
            file, first_batch.schema, use_dictionary=False, compression="none"
        )
    with writer:
        for batch in chain([first_batch], batches):
            writer.write_batch(batch)


def encode_json(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yield a JSON list of records in chunks, with null for NaN and infinity."""
    delimiter = b"["
    for batch in batches:
        size = max(_JSON_SLICE_CELLS // batch.num_columns, 1)
        for start in range(0, len(batch), size):
            yield delimiter + orjson.dumps(batch.slice(start, size).to_pylist())[1:-1]
            delimiter = b","
    yield b"[]" if delimiter == b"[" else b"]"


def encode_csv(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yield CSV in chunks, escaping text that a spreadsheet would evaluate as a formula."""
    for index, batch in enumerate(batches):
        names = escape_formulas(pa.array(batch.schema.names)).to_pylist()
        escaped = pa.RecordBatch.from_arrays(
            [escape_formulas(column) for column in batch.columns], names
        )
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(escaped, sink, pyarrow.csv.WriteOptions(include_header=not index))
        yield sink.getvalue().to_pybytes()


def escape_formulas(cells: pa.Array) -> pa.Array:
    if not (pa.types.is_string(cells.type) or pa.types.is_dictionary(cells.type)):
        return cells
    cells = cells.cast(pa.string())
    is_formula = pc.and_not(
        *(pc.match_substring_regex(cells, p) for p in (_FORMULA_PATTERN, _NUMBER_PATTERN))
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)
