"""Combine a column of dates with a column of times of day into one timestamp."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

_TIME_WORDS = frozenset(
    {"time", "hour", "clock", "zeit", "uhrzeit", "heure", "hora", "ora", "tijd", "tid", "czas"}
    | {"of", "day", "local", "utc", "gmt", "hh", "mm", "ss", "column"}
    | {"cet", "cest", "est", "cst", "mst", "pst"}
)


def pair_dates_with_times(
    names: Sequence[str], date_names: Sequence[str], time_names: Sequence[str]
) -> dict[str, str]:
    """Map date columns to the time-of-day columns that complete them.

    A time column qualifies by its name, so that `lap time` and `duration` do not. It may share
    words with the date's name, as `start_time` does with `start_date`.

    Args:
        names: All columns, in order. Of several dates, the nearest is used.
        date_names: Datetime columns whose values are all at midnight.
        time_names: Columns of times within one day.
    """
    pairs: dict[str, str] = {}
    for time_name in time_names:
        index, words = names.index(time_name), _split_words(time_name) - _TIME_WORDS
        candidates = [n for n in date_names if n not in pairs and words <= _split_words(n)]
        if candidates:
            pairs[min(candidates, key=lambda name: abs(names.index(name) - index))] = time_name
    return pairs


def _split_words(name: str) -> set[str]:
    """Return the lower-case words of `name`, excluding a bracketed unit."""
    name = re.sub(r"[(\[].*[)\]]", "", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return set(re.findall(r"[^\W\d_]+", name.lower()))


def are_all_at_midnight(timestamps: pa.Array) -> bool:
    return not pc.not_equal(pc.floor_temporal(timestamps, unit="day"), timestamps).true_count


def set_time_of_day(timestamps: pa.Array, seconds: pa.Array) -> pa.Array:
    """Replace the time of day of `timestamps` wherever `seconds` is not null. Idempotent."""
    microseconds = pc.round(pc.multiply(seconds.cast(pa.float64(), safe=False), 1e6))
    offsets = microseconds.cast(pa.int64(), safe=False).cast(pa.duration("us"))
    return pc.coalesce(pc.add(pc.floor_temporal(timestamps, unit="day"), offsets), timestamps)
