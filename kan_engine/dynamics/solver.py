"""Adaptive simulation: Dormand-Prince, LSODA for stiff networks, and Radau for typed equations."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.integrate import LSODA

from kan_engine.arrays import Array, as_array
from kan_engine.dynamics.equations.simulation import ImplicitSolver
from kan_engine.kernels import jit_no_alloc, ode
from kan_engine.kernels.ode import (
    CompiledField,
    Workspace,
    combine_stages,
    evaluate_rates,
    interpolate_inputs,
)
from kan_engine.kernels.tableau import DORMAND_PRINCE_EMBEDDED, EmbeddedMethod
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.simulation import Status

DIVERGENCE_BOUND = 1e12
"""A scaled state beyond this has diverged."""
DEFAULT_COST_BUDGET = 1e9
"""A budget, in weights evaluated, of a few seconds."""
CALL_COST = 200
"""The fixed cost of one compiled evaluation. `PYTHON_CALL_COST` is that of one in Python."""
PYTHON_CALL_COST = 20_000
STABILITY_BOUNDARY = 3.25
"""Where the method's stability region ends on the negative axis."""
MAX_EXPLICIT_STIFF_STEPS = 20_000
"""A stiff path that needs no more steps than this is still quicker in compiled code."""

COMPLETED, DIVERGED, STEP_LIMIT, STIFF = range(4)
_STATUS_NAMES: tuple[Status, ...] = ("completed", "diverged", "step_limit")


class IntegrationSchedule(NamedTuple):
    """The output times and the exogenous inputs. No step crosses a breakpoint."""

    times: Array
    breakpoints: Array
    """The first and last of `times`, and those between at which an input has a kink or a jump."""
    exogenous_inputs: Array
    """(breakpoints - 1, 2, inputs): after each breakpoint and before the next."""

    @classmethod
    def from_intervals(cls, times: Array, exogenous_inputs: Array) -> "IntegrationSchedule":
        """From the inputs (times - 1, 2, inputs) at both ends of each interval."""
        if len(times) == 1:
            return cls(times, times, exogenous_inputs)
        slopes = (exogenous_inputs[:, 1] - exogenous_inputs[:, 0]) / np.diff(times)[:, None]
        has_kink = np.abs(np.diff(slopes, axis=0)) > 1e-9 * np.abs(slopes[1:])
        inner = (
            np.flatnonzero(
                (has_kink | (exogenous_inputs[1:, 0] != exogenous_inputs[:-1, 1])).any(axis=1)
            )
            + 1
        )
        indices = np.concatenate([[0], inner, [len(times) - 1]])
        return cls(
            times,
            times[indices],
            np.stack(
                [exogenous_inputs[indices[:-1], 0], exogenous_inputs[indices[1:] - 1, 1]], axis=1
            ),
        )

    def interpolate_inputs(self) -> Array:
        """Return the inputs (times - 1, 2, inputs) at both ends of each interval."""
        pieces = np.searchsorted(self.breakpoints, self.times[:-1], "right") - 1
        ends = np.stack([self.times[:-1], self.times[1:]], axis=1) - self.breakpoints[pieces, None]
        fractions = (ends / np.diff(self.breakpoints)[pieces, None])[..., None]
        first, last = np.split(self.exogenous_inputs[pieces], 2, axis=1)
        return first + fractions * (last - first)


class Solution(NamedTuple):
    path: Array
    """(times reached, states)"""
    status: Status


