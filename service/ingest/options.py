"""The options for reading a file. Each is detected unless given; `read_as` reports them all."""

import io
from typing import Annotated, Literal, cast, get_args

from pydantic import Field, field_validator

from kan_engine.spec.base import Spec
from kan_engine.spec.columns import ColumnType, DateOrder, DecimalMark
from service.ingest.limits import MAX_COLUMNS

Format = Literal["csv", "excel", "json", "parquet", "arrow", "matlab", "numpy", "hdf5"]
Compression = Literal["gzip", "bzip2", "xz", "zip"]
RowCount = Annotated[int, Field(ge=0, le=100_000)]
Text = Annotated[str, Field(max_length=600)]

MAX_FOOTER_ROWS = 1000

_MARKS_BY_NAME = {
    "comma": ",",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "spaces": "  ",
    "point": ".",
}


class ReadOptions(Spec):
    """Options that are not given are detected from the file."""

    format: Format | None = None
    """`csv` is any separated text, `excel` any workbook, and `json` also JSON Lines."""
    encoding: Text | None = None
    """Such as `utf-8`, `cp1251` or `shift_jis`."""
    sheet: Text | None = None
    """A sheet's name or position from 1; for MATLAB, NumPy and HDF5, a variable or group."""
    separator: str | None = Field(default=None, pattern=r"^([\t !#-~]|  )$")
    """A character, `comma`, `semicolon`, `tab`, `space` (one or more) or `spaces` (two or more)."""
    decimal: DecimalMark | None = None
    """Also `point` or `comma`. The other mark may then group thousands."""
    dates: DateOrder | None = None
    skip_rows: RowCount | None = None
    """Titles, comments and blank rows above the table."""
    header: bool | None = None
    """Whether the first row holds names."""
    units_rows: RowCount | None = None
    """Rows between the names and the data."""
    footer_rows: int | None = Field(default=None, ge=0, le=MAX_FOOTER_ROWS)
    """Totals and notes below the data, not counting blank rows."""
    short_rows: Literal["refuse", "pad"] | None = None
    """`pad` takes the cells that a row lacks to be its last ones, and blank."""
    missing: tuple[Text, ...] | None = Field(default=None, max_length=100)
    """Cells that mean "no value" in any column, such as `-999`. Repeat it for several."""
    types: tuple[Text, ...] | None = Field(default=None, max_length=MAX_COLUMNS)
    """`COLUMN:TYPE`, such as `zip:category`. Repeat it for several."""

    @field_validator("separator", "decimal", mode="before")
    @classmethod
    def _resolve_mark_name(cls, mark: object) -> object:
        return _MARKS_BY_NAME.get(mark, mark) if isinstance(mark, str) else mark

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError, ValueError:
            raise ValueError("Give the name of a text encoding, such as cp1252") from None
        return encoding

    @field_validator("types")
    @classmethod
    def _check_types(cls, types: tuple[str, ...] | None) -> tuple[str, ...] | None:
        for name, _, column_type in (item.rpartition(":") for item in types or ()):
            if not name or column_type not in get_args(ColumnType):
                raise ValueError(f"Write COLUMN:TYPE, with one of {get_args(ColumnType)}")
        return types

    @property
    def column_types(self) -> dict[str, ColumnType]:
        pairs = (item.rsplit(":", 1) for item in self.types or ())
        return {name: cast(ColumnType, value) for name, value in pairs}


class ReadAs(ReadOptions):
    """How a file was read. Null where a choice does not apply."""

    compression: Compression | None = None
    sheets: tuple[str, ...] | None = None
    """The values that `sheet` can take."""
