"""Convert a column's cells to values, once its type and notation are known."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kan_engine.data.columns import numbers
from kan_engine.data.columns.arrays import convert_to_labels
from kan_engine.data.columns.dates import expand_iso_dates, parse_dates
from kan_engine.data.columns.durations import parse_durations
from kan_engine.data.columns.scanning import remove_markers
from kan_engine.data.columns.timestamps import set_time_of_day
from kan_engine.spec.columns import Cell, CellFormat, ColumnType, DateOrder, DecimalMark

_NUMERIC_MARKER = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Notation:
    """The notation shared by a table's columns. Fields that are None are inferred."""

    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    missing: tuple[str, ...] | None = None
    """Missing-value markers that also apply to category and text columns."""


@dataclass(frozen=True)
class ColumnPlan:
    """The conversion of one column."""

    name: str
    type: ColumnType
    notation: Notation
    written_as: CellFormat | None = None
    """Set for number and datetime columns."""
    stray: Cell | None = None
    """The first cell that does not parse. If set, the column remains text."""
    is_canonical: bool = False
    """Every cell is a number in canonical form."""
    is_integer: bool = False
    is_fraction: bool = False
    """The cells are percentages, to be divided by 100."""
    has_required_type: bool = False
    time_plan: "ColumnPlan | None" = None
    """The conversion of the time-of-day column that completes this column's dates."""

    def convert(self, cells: pa.Array) -> pa.Array:
        """Convert a normalized array of this column's cells."""
        if self.written_as is None:
            return self._convert_labels(cells)
        is_text = cells.type == pa.string()
        values = self._parse(cells, self.written_as) if is_text else cells
        sentinels = [float(m) for m in self.notation.missing or () if _NUMERIC_MARKER.fullmatch(m)]
        if not sentinels or values.type not in (pa.float64(), pa.int64()):
            return values
        if not is_text and values.type == pa.float64():
            with np.errstate(over="ignore"):  # The column may have been stored as float32.
                sentinels += np.array(sentinels, np.float32).tolist()
        is_missing = pc.is_in(values.cast(pa.float64(), safe=False), pa.array(sentinels))
        return pc.if_else(is_missing, None, values)

    def extract_values(self, get_cells: Callable[[str], pa.Array]) -> pa.Array:
        """Convert this column of a table, including the time of day from `time_plan`."""
        values = self.convert(get_cells(self.name))
        if self.time_plan is None:
            return values
        return set_time_of_day(values, self.time_plan.extract_values(get_cells))

    def _parse(self, cells: pa.Array, cell_format: CellFormat) -> pa.Array:
        if not self.is_canonical:
            cells, _ = remove_markers(cells)
        if self.stray:
            return cells
        if self.type == "datetime":
            cells = expand_iso_dates(cells) if self.has_required_type else cells
            return parse_dates(cells, self.notation.dates or "day_first")
        if cell_format.clock:
            return parse_durations(cells, cell_format.clock)
        if self.is_integer:
            return cells.cast(pa.int64())
        if not self.is_canonical:
            cells = numbers.strip_symbol(cells, cell_format.symbol or "")
        parse = numbers.parse_percentages if self.is_fraction else numbers.parse_numbers
        return parse(cells, self.notation.decimal or ".")

    def _convert_labels(self, cells: pa.Array) -> pa.Array:
        # Labels that were stored as categories are never markers.
        markers = () if pa.types.is_dictionary(cells.type) else self.notation.missing or ()
        text = mask_markers(convert_to_labels(cells), ("", *markers))
        return pc.dictionary_encode(text) if self.type == "category" else text


def mask_markers(cells: pa.Array, markers: Sequence[str]) -> pa.Array:
    """Set the string cells that equal one of `markers` to null."""
    is_marker = pc.is_in(cells, pa.array(markers, pa.string()))
    return pc.if_else(is_marker, None, cells) if is_marker.true_count else cells