class Solver:
    """Its calls share one budget of work, so that a request is bounded as a whole."""

    def __init__(
        self, field: VectorField, tolerance: float, cost_budget: float = DEFAULT_COST_BUDGET
    ) -> None:
        # Evaluations come one row at a time, and on a GPU each would wait for the device.
        field = field if field.weights.is_cpu else field.with_weights(field.weights).cpu()
        self.field = field
        self.tolerance = tolerance
        self.cost_budget = cost_budget
        self._compiled_field = field.compile_field()
        known = None if field.network_weight_count else field.known_rates
        has_floors = known is not None and known.error_floors is not None
        self._implicit_solver = ImplicitSolver(known, tolerance) if known and has_floors else None
        slot_count = self._compiled_field.tape.slot_count if self._compiled_field else 0
        self._evaluation_cost = len(field.weights) * len(field.layout.input_indices) + slot_count

    def solve(self, initial_state: Array, schedule: IntegrationSchedule) -> Solution:
        states, input_count = (
            self.field.output_count,
            self.field.input_count - self.field.output_count,
        )
        if initial_state.shape != (states,) or schedule.exogenous_inputs.shape[1:] != (
            2,
            input_count,
        ):
            raise ValueError(
                f"initial_state must have shape ({states},) and the inputs "
                f"(n, 2, {input_count}), "
                f"got {initial_state.shape} and {schedule.exogenous_inputs.shape}."
            )
        path = np.empty((len(schedule.times), states))
        path[0], status, output_count, time, state = (
            initial_state,
            STIFF,
            1,
            schedule.times[0],
            initial_state,
        )
        if not np.abs(initial_state).max() < DIVERGENCE_BOUND:
            return Solution(path[:1], "diverged")
        if self._implicit_solver:
            path, status, cost = self._implicit_solver.solve(
                initial_state, schedule.times, schedule.interpolate_inputs(), self.cost_budget
            )
            self.cost_budget -= cost
            return Solution(path, _STATUS_NAMES[status])
        if self._compiled_field:
            stages = len(DORMAND_PRINCE_EMBEDDED.error_weights) - 1
            workspace = ode.make_workspace(self._compiled_field, states, input_count, stages, 1)
            workspace.state[:, 0], cost = (
                initial_state,
                stages * (self._evaluation_cost + CALL_COST),
            )
            limits = self.tolerance, int(self.cost_budget / cost)
            status, output_count, time, steps = _integrate_adaptive(
                self._compiled_field,
                DORMAND_PRINCE_EMBEDDED,
                schedule,
                *limits,
                workspace,
                np.empty(1),
                path,
            )
            self.cost_budget, state = self.cost_budget - steps * cost, workspace.state[:, 0]
        if status == STIFF:
            status, output_count = self._integrate_stiff(schedule, time, state, path, output_count)
        return Solution(path[:output_count], _STATUS_NAMES[status])

    def _integrate_stiff(
        self,
        schedule: IntegrationSchedule,
        time: float,
        state: Array,
        path: Array,
        output_count: int,
    ) -> tuple[int, int]:
        for k in range(
            int(np.searchsorted(schedule.breakpoints, time, "right")) - 1,
            len(schedule.exogenous_inputs),
        ):
            compute_rates, end = self._make_rate_function(schedule, k), schedule.breakpoints[k + 1]
            lsoda = LSODA(compute_rates, time, state, end, rtol=self.tolerance, atol=self.tolerance)
            while lsoda.status == "running":
                if self.cost_budget <= 0:
                    return STEP_LIMIT, output_count
                before = lsoda.t
                with warnings.catch_warnings(action="ignore"):  # Its status says the same.
                    lsoda.step()
                if (
                    lsoda.status == "failed"
                    or lsoda.t == before
                    or not abs(lsoda.y).max() < DIVERGENCE_BOUND
                ):
                    return DIVERGED, output_count
                if (
                    reached := int(np.searchsorted(schedule.times, lsoda.t, "right"))
                ) > output_count:
                    path[output_count:reached] = lsoda.dense_output()(
                        schedule.times[output_count:reached]
                    ).T
                    output_count = reached
            time, state = end, lsoda.y
        return COMPLETED, output_count

    def _make_rate_function(
        self, schedule: IntegrationSchedule, k: int
    ) -> Callable[[float, Array], Array]:
        (start, end), (first, last) = (
            schedule.breakpoints[k : k + 2],
            schedule.exogenous_inputs[k],
        )

        def compute_rates(time: float, state: Array) -> Array:
            self.cost_budget -= self._evaluation_cost + PYTHON_CALL_COST
            point = np.concatenate([state, first + (time - start) / (end - start) * (last - first)])
            x = torch.from_numpy(point)[None].to(self.field.weights)
            return as_array(self.field.evaluate(x))[0]

        return compute_rates


