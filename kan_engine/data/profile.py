"""Compute the profile of a table: at once for a DataFrame, or batch by batch for a file."""

from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import TypeAdapter

from kan_engine.data.columns.arrays import DistinctValues, convert_to_strings, normalize_array
from kan_engine.data.columns.inference import TableScanner
from kan_engine.data.columns.plans import ColumnPlan
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import CellFormat, Column, Profile

FORMATS_ATTRIBUTE = "kansmith_written_as"
"""The key in `DataFrame.attrs` under which a parsed table keeps its columns' formats.

Parquet stores `attrs`, so the formats reach a model from an upload as they do from a DataFrame.
The value is JSON text, because pandas deep-copies `attrs` in every operation.
"""

_FORMATS_ADAPTER = TypeAdapter(dict[str, CellFormat])
_YEAR_1, _YEAR_10000 = -62_135_596_800, 253_402_300_800


class ColumnProfiler:
    """Accumulates the statistics of a `Column` over the converted batches of one column."""

    def __init__(self, plan: ColumnPlan) -> None:
        self.plan = plan
        self.missing = 0
        self.infinite = 0
        self.distinct = DistinctValues()
        self._bounds: list[float] = []

    def update(self, values: pa.Array) -> None:
        if pa.types.is_timestamp(values.type):
            values = convert_to_seconds(values)
        if values.type == pa.float64() and (is_infinite := pc.is_inf(values)).true_count:
            self.infinite += is_infinite.true_count
            values = pc.if_else(is_infinite, None, values)
        self.missing += values.null_count
        self.distinct.update(values)
        if values.type in (pa.float64(), pa.int64()) and values.null_count < len(values):
            bounds = [*self._bounds, *pc.min_max(values).as_py().values()]
            self._bounds = [min(bounds), max(bounds)]

    def to_column(self) -> Column:
        column_type, values = self.plan.type, self.distinct.values
        if column_type == "datetime" and not all(_YEAR_1 <= s < _YEAR_10000 for s in self._bounds):
            raise InputError(
                "date_out_of_range",
                f"Column {self.plan.name!r} has a date outside the years 1-9999. Check its unit.",
            )
        if column_type == "category" and self.distinct.has_overflowed:
            column_type = "text"
        labels = sorted(values.to_pylist() if values else ()) if column_type == "category" else None
        return Column(
            name=self.plan.name,
            type=column_type,
            missing=self.missing,
            distinct=self.distinct.count,
            minimum=min(self._bounds, default=None),
            maximum=max(self._bounds, default=None),
            categories=None if labels is None else tuple(labels),
            stray=self.plan.stray,
            written_as=self.plan.written_as,
        )


def profile_frame(frame: pd.DataFrame) -> Profile:
    """Return the profile that `frame` has after `typed_frame`."""
    columns = []
    for plan in _plan_columns(frame):
        profiler = ColumnProfiler(plan)
        profiler.update(_convert_column(frame, plan))
        columns.append(profiler.to_column())
    return Profile(rows=len(frame), columns=tuple(columns))


def parse_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Parse the text columns of `frame` to numbers, datetimes or categories, as for an upload."""
    typed, plans = frame.copy(deep=False), _plan_columns(frame)
    for plan in plans:
        if not _is_numeric(frame[plan.name]):
            typed[plan.name] = _convert_column(frame, plan).to_pandas().array
    typed.attrs[FORMATS_ATTRIBUTE] = serialize_formats(plans)
    return typed


def serialize_formats(plans: Iterable[ColumnPlan]) -> str:
    """Return the value for `FORMATS_ATTRIBUTE`."""
    formats = {plan.name: plan.written_as for plan in plans if plan.written_as}
    return _FORMATS_ADAPTER.dump_json(formats).decode()


def _plan_columns(frame: pd.DataFrame) -> list[ColumnPlan]:
    duplicates = frame.columns[frame.columns.duplicated()]
    if len(duplicates):
        raise InputError("repeated_column", f"Two columns are named {duplicates[0]!r}. Rename one.")
    scanner = TableScanner()
    for name, series in frame.items():
        if not isinstance(name, str) or not name:
            raise InputError("unnamed_column", f"Column names must be text, but one is {name!r}.")
        # One column at a time, with no rows counted, so that the frame is never copied whole.
        scanner.update({name: convert_series(series.head(0) if _is_numeric(series) else series)}, 0)
    formats = _FORMATS_ADAPTER.validate_json(frame.attrs.get(FORMATS_ATTRIBUTE, "{}"))
    return [
        replace(plan, written_as=formats.get(plan.name, plan.written_as))
        if plan.written_as
        and not plan.time_plan
        and scanner.columns[plan.name].data_type != pa.string()
        else plan
        for plan in scanner.plan_columns()[1]
    ]


def _convert_column(frame: pd.DataFrame, plan: ColumnPlan) -> pa.Array:
    return plan.extract_values(lambda name: convert_series(frame[name]))


def _is_numeric(series: pd.Series) -> bool:
    return series.dtype.kind in "iuf"


def convert_series(series: pd.Series) -> pa.Array:
    """Convert `series` to a normalized Arrow array."""
    try:
        return normalize_array(pa.array(series, from_pandas=True))
    except (pa.ArrowException, OverflowError):
        # Python objects of mixed types, such as numbers with a word among them.
        return convert_to_strings(series.astype(object).where(series.notna(), None).tolist())


def convert_to_seconds(timestamps: pa.Array) -> pa.Array:
    """Convert timestamps in microseconds to float64 seconds since 1970."""
    return pc.divide(timestamps.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
