"""Parse dates and datetimes in common notations to timestamps in UTC."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kan_engine.data.columns.arrays import TIMESTAMP, try_cast
from kan_engine.spec.columns import DateOrder

DATE_ORDERS: tuple[DateOrder, ...] = ("day_first", "month_first")

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]{{0,6}}"
_PATTERN = (
    rf"(?i)^(?P<first>[0-9]{{4}}|[0-9]{{1,2}}|{_MONTH})(?P<mark>[-/. ]) ?"
    rf"(?P<second>[0-9]{{1,2}}|{_MONTH})(?P<second_mark>[-/., ]) ?"
    r"(?P<third>[0-9]{4}|[0-9]{1,2})"
    r"(?:(?:T|,? +)(?P<hours>[0-9]{1,2}):(?P<minutes>[0-5][0-9])"
    r"(?::(?P<seconds>[0-5][0-9])(?:[.,](?P<fraction>[0-9]{1,9}))?)? ?(?P<meridiem>[ap]m)?"
    r" ?(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hours>[0-9]{2}):?(?P<zone_minutes>[0-9]{2})?)?)?$"
)
_REGEX = re.compile(_PATTERN)
_ISO_REWRITES = (
    (r"^(\d{4})$", r"\1-01"),
    (r"^(\d{4})[-/](\d\d?)$", r"\1-\2-01"),
    (r"^(\d{4})(\d\d)(\d\d)($|[T ])", r"\1-\2-\3\4"),
    (r"^([\d-]{10}[T ]\d\d)($|[Z+-])", r"\1:00\2"),
    (r"^([\d-]{10}[T ]\d\d)(\d\d)", r"\1:\2"),
    (r"^([\d-]{10}[T ]\d\d:\d\d)(\d\d)", r"\1:\2"),
)

type Integers = NDArray[np.int64]


def is_date(cell: str) -> bool:
    """Return whether `cell` has the form of a date."""
    if not (match := _REGEX.match(cell)):
        return False
    # `20.0 49` is two numbers: only a month's name allows two different separators.
    return match["mark"] == match["second_mark"] or not (match["first"] + match["second"]).isdigit()


def expand_iso_dates(cells: pa.Array) -> pa.Array:
    """Rewrite ISO 8601's reduced and basic forms, such as `2024-03` and `20240301`, in full.

    They resemble numbers and codes, so apply this only to a column known to hold dates.
    """
    if try_cast(cells, TIMESTAMP) is None:
        for pattern, replacement in _ISO_REWRITES:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def parse_dates(cells: pa.Array, order: DateOrder) -> pa.Array:
    """Parse strings to timestamps, null where invalid. `order` applies to ambiguous forms only."""
    return parse_dates_in_orders(cells, (order,))[0]


def parse_dates_in_orders(cells: pa.Array, orders: Sequence[DateOrder]) -> list[pa.Array]:
    """Return `parse_dates` for each of `orders`, matching the cells only once."""
    if (timestamps := try_cast(cells, TIMESTAMP)) is not None:
        return [timestamps] * len(orders)
    matches = pc.extract_regex(cells, _PATTERN)
    if matches.null_count == len(matches):
        return [pa.nulls(len(cells), TIMESTAMP)] * len(orders)
    parts = {
        field.name: pc.utf8_lower(part).fill_null("")
        for field, part in zip(matches.type, matches.flatten(), strict=True)
    }
    microseconds, is_valid_time = _parse_microseconds(parts)
    return [
        pa.array(days.astype("M8[us]") + microseconds, TIMESTAMP, mask=~(is_valid & is_valid_time))
        for days, is_valid in (_parse_days(parts, order) for order in orders)
    ]


def _parse_days(
    parts: dict[str, pa.Array], order: DateOrder
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the dates as `datetime64[D]`, and a mask of the valid ones."""
    first, second, third = (_parse_integers(parts[name]) for name in ("first", "second", "third"))
    first_month, second_month = (
        _parse_month_names(parts["first"]),
        _parse_month_names(parts["second"]),
    )
    year_first = (_get_lengths(parts["first"]) == 4) & (first_month == 0)
    # Dates with dots put the day first in every locale.
    day_first = (order == "day_first") | _is_equal(parts["mark"], ".") | (second_month > 0)
    day_first &= first_month == 0
    first, second = first + first_month, second + second_month
    two_digit_year = third + np.where(third < 69, 2000, 1900)
    year_length = _get_lengths(parts["third"])
    year = np.select([year_first, year_length == 2], [first, two_digit_year], third)
    month = np.where(year_first | day_first, second, first)
    day = np.select([year_first, day_first], [third, first], second)
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    is_valid = (
        (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months) & (year >= 1000)
    )
    has_one_mark = pc.equal(parts["mark"], parts["second_mark"]).to_numpy(zero_copy_only=False)
    return days, is_valid & (has_one_mark | (first_month + second_month > 0))


def _parse_microseconds(parts: dict[str, pa.Array]) -> tuple[Integers, NDArray[np.bool_]]:
    """Return microseconds since midnight in UTC, and a mask of the valid times."""
    hours, meridiem = _parse_integers(parts["hours"]), parts["meridiem"]
    is_24_hour = _is_equal(meridiem, "")
    is_valid = hours <= np.where(is_24_hour, 24, 12)
    hours = np.where(is_24_hour, hours, hours % 12 + 12 * _is_equal(meridiem, "pm"))
    zone = 60 * _parse_integers(parts["zone_hours"]) + _parse_integers(parts["zone_minutes"])
    minutes = _parse_integers(parts["minutes"]) + np.where(
        _is_equal(parts["sign"], "-"), zone, -zone
    )
    seconds = 3600 * hours + 60 * minutes + _parse_integers(parts["seconds"])
    nanoseconds = _parse_integers(pc.utf8_rpad(parts["fraction"], 9, "0"))
    return 1_000_000 * seconds + nanoseconds // 1000, is_valid


def _parse_integers(part: pa.Array) -> Integers:
    return pc.if_else(pc.ascii_is_decimal(part), part, "0").cast(pa.int64()).to_numpy()


def _parse_month_names(part: pa.Array) -> Integers:
    """Return 1 to 12 for a month's name, else 0."""
    indices = pc.index_in(pc.utf8_slice_codeunits(part, 0, 3), pa.array(_MONTHS))
    return indices.fill_null(-1).to_numpy() + 1


def _get_lengths(part: pa.Array) -> Integers:
    return pc.binary_length(part).to_numpy()


def _is_equal(part: pa.Array, text: str) -> NDArray[np.bool_]:
    return pc.equal(part, text).to_numpy(zero_copy_only=False)
