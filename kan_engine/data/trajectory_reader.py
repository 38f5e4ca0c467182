"""From a table's rows, in any order and with gaps, to trajectories."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Observations, Trajectories
from kan_engine.data.trajectory_events import SortedRows, merge_events, order_events
from kan_engine.data.trajectory_replicates import average_replicates, find_interleaved_run
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.number_text import format_distinct

MIN_MEASUREMENTS = 3
RECORDING_GAP_FACTOR = 10
"""Test rows that start this many of the longest intervals late are a recording of their own."""


class ParsedTrajectories(NamedTuple):
    data: Trajectories
    """In the user's units."""
    row_indices: Array
    """A row of the table for each sample."""
    labels: list[str | None]
    """Each trajectory's value in the series column."""
    notices: list[str]
    observations: Observations


def read_trajectories(
    frame: pd.DataFrame, task: OdeTask, test: Array | None = None
) -> ParsedTrajectories:
    """Rows with the same time merge into one sample. `test` marks the test rows."""
    times = read_floats(frame[task.time])
    series = pd.factorize(frame[task.series], sort=True)[0] if task.series else np.zeros(len(frame))
    names = (*task.states, *task.controls, *task.trajectory_columns)
    cells = np.stack([read_floats(frame[name]) for name in names], axis=1)
    rows = np.flatnonzero(np.isfinite(times) & (series >= 0))
    amounts = np.array([read_floats(frame[event.column]) for event in task.events])
    amounts = amounts.reshape(len(task.events), len(frame)).T
    is_measurement = ~np.nan_to_num(amounts[rows]).any(axis=1)
    notices = _build_notices(len(frame) - len(rows), task, cells[rows[is_measurement]])
    if not len(rows):
        raise InputError("too_few_points", f"No row has a value of {task.time!r} and a series.")
    weights = read_floats(frame[task.weight]) if task.weight else np.ones(len(frame))
    cells[~(weights > 0), : len(task.states)] = np.nan
    if test is not None:
        series = 2 * series + (
            test & _find_separate_recordings(times[rows], series[rows], test[rows], series)
        )
    rows = rows[np.lexsort((times[rows], series[rows]))]
    table = SortedRows(rows, series[rows], times[rows], cells[rows], amounts[rows])
    if task.events:
        table, event_notices = order_events(table, task)
        notices += event_notices
    locator, rows, first_indices = _RowLocator(frame, task), table.row_indices, table.first_indices
    values, inputs = np.hsplit(table.cells, [len(task.states)])
    _check_repeated_times(values, inputs, first_indices, rows, locator)
    sigma = _read_sigma(frame, task)[rows]
    precisions = weights[rows, None] / np.nan_to_num(sigma / np.median(sigma, axis=0), nan=1.0) ** 2
    means, precisions = average_replicates(values, precisions, first_indices)
    all_samples = _assemble_trajectories(
        table.times[first_indices],
        np.hstack([means, np.fmin.reduceat(inputs, first_indices)]),
        np.append(np.flatnonzero(table.is_series_start[first_indices]), len(first_indices)),
        rows[first_indices],
        locator,
    )
    if task.events:
        boluses, resets = merge_events(table, task)
        all_samples = replace(all_samples, boluses=boluses, resets=resets)
    precisions /= np.exp(np.log(precisions[np.isfinite(means)]).mean())
    if np.ptp(precisions[np.isfinite(means)]):
        padding = (0, 0), (0, len(task.hidden_names))
        all_samples = replace(
            all_samples, precisions=np.pad(precisions, padding, constant_values=1)
        )
    data = all_samples.select_samples(np.ones(len(all_samples), bool))
    if count := len(all_samples.offsets) - len(data.offsets):
        notices.append(f"{count:,} trajectory(s) with too few measurements were left out.")
    positions, states = np.nonzero(np.isfinite(values))
    samples, observed_rows = np.searchsorted(first_indices, positions, "right") - 1, rows[positions]
    observations = Observations(
        sample_ids=samples,
        sample_indices=samples,
        state_indices=states,
        values=values[positions, states],
        weights=weights[observed_rows] / weights[observed_rows].mean(),
        sigma=sigma[positions, states],
        row_indices=observed_rows,
    ).select_trajectories(data)
    if count := len(observations.values) - data.observed.sum():
        notices.append(
            f"{count:,} value(s) repeat a time and were fitted as replicates. If they are from "
            'different trajectories, name the column that tells them apart in "series".'
        )
    rows = rows[first_indices[data.sample_ids]]
    labels = [locator.get_label(row) for row in rows[data.offsets[:-1]]]
    return ParsedTrajectories(
        replace(data, sample_ids=np.arange(len(data))),
        rows,
        labels,
        notices,
        observations._replace(sample_ids=observations.sample_indices),
    )


