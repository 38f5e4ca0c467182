"""Locate the table among a file's first rows.

The data is the longest block of rows with the same types, and its names are in the nearest row
above it that fits. Titles and settings above or beside the data are skipped with a notice.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from kan_engine.spec.base import InputError
from service.ingest.blocks import Block, find_blocks
from service.ingest.headers import Header, HeaderSearch
from service.ingest.names import find_indexed_names, is_rule
from service.ingest.rows import Row, classify_cell, format_cells, get_filled_width
from service.ingest.source import Source, normalize_text

SAMPLE_ROW_COUNT = 300
"""The number of rows that are searched, after those that `skip_rows` skips."""

PLAIN_SAMPLE_ROW_COUNT = 32
"""The number of rows that suffices if they are a plain table."""

_MIN_BLOCK_ROWS = 3
_MIN_UNFINISHED_BLOCK_ROWS = 10
_MAX_CANDIDATE_BLOCKS = 8
_REMARK_NAME = re.compile(r"(?i)(comment|note|remark|annotation)s?|0?")


@dataclass
class TablePosition:
    """Where the table is among the sampled rows."""

    block: Block | None
    """None if no row contains a value."""
    header: Header
    units_row_count: int = 0

    @property
    def data_start(self) -> int:
        return self.header.row_index + (self.header.names is not None) + self.units_row_count

    def is_plain_table(self, rows: Sequence[Row]) -> bool:
        """Return whether `rows` are a complete header and then one block, with nothing else."""
        block, names = self.block, self.header.names
        if block is None or self.is_settings or self.header.row_index or names != rows[0].cells:
            return False
        is_rectangular = all(len(row.cells) == len(names) for row in rows)
        return is_rectangular and all(names) and len(block.rows) == len(rows) - self.data_start

    @property
    def is_settings(self) -> bool:
        """Whether the block has the shape of a list of labelled settings."""
        if self.block is None or self.block.starts_with_value:
            return False
        name_count = sum(map(bool, self.block.select_cells(self.header.names)))
        return self.block.column_count <= 2 or 2 * name_count <= self.block.column_count


@dataclass(frozen=True)
class Layout:
    names: list[str]
    data_start: int
    """The index of the first row of data in the file."""
    min_cell_count: int
    """A row may omit the cells beyond this number."""
    excluded_names: list[str]
    """The columns that hold settings."""


def locate_table(
    source: Source, rows: Sequence[Row], is_space_separated: bool = False
) -> TablePosition:
    """Find the table in `rows`, which start after `skip_rows`, and apply the other options."""
    options = source.options
    first_index = next((index for index, row in enumerate(rows) if not row.is_blank), None)
    if first_index is None:
        raise InputError("empty_table", "The file holds no table. Send one with some rows.")
    blocks = find_blocks(rows)
    if options.skip_rows is not None:
        blocks = [block for block in blocks if len(block.rows) >= _MIN_BLOCK_ROWS][:1] or blocks
    position = _select_block(rows, blocks, is_space_separated) or _locate_text_table(rows)
    block, header = position.block, position.header
    search = block and HeaderSearch(rows, block, is_space_separated)
    index, has_header = header.row_index, header.names is not None
    if options.skip_rows is not None and index != first_index:
        index, has_header = first_index, not (block and block.is_data(rows[first_index]))
    has_header = has_header if options.header is None else options.header
    if not has_header:
        header = Header(index, None)
    elif index != header.row_index or header.names is None:
        header = Header(index, (search and search.extract_names(index)) or rows[index].cells)
    units_row_count = options.units_rows
    if units_row_count is None:
        units_row_count = search.count_units_rows(index) if search and has_header else 0
    return TablePosition(block, header, units_row_count)


def _select_block(
    rows: Sequence[Row], blocks: list[Block], is_space_separated: bool
) -> TablePosition | None:
    """Return the longest block, unless it is a list of settings that a table follows."""
    is_truncated = len(rows) >= SAMPLE_ROW_COUNT

    def rank_block(block: Block) -> tuple[bool, int, int]:
        is_unfinished = is_truncated and any(block.rows[-1] is row for row in rows[-2:])
        is_unfinished &= len(block.rows) >= _MIN_UNFINISHED_BLOCK_ROWS
        return is_unfinished, len(block.rows), block.value_mask.bit_count()

    def locate_block(block: Block) -> TablePosition:
        return TablePosition(block, HeaderSearch(rows, block, is_space_separated).find_header())

    if not blocks:
        return None
    longest, *others = sorted(blocks, key=rank_block, reverse=True)[:_MAX_CANDIDATE_BLOCKS]
    position = locate_block(longest)
    if position.is_settings:
        later_blocks = (block for block in others if block.start > longest.start)
        for candidate in map(locate_block, later_blocks):
            is_named = candidate.header.names and candidate.header.row_index > longest.start
            is_long = candidate.block and len(candidate.block.rows) >= _MIN_BLOCK_ROWS
            if is_named and not candidate.is_settings and (is_long or not position.header.names):
                return candidate
    return position


def _locate_text_table(rows: Sequence[Row]) -> TablePosition:
    """Without values to tell names from data, the first row that is mostly filled is the header."""
    indices = [index for index, row in enumerate(rows) if not row.is_blank]
    width = max(rows[index].filled_count for index in indices[len(indices) // 2 :])
    wide_indices = [index for index in indices if 2 * rows[index].filled_count > width]
    index = next((i for i in wide_indices if not rows[i].is_comment), wide_indices[0])
    return TablePosition(None, Header(index, rows[index].cells))


def build_layout(
    source: Source, rows: Sequence[Row], position: TablePosition, preamble_lines: Sequence[str] = ()
) -> Layout:
    """Name the columns, and record the choices and notices in `source`.

    `preamble_lines` are all lines above the data of a text file, including skipped ones.
    """
    block, (index, given_names) = position.block, position.header
    data_rows = [row for row in rows[position.data_start :] if not row.is_blank]
    width = max(len(row.cells) for row in block.rows) if block else len(rows[index].cells)
    indexed_names = None if given_names else find_indexed_names(preamble_lines, width)
    cells = given_names or indexed_names or [""] * width
    cells = [normalize_text(" ".join(cell.split())) for cell in cells]
    units_rows = rows[index + 1 : position.data_start] if given_names else []
    settings = dict(_find_side_settings(cells, units_rows, data_rows))
    cells = ["" if column in settings else cell for column, cell in enumerate(cells)]
    skipped_count = source.options.skip_rows or 0
    source.read_as |= {
        "skip_rows": skipped_count + index,
        "header": given_names is not None,
        "units_rows": position.units_row_count,
    }
    if preamble := [row for row in rows[:index] if not row.is_blank]:
        source.notices.append(
            f"Skipped {index} row(s) above the table, the last being "
            f"{format_cells(preamble[-1].cells)}."
        )
    annotations = [cell for row in units_rows if not is_rule(row.cells) for cell in row.cells]
    if any(annotations) and source.options.units_rows is None:
        source.notices.append(
            f"Skipped the units or notes {format_cells(annotations)} below the names."
        )
    if settings:
        source.notices.append(
            f"Skipped {len(settings)} column(s) of settings beside the table, starting with "
            f"{format_cells(list(settings.values()))}."
        )
    if source.options.header is None and not given_names and not indexed_names:
        source.notices.append("No row of names fits the data, so the columns are numbered.")
    names = source.name_columns(cells)
    min_cell_count = _count_required_cells(cells, block) if given_names else len(names)
    excluded_names = [names[column] for column in settings]
    return Layout(names, skipped_count + position.data_start, min_cell_count, excluded_names)


def _count_required_cells(names: Sequence[str], block: Block | None) -> int:
    """Trailing columns are optional if they are unnamed, or hold occasional remarks."""
    count = len(names)
    while count > 1 and not names[count - 1]:
        count -= 1
    while block and count > block.value_mask.bit_length():
        is_usually_absent = count > block.cell_count
        has_text = any(row.text_mask >> (count - 1) & 1 for row in block.rows)
        if not (_REMARK_NAME.fullmatch(names[count - 1]) or (is_usually_absent and has_text)):
            break
        count -= 1
    return count


def _find_side_settings(
    names: Sequence[str], units_rows: Sequence[Row], data_rows: Sequence[Row]
) -> Iterator[tuple[int, str]]:
    """Yield the index and first cell of each column of settings beside the data.

    Such columns are empty in the lower half of the rows. They hold either labels and their
    values, or a name with its value directly below it.
    """
    lower_rows = data_rows[len(data_rows) // 2 :]

    def is_sparse(index: int) -> bool:
        return not any(row.cells[index] for row in lower_rows if index < len(row.cells))

    def get_cells(rows: Sequence[Row], index: int) -> list[str]:
        return [row.cells[index] for row in rows if index < len(row.cells) and row.cells[index]]

    for are_sparse, group in groupby(range(len(names)), is_sparse):
        if not are_sparse or not lower_rows:
            continue
        columns = {index: get_cells(data_rows, index) for index in group}
        filled = {index: cells for index, cells in columns.items() if cells}
        has_gap = any(not names[index] for index in columns.keys() - filled.keys())
        if _are_labelled_values([names[index] for index in filled], [*filled.values()], has_gap):
            yield from ((index, names[index] or cells[0]) for index, cells in filled.items())
        for index in sorted(columns.keys() - filled.keys()):
            for cell in get_cells(units_rows, index)[:1]:
                if classify_cell(cell) == "value":
                    yield index, f"{names[index]} = {cell}"


def _are_labelled_values(names: list[str], columns: list[list[str]], has_gap: bool) -> bool:
    if len(columns) < 2 or any(classify_cell(cell) != "text" for cell in columns[0]):
        return False
    is_mixed = {"value", "text"} <= set(map(classify_cell, columns[1]))
    return not get_filled_width(names) or (
        has_gap and (is_mixed or classify_cell(names[1]) != "text")
    )
