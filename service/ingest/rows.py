"""Classify the cells of a file's first rows, from which its layout is inferred."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kan_engine.data.columns.dates import is_date
from kan_engine.data.columns.durations import is_duration
from kan_engine.data.columns.numbers import MISSING_MARKERS, is_number

type Cells = Sequence[str]
type CellType = Literal["blank", "marker", "value", "text"]

MAX_TYPED_COLUMNS = 128
"""Further columns do not affect the layout."""

_MAX_VALUE_LENGTH = 100
_HAS_DIGIT = re.compile(r"\d|(?i:^[+-]?inf)")
_SIMPLE_NUMBERS = re.compile(r"(?:-?+[0-9]++(?:[.,][0-9]++)?+(?:[eE][+-]?[0-9]++)?+\n)++")
# Not a spreadsheet error, a colour, a rank, or a name such as "# of runs".
_HASH_COMMENT = re.compile(r"#(?!N/A|[0-9a-fA-F]{6}$|[0-9]+$| ?of |[A-Z/0]+[!?]$|$)")
_COMMENT_MARK = re.compile(r"[#%;!@*']|//")


@dataclass(slots=True)
class Row:
    """A row's trimmed cells. Bit i of each mask describes the cell at index i."""

    cells: list[str]
    line: str | None = None
    """The unsplit text, for a row of a text file."""
    is_comment: bool = False
    value_mask: int = 0
    text_mask: int = 0
    marker_mask: int = 0

    @property
    def filled_mask(self) -> int:
        return self.value_mask | self.text_mask | self.marker_mask

    @property
    def filled_count(self) -> int:
        return len(self.cells) - self.cells.count("")

    @property
    def is_blank(self) -> bool:
        return not any(self.cells)

    def list_labels(self) -> list[tuple[int, str]]:
        """List the index and content of each text cell."""
        cells = enumerate(self.cells[: self.text_mask.bit_length()])
        return [(index, cell) for index, cell in cells if self.text_mask >> index & 1]

    @property
    def has_label(self) -> bool:
        """Whether the first cell is a setting's label, such as `Operator:`."""
        ends = [cell.endswith((":", "=")) for cell in self.cells if cell]
        return bool(ends) and ends[0] and not (len(ends) > 1 and all(ends))


def classify_cell(cell: str) -> CellType:
    """A value is a number, a date or a time; a marker stands for a missing one."""
    if cell.lower() in MISSING_MARKERS:
        return "marker" if cell else "blank"
    if len(cell) >= _MAX_VALUE_LENGTH or not _HAS_DIGIT.search(cell):
        return "text"
    return "value" if is_number(cell) or is_date(cell) or is_duration(cell) else "text"


def classify_row(raw_cells: Cells, line: str | None = None) -> Row:
    row = Row(list(map(str.strip, raw_cells)), line)
    cells = row.cells[:MAX_TYPED_COLUMNS]
    text = "\n".join(cells) + "\n"
    if _SIMPLE_NUMBERS.fullmatch(text) and text.count("\n") == len(cells):
        row.value_mask = (1 << len(cells)) - 1
        return row
    for index, cell in enumerate(cells):
        match classify_cell(cell):
            case "value":
                row.value_mask |= 1 << index
            case "text":
                row.text_mask |= 1 << index
            case "marker":
                row.marker_mask |= 1 << index
    row.is_comment = bool(cells and _HASH_COMMENT.match(cells[0]))
    return row


def mark_comments(rows: Sequence[Row], is_space_separated: bool) -> None:
    """Flag the comments that only their context shows: `% fat` alone is a column name.

    Those are the lines at the top of a file that start with the same punctuation as another.
    """
    marked_rows: list[tuple[Row, str]] = []
    for row in rows:
        if is_space_separated and row.cells[:1] in (["#"], ["%"]):
            row.is_comment = True
    for row in (row for row in rows if not row.is_blank):
        if not (match := _COMMENT_MARK.match(row.cells[0])):
            break
        marked_rows.append((row, match[0]))
    else:
        return
    # Labels may start with punctuation too, such as @name, but then no space follows it.
    shape = len(row.cells), row.value_mask >> 1
    labelled_rows = (each for each, mark in marked_rows if not each.cells[0].startswith(f"{mark} "))
    if shape[1] and any((len(each.cells), each.value_mask >> 1) == shape for each in labelled_rows):
        return
    marks = [mark for _, mark in marked_rows]
    repeated_marks = {mark for mark in set(marks) if marks.count(mark) > 1}
    for row, mark in marked_rows:
        row.is_comment |= mark in repeated_marks


def get_filled_width(cells: Cells) -> int:
    """Return the number of cells, excluding trailing blank ones."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def format_cells(cells: Cells) -> str:
    """Quote a row for a notice."""
    return f"{', '.join(cell for cell in cells if cell)!r:.100}"
