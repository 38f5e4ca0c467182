"""The event columns of a table, and their order among the measurements at the same time."""

from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.dynamics import OdeTask

DELAY_FRACTION = 1e-7
"""A measurement just after an event follows it by this fraction of the shortest interval."""


class SortedRows(NamedTuple):
    """A table's rows, sorted by series and time. Each array has one entry for each."""

    row_indices: Array
    series: Array
    times: Array
    cells: Array
    """(rows, columns): the measured states, then the inputs."""
    amounts: Array
    """(rows, events), NaN where there is no event."""

    @property
    def is_series_start(self) -> Array:
        return np.append(True, np.diff(self.series) != 0)

    @property
    def first_indices(self) -> Array:
        """The first row of each sample, which is a run of rows with the same series and time."""
        return np.flatnonzero(self.is_series_start | np.append(True, np.diff(self.times) != 0))

    def take_rows(self, indices: Array) -> Self:
        return type(self)(*(array[indices] for array in self))


def order_events(rows: SortedRows, task: OdeTask) -> tuple[SortedRows, list[str]]:
    """Return rows in which each event follows the measurements at its time, and notices.

    A measurement that includes an event moves to a slightly later time.
    """
    is_bolus = np.array([event.kind == "bolus" for event in task.events])
    amounts = np.where(is_bolus & (rows.amounts == 0), np.nan, rows.amounts)
    rows = rows._replace(amounts=amounts, cells=rows.cells.copy())
    notices = [*_drop_placeholders(rows, task), *_describe_constant_amounts(rows, task)]
    is_delayed = np.zeros(len(amounts), bool)
    for event, column in zip(task.events, amounts.T, strict=True):
        if event.state in task.states:
            values = rows.cells[:, task.states.index(event.state)]
            is_after, is_ambiguous = _compare_row_order(rows, column, values)
            if is_ambiguous.any():
                follows = _includes_event(rows, column, values, is_ambiguous, event.kind)
                is_after |= is_ambiguous & follows
                notices.append(
                    f"{is_ambiguous.sum():,} value(s) of {event.state!r} share their time with an "
                    f"event in {event.column!r}. Judging by the adjacent values, they were "
                    f"measured {'after' if follows else 'before'} it. To set the order, give each "
                    "event a row of its own, directly above or below the measurement."
                )
            is_delayed |= is_after
    return _delay_measurements(rows, is_delayed, len(task.states)), notices


def merge_events(rows: SortedRows, task: OdeTask) -> tuple[Array, Array]:
    """Return `Trajectories.boluses` and `Trajectories.resets`."""
    first_indices = rows.first_indices
    boluses = np.zeros((len(first_indices), len(task.all_states)))
    resets = np.full(boluses.shape, np.nan)
    for event, column in zip(task.events, rows.amounts.T, strict=True):
        state = task.all_states.index(event.state)
        if event.kind == "bolus":
            boluses[:, state] += np.add.reduceat(np.nan_to_num(column), first_indices)
        else:
            resets[:, state] = np.fmax(resets[:, state], np.fmax.reduceat(column, first_indices))
    return boluses, resets


def _drop_placeholders(rows: SortedRows, task: OdeTask) -> list[str]:
    """Remove the zeros with which NONMEM-style files fill a state's cell in every bolus row."""
    is_bolus = [event.kind == "bolus" for event in task.events]
    has_bolus, notices = np.isfinite(rows.amounts[:, is_bolus]).any(axis=1), []
    starts = np.maximum.accumulate(np.arange(len(has_bolus)) * rows.is_series_start)
    # Before the first bolus, a zero is a true value as well.
    is_later = has_bolus & (rows.times > rows.times[starts])
    for name, values in zip(task.states, rows.cells.T, strict=False):
        if is_later.any() and (values[has_bolus] == 0).all():
            values[is_later] = np.nan
            notices.append(
                f"{name!r} is exactly 0 in every row with a bolus, so {is_later.sum():,} of those "
                "cells were read as placeholders and not as measurements."
            )
    return notices


def _describe_constant_amounts(rows: SortedRows, task: OdeTask) -> list[str]:
    is_continued = ~rows.is_series_start[1:]
    return [
        f"{event.column!r} has the same amount in every row of a trajectory, so each row is an "
        'event. For a single dose at the start, name the column in "initial" instead.'
        for event, column in zip(task.events, rows.amounts.T, strict=True)
        if (column[1:] == column[:-1])[is_continued].all()
    ]


def _compare_row_order(rows: SortedRows, amounts: Array, values: Array) -> tuple[Array, Array]:
    """Mask the `values` at an event's time that follow its row, and those with no row order."""
    first_indices, positions = rows.first_indices, np.arange(len(values))
    counts = np.diff(first_indices, append=len(values))
    event_positions = np.where(np.isfinite(amounts), positions, np.nan)
    event_positions = np.repeat(np.fmin.reduceat(event_positions, first_indices), counts)
    extents = rows.row_indices[first_indices + counts - 1] - rows.row_indices[first_indices] + 1
    is_ordered = np.repeat(extents == counts, counts) & (positions != event_positions)
    is_simultaneous = np.isfinite(values) & np.isfinite(event_positions)
    is_after = is_simultaneous & is_ordered & (positions > event_positions)
    return is_after, is_simultaneous & ~is_ordered


def _includes_event(
    rows: SortedRows, amounts: Array, values: Array, is_ambiguous: Array, kind: str
) -> bool:
    """Return whether the ambiguous `values` lie on the far side of their events' jumps."""
    first_indices = rows.first_indices
    amounts = np.repeat(
        np.fmax.reduceat(amounts, first_indices), np.diff(first_indices, append=len(values))
    )
    measured = np.flatnonzero(np.isfinite(values))
    amounts, values, is_ambiguous = amounts[measured], values[measured], is_ambiguous[measured]
    earlier, later = np.full((2, len(values)), np.nan)
    is_adjacent = np.diff(rows.series[measured]) == 0
    neighbors = np.where(is_ambiguous, np.nan, values)
    earlier[1:] = np.where(is_adjacent, neighbors[:-1], np.nan)
    later[:-1] = np.where(is_adjacent, neighbors[1:], np.nan)
    if kind == "reset":
        votes = np.abs(earlier - values) - np.abs(amounts - values)
    else:
        votes = np.sign(amounts) * np.nansum([values - earlier, values - later], axis=0)
    return bool(np.nansum(votes[is_ambiguous]) > 0)


def _delay_measurements(rows: SortedRows, is_delayed: Array, state_count: int) -> SortedRows:
    """Move the measurements of the `is_delayed` rows into later copies that have no event."""
    if not is_delayed.any():
        return rows
    count, gaps = len(is_delayed), np.diff(rows.times)[~rows.is_series_start[1:]]
    shortest = gaps[gaps > 0].min() if gaps.any() else 0.0
    rows = rows.take_rows(np.append(np.arange(count), np.flatnonzero(is_delayed)))
    rows.cells[:count][is_delayed, :state_count] = rows.amounts[count:] = np.nan
    rows.times[count:] += max(DELAY_FRACTION * shortest, 8 * np.spacing(np.abs(rows.times).max()))
    return rows.take_rows(np.lexsort((rows.times, rows.series)))