@jit_no_alloc
def _integrate_adaptive(
    field: CompiledField,
    method: EmbeddedMethod,
    schedule: IntegrationSchedule,
    tolerance: float,
    budget: int,
    workspace: Workspace,
    size: Array,
    path: Array,
) -> tuple[int, int, float, int]:
    """Return the status, the output count, the time of `workspace.state` and the step count."""
    tableau, times, breakpoints = method.tableau, schedule.times, schedule.breakpoints
    stages, states, one = len(tableau.a) - 1, len(workspace.state), np.int64(1)
    time, output_count, attempt_count, stiff_step_count, proposed_size = times[0], 1, 0, 0, 0.1
    for k in range(len(breakpoints) - 1):
        span, first_stage = breakpoints[k + 1] - breakpoints[k], 0
        while time < breakpoints[k + 1]:
            if attempt_count >= budget:
                return STEP_LIMIT, output_count, time, attempt_count
            if not time + proposed_size > time:
                return DIVERGED, output_count, time, attempt_count
            is_last_step = time + 1.01 * proposed_size >= breakpoints[k + 1]
            size[0] = breakpoints[k + 1] - time if is_last_step else proposed_size
            for stage in range(first_stage, stages + 1):
                combine_stages(tableau, workspace, stage, size, one)
                fraction = (time - breakpoints[k] + tableau.c[stage] * size[0]) / span
                interpolate_inputs(
                    schedule.exogenous_inputs, k, fraction, workspace.point, states, 0
                )
                evaluate_rates(field, workspace, stage, one)
            error, stiffness = _estimate_error_and_stiffness(method, workspace, size[0])
            attempt_count, first_stage, error = attempt_count + 1, 1, error / tolerance
            factor = min(10.0, max(0.2, 0.9 * error ** (-1 / tableau.order)))
            if not error <= 1.0:
                proposed_size = size[0] * (factor if error < np.inf else 0.2)
                continue
            end = breakpoints[k + 1] if is_last_step else time + size[0]
            while output_count < len(times) and times[output_count] <= end:
                _interpolate_dense_output(
                    method,
                    workspace,
                    size[0],
                    (times[output_count] - time) / size[0],
                    path[output_count],
                )
                output_count += 1
            time, proposed_size = end, max(size[0] * factor, proposed_size if is_last_step else 0.0)
            for i in range(states):
                workspace.state[i, 0], workspace.stage_rates[0, i, 0] = (
                    workspace.point[i, 0],
                    workspace.stage_rates[stages, i, 0],
                )
                if abs(workspace.state[i, 0]) > DIVERGENCE_BOUND:
                    return DIVERGED, output_count, time, attempt_count
            stiff_step_count = (
                stiff_step_count + 1
                if stiffness > 0.9 * STABILITY_BOUNDARY
                else max(stiff_step_count - 1, 0)
            )
            if (
                stiff_step_count > 15
                and times[-1] - time > MAX_EXPLICIT_STIFF_STEPS * size[0]
                and span > 100 * size[0]
            ):
                return STIFF, output_count, time, attempt_count
    return COMPLETED, output_count, time, attempt_count


@jit_no_alloc
def _estimate_error_and_stiffness(
    method: EmbeddedMethod, workspace: Workspace, size: float
) -> tuple[float, float]:
    """A step's error, and its size times the field's fastest rate (Hairer's test of stiffness)."""
    a, stage_rates, last = method.tableau.a, workspace.stage_rates, len(method.error_weights) - 1
    total = rate_distance = point_distance = 0.0
    for i in range(len(workspace.state)):
        error = point_difference = 0.0
        for stage in range(last + 1):
            error += method.error_weights[stage] * stage_rates[stage, i, 0]
        for stage in range(last):  # The last two stages are both at the step's end.
            point_difference += (a[last, stage] - a[last - 1, stage]) * stage_rates[stage, i, 0]
        total += (size * error / (1.0 + abs(workspace.state[i, 0]))) ** 2
        rate_distance, point_distance = (
            rate_distance + (stage_rates[last, i, 0] - stage_rates[last - 1, i, 0]) ** 2,
            point_distance + point_difference**2,
        )
    return np.sqrt(total / len(workspace.state)), np.sqrt(rate_distance / point_distance)


@jit_no_alloc
def _interpolate_dense_output(
    method: EmbeddedMethod, workspace: Workspace, size: float, fraction: float, out: Array
) -> None:
    for i in range(len(out)):
        out[i] = workspace.state[i, 0]
    for stage in range(len(method.dense_output_weights)):
        weight = 0.0
        for power in range(method.dense_output_weights.shape[1] - 1, -1, -1):
            weight = (weight + method.dense_output_weights[stage, power]) * fraction
        for i in range(len(out)):
            out[i] += size * weight * workspace.stage_rates[stage, i, 0]
