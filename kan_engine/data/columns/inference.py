"""Infer each column's type and the table's notation from the column scanners."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from kan_engine.data.columns.arrays import TIMESTAMP
from kan_engine.data.columns.dates import DATE_ORDERS
from kan_engine.data.columns.numbers import DECIMAL_MARKS, MISSING_MARKERS
from kan_engine.data.columns.plans import ColumnPlan, Notation
from kan_engine.data.columns.scanning import DURATION, ColumnScanner
from kan_engine.data.columns.timestamps import pair_dates_with_times
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import (
    MAX_CATEGORIES,
    CellFormat,
    Column,
    ColumnType,
    DateOrder,
    DecimalMark,
)

_MAX_UNREPEATED_LABELS = 20
_MAX_LABEL_LENGTH = 200
_MAX_FRACTION = 2.0
"""A column without percent signs is assumed to hold fractions if no value exceeds this."""


@dataclass
class TableScanner:
    """Accumulates a table's batches, and then produces a `ColumnPlan` for each column."""

    given: Notation = field(default_factory=Notation)
    types: Mapping[str, ColumnType] = field(default_factory=dict)
    """Column types that are required, not inferred."""
    default_decimal: DecimalMark | None = "."
    """The decimal mark assumed for 1.234 when no cell determines it; None to raise an error."""
    conclusive_marks: tuple[DecimalMark, ...] = DECIMAL_MARKS
    """The decimal marks whose use in one cell proves that the other mark separates thousands."""
    detect_codes: bool = False
    """Treat a column with zero-padded integers, such as `01234`, as labels."""
    trained: Mapping[str, Column] = field(default_factory=dict)
    """A model's inputs. Their formats resolve what the cells leave ambiguous."""
    columns: dict[str, ColumnScanner] = field(default_factory=dict)
    row_count: int = 0

    @classmethod
    def from_model_inputs(cls, inputs: Sequence[Column], given: Notation | None = None) -> Self:
        """Create a scanner that parses `inputs` as they were parsed for training."""
        types: dict[str, ColumnType] = dict.fromkeys(list_time_columns(inputs), "number")
        types |= {column.name: column.type for column in inputs}
        return cls(given or Notation(), types, trained={c.name: c for c in inputs})

    def update(self, batch: Mapping[str, pa.Array], row_count: int) -> None:
        """Accumulate normalized arrays of `row_count` cells each."""
        for name, cells in batch.items():
            if name not in self.columns:
                self.columns[name] = ColumnScanner(self.types.get(name), self.detect_codes)
            self.columns[name].data_type = cells.type
            if self.types.get(name) not in ("category", "text"):
                self.columns[name].update(cells, self.row_count)
        self.row_count += row_count

    def plan_columns(self) -> tuple[Notation, list[ColumnPlan]]:
        """Raise `InputError` if two notations parse the cells to different values."""
        types = {name: self.types.get(name) or _infer_type(s) for name, s in self.columns.items()}
        number_columns, date_columns = (
            {
                name: s
                for name, s in self.columns.items()
                if types[name] == column_type and s.value_count
            }
            for column_type in ("number", "datetime")
        )
        missing = self.given.missing
        if missing is None:
            # "NA" may be North America, unless the table also uses it among numbers.
            used_markers = [s.markers for s in (*number_columns.values(), *date_columns.values())]
            missing = tuple(sorted({"?"}.union(*used_markers) - {""}))
        decimal = self.given.decimal or self._infer_decimal_mark(number_columns)
        date_order = self.given.dates or self._infer_date_order(date_columns)
        notation = Notation(decimal or ".", date_order, missing)
        plans = {name: self._plan_column(name, types[name], notation, decimal) for name in types}
        for date_name, time_name in self._pair_time_columns(plans).items():
            plan = plans[date_name]
            if plan.written_as and not plan.stray and not plans[time_name].stray:
                written_as = plan.written_as.model_copy(update={"time_column": time_name})
                plans[date_name] = replace(plan, written_as=written_as, time_plan=plans[time_name])
        return notation, list(plans.values())

    def _get_trained_format(self, name: str) -> CellFormat:
        return (name in self.trained and self.trained[name].written_as) or CellFormat()

    def _infer_decimal_mark(self, columns: Mapping[str, ColumnScanner]) -> DecimalMark | None:
        """Return the table's decimal mark, or None if nothing determines it."""
        observed = _vote(columns.values(), DECIMAL_MARKS)
        formats = [self._get_trained_format(name) for name in self.trained]
        trained = next((f.decimal for f in formats if f.decimal), None)
        ambiguous = [
            (name, mark, cell)
            for name, scanner in columns.items()
            for mark, cell in sorted(scanner.ambiguous_cells.items(), reverse=True)
            if mark in DECIMAL_MARKS
        ]
        if trained and observed == trained:
            return observed
        if trained and not observed:
            # Programs write 1.234 with a decimal point, whatever the training file used.
            is_program_output = self.default_decimal == "." and all(
                mark == "." and not self._get_trained_format(name).thousands
                for name, mark, _ in ambiguous
            )
            return None if is_program_output else trained
        if observed in self.conclusive_marks:
            return observed
        for name, mark, cell in ambiguous:
            if mark != (observed or self.default_decimal):
                raise InputError(
                    "ambiguous_numbers",
                    f"{cell.value!r} in row {cell.row} of column {name!r} may have a decimal "
                    "mark or a thousands separator, and the other cells do not settle it. "
                    "Say which mark is the decimal one: decimal=point or decimal=comma.",
                )
        # A typed format's numbers arrive with a point, which says nothing about its text cells.
        return None if observed == "." else observed

    def _infer_date_order(self, columns: Mapping[str, ColumnScanner]) -> DateOrder | None:
        trained = (self._get_trained_format(name).dates for name in columns)
        if order := _vote(columns.values(), DATE_ORDERS) or next(filter(None, trained), None):
            return order
        for name, scanner in columns.items():
            if cell := scanner.ambiguous_cells.get("date"):
                raise InputError(
                    "ambiguous_dates",
                    f"{cell.value!r} in row {cell.row} of column {name!r} may have the day or the "
                    "month first, and no other date shows which. Say which: dates=day_first or "
                    "dates=month_first.",
                )
        return None

    def _plan_column(
        self, name: str, column_type: ColumnType, notation: Notation, decimal: DecimalMark | None
    ) -> ColumnPlan:
        if column_type in ("category", "text"):
            return ColumnPlan(name, column_type, notation)
        scanner, trained_format = self.columns[name], self._get_trained_format(name)
        if (
            scanner.data_type not in (pa.string(), pa.null())
            and _infer_type(scanner) != column_type
        ):
            raise InputError(
                "wrong_column_type",
                f"Column {name!r} must hold {column_type}s, but it is stored as "
                f"{_infer_type(scanner)}s.",
            )
        markers = [m for m in self.given.missing or () if m.lower() not in MISSING_MARKERS]
        missing = tuple(markers) or None
        if column_type == "datetime":
            key: str = notation.dates or "day_first"
            written_as = CellFormat(dates=notation.dates, missing=missing)
        elif scanner.holds_durations:
            key, is_minutes = DURATION, scanner.clock.shows_minutes
            clock = "mm:ss" if is_minutes else trained_format.clock or "h:mm"
            written_as = CellFormat(clock=clock, missing=missing)
        else:
            key = notation.decimal or "."
            other_mark: DecimalMark = "," if key == "." else "."
            written_as = CellFormat(
                decimal=decimal if scanner.value_count else None,
                thousands=other_mark if other_mark in scanner.ambiguous_cells else None,
                symbol=scanner.symbol or None,
                missing=missing,
            )
        return ColumnPlan(
            name,
            column_type,
            notation,
            written_as,
            stray=scanner.parse_counts[key].first_failure,
            is_canonical=scanner.is_canonical,
            is_integer=scanner.is_integer and scanner.value_count > 0,
            is_fraction=scanner.symbol == "%" and _expects_fractions(self.trained.get(name)),
            has_required_type=name in self.types,
        )

    def _pair_time_columns(self, plans: Mapping[str, ColumnPlan]) -> dict[str, str]:
        """Map each date column to its time-of-day column: as in training, or else by inference."""
        if self.trained:
            pairs = {name: self._get_trained_format(name).time_column for name in plans}
            return {name: time for name, time in pairs.items() if time and time in plans}
        scanners = {name: s for name, s in self.columns.items() if name not in self.types}
        dates = [n for n, s in scanners.items() if plans[n].type == "datetime" and s.is_date_only]
        times = [
            name
            for name, scanner in scanners.items()
            if plans[name].type == "number" and scanner.holds_durations
            if scanner.is_time_of_day and not scanner.clock.shows_minutes
        ]
        return pair_dates_with_times(list(plans), dates, times)


