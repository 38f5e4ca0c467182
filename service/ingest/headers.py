"""Find the header of a block: the nearest row above it whose names fit its columns."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from service.ingest.blocks import Block
from service.ingest.names import are_numeric_names, are_units, extract_names, is_rule
from service.ingest.rows import Row

_MAX_HEADER_ROWS = 4
_MAX_INTERRUPTION_ROWS = 3


class Header(NamedTuple):
    row_index: int
    names: list[str] | None
    """None if the table has no header. `row_index` is then that of its first row of data."""


class HeaderSearch:
    """Searches upward from `block`, past any rows that may be data with gaps or stray cells."""

    def __init__(self, rows: Sequence[Row], block: Block, is_space_separated: bool) -> None:
        self._rows, self._block = rows, block
        self._is_space_separated = is_space_separated

    def find_header(self) -> Header:
        header, data_start = self._search_upward(self._find_first_data_row())
        if not header and self._block.start - data_start <= _MAX_INTERRUPTION_ROWS:
            # What looked like data may be a few lines of numeric settings above the header.
            header = self._search_upward(self._block.start)[0]
        if header:
            # The table may consist of segments that each repeat the header.
            cells = self._rows[header.row_index].cells
            first_index = next(i for i, row in enumerate(self._rows) if row.cells == cells)
            return Header(first_index, header.names)
        return self._find_commented_header(data_start) or self._find_numeric_header(data_start)

    def extract_names(self, index: int) -> list[str] | None:
        return extract_names(self._rows[index], self._block, self._is_space_separated)

    def count_units_rows(self, header_index: int) -> int:
        """Count the rows between the header and the data: units, descriptions and rules."""
        count = 0
        for offset, row in enumerate(self._rows[header_index + 1 :][:_MAX_HEADER_ROWS], 1):
            if row.is_blank or (row.is_comment and not self._rows[header_index].is_comment):
                continue
            if not row.is_comment and not self._is_annotation(row):
                break
            count = offset
        return count

    def _find_first_data_row(self) -> int:
        """Return the index of the first row of the block's width that is certainly data.

        Stray cells split a table into several blocks, and can make a row of it look like a header.
        A setting starts with a label of its own, whereas data starts with a value, repeats the
        labels of other rows, or has all the types of the block.
        """
        block, rows = self._block, self._rows
        indices = [
            index
            for index in range(block.start - 1, -1, -1)
            if not rows[index].is_blank and not rows[index].is_comment
        ]
        indices = list(takewhile(lambda i: len(rows[i].cells) == block.cell_count, indices))
        if len(indices) < 2:
            return block.start
        rows_below = [row for row in rows[block.start :] if len(row.cells) == block.cell_count]
        labels = Counter(label for row in rows_below for label in row.list_labels())
        is_irregular = any(map(block.count_conflicts, rows_below))
        wide_indices = [i for i in indices if 2 * rows[i].filled_count > block.column_count]
        first_index = block.start
        for index in indices:
            row = rows[index]
            could_be_header = not block.count_values(row) and block.count_conflicts(row)
            is_repeated = any(labels[label] for label in row.list_labels())
            is_set_apart = not index or rows[index - 1].is_blank or index in wide_indices[-1:]
            is_complete = row.text_mask.bit_count() >= block.column_count
            if could_be_header and is_set_apart:
                if index in wide_indices[-1:] or (
                    is_complete and not (is_repeated or is_irregular)
                ):
                    break
                continue
            starts_with_value = row.value_mask & 1 and row.filled_count >= min(2, len(row.cells))
            starts_with_value = starts_with_value or not (row.cells[0] or row.text_mask)
            is_typical = row.value_mask == block.value_mask and row.filled_mask == block.filled_mask
            is_typical &= block.column_count > 2 or not block.starts_with_value
            if (starts_with_value or is_repeated or is_typical) and not row.has_label:
                first_index = index
                labels.update(row.list_labels())
        return first_index

    def _search_upward(self, start: int) -> tuple[Header | None, int]:
        """Return the uncommented header above `start`, and the index of the first row of data."""
        block, data_start = self._block, start
        label_count, interruption_count, passed_blank = 0, 0, False
        for index in range(start - 1, -1, -1):
            row = self._rows[index]
            passed_blank |= row.is_blank
            if row.is_blank or row.is_comment or is_rule(row.cells):
                continue
            is_exact = block.is_data(row) and not block.count_conflicts(row)
            if is_exact or (block.is_data(row) and not interruption_count and not passed_blank):
                data_start, label_count, interruption_count, passed_blank = index, 0, 0, False
            elif names := self.extract_names(index):
                if self._is_last_setting(index, passed_blank or bool(interruption_count)):
                    break
                return self._select_among_adjacent(Header(index, names)), data_start
            elif block.count_values(row) and block.count_conflicts(row):
                # Several rows with a label before their values are settings.
                label_count += bool(row.text_mask & block.value_mask & 1)
                if label_count > 1 or passed_blank or interruption_count or row.has_label:
                    break
            elif block.count_conflicts(row) and not are_units(row.cells):
                interruption_count += 1
                if interruption_count > _MAX_INTERRUPTION_ROWS:
                    break
        return None, data_start

    def _is_last_setting(self, index: int, is_detached: bool) -> bool:
        """Return whether a row such as `Operator,Ann` ends a list of settings above two columns."""
        if not is_detached or not index or self._block.column_count != 2:
            return False
        above = self._rows[index - 1]
        return not above.is_comment and above.filled_count == self._rows[index].filled_count

    def _select_among_adjacent(self, header: Header) -> Header:
        """Move up from `header` while it holds the units or descriptions of the row above."""
        candidates = [header]
        # Line ends that were converted twice leave a blank line after every row.
        odd_rows = self._rows[1::2]
        step = 2 if len(odd_rows) > 2 and all(row.is_blank for row in odd_rows) else 1
        for index in range(header.row_index - step, -1, -step):
            is_same_kind = self._rows[index].is_comment == self._rows[header.row_index].is_comment
            if not is_same_kind or not (names := self.extract_names(index)):
                break
            candidates.append(Header(index, names))
        # Rows of text where the block has values: a column of labels that ends in numbers.
        is_text_table = len(candidates) > _MAX_HEADER_ROWS and self._block.column_count > 2
        is_text_table |= self._block.value_mask.bit_count() == 1 and (
            not self._block.starts_with_value
            or len(candidates) == 2
            or len(candidates) > len(self._block.rows)
        )
        is_text_table &= not self._rows[header.row_index].is_comment
        has_units = False
        for upper in candidates[1:]:
            lower_names, upper_names = map(self._block.select_cells, (header.names, upper.names))
            gain = _count_distinct(upper_names) - _count_distinct(lower_names)
            is_description = gain == 0 and len(lower_names) > 2 and has_units
            has_units = are_units(lower_names)
            is_units = has_units and (gain >= 0 or not upper_names[0])
            is_repetitive = gain > 0 and _count_distinct(lower_names) < self._block.column_count
            if not (is_units or is_repetitive or is_description or (is_text_table and gain >= 0)):
                break
            header = upper
        return header

    def _find_commented_header(self, data_start: int) -> Header | None:
        """Only the last comment can name the columns, as in the files that NumPy writes."""
        for index in range(data_start - 1, -1, -1):
            row = self._rows[index]
            if row.is_blank or is_rule(row.cells):
                continue
            names = self.extract_names(index) if row.is_comment else None
            return self._select_among_adjacent(Header(index, names)) if names else None
        return None

    def _find_numeric_header(self, data_start: int) -> Header:
        for index in (data_start - 1, data_start):
            row = self._rows[max(index, 0)]
            is_candidate = index >= 0 and not row.is_comment
            if index < data_start:  # As wide as the data, and not the last of several settings.
                is_candidate &= row.filled_count == self._block.column_count
                is_candidate &= index < 1 or self._rows[index - 1].filled_count < row.filled_count
            if is_candidate and are_numeric_names(self._rows, index, self._block):
                return Header(index, row.cells)
        return Header(data_start, None)

    def _is_annotation(self, row: Row) -> bool:
        """A row that one stray cell could explain is data, so that the cell is reported."""
        block = self._block
        cells = [cell for i, cell in enumerate(row.cells) if block.value_mask >> i & 1]
        # A dimensionless unit is written as 1.
        if block.count_values(row) > cells.count("1"):
            return self._is_space_separated and are_units(row.cells) and not block.is_data(row)
        conflict_count = block.count_conflicts(row)
        if is_rule(row.cells) or not conflict_count:
            return is_rule(row.cells)
        is_narrow = len(row.cells) == 1 and block.cell_count > 2
        return conflict_count > 1 or is_narrow or are_units(cells)


def _count_distinct(names: Sequence[str]) -> int:
    return len(set(names) - {""})
