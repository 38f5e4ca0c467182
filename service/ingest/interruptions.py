"""Handle lines of text that interrupt a table: segment headers, other tables and trailers."""

from collections.abc import Iterable, Iterator, Sequence

from service.ingest.blocks import Block
from service.ingest.layout import TablePosition
from service.ingest.names import are_units, is_rule
from service.ingest.rows import Cells, Row, classify_row, format_cells

type NumberedRow = tuple[int, Cells]
"""A row's line number, from 1, and its cells."""

_MAX_PENDING_ROWS = 10_000
_MAX_UNNAMED_NUMERIC_ROWS = 50
_MAX_LISTED_TABLES = 5
_DIGITS = frozenset("0123456789")


class InterruptionFilter:
    """Holds back the rows that follow a line of text, until what follows shows what they are.

    - If the table's header recurs, they were the preamble of a new segment, and are dropped.
    - If another header with data below it occurs, that table is dropped.
    - If the file ends, they were a trailer, and are dropped.
    - If data resumes, they are released, to be reported as stray cells or ragged rows.
    """

    def __init__(
        self, sample: Sequence[Row], position: TablePosition, is_space_separated: bool
    ) -> None:
        self._block, self._is_space_separated = position.block, is_space_separated
        header_rows = sample[position.header.row_index : position.data_start]
        self._header_cells = [row.cells for row in header_rows if position.header.names]
        self._pending: list[NumberedRow] = []
        self._pending_count = 0
        self._numeric_row_count = 0
        self._header_candidate: tuple[int, Row] | None = None
        self._is_in_other_table = False
        self._is_after_header = False
        self._segment_count = 1
        self._other_tables: list[NumberedRow] = []
        self._trailer_notices: list[str] = []
        self.trailer_row_count = 0
        self.last_blank_line = -1
        """Set by the caller, which does not pass blank lines."""

    @property
    def is_interrupted(self) -> bool:
        return bool(self._pending) or self._is_after_header

    def filter_rows(self, rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
        """Yield the rows of the table."""
        if (block := self._block) is None:
            yield from rows
            return
        index, cell_count = block.value_mask.bit_length() - 1, block.cell_count
        first_index = (block.value_mask & -block.value_mask).bit_length() - 1
        for numbered_row in rows:
            cells = numbered_row[1]
            if (
                len(cells) == cell_count
                and not (self._pending or self._is_after_header)
                and (cells[index][-1:] in _DIGITS or cells[first_index][-1:] in _DIGITS)
            ):
                yield numbered_row
            else:
                yield from self._filter_row(numbered_row)

    def _filter_row(self, numbered_row: NumberedRow) -> list[NumberedRow]:
        assert self._block
        block, row = self._block, classify_row(numbered_row[1])
        if self._header_cells and row.cells == self._header_cells[0]:
            self._reset()
            self._segment_count, self._is_after_header = self._segment_count + 1, True
            return []
        if self._is_after_header and row.cells in self._header_cells:
            return []
        self._is_after_header = False
        if not self._pending and not _starts_interruption(block, row):
            return [numbered_row]
        if self._pending and not self._is_in_other_table:
            self._detect_other_table(block, row)
            is_too_long = self._numeric_row_count > _MAX_UNNAMED_NUMERIC_ROWS
            is_too_long |= len(self._pending) >= _MAX_PENDING_ROWS
            if not self._is_in_other_table and (is_too_long or _resumes_table(block, row)):
                released = [*self._pending, numbered_row]
                self._reset()
                return released
        self._hold_row(numbered_row, row)
        return []

    def _hold_row(self, numbered_row: NumberedRow, row: Row) -> None:
        self._numeric_row_count = self._numeric_row_count + 1 if _is_numeric(row) else 0
        if row.text_mask.bit_count() > 1 and not row.value_mask:
            if not (self._header_candidate and are_units(row.cells)):
                # A table's header is set apart from the table above, by text or a blank line.
                is_set_apart = bool(self._pending) or self.last_blank_line == numbered_row[0] - 1
                self._header_candidate = (numbered_row[0], row) if is_set_apart else None
        elif not is_rule(row.cells):
            self._header_candidate = None
        self._pending_count += 1
        if not self._is_in_other_table:
            self._pending.append(numbered_row)

    def _detect_other_table(self, block: Block, row: Row) -> None:
        """Start skipping if `row` is the first row of data below a different header."""
        if self._header_candidate is None:
            return
        line_number, header = self._header_candidate
        is_setting = block.starts_with_value and row.text_mask & 1
        if _is_numeric(row) and row.filled_count == header.filled_count and not is_setting:
            self._is_in_other_table = True
            self._other_tables.append((line_number, header.cells))

    def _reset(self) -> None:
        self._pending, self._pending_count, self._numeric_row_count = [], 0, 0
        self._header_candidate, self._is_in_other_table = None, False

    def finish(self) -> list[NumberedRow]:
        """Return the rows at the end of the file that may still belong to the table."""
        pending, block = self._pending, self._block
        if not pending or not block:
            return []
        could_be_data = len(pending[0][1]) == block.cell_count or not block.starts_with_value
        if self._pending_count == 1 and could_be_data:
            return pending
        self.trailer_row_count = self._pending_count
        line_number, cells = pending[0]
        self._trailer_notices = [
            f"Skipped {self._pending_count:,} row(s) below the data, from line {line_number:,}: "
            f"{format_cells(cells)}."
        ]
        return []

    def list_notices(self) -> list[str]:
        notices = [
            f"Skipped another table, {format_cells(names)}. To read that one, give "
            f"skip_rows={line_number - 1}."
            for line_number, names in self._other_tables[:_MAX_LISTED_TABLES]
        ]
        if self._segment_count > 1:
            notices.append(f"Joined {self._segment_count:,} segments that have the same header.")
        return notices + self._trailer_notices


def _starts_interruption(block: Block, row: Row) -> bool:
    """Text of the table's width is a stray row or a total, unless it could be a header."""
    is_text = block.count_conflicts(row) > block.count_values(row)
    if len(row.cells) == block.cell_count:
        return is_text and row.text_mask.bit_count() == len(set(row.cells)) > 1
    is_labelled = block.count_conflicts(row) and row.text_mask & 1
    is_remark = row.text_mask and (len(row.cells) == 1 or _has_margin_text(block, row))
    return is_text or bool(is_labelled or is_remark)


def _resumes_table(block: Block, row: Row) -> bool:
    is_exact = block.is_data(row) and not block.count_conflicts(row)
    is_setting = row.has_label or _has_margin_text(block, row)
    return is_exact and len(row.cells) >= block.width and not is_setting


def _has_margin_text(block: Block, row: Row) -> bool:
    """Return whether `row` has text to the left of the block's first non-empty column."""
    return bool(row.text_mask & (block.first_column_mask - 1))


def _is_numeric(row: Row) -> bool:
    return row.value_mask.bit_count() > row.text_mask.bit_count()
