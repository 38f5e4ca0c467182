"""The profile of a table: column statistics that suffice to validate a run at submission."""

import difflib
from typing import Any, Literal

from pydantic import Field

from kan_engine.spec.base import InputError, Spec

ColumnType = Literal["number", "category", "datetime", "text"]
DecimalMark = Literal[".", ","]
DateOrder = Literal["day_first", "month_first"]
ClockFormat = Literal["h:mm", "mm:ss"]
MAX_CATEGORIES = 1_000


def _omit_if_null() -> Any:
    return Field(default=None, exclude_if=lambda value: value is None)


class Cell(Spec):
    """A cell of a column. Rows are numbered from 1, excluding the header."""

    row: int
    value: str


class CellFormat(Spec):
    """How a column's values were written as text. Inputs to a model are parsed the same way."""

    decimal: DecimalMark | None = _omit_if_null()
    """Absent if the cells did not determine it."""
    thousands: DecimalMark | None = _omit_if_null()
    """The thousands separator, if a cell such as `1.234` used one."""
    symbol: str | None = _omit_if_null()
    """A currency or percent sign. Percentages are stored as fractions."""
    clock: ClockFormat | None = _omit_if_null()
    """Present if the cells were times, stored as seconds. It gives the meaning of `12:30`."""
    dates: DateOrder | None = _omit_if_null()
    time_column: str | None = _omit_if_null()
    """The column whose time of day was added to this column's dates."""
    missing: tuple[str, ...] | None = _omit_if_null()
    """Non-standard markers of a missing value, such as `-999`."""


class Column(Spec):
    """A column's type and contents, in the user's units."""

    name: str
    type: ColumnType
    missing: int = 0
    """Blank, NaN and infinite cells."""
    distinct: int | None = None
    """Null above 1,000."""
    minimum: float | None = None
    """For a datetime, seconds since 1970 in UTC."""
    maximum: float | None = None
    categories: tuple[str, ...] | None = None
    stray: Cell | None = None
    """The first cell of text in a column that otherwise holds numbers, or dates."""
    written_as: CellFormat | None = _omit_if_null()
    """For numbers and datetimes."""

    @property
    def is_numeric(self) -> bool:
        """Whether a formula can read the column: a number, or a datetime as seconds since 1970."""
        return self.type in ("number", "datetime")

    @property
    def time_column(self) -> str | None:
        return self.written_as.time_column if self.written_as else None

    def check_values(self) -> None:
        """Raise `InputError` if a number or datetime column contains text."""
        if self.stray:
            raise InputError(
                f"text_in_{self.type}_column",
                f"Column {self.name!r} holds the text {self.stray.value!r} in row "
                f"{self.stray.row}, where a {self.type} belongs. Correct that cell or leave it "
                f"blank. If the column holds labels, read it with types={self.name}:category.",
            )


class Profile(Spec):
    """A table's size and columns."""

    rows: int
    columns: tuple[Column, ...]

    def get_column(self, name: str) -> Column:
        """Return the column called `name`; the error for an unknown name suggests the closest."""
        for column in self.columns:
            if column.name == name:
                return column
        names = [column.name for column in self.columns]
        by_casefold = {known.casefold(): known for known in names}
        matches = difflib.get_close_matches(name.casefold(), by_casefold, n=1)
        listing = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
        hint = f" Did you mean {by_casefold[matches[0]]!r}?" if matches else ""
        raise InputError(
            "unknown_column", f"The dataset has no column {name!r}.{hint} Its columns: {listing}."
        )

    def get_number_column(self, name: str) -> Column:
        """Return the column called `name`, which must be a non-empty number column."""
        column = self.get_column(name)
        column.check_values()
        if column.missing == self.rows:
            raise InputError("empty_column", f"Column {name!r} has no values. Choose another.")
        if column.type != "number":
            raise InputError(
                "not_a_number_column",
                f"Column {name!r} must hold numbers, but its type is {column.type}.",
            )
        return column


EMPTY_PROFILE = Profile(rows=0, columns=())
"""That of a run without a dataset."""
