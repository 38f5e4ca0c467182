"""Cutting trajectories into segments, and intervals into enough steps for a given accuracy."""

import numpy as np
import torch

from kan_engine.arrays import Array, as_array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.rollout import Rollout, compute_offsets
from kan_engine.kernels.ode import Mesh
from kan_engine.kernels.tableau import Tableau
from kan_engine.networks.vector_field import VectorField

MAX_STEPS_PER_INTERVAL = 512
EXTRA_STEP_BUDGET = 8192
MAX_MEAN_STEPS = 8
"""A mesh has at most this many steps per interval on average, plus `EXTRA_STEP_BUDGET`."""
MAX_REFINEMENTS = 6


def make_mesh(data: Trajectories, segment_length: int, steps: Array) -> Mesh:
    """Split into segments of at most `segment_length` intervals, with `steps` in each interval.

    Each event starts a segment.
    """
    run_starts = data.has_events.copy()
    run_starts[data.offsets[:-1]] = True
    starts = data.interval_starts
    intervals = np.diff(np.flatnonzero(run_starts[starts]), append=len(starts))
    counts = -(-intervals // segment_length)
    segment_indices = np.arange(counts.sum()) - np.repeat(compute_offsets(counts)[:-1], counts)
    first_indices = np.repeat(compute_offsets(intervals)[:-1], counts)
    first_indices += segment_indices * np.repeat(intervals, counts) // np.repeat(counts, counts)
    segments = np.append(first_indices, intervals.sum())
    return Mesh(segments, compute_offsets(steps), data.durations, data.interval_inputs)


def count_steps(
    field: VectorField, tableau: Tableau, data: Trajectories, path: Array, tolerance: float
) -> Array:
    """Return each interval's step count for `tolerance`, estimated by step doubling."""
    # The perturbation excites fast modes that are at equilibrium but limit the stable step size.
    perturbation = 10 * tolerance * np.random.default_rng(0).standard_normal(path.shape)
    starts = data.apply_events((path + perturbation)[data.interval_starts], data.interval_starts)
    initial_states = torch.from_numpy(starts).to(field.weights)
    steps, unconverged = np.ones(len(initial_states), np.int64), np.arange(len(initial_states))
    budget = MAX_MEAN_STEPS * len(steps) + EXTRA_STEP_BUDGET

    def integrate_intervals(counts: Array) -> Array:
        rollout = Rollout(field, tableau, make_mesh(data, 1, counts)).take_segments(unconverged)[0]
        return as_array(
            rollout.integrate(field.weights.detach(), initial_states[unconverged]).end_states
        )

    for _ in range(MAX_REFINEMENTS):
        with np.errstate(all="ignore"):
            error_ratios = (
                np.sqrt(
                    np.mean((integrate_intervals(steps) - integrate_intervals(2 * steps)) ** 2, 1)
                )
                / tolerance
            )
        growth = np.minimum(np.nan_to_num(error_ratios, nan=np.inf) ** (1 / tableau.order), 3.0)
        unconverged, growth, refined_steps = (
            unconverged[growth > 1],
            growth[growth > 1],
            steps.copy(),
        )
        refined_steps[unconverged] = np.minimum(
            np.ceil(steps[unconverged] * growth), MAX_STEPS_PER_INTERVAL
        )
        if not len(unconverged) or refined_steps.sum() > budget:
            break
        steps = refined_steps
    return steps