def list_time_columns(inputs: Iterable[Column]) -> list[str]:
    """List the optional time-of-day columns that complete the dates among a model's `inputs`."""
    return [column.time_column for column in inputs if column.time_column]


def _expects_fractions(trained: Column | None) -> bool:
    """Return whether `25%` is 0.25 for a model's input, as it is in a new table, or else 25."""
    if trained is None:
        return True
    if trained.written_as is None:  # The model's file does not record it, and 25% was 25.
        return False
    magnitude = max(abs(trained.minimum or 0), abs(trained.maximum or 0))
    return trained.written_as.symbol == "%" or magnitude <= _MAX_FRACTION


def _infer_type(scanner: ColumnScanner) -> ColumnType:
    if pa.types.is_dictionary(scanner.data_type):
        return "category"
    if scanner.data_type == TIMESTAMP:
        return "datetime"
    if not scanner.value_count:
        words = {marker.lower() for marker in scanner.markers} & {"na", "none"}
        return "category" if len(words) > 1 else "number"
    if scanner.parses_majority((*DECIMAL_MARKS, DURATION)) and not scanner.has_codes:
        return "number"
    if scanner.parses_majority(DATE_ORDERS):
        return "datetime"
    label_count = scanner.distinct.count or MAX_CATEGORIES + 1
    max_label_count = max(min(scanner.non_null_count / 2, MAX_CATEGORIES), _MAX_UNREPEATED_LABELS)
    if label_count > max_label_count:
        return "text"
    max_length = pc.max(pc.utf8_length(scanner.distinct.values)).as_py()
    return "category" if max_length <= _MAX_LABEL_LENGTH else "text"


def _vote[Choice: str](columns: Iterable[ColumnScanner], pair: tuple[Choice, ...]) -> Choice | None:
    """Return the notation of `pair` that more columns require, or None if none requires either."""
    margins = [
        scanner.parse_counts[pair[0]].parsed - scanner.parse_counts[pair[1]].parsed
        for scanner in columns
    ]
    if not any(margins):
        return None
    votes = sum(margin > 0 for margin in margins) - sum(margin < 0 for margin in margins)
    return pair[0] if (votes or sum(margins)) >= 0 else pair[1]