def read_floats(column: pd.Series) -> Array:
    """Timestamps become seconds since 1970, and whatever is missing or infinite becomes NaN."""
    if pd.api.types.is_datetime64_any_dtype(column):
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
    values = column.to_numpy(dtype=float, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def list_min_measurement_counts(data: Trajectories, task: OdeTask) -> Array:
    """Return the count that each measured state needs. One with a known start needs fewer."""
    is_known = np.isfinite(data.get_known_states(slice(None))).any(axis=0)[: len(task.states)]
    return np.where(is_known & (len(task.states) > 1), 1, MIN_MEASUREMENTS)


def check_measurement_counts(data: Trajectories, task: OdeTask) -> None:
    counts, minimums = data.observed.sum(axis=0), list_min_measurement_counts(data, task)
    for name, count, minimum in zip(task.states, counts, minimums, strict=False):
        if count < minimum:
            raise InputError(
                "too_few_points",
                f"State {name!r} has {count} measurement(s) to train on, and needs "
                f"{minimum} or more. Add rows, or hold fewer out for the test.",
            )


class _RowLocator(NamedTuple):
    """Describes table locations for errors. Rows count from 1, below the header."""

    frame: pd.DataFrame
    task: OdeTask

    def get_label(self, row: int) -> str | None:
        return str(self.frame[self.task.series].iloc[row]) if self.task.series else None

    def describe_trajectory(self, row: int) -> str:
        return f"Trajectory {self.get_label(row)!r}" if self.task.series else "The trajectory"


def _build_notices(dropped: int, task: OdeTask, cells: Array) -> list[str]:
    notices = []
    if dropped:
        column_names = " or ".join(repr(name) for name in (task.time, task.series) if name)
        notices.append(f"{dropped:,} row(s) with no {column_names} were left out.")
    missing = np.isnan(cells).sum(axis=0)
    if count := missing[: len(task.states)].sum():
        notices.append(f"{count:,} missing state value(s) were skipped.")
    if count := missing[len(task.states) :][: len(task.controls)].sum():
        notices.append(f"{count:,} missing control value(s) were filled from their neighbours.")
    return notices


def _find_separate_recordings(
    times: Array, series: Array, test: Array, queried_series: Array
) -> Array:
    """Whether the test rows of each of `queried_series` are a separate recording."""
    separate_codes, mixed = [], np.isin(series, np.intersect1d(series[test], series[~test]))
    for code, rows in pd.DataFrame({"time": times, "test": test})[mixed].groupby(series[mixed]):
        trained, tested = np.unique(rows.time[~rows.test]), np.unique(rows.time[rows.test])
        if len(trained) > 1 and len(tested) > 1:
            gap = max(tested[0] - trained[-1], trained[0] - tested[-1])
            if (
                np.isin(tested, trained).any()
                or gap > RECORDING_GAP_FACTOR * np.diff(trained).max()
            ):
                separate_codes.append(code)
    return np.isin(queried_series, separate_codes)


def _read_sigma(frame: pd.DataFrame, task: OdeTask) -> Array:
    """Return (rows, states), with NaN for a state that has no column of standard deviations."""
    sigma = np.full((len(frame), len(task.states)), np.nan)
    for state, name in task.sigma.items():
        sigma[:, task.states.index(state)] = column = read_floats(frame[name])
        if (is_given := np.isfinite(column)).any():
            sigma[~is_given, task.states.index(state)] = np.median(column[is_given])
    return sigma


def _check_repeated_times(
    values: Array, inputs: Array, first_indices: Array, rows: Array, locator: _RowLocator
) -> None:
    """Raise `InputError` unless the rows of each run, which share a time, are replicates."""
    conflicts = np.fmax.reduceat(inputs, first_indices) > np.fmin.reduceat(inputs, first_indices)
    first, cause = find_interleaved_run(values, first_indices), "states that stay apart over time"
    if conflicts.any():
        first, cause = first_indices[conflicts.any(axis=1)][0], "different inputs"
    if first is not None:
        (one, other), time = rows[first : first + 2], locator.frame[locator.task.time]
        raise InputError(
            "repeated_time",
            f"{locator.describe_trajectory(one)} has the time {time.iloc[one]} in both row "
            f"{one + 1} and row {other + 1}, with {cause}, so they are not replicates. Check that "
            '"time" names the time column, and that "series" names the column that tells '
            "trajectories apart.",
        )


def _assemble_trajectories(
    times: Array, cells: Array, offsets: Array, rows: Array, locator: _RowLocator
) -> Trajectories:
    task = locator.task
    states, inputs = np.hsplit(cells, [len(task.states)])
    input_names = (*task.controls, *task.trajectory_columns)
    values = np.column_stack([states, np.full((len(times), len(task.hidden_names)), np.nan)])
    is_measured = np.isfinite(values).any(axis=1)
    counts = np.add.reduceat(is_measured, offsets[:-1], dtype=int)
    has_later = counts > is_measured[offsets[:-1]]
    # An event or a known initial state starts a trajectory without a measurement. A study also has
    # subjects who were dosed and never sampled, and `select_samples` leaves those out.
    is_usable = (counts > 1) | has_later & bool(task.initial) | has_later.any() & bool(task.events)
    for index, span in enumerate(map(slice, offsets[:-1], offsets[1:])):
        if not is_usable[index]:
            raise InputError(
                "too_few_points",
                f"{locator.describe_trajectory(rows[span.start])}, "
                f"from row {rows[span.start] + 1}, has measurements at {counts[index]} time(s) and "
                'needs 2 or more. Check "time" and "series", add rows, or remove it.',
            )
        for column, name in enumerate(input_names):
            _fill_missing_inputs(times[span], inputs[span, column], name, rows[span], locator)
    known_states = np.full(values.shape, np.nan)
    # A state with a known rate, measured in first rows alone, has those values as its start.
    is_start_only = np.isnan(np.delete(values, offsets[:-1], axis=0)).all(axis=0)
    is_start_only &= np.isin(task.all_states, list(task.known))
    known_states[:, is_start_only] = values[:, is_start_only]
    for state, source in task.initial.items():
        is_column = isinstance(source, str)
        known = inputs[offsets[:-1], input_names.index(source)] if is_column else source
        known_states[offsets[:-1], task.all_states.index(state)] = known
    inputs = inputs[:, : len(task.controls) + len(task.constants)]
    return Trajectories(
        times=times,
        values=values,
        exogenous_inputs=np.column_stack([inputs, times])
        if task.time in task.variables
        else inputs,
        offsets=offsets,
        held_input_count=len(task.controls) * (task.interpolation == "hold"),
        sample_ids=np.arange(len(times)),
        zero_levels=np.zeros(values.shape[1]),
        known_states=known_states if np.isfinite(known_states).any() else None,
    )


def _fill_missing_inputs(
    times: Array, values: Array, name: str, rows: Array, locator: _RowLocator
) -> None:
    """Fill in one trajectory's missing values of a control or constant."""
    known = np.flatnonzero(np.isfinite(values))
    if not len(known):
        raise InputError(
            "missing_input",
            f"{locator.describe_trajectory(rows[0])}, from row {rows[0] + 1}, has no value of "
            f"{name!r}. Give it one.",
        )
    if name in locator.task.trajectory_columns and len(
        other := known[values[known] != values[known[0]]]
    ):
        first_value, other_value = format_distinct(values[known[0]], values[other[0]])
        raise InputError(
            "constant_varies",
            f"{locator.describe_trajectory(rows[0])} has {name!r} = {first_value} in row "
            f"{rows[known[0]] + 1} and {other_value} in row {rows[other[0]] + 1}. "
            'List a column that changes in "controls".',
        )
    if locator.task.interpolation == "hold":
        positions = np.searchsorted(known, np.arange(len(values)), "right")
        values[:] = values[known[np.maximum(positions - 1, 0)]]
    else:
        values[:] = np.interp(times, times[known], values[known])
