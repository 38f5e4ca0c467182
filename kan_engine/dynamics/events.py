"""Open-loop integration across events, each of which restarts the integrator."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from kan_engine.arrays import Array, as_array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.rollout import Rollout
from kan_engine.dynamics.solver import IntegrationSchedule, Solution, Solver


def solve_trajectory(
    solver: Solver,
    data: Trajectories,
    trajectory_index: int,
    initial_state: Array,
    apply_events: Callable[[Array, slice], Array] | None = None,
) -> Solution:
    """Simulate one trajectory of the scaled `data`. The path holds the states before each event.

    Args:
        apply_events: Replaces `data.apply_events`.
    """
    first, stop = data.offsets[trajectory_index : trajectory_index + 2].tolist()
    edges = [first, *(first + 1 + np.flatnonzero(data.has_events[first + 1 : stop - 1])), stop - 1]
    parts = [initial_state[None]]
    for start, end in pairwise(edges):
        state = parts[-1][-1:]
        if data.has_events[start]:
            state = (apply_events or data.apply_events)(state, slice(start, start + 1))
        inputs = data.interval_inputs[start - trajectory_index : end - trajectory_index]
        schedule = IntegrationSchedule.from_intervals(data.times[start : end + 1], inputs)
        path, status = solver.solve(state[0], schedule)
        parts.append(path[1:])
        if status != "completed":
            break
    return Solution(np.concatenate(parts), status)


def chain_segments(
    rollout: Rollout, data: Trajectories, initial_states: Array
) -> tuple[Array, Array]:
    """Integrate each trajectory from its initial state, through its segments in turn.

    Returns:
        The state at each interval's end, and its derivatives (intervals, states, weights).
    """
    weights, offsets = rollout.field.weights.detach(), rollout.mesh.segment_offsets
    samples, (count, size) = (
        data.interval_starts[offsets[:-1]],
        (len(weights), data.values.shape[1]),
    )
    trajectories = data.offsets.searchsorted(samples, "right") - 1
    positions = np.arange(len(samples)) - trajectories.searchsorted(trajectories)
    end_states, derivatives = np.empty((offsets[-1], size)), np.empty((offsets[-1], size, count))
    for position in range(positions.max() + 1):
        segments = np.flatnonzero(positions == position)
        (part, intervals), previous = rollout.take_segments(segments), offsets[segments] - 1
        gains, shifts = data.get_jumps(samples[segments])
        starts = gains * (end_states[previous] if position else initial_states) + shifts
        result = part.integrate(weights, torch.from_numpy(starts).to(weights), True)
        own = as_array(part.compute_sensitivities(weights, result.stage_points))
        end_states[intervals], derivatives[intervals] = (
            as_array(result.end_states),
            own[..., :count],
        )
        if position:
            inherited = gains[..., None] * derivatives[previous]
            inherited = np.repeat(inherited, np.diff(offsets)[segments], axis=0)
            derivatives[intervals] += own[..., count:] @ inherited
    return end_states, derivatives
