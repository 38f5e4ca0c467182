"""Parse elapsed times and times of day, such as `00:01:30`, `01:30.5` and `5:30 pm`, to seconds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kan_engine.spec.columns import ClockFormat

SECONDS_PER_DAY = 86_400

_PATTERN = (
    r"(?i)^(?:(?P<days>-?[0-9]{1,6}) days?,? )?(?P<sign>[+-]?)(?P<first>[0-9]{1,6})"
    r":(?P<second>[0-5]?[0-9])(?::(?P<third>[0-5]?[0-9]))?(?P<fraction>[.,][0-9]{1,20})?"
    r" ?(?P<meridiem>[ap]m)?$"
)
_RATIO_PATTERN = "^[0-9]+:[0-9]$"
"""`1:2` is a ratio or a score, not a time."""
_REGEX = re.compile(f"(?i)(?!{_RATIO_PATTERN}){_PATTERN.removeprefix('(?i)')}")


def is_duration(cell: str) -> bool:
    """Return whether `cell` has the form of an elapsed time or a time of day."""
    return bool(_REGEX.match(cell))


def match_durations(cells: pa.Array) -> pa.Array:
    """Return a mask of the cells that are elapsed times or times of day."""
    is_ratio = pc.match_substring_regex(cells, _RATIO_PATTERN)
    return pc.and_not(pc.match_substring_regex(cells, _PATTERN), is_ratio)


class ClockEvidence:
    """Accumulates evidence on whether a column's `12:30` means h:mm or mm:ss."""

    def __init__(self) -> None:
        self._has_fractional_seconds = False
        self._has_three_fields = False
        self._has_first_field_above_24 = False

    def update(self, cells: pa.Array) -> None:
        def contains(pattern: str) -> bool:
            return bool(pc.match_substring_regex(cells, pattern).true_count)

        self._has_fractional_seconds |= contains(r"^[^:]*:\d+[.,]")
        self._has_three_fields |= contains(":.*:")
        self._has_first_field_above_24 |= contains(r"^(2[5-9]|[3-5]\d):\d\d$")

    @property
    def shows_minutes(self) -> bool:
        """True for `01:30.5`, and for a stopwatch that goes from `59:58` to `1:00:02`."""
        is_stopwatch = self._has_three_fields and self._has_first_field_above_24
        return self._has_fractional_seconds or is_stopwatch


def parse_durations(cells: pa.Array, clock: ClockFormat) -> pa.Array:
    """Parse strings to seconds, null where invalid. `clock` applies to two-field cells only."""
    matches = pc.extract_regex(cells, _PATTERN)
    fields = {
        field.name: pc.utf8_lower(values).fill_null("")
        for field, values in zip(matches.type, matches.flatten(), strict=True)
    }

    def is_present(name: str) -> NDArray[np.bool_]:
        return pc.not_equal(fields[name], "").to_numpy(zero_copy_only=False)

    def parse_field(name: str) -> NDArray[np.float64]:
        text = pc.if_else(is_present(name), pc.replace_substring(fields[name], ",", "."), "0")
        return text.cast(pa.float64()).to_numpy()

    first, second = parse_field("first"), parse_field("second")
    is_afternoon = pc.equal(fields["meridiem"], "pm").to_numpy(zero_copy_only=False)
    hours = np.where(is_present("meridiem"), first % 12 + 12 * is_afternoon, first)
    starts_with_minutes = is_present("fraction") | (clock == "mm:ss")
    starts_with_minutes &= ~is_present("third") & ~is_present("meridiem")
    seconds = parse_field("fraction") + np.where(
        starts_with_minutes, 60 * first + second, 3600 * hours + 60 * second + parse_field("third")
    )
    is_negative = pc.equal(fields["sign"], "-").to_numpy(zero_copy_only=False)
    seconds = np.where(is_negative, -seconds, seconds) + SECONDS_PER_DAY * parse_field("days")
    return pa.array(seconds, mask=matches.is_null().to_numpy(zero_copy_only=False))
