"""Find blocks: runs of consecutive rows whose cells have the same types."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from service.ingest.rows import MAX_TYPED_COLUMNS, Cells, Row, get_filled_width

_REFERENCE_ROW_COUNT = 12


@dataclass
class Block:
    """A candidate for the data. Its properties describe its last rows, furthest from any header."""

    start: int
    """The index of its first row."""
    rows: list[Row] = field(default_factory=list)
    """Without the blank rows and comments among them."""

    @cached_property
    def _reference_rows(self) -> list[Row]:
        return self.rows[len(self.rows) // 2 :][-_REFERENCE_ROW_COUNT:]

    @cached_property
    def value_mask(self) -> int:
        """The columns that hold numbers, dates or times."""
        mask = 0
        for row in self._reference_rows:
            mask |= row.value_mask
        return mask

    @cached_property
    def filled_mask(self) -> int:
        mask = 0
        for row in self._reference_rows:
            mask |= row.filled_mask
        return mask

    @cached_property
    def cell_count(self) -> int:
        """The most common number of cells in a row."""
        return Counter(len(row.cells) for row in self._reference_rows).most_common(1)[0][0]

    @cached_property
    def width(self) -> int:
        """The most common number of cells in a row, excluding trailing blank ones."""
        widths = Counter(get_filled_width(row.cells) for row in self._reference_rows)
        return widths.most_common(1)[0][0]

    @property
    def column_count(self) -> int:
        """The number of non-empty columns."""
        return self.filled_mask.bit_count() + max(self.width - MAX_TYPED_COLUMNS, 0)

    @property
    def first_column_mask(self) -> int:
        """The first non-empty column."""
        return self.filled_mask & -self.filled_mask

    @property
    def starts_with_value(self) -> bool:
        """False if the first non-empty column holds labels, as in a list of settings."""
        return bool(self.value_mask & self.first_column_mask)

    def select_cells(self, cells: Cells | None) -> list[str]:
        """Return the cells that are in the block's non-empty columns."""
        return [cell for index, cell in enumerate(cells or ()) if self.filled_mask >> index & 1]

    def count_values(self, row: Row) -> int:
        """Count the values that `row` has in the block's value columns."""
        return (row.value_mask & self.value_mask).bit_count()

    def count_conflicts(self, row: Row) -> int:
        """Count the text cells that `row` has in the block's value columns."""
        return (row.text_mask & self.value_mask).bit_count()

    def has_same_width(self, row: Row) -> bool:
        is_same_extent = row.value_mask.bit_length() == self.value_mask.bit_length()
        return len(row.cells) == self.cell_count or is_same_extent

    def is_data(self, row: Row) -> bool:
        """Return whether `row` could belong to the block, allowing for stray and missing cells."""
        support = ((row.value_mask | row.marker_mask) & self.value_mask).bit_count()
        is_typed = not row.is_comment and support > self.count_conflicts(row)
        return is_typed and self.has_same_width(row)


def find_blocks(rows: Sequence[Row]) -> list[Block]:
    """Split the rows that contain values into blocks, in file order."""
    blocks: list[Block] = []
    previous: Row | None = None
    for index, row in enumerate(rows):
        if row.is_comment or not row.filled_mask:
            continue
        if previous is None or not _have_same_types(previous, row):
            previous = None
            if not row.value_mask:
                continue
            blocks.append(Block(index))
        if row.value_mask:
            blocks[-1].rows.append(row)
            previous = row
    return blocks


def _have_same_types(first: Row, second: Row) -> bool:
    if first.value_mask & second.text_mask or first.text_mask & second.value_mask:
        return False
    # A last column of remarks may be absent from some rows.
    tolerance = (first.value_mask & second.value_mask).bit_count() > 2
    is_same_width = abs(len(first.cells) - len(second.cells)) <= tolerance
    return is_same_width or first.value_mask == second.value_mask
