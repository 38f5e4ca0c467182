"""The compiled loops of ODE work: rates, fixed-step rollouts and their sensitivities."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import block, jit_no_alloc, tape
from kan_engine.kernels.plan import Plan
from kan_engine.kernels.tableau import Tableau

BLOCK_ROWS = 64


class CompiledField(NamedTuple):
    """A `VectorField` as arrays. An absent part has no outputs or no copies."""

    plan: Plan
    tape: tape.Tape
    weights: Array
    input_indices: Array
    output_indices: Array


class Workspace(NamedTuple):
    """Working memory for a block of rows, which come last in every array."""

    network: Array
    tape: Array
    point: Array
    """The variables at which the next stage evaluates the rates."""
    state: Array
    stage_rates: Array
    """(stages + 1, states, rows)"""


class Mesh(NamedTuple):
    """Segments of trajectory: runs of intervals between samples, each cut into equal steps."""

    segment_offsets: Array
    """(segments + 1): the first interval of each."""
    step_offsets: Array
    """(intervals + 1): the first step of each."""
    durations: Array
    exogenous_inputs: Array
    """(intervals, 2, inputs): at an interval's start and end, and linear between them."""


def make_workspace(
    field: CompiledField, states: int, exogenous_inputs: int, stages: int, rows: int
) -> Workspace:
    shapes = (field.plan.slot_count, field.tape.slot_count, states + exogenous_inputs, states)
    network, known_terms, point, state = (np.empty((slots, rows)) for slots in shapes)
    workspace = Workspace(network, known_terms, point, state, np.empty((stages + 1, states, rows)))
    fixed = np.concatenate([field.weights[field.plan.weight_count :], field.tape.numbers])
    workspace.tape[field.tape.input_count : field.tape.input_count + len(fixed)] = fixed[:, None]
    return workspace


@jit_no_alloc
def evaluate_rates(field: CompiledField, workspace: Workspace, stage: int, rows: int) -> None:
    """The rates at `workspace.point`, into `workspace.stage_rates[stage]`."""
    point, stage_rates, plan, known_terms = (
        workspace.point,
        workspace.stage_rates,
        field.plan,
        field.tape,
    )
    if len(known_terms.output_slots):
        for j in range(known_terms.input_count):
            for r in range(rows):
                workspace.tape[j, r] = point[j, r]
        tape.forward(known_terms, workspace.tape, rows)
    for i in range(stage_rates.shape[1]):
        for r in range(rows):
            stage_rates[stage, i, r] = (
                workspace.tape[known_terms.output_slots[i], r]
                if len(known_terms.output_slots)
                else 0.0
            )
    for copy in range(len(field.input_indices)):
        for j in range(plan.input_count):
            source = field.input_indices[copy, j]
            for r in range(rows):
                workspace.network[j, r] = point[source, r]
        block.forward(plan, field.weights, workspace.network, rows)
        for i in range(plan.output_count):
            target = field.output_indices[copy, i]
            for r in range(rows):
                stage_rates[stage, target, r] += workspace.network[plan.output_slot + i, r]


@jit_no_alloc
def combine_stages(
    tableau: Tableau, workspace: Workspace, stage: int, sizes: Array, rows: int
) -> None:
    """Move the states of `workspace.point` to a stage's point, or to the step's end."""
    for i in range(len(workspace.state)):
        for r in range(rows):
            workspace.point[i, r] = workspace.state[i, r]
        for earlier in range(stage):
            fraction = tableau.a[stage, earlier]
            for r in range(rows):
                workspace.point[i, r] += fraction * sizes[r] * workspace.stage_rates[earlier, i, r]


