"""Answer a simulation request: its events, its history, the path and the interval around it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.events import solve_trajectory
from kan_engine.dynamics.posterior import Posterior
from kan_engine.dynamics.solver import DEFAULT_COST_BUDGET, Solution, Solver
from kan_engine.models.ode_events import (
    EventTable,
    insert_events,
    insert_times,
    make_simulation_error,
    to_seconds,
)
from kan_engine.models.ode_history import HistoryEstimate, HistoryEstimator
from kan_engine.models.ode_intervals import DRAW_COUNTS, MAX_DRAWN_SAMPLES, IntervalEstimator
from kan_engine.models.ode_population import Population
from kan_engine.models.ode_requests import RequestParser
from kan_engine.models.ode_subject import Subject
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import format_names
from kan_engine.spec.events import MAX_EVENTS
from kan_engine.spec.simulation import (
    MAX_HISTORY,
    MAX_VALUES,
    Simulation,
    SimulationSpec,
    SimulationsSpec,
)

BUDGET_PER_START, BUDGET_PER_TIME = 1e6, 5e3
"""What each start, and each of its times, adds to a request's budget."""
MAX_INTERVAL_SAMPLES, MAX_SENSITIVITY_VALUES = 200_000, 30_000_000
"""Over the starts of one request with an interval."""
MAX_INTERVAL_STARTS = 1000
MAX_LINEARIZED_DURATION = 0.5
"""In scaled time. Fixed steps linearize a network, so a longer interval is subdivided."""
_STOP_MESSAGES = {
    "diverged": "The path diverged after {}; the later times are left out.",
    "step_limit": "The solver ran out of steps after {}. Continue from there, ask for a shorter "
    'span, or raise "tolerance".',
}

type Request = SimulationSpec | SimulationsSpec


