"""Type inference and parsing of columns."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.data.columns.dates import parse_dates
from kan_engine.data.columns.inference import TableScanner
from kan_engine.data.profile import ColumnProfiler, parse_frame, profile_frame
from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Cell

FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
DATETIMES = st.datetimes(datetime(1000, 1, 2), datetime(9999, 12, 30))


def parse_cells(*cells):
    typed = parse_frame(pd.DataFrame({"x": pd.Series(cells, dtype=object)})).x
    return typed.astype(object).where(typed.notna(), None).tolist()


def profile_cells(cells):
    return profile_frame(pd.DataFrame({"x": cells})).columns[0]


def get_error(function, *arguments):
    with pytest.raises(InputError) as raised:
        function(*arguments)
    return raised.value


@given(st.lists(FINITE_FLOATS, min_size=1, max_size=20), st.sampled_from(".,"))
def test_floats_round_trip_with_either_decimal_mark(numbers, mark):
    numbers = [0.5, *numbers]
    assert parse_cells(*(repr(number).replace(".", mark) for number in numbers)) == numbers


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9007199254740993", "-1"], [9007199254740993, -1]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1.234,5", "1.000"], [1234.5, 1000]),
        (["1\xa0234,5", "−2"], [1234.5, -2]),
        (["1'234.5", " +2 "], [1234.5, 2]),
        (["1.5D+03", "１２"], [1500, 12]),
        (
            ["2.50000-110", "-0.125+101", "1.0E-110", "1.5d-105"],
            [2.5e-110, -1.25e100, 1e-110, 1.5e-105],
        ),
        (["12.3%", "7 %", "1e2%"], [0.123, 0.07, 1]),
        (["$1,200.50", "-$3"], [1200.5, -3]),
        (["1", "?", "NA", "n/a", "NaN", "-", "#DIV/0!", "-nan", "", None], [1, *[None] * 9]),
        ([Decimal("1.250"), Decimal("0.1")], [1.25, 0.1]),
    ],
)
def test_number_notations(cells, expected):
    assert parse_cells(*cells) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["00:00:00", "00:01:30", "39:00:00,5", "-0:00:05", "NA"], [0, 90, 140_400.5, -5, None]),
        (["01:30.5", "59:59.0", "02:00"], [90.5, 3599, 120]),
        (["09:30", "23:59"], [34_200, 86_340]),
        (["00:10", "59:58", "1:00:02"], [10, 3598, 3602]),
        (["12:05 AM", "5:30:10 pm"], [300, 63_010]),
        (["0 days 00:01:30", "1 day, 2:00:00", "-1 days +23:00:00"], [90, 93_600, -3600]),
        (["1:2", "1:4", "1:2"], ["1:2", "1:4", "1:2"]),
    ],
)
def test_times_parse_to_seconds(cells, expected):
    assert parse_cells(*cells) == expected


@given(st.lists(st.timedeltas(timedelta(days=-9), timedelta(days=900)), min_size=1, max_size=9))
def test_timedeltas_round_trip_through_text(durations):
    expected = [duration.total_seconds() for duration in durations]
    assert parse_cells(*map(str, durations)) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    "stray", ["about 3", "0x10", "(3)", "3%", "<0.5", "3,5", "1.5-100", "1:30"]
)
def test_text_in_number_column_is_reported_as_stray(stray):
    column = profile_cells(["1.5", "2.5", stray, "1.5"])
    assert (column.type, column.stray) == ("number", Cell(row=3, value=stray))
    assert get_error(column.check_values).code == "text_in_number_column"


@pytest.mark.parametrize("cells", [["10%", "0.2", "30%"], ["0:10", "0.2", "0:30"]])
def test_number_without_column_unit_is_stray(cells):
    assert profile_cells(cells).stray == Cell(row=2, value="0.2")


def test_ambiguous_number_is_rejected():
    assert get_error(profile_cells, ["5", "1,234"]).code == "ambiguous_numbers"


@given(DATETIMES, st.integers(-12 * 60, 14 * 60))
def test_iso_datetimes_convert_to_utc(naive, offset_minutes):
    aware = naive.replace(tzinfo=timezone(timedelta(minutes=offset_minutes)))
    [parsed] = parse_dates(pa.array([aware.isoformat()]), "day_first").to_pylist()
    assert parsed.replace(tzinfo=UTC) == aware


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M:%S",
        "%d-%b-%Y %H:%M",
        "%B %d, %Y %H:%M",
    ],
)
def test_date_order_is_inferred(date_format):
    expected = [datetime(2024, 2, 1, 0, 5), datetime(1999, 12, 31, 12, 30)]
    assert parse_cells(*(value.strftime(date_format) for value in expected)) == expected


def test_ambiguous_dates_are_rejected():
    assert get_error(profile_cells, ["01/02/2024", "03/04/2024"]).code == "ambiguous_dates"


def test_nonexistent_date_is_stray():
    assert profile_cells(["2023-02-28", "2023-02-29"]).stray == Cell(row=2, value="2023-02-29")


@pytest.mark.parametrize(
    ("date_name", "time_name", "is_combined"),
    [
        ("Date", "Time", True),
        ("Datum", "Uhrzeit (hh:mm)", True),
        ("startDate", "startTime", True),
        ("date", "lap time", False),
        ("date", "duration", False),
    ],
)
def test_date_and_time_columns_combine(date_name, time_name, is_combined):
    frame = pd.DataFrame({date_name: ["13/01/2020", "14/01/2020"], time_name: ["23:30", None]})
    typed = parse_frame(frame)
    first = datetime(2020, 1, 13, 23, 30) if is_combined else datetime(2020, 1, 13)
    assert typed[date_name].tolist() == [first, datetime(2020, 1, 14)]
    assert profile_frame(parse_frame(typed)) == profile_frame(frame)


def test_profile_statistics():
    column = profile_cells(pd.Series([3.0, np.nan, -1.0, np.inf, 3.0]))
    assert (column.missing, column.distinct, column.minimum, column.maximum) == (2, 2, -1, 3)
    assert profile_cells(pd.Categorical([2, 1, 2])).categories == ("1", "2")
    assert profile_cells([True, False]).categories == ("false", "true")
    assert profile_cells(["NA", "None", "EU", "NA"]).categories == ("EU", "NA", "None")
    assert profile_cells([f"sample {n}" for n in range(50)]).type == "text"
    tokyo_times = pd.to_datetime([60], unit="s", utc=True).tz_convert("Asia/Tokyo")
    assert profile_cells(tokyo_times).minimum == 60
    assert profile_cells(pd.period_range("1970-02", periods=2, freq="M")).minimum == 31 * 86_400
    assert profile_cells(np.arange(1001)).distinct is None


def test_categorical_labels_are_never_missing_markers():
    assert profile_cells(pd.Categorical(["?", "NA"])).missing == 0


@given(
    st.lists(
        st.sampled_from(["1", "2.5", "-3e2", "NA", None, "red", "7", "0:30"]),
        min_size=1,
        max_size=30,
    ),
    st.integers(1, 7),
)
def test_profile_is_independent_of_batch_size(cells, batch_size):
    starts = range(0, len(cells), batch_size)
    batches = [pa.array(cells[start : start + batch_size], pa.string()) for start in starts]
    scanner = TableScanner()
    for batch in batches:
        scanner.update({"x": batch}, len(batch))
    _, [plan] = scanner.plan_columns()
    profiler = ColumnProfiler(plan)
    for batch in batches:
        profiler.update(plan.convert(batch))
    assert profiler.to_column() == profile_cells(pd.Series(cells, dtype=object))


@pytest.mark.parametrize(
    ("names", "code"), [(["a", "a"], "repeated_column"), ([0, 1], "unnamed_column")]
)
def test_invalid_column_names_are_rejected(names, code):
    assert get_error(profile_frame, pd.DataFrame([[1, 2]], columns=names)).code == code