@jit_no_alloc
def integrate_segments(
    field: CompiledField,
    tableau: Tableau,
    mesh: Mesh,
    workspace: Workspace,
    cursors: Array,
    sizes: Array,
    initial_states: Array,
    end_states: Array,
    points: Array,
) -> None:
    """Step a block of segments side by side, from `initial_states` (segments, states).

    Fills `end_states` (intervals, states), and `points` (steps, stages, variables) unless empty.
    """
    states, stages = initial_states.shape[1], len(tableau.a) - 1
    interval, step, last = cursors[0], cursors[1], cursors[2]
    for first in range(0, len(initial_states), len(sizes)):
        rows, max_step_count = min(len(sizes), len(initial_states) - first), 0
        for r in range(rows):
            interval[r] = mesh.segment_offsets[first + r]
            step[r], last[r] = (
                mesh.step_offsets[interval[r]],
                mesh.step_offsets[mesh.segment_offsets[first + r + 1]],
            )
            max_step_count = max(max_step_count, last[r] - step[r])
            for i in range(states):
                workspace.state[i, r] = initial_states[first + r, i]
        for _ in range(max_step_count):
            for r in range(rows):
                k = interval[r]
                sizes[r] = mesh.durations[k] / (mesh.step_offsets[k + 1] - mesh.step_offsets[k])
            for stage in range(stages):
                combine_stages(tableau, workspace, stage, sizes, rows)
                for r in range(rows):
                    k = interval[r]
                    fraction = (step[r] - mesh.step_offsets[k] + tableau.c[stage]) * sizes[r]
                    interpolate_inputs(
                        mesh.exogenous_inputs,
                        k,
                        fraction / mesh.durations[k],
                        workspace.point,
                        states,
                        r,
                    )
                    if len(points) and step[r] < last[r]:
                        for j in range(len(workspace.point)):
                            points[step[r], stage, j] = workspace.point[j, r]
                evaluate_rates(field, workspace, stage, rows)
            combine_stages(tableau, workspace, stages, sizes, rows)
            for r in range(rows):
                if step[r] == last[r]:  # A shorter segment has finished.
                    continue
                step[r] += 1
                for i in range(states):
                    workspace.state[i, r] = end_states[interval[r], i] = workspace.point[i, r]
                if step[r] == mesh.step_offsets[interval[r] + 1] and step[r] < last[r]:
                    interval[r] += 1


@jit_no_alloc(forceinline=True)
def interpolate_inputs(
    exogenous_inputs: Array, k: int, fraction: float, point: Array, states: int, r: int
) -> None:
    for j in range(exogenous_inputs.shape[2]):
        point[states + j, r] = exogenous_inputs[k, 0, j] + fraction * (
            exogenous_inputs[k, 1, j] - exogenous_inputs[k, 0, j]
        )


@jit_no_alloc
def differentiate_steps(
    a: Array,
    sizes: Array,
    weight_jacobian: Array,
    input_jacobian: Array,
    jacobian_sparsity: Array,
    stage_jacobians: Array,
    step_jacobians: Array,
) -> None:
    """Each step's derivatives by the weights and by its start, from those of the rates.

    Args:
        weight_jacobian, input_jacobian: (..., states, stages, steps).
        jacobian_sparsity: Where `input_jacobian` is nonzero, which in a field is a band.
        stage_jacobians: Zeroed scratch space, (stages + 1, states, states, steps).
        step_jacobians: The zeroed output, (weights + states, states, steps).
    """
    weights, states, stages, steps = weight_jacobian.shape
    point_jacobian = stage_jacobians[stages]
    for stage in range(stages - 1, -1, -1):
        # Entry [stage, i, j] is the derivative of end state i by the stage's rate j.
        for i in range(states):
            for m in range(steps):
                stage_jacobians[stage, i, i, m] += sizes[m] * a[stages, stage]
            for j in range(states):
                for m in range(steps):
                    point_jacobian[i, j, m] = 0.0
                for k in range(states):
                    for m in range(steps if jacobian_sparsity[j, k] else 0):
                        point_jacobian[i, j, m] += (
                            stage_jacobians[stage, i, k, m] * input_jacobian[j, k, stage, m]
                        )
                for m in range(steps):
                    step_jacobians[weights + j, i, m] += point_jacobian[i, j, m] + (
                        i == j and stage == 0
                    )
                for earlier in range(stage):
                    fraction = a[stage, earlier]
                    for m in range(steps):
                        stage_jacobians[earlier, i, j, m] += (
                            fraction * sizes[m] * point_jacobian[i, j, m]
                        )
    for w in range(weights):
        for i in range(states):
            for stage in range(stages):
                for k in range(states):
                    for m in range(steps):
                        step_jacobians[w, i, m] += (
                            stage_jacobians[stage, i, k, m] * weight_jacobian[w, k, stage, m]
                        )


@jit_no_alloc
def propagate_sensitivities(
    step_jacobians: Array, is_first_step: Array, intervals: Array, previous: Array, out: Array
) -> None:
    """Carry (states, weights + states) sensitivities along the steps, restarting at each segment.

    Each step leaves them in `out` at its interval, and the last also in `previous`.
    """
    columns, states, steps = step_jacobians.shape
    weights = columns - states
    for m in range(steps):
        current = out[intervals[m]]
        for i in range(states):
            for w in range(columns):
                current[i, w] = step_jacobians[w, i, m] if is_first_step[m] or w < weights else 0.0
            for j in range(0 if is_first_step[m] else states):
                coefficient = step_jacobians[weights + j, i, m]
                for w in range(columns if coefficient else 0):
                    current[i, w] += coefficient * previous[j, w]
        for i in range(states):
            for w in range(columns):
                previous[i, w] = current[i, w]
