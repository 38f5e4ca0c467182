"""From a request's named values to arrays, or to an error that says what to change."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.models.ode_events import list_events, make_simulation_error, to_seconds
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.spec.simulation import MAX_HISTORY, SimulationSpec


@dataclass(frozen=True)
class RequestParser:
    """Everything here is in the user's units."""

    task: OdeTask
    variables: tuple[str, ...]
    mean_initial_state: Array

    def parse_initial_state(
        self, initial: Mapping[str, float], allow_missing: bool = False
    ) -> Array:
        """Omitted states are NaN with `allow_missing`, and otherwise take their training mean."""
        task = self.task
        initial = ({} if allow_missing else self.get_known_values(initial)) | dict(initial)
        required = task.constants if allow_missing else (*task.states, *task.constants)
        _check_names("initial", initial, required, (*task.all_states, *task.trajectory_columns))
        given = np.array([initial.get(name, np.nan) for name in task.all_states])
        return given if allow_missing else np.where(np.isnan(given), self.mean_initial_state, given)

    def get_known_values(self, initial: Mapping[str, float]) -> dict[str, float]:
        """Return the task's `initial` values, without those whose column `initial` lacks."""
        return {
            state: initial[source] if isinstance(source, str) else source
            for state, source in self.task.initial.items()
            if not isinstance(source, str) or source in initial
        }

    def parse_schedule(
        self,
        timestamps: Sequence[float] | Sequence[datetime],
        controls: Mapping[str, Sequence[float]],
        field_prefix: str,
    ) -> Trajectories:
        """A trajectory with no measurements yet, and zeros for its constants."""
        task, times = self.task, _to_seconds(timestamps)
        if len(unordered_indices := np.flatnonzero(times[1:] <= times[:-1])):
            raise make_simulation_error(
                f'"{field_prefix}times" must rise, but '
                f"{timestamps[unordered_indices[0] + 1]} follows "
                f"{timestamps[unordered_indices[0]]}."
            )
        _check_names(f"{field_prefix}controls", controls, task.controls, task.controls)
        states = len(task.all_states)
        exogenous_inputs = np.zeros((len(times), len(self.variables) - states))
        exogenous_inputs[:, : len(task.controls)] = _stack_columns(
            controls, task.controls, len(times)
        )
        if task.time in self.variables:
            exogenous_inputs[:, -1] = times
        values, held = np.full((len(times), states), np.nan), task.interpolation == "hold"
        layout = np.array([0, len(times)]), len(task.controls) * held, np.arange(len(times))
        return Trajectories(times, values, exogenous_inputs, *layout, np.zeros(states))

    def with_constants(self, schedule: Trajectories, initial: Mapping[str, float]) -> Trajectories:
        exogenous_inputs, first = schedule.exogenous_inputs.copy(), len(self.task.controls)
        for column, name in enumerate(self.task.constants, start=first):
            exogenous_inputs[:, column] = initial[name]
        return replace(schedule, exogenous_inputs=exogenous_inputs)

    def scale_schedule(self, schedule: Trajectories, scaling: OdeScaling) -> Trajectories:
        """Scaled, provided that its times are still finite and apart then."""
        with np.errstate(all="ignore"):
            scaled = schedule.apply_scaling(scaling)
            if np.isfinite(scaled.times[-1]) and (scaled.durations > 0).all():
                return scaled
        raise make_simulation_error(
            '"times" span too much for their spacing to be told apart. Shorten them.'
        )

    def parse_history(self, request: SimulationSpec) -> Trajectories:
        """The history, which ends at the simulation's first time."""
        assert request.history
        history, task = request.history, self.task
        if len(history.times) > MAX_HISTORY:
            raise make_simulation_error(
                f"The history has {len(history.times):,} times. "
                f"Send the last {MAX_HISTORY:,} at most."
            )
        data = self.parse_schedule(history.times, history.controls, "history.")
        _check_names("history.states", history.states, (), task.all_states)
        given = [name for name in task.all_states if name in history.states]
        data.values[:, np.isin(task.all_states, given)] = _stack_columns(
            history.states, given, len(data)
        )
        if not np.isfinite(data.values).any():
            raise make_simulation_error(
                '"history.states" holds no measurement. Add some, or leave it out.'
            )
        first = {name: values[:1] for name, values in request.controls.items()}
        first_sample = self.parse_schedule(request.times[:1], first, "")
        if first_sample.times[0] < data.times[-1]:
            raise make_simulation_error(
                f"The history ends at {history.times[-1]}, after the simulation starts at "
                f"{request.times[0]}. Shorten it."
            )
        if first_sample.times[0] > data.times[-1]:
            names = ("times", "values", "exogenous_inputs", "sample_ids")
            joined: dict[str, Any] = {
                n: np.concatenate([getattr(data, n), getattr(first_sample, n)]) for n in names
            }
            data = replace(data, offsets=np.array([0, len(data) + 1]), **joined)
        given_state = self.parse_initial_state(request.initial, allow_missing=True)
        data.values[-1] = np.where(np.isnan(given_state), data.values[-1], given_state)
        return self.with_constants(data, request.initial)

    def build_request(self, data: Trajectories, start: Array, series: str | None) -> SimulationSpec:
        """Return the request that simulates one measured trajectory from `start`."""
        task = self.task
        inputs = dict(
            zip(self.variables[len(start) :], data.exogenous_inputs.T.tolist(), strict=True)
        )
        initial = dict(zip(task.all_states, start.tolist(), strict=True))
        return SimulationSpec.model_construct(
            times=data.times.tolist(),
            initial=initial | {name: inputs[name][0] for name in task.constants},
            controls={name: inputs[name] for name in task.controls},
            events=list_events(data, task.all_states),
            series=series,
        )

    def parse_points(self, rows: Sequence[Mapping[str, float]]) -> Array:
        """(rows, variables). Other names are ignored, as a prediction ignores other columns."""
        for row_index, row in enumerate(rows):
            _check_names(f"rows[{row_index}]", row, self.variables, row)
        return np.array([[row[name] for name in self.variables] for row in rows])


def _to_seconds(timestamps: Sequence[float] | Sequence[datetime]) -> Array:
    is_numeric = not isinstance(timestamps[0], datetime)
    return np.array(timestamps if is_numeric else list(map(to_seconds, timestamps)), float)


def _stack_columns(
    columns: Mapping[str, Sequence[float | None]], names: Sequence[str], times: int
) -> Array:
    for name in names:
        if len(columns[name]) != times:
            raise make_simulation_error(
                f"{name!r} has {len(columns[name])} value(s) for {times} times. Give one for each."
            )
    return np.array([columns[name] for name in names], float).reshape(len(names), times).T


def _check_names(
    field_name: str, given: Collection[str], required: Sequence[str], allowed: Collection[str]
) -> None:
    if missing := tuple(name for name in required if name not in given):
        raise InputError(
            "missing_column", f'"{field_name}" lacks {format_names(missing)}. Add each.'
        )
    if unknown := tuple(sorted(set(given).difference(allowed))):
        allowed_names = format_names(tuple(allowed)) or "none for this model"
        raise InputError(
            "unknown_column",
            f'"{field_name}" names {format_names(unknown)}. It takes {allowed_names}.',
        )