@dataclass(frozen=True)
class Simulator:
    parser: RequestParser
    scaling: OdeScaling
    history_estimator: HistoryEstimator
    posterior: Posterior | None
    population: Population | None
    collect_range_warnings: Callable[[Array], list[str]]

    def simulate(self, request: SimulationSpec, subject: Subject) -> Simulation:
        start = self.parser.parse_initial_state(
            request.initial, allow_missing=request.history is not None
        )
        past, events = self._parse_events(request, has_history=request.history is not None)
        history = None
        if request.history:
            data = self._build_history(request, past)
            history = self.history_estimator.estimate_history(subject, data)
            start, subject = np.where(np.isnan(start), history.path[-1], start), history.subject
        return self._simulate_starts(request, events, subject, [(request.initial, start)], history)[
            0
        ]

    def simulate_many(self, request: SimulationsSpec, subject: Subject) -> list[Simulation]:
        starts = [(each, self.parser.parse_initial_state(each)) for each in request.starts]
        events = self._parse_events(request, has_history=False)[1]
        return self._simulate_starts(request, events, subject, starts, None)

    def _parse_events(
        self, request: Request, *, has_history: bool
    ) -> tuple[EventTable, EventTable]:
        """Return the events before the first time, and the others."""
        events = EventTable.from_request(
            request.events, self.parser.task, to_seconds(request.times[-1])
        )
        past, future = events.split_at(to_seconds(request.times[0]))
        if len(past.times) and not has_history:
            raise make_simulation_error(
                f'An event precedes the first time, {request.times[0]}. Start "times" at the first '
                'event, or give a "history".'
            )
        return past, future

    def _build_history(self, request: SimulationSpec, events: EventTable) -> Trajectories:
        """With events or a population, the history reaches back to the trajectory's start."""
        data, task = self.parser.parse_history(request), self.parser.task
        if not (len(events.times) or self.population):
            return data
        if self.population and self.population.start_time is not None and not len(events.times):
            data = insert_times(data, np.fmin([self.population.start_time], data.times[0]))
        _check_size(len(events.times), MAX_HISTORY, 'events in its "history"')
        data = insert_events(data, events)
        if task.time in self.scaling.variables:
            data.exogenous_inputs[:, -1] = data.times
        known_states, known = np.full(data.values.shape, np.nan), self.parser.get_known_values
        known_states[0] = [known(request.initial).get(name, np.nan) for name in task.all_states]
        return replace(data, known_states=known_states)

    def _simulate_starts(
        self,
        request: Request,
        events: EventTable,
        subject: Subject,
        starts: Sequence[tuple[Mapping[str, float], Array]],
        history: HistoryEstimate | None,
    ) -> list[Simulation]:
        scaling, parser, names = self.scaling, self.parser, self.parser.task.all_states
        sample_count = len(request.times) + 2 * len(events.times)
        _check_size(len(starts) * sample_count * len(scaling.variables), MAX_VALUES, "values")
        _check_size(len(starts) * len(events.times), MAX_EVENTS, "events over its starts")
        schedule = parser.parse_schedule(request.times, request.controls, "")
        times, estimator = schedule.times, self._build_interval_estimator(request, subject, history)
        if estimator and subject.field.network_weight_count:
            schedule = self._subdivide_schedule(schedule)
        schedule = insert_events(schedule, events)
        if estimator:
            _check_interval_size(estimator, len(starts) * len(schedule))
        cost_budget = min(
            DEFAULT_COST_BUDGET + len(starts) * (BUDGET_PER_START + BUDGET_PER_TIME * sample_count),
            10 * DEFAULT_COST_BUDGET,
        )
        solver, simulations = Solver(subject.field, request.tolerance, cost_budget), []
        dosed, all_outputs = (
            subject.apply_bolus_factors(schedule),
            schedule.times.searchsorted(times),
        )
        for initial, start in starts:
            data = parser.with_constants(dosed, initial)
            path, status = self._solve(solver, data, start)
            outputs = all_outputs[all_outputs < len(path)]
            states = data.apply_events(path[outputs], outputs)
            warnings = self.collect_range_warnings(
                np.hstack([states, data.exogenous_inputs[outputs]])
            )
            if status != "completed":
                warnings.append(_STOP_MESSAGES[status].format(request.times[len(outputs) - 1]))
            fields: dict[str, Any] = {"states": dict(zip(names, states.T.tolist(), strict=True))}
            if estimator and request.interval:
                given = {*initial, *(() if history else parser.get_known_values(initial))}
                bounds = estimator.compute_bounds(
                    parser.with_constants(schedule, initial).take_slices([slice(0, len(path))]),
                    path,
                    np.isin(names, list(given)),
                    request.interval,
                    include_noise=request.include_noise,
                )
                # The sample that follows an event's has the uncertainty after it.
                after = np.minimum(outputs + data.has_events[outputs], len(path) - 1)
                lower, upper = (
                    np.minimum(states, bounds[0, after]),
                    np.maximum(states, bounds[1, after]),
                )
                for key, array in (("lower", lower), ("upper", upper)):
                    fields[key] = dict(zip(names, to_nullable_list(array.T), strict=True))
                warnings += _describe_undetermined(estimator)
            if self.population:
                fields["constants"] = {n: subject.own_constants[n] for n in parser.task.per_series}
            simulations.append(
                Simulation.model_construct(
                    status=status,
                    times=request.times[: len(outputs)],
                    warnings=[*(history.warnings if history else ()), *warnings],
                    **fields,
                )
            )
        return simulations

    def _solve(self, solver: Solver, data: Trajectories, start: Array) -> Solution:
        """Take and return the user's units, in which a bolus adds whatever the scaling is."""
        scaling = self.scaling
        scaling.check_domain(start)
        scaling.check_domain(data.exogenous_inputs, scaling.state_count)

        def apply_events(states: Array, samples: slice) -> Array:
            after = data.apply_events(scaling.invert_values(states), samples)
            scaling.check_domain(after)
            return scaling.transform_values(after)

        scaled = self.parser.scale_schedule(replace(data, boluses=None, resets=None), scaling)
        scaled = replace(scaled, boluses=data.boluses, resets=data.resets)
        solution = solve_trajectory(
            solver, scaled, 0, scaling.transform_values(start), apply_events
        )
        path = scaling.invert_values(solution.path)
        path[0] = start
        return solution._replace(path=path)

    def _build_interval_estimator(
        self, request: Request, subject: Subject, history: HistoryEstimate | None
    ) -> IntervalEstimator | None:
        if not request.interval:
            return None
        if not self.posterior:
            raise InputError(
                "no_posterior",
                'This model has no stored posterior, so it cannot give an "interval". A model of '
                "format 1 gains one when it is trained again, also as the parent of a run. One of "
                "over 1,500 parameters, or of a large field, has none.",
            )
        subject_count = len(self.population.labels) if self.population else 0
        start_count = len(request.starts) if isinstance(request, SimulationsSpec) else 1
        _check_size(start_count, MAX_INTERVAL_STARTS, 'starts with an "interval"')
        return IntervalEstimator(
            self.posterior, self.scaling, subject, subject_count, history, start_count
        )

    def _subdivide_schedule(self, schedule: Trajectories) -> Trajectories:
        spacing, (first, last) = (
            MAX_LINEARIZED_DURATION * self.scaling.time_scale,
            schedule.times[[0, -1]],
        )
        count = float(last - first) / spacing
        _check_size(count, MAX_INTERVAL_SAMPLES, 'steps for its "interval"')
        return insert_times(schedule, np.linspace(first, last, int(count) + 2), spacing / 2)


def to_nullable_list(values: Array) -> Any:
    """Return nested lists, with None for each value that is not finite."""
    return np.where(np.isfinite(values), values, np.array(None)).tolist()


def _describe_undetermined(estimator: IntervalEstimator) -> list[str]:
    replaced = estimator.subject.replaced_names
    if names := [name for name in estimator.posterior.undetermined_names if name not in replaced]:
        return [
            f"The data did not determine {format_names(names)}, so the interval is too narrow for "
            "whatever depends on that and was not measured."
        ]
    return []


def _check_interval_size(estimator: IntervalEstimator, sample_count: int) -> None:
    limit = (
        MAX_DRAWN_SAMPLES // DRAW_COUNTS[0] if estimator.draws_subjects else MAX_INTERVAL_SAMPLES
    )
    _check_size(sample_count, limit, 'times and events for its "interval"')
    size = estimator.scaling.state_count * len(estimator.posterior.factor)
    sample_count += len(estimator.history.data) if estimator.history else 0
    _check_size(sample_count * size, MAX_SENSITIVITY_VALUES, 'sensitivities for its "interval"')


def _check_size(size: float, limit: int, noun: str) -> None:
    if size > limit:
        raise InputError(
            "simulation_too_large",
            f"The simulation would hold {size:,.0f} {noun}, and the limit is {limit:,}. "
            "Ask for fewer times or starts.",
        )
