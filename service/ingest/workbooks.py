"""Read one sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from functools import cached_property, partial
from itertools import batched, chain, islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from kan_engine.spec.base import InputError
from service.ingest.cleaning import clean_batches
from service.ingest.formats import translate_errors
from service.ingest.layout import (
    PLAIN_SAMPLE_ROW_COUNT,
    SAMPLE_ROW_COUNT,
    TablePosition,
    build_layout,
    locate_table,
)
from service.ingest.limits import check_column_count, compute_batch_size
from service.ingest.rows import Row, classify_row
from service.ingest.source import Batches, Source, build_text_batch, normalize_text
from service.ingest.xlsx_checks import check_shared_strings, list_formula_notices

_BATCH_CELLS = 200_000
_MAX_LISTED_SHEETS = 50
_SERIAL_ZERO = datetime(1899, 12, 31)
_FIRST_DAY_AFTER_LEAP_BUG = datetime(1900, 3, 1)
"""Excel's serial numbers count a 29 February 1900."""


def read_workbook(source: Source) -> Batches:
    check_shared_strings(source)
    with translate_errors("Excel", CalamineError), source.path.open("rb") as file:
        sheet = _select_sheet(source, CalamineWorkbook.from_filelike(file))
    check_column_count(sheet.width)
    rows = _CellFormatter(sheet, source.options.decimal or ".").format_rows()
    rows = islice(rows, source.options.skip_rows, None)
    head = list(islice(rows, SAMPLE_ROW_COUNT))
    sample, position = _locate_in_rows(source, head)
    layout = build_layout(source, sample, position)
    rows = islice(chain(head, rows), position.data_start, None)
    batch_size, has_blanks = compute_batch_size(sheet.width, _BATCH_CELLS), False
    batches = (build_text_batch(p, layout.names) for p in batched(rows, batch_size, strict=False))
    for batch in clean_batches(source, batches, layout.excluded_names):
        has_blanks = has_blanks or any(cells.null_count for cells in batch.columns)
        yield batch
    if has_blanks:
        source.notices += list_formula_notices(source, sheet.name)


def _locate_in_rows(source: Source, rows: list[list[str]]) -> tuple[list[Row], TablePosition]:
    sample = list(map(classify_row, rows[:PLAIN_SAMPLE_ROW_COUNT]))
    if sample and not sample[0].is_blank:
        position = locate_table(source, sample)
        if position.is_plain_table(sample):
            return sample, position
    sample += map(classify_row, rows[PLAIN_SAMPLE_ROW_COUNT:])
    return sample, locate_table(source, sample)


def _select_sheet(source: Source, workbook: CalamineWorkbook) -> CalamineSheet:
    names, requested = workbook.sheet_names, source.options.sheet
    listing = ", ".join(map(repr, names[:_MAX_LISTED_SHEETS]))
    load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if requested is None:
        metadata = workbook.sheets_metadata
        visible_names = [s.name for s in metadata if s.visible == SheetVisibleEnum.Visible]
        sheet = _find_data_sheet(map(load_sheet, visible_names or names))
        if sheet is None:
            raise InputError("empty_table", f"No sheet holds a table. The sheets: {listing}.")
        if len(names) > 1:
            source.notices.append(f"Read sheet {sheet.name!r}. Give sheet= for one of {listing}.")
    else:
        choices = {str(number): name for number, name in enumerate(names, 1)}
        choices |= {name: name for name in names}
        if requested not in choices:
            raise InputError(
                "unknown_sheet", f"No sheet is named {requested!r}. The sheets: {listing}."
            )
        sheet = load_sheet(choices[requested])
    source.read_as |= {"sheet": sheet.name, "sheets": names}
    return sheet


def _find_data_sheet(sheets: Iterator[CalamineSheet]) -> CalamineSheet | None:
    """Return the first sheet with a numeric column, to skip a cover; else the first with rows."""
    fallback = None
    for sheet in (sheet for sheet in sheets if sheet.height > 1):
        fallback = fallback or sheet
        columns = zip(*islice(sheet.iter_rows(), SAMPLE_ROW_COUNT), strict=True)
        if any(sum(type(cell) in (int, float) for cell in cells) > 1 for cells in columns):
            return sheet
    return fallback


class _CellFormatter:
    """Formats cells as text that parses to the same value, so that one parser types them all."""

    def __init__(self, sheet: CalamineSheet, decimal: str) -> None:
        self._sheet, self._decimal = sheet, decimal

    def format_rows(self) -> Iterator[list[str]]:
        for row in self._sheet.iter_rows() if self._sheet.height else ():
            yield [
                repr(cell).removesuffix(".0")
                if type(cell) is float and self._decimal == "."
                else self._format_cell(cell, index)
                for index, cell in enumerate(row)
            ]

    @cached_property
    def _time_column_indices(self) -> set[int]:
        rows = self._sheet.iter_rows()
        return {index for row in rows for index, cell in enumerate(row) if type(cell) is time}

    def _format_cell(self, cell: object, column_index: int) -> str:
        match cell:
            case str():
                return normalize_text(cell.replace("\0", ""))
            case float():
                return repr(cell).removesuffix(".0").replace(".", self._decimal)
            case bool():
                return str(cell).lower()
            case timedelta():
                return self._format_cell(cell.total_seconds(), column_index)
            # A time of 24 hours or more in the format h:mm:ss arrives as a date in 1900.
            case date() if cell.year <= 1900 and column_index in self._time_column_indices:
                moment = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
                leap_day = timedelta(days=moment >= _FIRST_DAY_AFTER_LEAP_BUG)
                return str(moment - _SERIAL_ZERO + leap_day)
        return str(cell)
