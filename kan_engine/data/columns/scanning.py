"""Statistics on the notation of a column's cells, accumulated over all of its rows."""

from collections import defaultdict
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from kan_engine.data.columns import durations, numbers
from kan_engine.data.columns.arrays import TIMESTAMP, DistinctValues, try_cast
from kan_engine.data.columns.dates import DATE_ORDERS, expand_iso_dates, parse_dates_in_orders
from kan_engine.data.columns.timestamps import are_all_at_midnight
from kan_engine.spec.columns import Cell, ColumnType

MARKERS = pa.array(sorted(numbers.MISSING_MARKERS))
DURATION = "duration"
"""The notation of elapsed times, beside the decimal marks and the date orders."""

_MAX_QUOTED_CHARACTERS = 80
_MAY_BE_VALUE = r"\pN|(?i:inf)"


@dataclass
class ParseCount:
    """How many cells of a column parse in one notation."""

    parsed: int = 0
    first_failure: Cell | None = None
    """The first cell that does not parse."""


class ColumnScanner:
    """Counts the cells that parse with each decimal mark, each date order and as durations.

    Args:
        required_type: The column's type, if it is not to be inferred.
        detect_codes: Set `has_codes` if a cell is a zero-padded integer such as `01234`.
    """

    def __init__(self, required_type: ColumnType | None = None, detect_codes: bool = False) -> None:
        self._required_type, self._detect_codes = required_type, detect_codes
        self._row_offset = 0
        self.data_type: pa.DataType = pa.null()
        self.non_null_count = 0
        """The number of non-null string cells."""
        self.value_count = 0
        """The number of string cells that are neither null nor a missing-value marker."""
        self.parse_counts: defaultdict[str, ParseCount] = defaultdict(ParseCount)
        """Keyed by decimal mark, date order or `DURATION`."""
        self.ambiguous_cells: dict[str, Cell] = {}
        """The first cell whose value depends on the notation, keyed by its mark or by "date"."""
        self.is_canonical = True
        """Every cell is null or a number in canonical form."""
        self.is_integer = True
        """Every cell is null or an int64."""
        self.symbol = ""
        self.markers: set[str] = set()
        self.distinct = DistinctValues()
        self.clock = durations.ClockEvidence()
        self.has_codes = False
        self.is_date_only = True
        """Every timestamp is at midnight."""
        self.is_time_of_day = True
        """Every duration is within one day."""

    def update(self, cells: pa.Array, offset: int) -> None:
        """Accumulate a normalized array whose first cell is at row index `offset`."""
        self._row_offset = offset
        if cells.type == TIMESTAMP:
            self.is_date_only = self.is_date_only and are_all_at_midnight(cells)
        if cells.type != pa.string() or cells.null_count == len(cells):
            return
        self.non_null_count += len(cells) - cells.null_count
        if self._detect_codes and not self.has_codes:
            self.has_codes = bool(pc.match_substring_regex(cells, "^0[0-9]+$").true_count)
        values = try_cast(cells, pa.float64())
        if values is not None and pc.any(pc.is_nan(values)).as_py():
            values = None
        self.is_canonical = self.is_canonical and values is not None
        if not self.is_canonical or self._detect_codes:
            self.distinct.update(cells)
        if values is None:
            cells, markers = remove_markers(cells)
            self.markers.update(markers)
            if cells.null_count == len(cells):
                return
            values = try_cast(cells, pa.float64())
        if self._required_type == "datetime":
            self._add_dates(expand_iso_dates(cells))
        elif values is None or self.symbol:
            self._add_formatted(cells)
        else:
            self._add_canonical(cells)
        self.value_count += len(cells) - cells.null_count

    def _add_canonical(self, cells: pa.Array) -> None:
        """Accumulate cells that Arrow casts to float64 as they are."""
        cell_count, comma_count = len(cells) - cells.null_count, self.parse_counts[","]
        self.parse_counts["."].parsed += cell_count
        self._record_failure(cells, *DATE_ORDERS, DURATION)
        prefix = cells.slice(0, 8).to_pylist()
        has_point = any(cell and "." in cell for cell in prefix)
        if not has_point and try_cast(cells, pa.int64()) is not None:
            comma_count.parsed += cell_count
            return
        self.is_integer = False
        for index, cell in enumerate(prefix):
            if cell and not comma_count.first_failure and not numbers.is_number(cell, ","):
                comma_count.first_failure = self._get_cell(cells, index)
        if not (comma_count.first_failure and has_point):
            self._count_parsed(",", cells, numbers.match_numbers(cells, ","))
            self._record_ambiguous_numbers(cells, cells)

    def _add_formatted(self, cells: pa.Array) -> None:
        """Try numbers, durations and dates in turn, until one notation parses every cell."""
        self.is_integer = False
        if not self.value_count:
            self.symbol = numbers.find_symbol(cells.drop_null()[0].as_py())
        # The distinct values include these cells, and are few in a column of labels.
        labels = self.distinct.values or cells
        if not pc.match_substring_regex(labels, _MAY_BE_VALUE).true_count:
            self._record_failure(cells, *numbers.DECIMAL_MARKS, *DATE_ORDERS, DURATION)
            return
        if try_cast(cells, TIMESTAMP) is not None:
            self._record_failure(cells, *numbers.DECIMAL_MARKS, DURATION)
            self._add_dates(cells)
            return
        stripped = numbers.strip_symbol(cells, self.symbol)
        cell_count = len(cells) - cells.null_count
        parsed_counts = [
            self._count_parsed(mark, cells, numbers.match_numbers(stripped, mark))
            for mark in numbers.DECIMAL_MARKS
        ]
        if any(parsed_counts):
            self._record_ambiguous_numbers(cells, stripped)
        if cell_count in parsed_counts:
            self._record_failure(cells, *DATE_ORDERS, DURATION)
        elif self._add_durations(cells) == cell_count:
            self._record_failure(cells, *DATE_ORDERS)
        else:
            self._add_dates(cells)

    def _add_durations(self, cells: pa.Array) -> int:
        parsed_count = self._count_parsed(DURATION, cells, durations.match_durations(cells))
        if parsed_count:
            self.clock.update(cells)
            bounds = pc.min_max(durations.parse_durations(cells, "h:mm")).as_py()
            self.is_time_of_day &= 0 <= bounds["min"] <= bounds["max"] <= durations.SECONDS_PER_DAY
        return parsed_count

    def _add_dates(self, cells: pa.Array) -> None:
        readings = parse_dates_in_orders(cells, DATE_ORDERS)
        for order, timestamps in zip(DATE_ORDERS, readings, strict=True):
            if self._count_parsed(order, cells, timestamps.is_valid()):
                self.is_date_only = self.is_date_only and are_all_at_midnight(timestamps)
        if "date" not in self.ambiguous_cells and (
            cell := self._find_first(cells, pc.not_equal(*readings))
        ):
            self.ambiguous_cells["date"] = cell

    def _count_parsed(self, notation: str, cells: pa.Array, is_parsed: pa.Array) -> int:
        count, parsed_count = self.parse_counts[notation], is_parsed.true_count
        count.parsed += parsed_count
        if not count.first_failure and parsed_count < len(cells) - cells.null_count:
            is_failure = pc.and_not(cells.is_valid(), is_parsed.fill_null(False))
            count.first_failure = self._find_first(cells, is_failure)
        return parsed_count

    def _record_failure(self, cells: pa.Array, *notations: str) -> None:
        """Record that no cell of `cells` parses in any of `notations`."""
        if not self.value_count or not all(
            self.parse_counts[notation].first_failure for notation in notations
        ):
            first_cell = self._find_first(cells, cells.is_valid())
            for notation in notations:
                self.parse_counts[notation].first_failure = (
                    self.parse_counts[notation].first_failure or first_cell
                )

    def _record_ambiguous_numbers(self, cells: pa.Array, stripped: pa.Array) -> None:
        is_ambiguous = pc.match_substring_regex(stripped, numbers.AMBIGUOUS_NUMBER_PATTERN)
        if not is_ambiguous.true_count:
            return
        for mark in set(numbers.DECIMAL_MARKS) - set(self.ambiguous_cells):
            mask = pc.and_(is_ambiguous, pc.match_substring(stripped, mark))
            if cell := self._find_first(cells, mask):
                self.ambiguous_cells[mark] = cell

    def _find_first(self, cells: pa.Array, mask: pa.Array) -> Cell | None:
        indices = pc.indices_nonzero(mask)
        return self._get_cell(cells, indices[0].as_py()) if len(indices) else None

    def _get_cell(self, cells: pa.Array, index: int) -> Cell:
        value = cells[index].as_py()[:_MAX_QUOTED_CHARACTERS]
        return Cell(row=self._row_offset + index + 1, value=value)

    def parses_majority(self, notations: tuple[str, ...]) -> bool:
        """Return whether one of `notations` parses at least half of the non-missing cells."""
        return (
            2 * max(self.parse_counts[notation].parsed for notation in notations)
            >= self.value_count
        )

    @property
    def holds_durations(self) -> bool:
        return self.parse_counts[DURATION].parsed > max(
            self.parse_counts[m].parsed for m in numbers.DECIMAL_MARKS
        )


def remove_markers(cells: pa.Array) -> tuple[pa.Array, list[str]]:
    """Trim `cells` and set missing-value markers to null. Also return the markers found."""
    cells = pc.utf8_trim_whitespace(cells)
    is_marker = pc.is_in(pc.ascii_lower(cells), MARKERS)
    if not is_marker.true_count:
        return cells, []
    return pc.if_else(is_marker, None, cells), pc.unique(cells.filter(is_marker)).to_pylist()
