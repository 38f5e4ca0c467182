"""A request's events, and the samples that they add to its schedule."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.spec.events import MAX_EVENTS, Event

RESOLUTION_ULPS = 64
"""Times that are this few floating-point steps apart are the same time."""


class EventTable(NamedTuple):
    """One entry for each occurrence, in the order of the request."""

    times: Array
    state_indices: Array
    amounts: Array
    is_reset: Array

    @classmethod
    def from_request(cls, events: Sequence[Event], task: OdeTask, end_time: float) -> Self:
        """Expand the repetitions, and leave out what happens after `end_time`."""
        default_states = {event.state for event in task.events}
        default_state = default_states.pop() if len(default_states) == 1 else None
        rows, occurrence_count = [np.zeros((4, 0))], 0
        for index, event in enumerate(events):
            if (state := event.state or default_state) not in task.all_states:
                raise InputError(
                    "unknown_column" if state else "missing_column",
                    f'"events[{index}].state" is {state!r}, and must be one of '
                    f"{format_names(task.all_states)}.",
                )
            if event.count not in (None, 1) and not event.every:
                raise make_simulation_error(f'"events[{index}]" has a "count", so give "every".')
            time, period = to_seconds(event.time), event.every or 0.0
            limit = np.floor((end_time - time) / period + 1e-9) + 1 if period else time <= end_time
            count = int(np.clip(limit, 0, event.count or MAX_EVENTS + 1))
            if (occurrence_count := occurrence_count + count) > MAX_EVENTS:
                raise InputError(
                    "simulation_too_large", f'"events" repeat more than {MAX_EVENTS:,} times.'
                )
            fields = (time, task.all_states.index(state), event.amount, event.kind == "reset")
            rows.append(np.repeat(np.array(fields)[:, None], count, axis=1))
            rows[-1][0] += period * np.arange(count)
        times, states, amounts, is_reset = np.hstack(rows)
        return cls(times, states.astype(np.int64), amounts, is_reset.astype(bool))

    def split_at(self, time: float) -> tuple[Self, Self]:
        """Return the events before `time`, and the others."""
        is_before = self.times < time - _get_resolution(np.append(self.times, time))
        before, after = (type(self)(*(a[mask] for a in self)) for mask in (is_before, ~is_before))
        return before, after


def insert_events(data: Trajectories, events: EventTable) -> Trajectories:
    """Return one trajectory with a sample at each event, and another directly after it."""
    if not len(events.times):
        return data
    resolution = _get_resolution(np.append(data.times, events.times))
    data = insert_times(data, events.times, resolution)
    indices = data.times.searchsorted(events.times - resolution)
    event_times = data.times[indices]
    data = insert_times(data, event_times + resolution, resolution / 2)
    indices, is_reset = data.times.searchsorted(event_times), events.is_reset
    boluses, resets = np.zeros(data.values.shape), np.full(data.values.shape, np.nan)
    np.add.at(boluses, (indices, events.state_indices), np.where(is_reset, 0.0, events.amounts))
    resets[indices[is_reset], events.state_indices[is_reset]] = events.amounts[is_reset]
    return replace(data, boluses=boluses, resets=resets)


def insert_times(data: Trajectories, times: Array, resolution: float = 0.0) -> Trajectories:
    """Add unmeasured samples to one event-free trajectory, unless one is within `resolution`."""
    times = np.unique(times)
    times = times[np.diff(times, prepend=-np.inf) > resolution]
    is_new = data.times.searchsorted(times - resolution) == data.times.searchsorted(
        times + resolution, "right"
    )
    merged = np.union1d(data.times, times[is_new])
    previous = (data.times.searchsorted(merged, "right") - 1).clip(min=0)
    inputs = data.exogenous_inputs[previous]
    for column in range(data.held_input_count, inputs.shape[1]):
        inputs[:, column] = np.interp(merged, data.times, data.exogenous_inputs[:, column])
    return replace(
        data,
        times=merged,
        values=np.where((data.times[previous] == merged)[:, None], data.values[previous], np.nan),
        exogenous_inputs=inputs,
        offsets=np.array([0, len(merged)]),
        sample_ids=np.arange(len(merged)),
    )


def list_events(data: Trajectories, states: Sequence[str]) -> list[Event]:
    """Return the events of one trajectory as a request states them."""
    if data.boluses is None or data.resets is None:
        return []
    kinds = ("reset", data.resets, np.isfinite(data.resets)), ("bolus", data.boluses, data.boluses)
    return [
        Event.model_validate(
            {"time": data.times[k], "state": states[j], "amount": amounts[k, j], "kind": kind}
        )
        for kind, amounts, mask in kinds
        for k, j in np.argwhere(mask).tolist()
    ]


def to_seconds(time: float | datetime) -> float:
    """A timestamp without a zone is in UTC, as in a dataset."""
    if isinstance(time, datetime):
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return time


def make_simulation_error(detail: str) -> InputError:
    return InputError("invalid_simulation", detail)


def _get_resolution(times: Array) -> float:
    return RESOLUTION_ULPS * float(np.spacing(np.abs(times).max() or 1.0))
