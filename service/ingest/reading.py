"""Read a file of any format to typed batches: one pass scans the cells, and one converts them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from kan_engine.data.columns.arrays import CATEGORY
from kan_engine.data.columns.inference import TableScanner
from kan_engine.data.columns.numbers import DECIMAL_MARKS
from kan_engine.data.columns.plans import ColumnPlan, Notation, mask_markers
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column, ColumnType, DecimalMark
from service.ingest.array_files import read_hdf5, read_matlab, read_numpy
from service.ingest.columnar import read_arrow, read_parquet
from service.ingest.delimited import read_delimited
from service.ingest.formats import decompress_file
from service.ingest.json_records import read_json
from service.ingest.limits import check_decoded_size, compute_decoded_limit
from service.ingest.notices import list_column_notices
from service.ingest.options import Format, ReadAs, ReadOptions
from service.ingest.source import Batches, Source, build_decoding_error
from service.ingest.workbooks import read_workbook

READERS: dict[Format, Callable[[Source], Batches]] = {
    "csv": read_delimited,
    "excel": read_workbook,
    "json": read_json,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "matlab": read_matlab,
    "numpy": read_numpy,
    "hdf5": read_hdf5,
}
_UNTYPED_FORMATS = ("csv", "excel", "json")
"""Their readers give numbers as text."""
# By separator. Other formats write their own numbers with a point, whatever their text cells use.
_CONCLUSIVE_MARKS: dict[str | None, tuple[DecimalMark, ...]] = {None: (), ",": (".",)}
_MAX_BUFFERED_BYTES = 32 * 2**20


class ParsedTable(NamedTuple):
    plans: list[ColumnPlan]
    batches: Batches
    """Can be consumed once."""
    read_as: ReadAs
    notices: list[str]


def read_table(
    path: Path,
    options: ReadOptions,
    model_inputs: Sequence[Column] | None = None,
    kept_names: Sequence[str] = (),
) -> ParsedTable:
    """Read a table. Raises `InputError`, also while its batches are consumed.

    Args:
        path: Scratch files are written to its directory.
        model_inputs: Read only these columns, if present, as they were read for training.
        kept_names: Further columns to read with `model_inputs`, unchanged; or `ALL_COLUMNS`.
    """
    max_bytes = compute_decoded_limit(path.stat().st_size)
    path, detected_format, compression = decompress_file(path, max_bytes)
    format_name = options.format or detected_format
    source = Source(path, options, max_bytes, model_inputs, kept_names)
    source.read_as |= {"format": format_name, "compression": compression}
    given = Notation(options.decimal, options.dates, options.missing)
    if model_inputs is None:
        scanner = TableScanner(given, options.column_types)
        scanner.detect_codes = format_name not in _UNTYPED_FORMATS
    else:
        scanner = TableScanner.from_model_inputs(model_inputs, given)
    kept_scanner = TableScanner(Notation(".", "day_first", ()), detect_codes=True)

    def scan_batch(batch: pa.RecordBatch) -> None:
        columns = _get_columns(batch)
        is_parsed = {name: model_inputs is None or name in scanner.types for name in columns}
        scanner.update({n: c for n, c in columns.items() if is_parsed[n]}, len(batch))
        kept_scanner.update({n: c for n, c in columns.items() if not is_parsed[n]}, len(batch))

    batches = _select_cells(source, READERS[format_name](source), scanner.types)
    batches = _scan_batches(batches, scan_batch, path.parent)
    if model_inputs is None and (unknown := scanner.types.keys() - scanner.columns.keys()):
        raise InputError("unknown_column", f'"types" names {min(unknown)!r}, which is no column.')
    separator = source.read_as.get("separator")
    scanner.conclusive_marks = _CONCLUSIVE_MARKS.get(separator, DECIMAL_MARKS)
    scanner.default_decimal = None if separator == ";" else "."
    notation, plans = scanner.plan_columns()
    plans = [plan for plan in plans if not _is_padding(source, scanner, plan.name)]
    notices = source.notices + list_column_notices(plans, scanner)
    plans += _plan_kept_columns(source, kept_scanner)
    read_as = ReadAs(**source.read_as, **vars(notation), types=options.types)
    return ParsedTable(plans, (_convert_batch(batch, plans) for batch in batches), read_as, notices)


def _select_cells(source: Source, batches: Batches, types: Mapping[str, ColumnType]) -> Batches:
    """Yield the selected columns of non-empty batches, with the `missing` markers set to null."""
    total_bytes, markers = 0, source.options.missing or ()
    try:
        for batch in filter(len, batches):
            total_bytes += batch.nbytes
            check_decoded_size(total_bytes, source.max_decoded_bytes)
            columns = {
                name: _mask_cells(cells, types.get(name), markers)
                for name, cells in _get_columns(batch).items()
                if source.is_selected(name)
            }
            yield pa.RecordBatch.from_pydict(columns)
    except UnicodeError as error:
        raise build_decoding_error() from error


def _get_columns(batch: pa.RecordBatch) -> dict[str, pa.Array]:
    return dict(zip(batch.schema.names, batch.columns, strict=True))


def _mask_cells(
    cells: pa.Array, column_type: ColumnType | None, markers: Sequence[str]
) -> pa.Array:
    if cells.type == CATEGORY:
        text = mask_markers(cells.cast(pa.string()), markers)
        return text if column_type in ("number", "datetime") else text.dictionary_encode()
    return mask_markers(cells, markers) if markers and cells.type == pa.string() else cells


def _scan_batches(
    batches: Batches, scan_batch: Callable[[pa.RecordBatch], None], directory: Path
) -> Batches:
    """Scan all batches now, and return them again: from memory, and then from a spill file."""
    first_batch = next(batches, None)
    if first_batch is None:
        raise InputError("empty_table", "The table has no rows. Send one with some.")
    batches = chain([first_batch], batches)
    if pa.string() not in first_batch.schema.types:  # The schema determines everything.
        scan_batch(first_batch)
        return batches
    buffered, total_bytes, spilled_count = [], 0, 0
    spill_path = directory / "spilled"
    with spill_path.open("wb") as file:
        for batch in batches:
            scan_batch(batch)
            total_bytes += batch.nbytes
            if total_bytes < _MAX_BUFFERED_BYTES:
                buffered.append(batch)
            else:
                # One stream for each batch, since later JSON records may add columns.
                with pa.ipc.new_stream(file, batch.schema) as stream:
                    stream.write(batch)
                spilled_count += 1
    return chain(buffered, _read_spilled(spill_path, spilled_count))


def _read_spilled(spill_path: Path, batch_count: int) -> Batches:
    with pa.OSFile(str(spill_path)) as file:
        for _ in range(batch_count):
            yield from pa.ipc.open_stream(file)


def _plan_kept_columns(source: Source, scanner: TableScanner) -> Iterator[ColumnPlan]:
    """Text remains text unless it is all plain numbers, so that identifiers are unchanged."""
    for plan in scanner.plan_columns()[1]:
        column = scanner.columns[plan.name]
        is_number = plan.type == "number" and column.is_canonical
        if not _is_padding(source, scanner, plan.name):
            is_text = column.data_type == pa.string() and not is_number
            yield ColumnPlan(plan.name, "text", plan.notation) if is_text else plan


def _convert_batch(batch: pa.RecordBatch, plans: Sequence[ColumnPlan]) -> pa.RecordBatch:
    columns, nulls = _get_columns(batch), pa.nulls(len(batch), pa.string())
    arrays = [plan.extract_values(lambda name: columns.get(name, nulls)) for plan in plans]
    return pa.RecordBatch.from_arrays(arrays, [plan.name for plan in plans])


def _is_padding(source: Source, scanner: TableScanner, name: str) -> bool:
    """Return whether a column has neither a name nor any cell."""
    column = scanner.columns[name]
    is_empty = not column.non_null_count and column.data_type == pa.string()
    return is_empty and name in source.generated_names and name not in scanner.types
