"""Open-loop simulations of measured trajectories, used for model selection and scoring."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.events import solve_trajectory
from kan_engine.dynamics.solver import Solver
from kan_engine.dynamics.state_estimation import estimate_states
from kan_engine.dynamics.trainer import FitState
from kan_engine.networks.vector_field import VectorField
from kan_engine.stats.noise import NoiseModel

SOLVER_TOLERANCE = 1e-8
EVALUATIONS_PER_SAMPLE = 300
"""The budget of field evaluations for each sample, in addition to a fixed budget."""
HISTORY_FRACTION = 0.1
MAX_HISTORY_SAMPLES = 50
MAX_ABSOLUTE_ERROR = 2.0
"""Errors are clipped to a state's scaled range, which is also the error of a failed simulation."""


class Forecast(NamedTuple):
    path: Array
    """(samples, states). NaN from where a simulation stopped."""
    history_mask: Array
    """Marks the samples from which a start was estimated, which therefore score nothing."""


def simulate_trajectories(
    field: VectorField, data: Trajectories, initial_states: Array, tolerance: float
) -> Array:
    """Simulate each trajectory in open loop. The result is NaN after a solver failure."""
    evaluation_cost = len(field.weights) * len(field.layout.input_indices) + 200
    solver = Solver(
        field, tolerance, cost_budget=1e8 + EVALUATIONS_PER_SAMPLE * len(data) * evaluation_cost
    )
    path = np.full(data.values.shape, np.nan)
    for trajectory_index, (span, start) in enumerate(zip(data.slices, initial_states, strict=True)):
        solved_path = solve_trajectory(solver, data, trajectory_index, start).path
        path[span][: len(solved_path)] = solved_path
    return path


def compute_squared_errors(path: Array, data: Trajectories) -> Array:
    """Return (samples, states) weighted squared errors, each clipped at `MAX_ABSOLUTE_ERROR`."""
    errors = np.fmin(np.abs(path - data.values), MAX_ABSOLUTE_ERROR)
    return (data.measurement_weights * errors) ** 2


def compute_simulation_mse(fit: FitState, shift: Array | float = 0.0) -> float:
    """Return the open-loop MSE on `fit.data`, from the fitted initial states plus `shift`."""
    path = simulate_trajectories(
        fit.field, fit.data, fit.path[fit.data.offsets[:-1]] + shift, fit.solver_tolerance
    )
    return float(compute_squared_errors(path, fit.data)[fit.data.observed].mean())


def estimate_initial_states(
    field: VectorField,
    data: Trajectories,
    noise: NoiseModel,
    mean_initial_state: Array,
    fitted_states: Array,
) -> tuple[Array, Array]:
    """Return each trajectory's initial state, and a mask of the samples used to estimate them.

    A row of `fitted_states` that has a NaN is estimated from the trajectory's first samples.
    """
    known, history_mask = data.get_known_states(data.offsets[:-1]), np.zeros(len(data), bool)
    initial_states = np.where(np.isnan(known), fitted_states, known)
    unknown_indices = np.flatnonzero(np.isnan(initial_states).any(axis=1))
    first_indices, lengths = data.offsets[unknown_indices], np.diff(data.offsets)[unknown_indices]
    counts = np.clip(np.round(HISTORY_FRACTION * lengths).astype(int), 1, MAX_HISTORY_SAMPLES)
    for first, count in zip(first_indices, counts, strict=True):
        history_mask[first : first + count] = True
    initial_states[unknown_indices] = np.where(
        data.observed[first_indices], data.values[first_indices], mean_initial_state
    )
    if (has_history := counts > 1).any():
        histories = data.take_slices(
            list(map(slice, first_indices[has_history], (first_indices + counts)[has_history]))
        )
        initial_states[unknown_indices[has_history]] = estimate_states(
            field, histories, noise, mean_initial_state
        )[histories.offsets[:-1]]
    return np.where(np.isnan(known), initial_states, known), history_mask
