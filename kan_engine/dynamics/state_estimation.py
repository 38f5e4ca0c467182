"""Estimating the states behind measurements, for a vector field that is already trained."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.events import solve_trajectory
from kan_engine.dynamics.solver import Solver
from kan_engine.dynamics.trainer import MAX_LM_STAGE_COST, FitState, OdeTrainer, ShootingStage
from kan_engine.networks.vector_field import VectorField
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.loop import train
from kan_engine.optim.progress import Progress
from kan_engine.spec.training import TrainingSpec
from kan_engine.stats.noise import NoiseModel

GUESS_TOLERANCE, GUESS_COST_BUDGET = 1e-4, 1e8
ESTIMATION_STAGES = ShootingStage(1, 1.0, 8), ShootingStage(2, 10.0, 8)


def estimate_states(
    field: VectorField, data: Trajectories, noise: NoiseModel, mean_initial_state: Array
) -> Array:
    """The path (samples, states) that best agrees with both the field and the measurements.

    States that were never measured are sought from their `mean_initial_state` values, or
    with events from a simulation that starts there.
    """
    path = np.tile(mean_initial_state, (len(data), 1))
    if data.has_events.any():
        _follow_events(field, data, path)
    for span in data.continuous_slices:
        for state in np.flatnonzero(data.observed[span].any(axis=0)):
            times, is_observed = data.times[span], data.observed[span, state]
            path[span, state] = np.interp(
                times, times[is_observed], data.values[span, state][is_observed]
            )
    fit = FitState.from_noise_model(noise, field, data, path)
    if fit.is_noise_free or not len(data.durations) or field.stage_cost > MAX_LM_STAGE_COST:
        return path
    trainer = OdeTrainer(TrainingSpec(), Progress())
    for shooting_stage in ESTIMATION_STAGES:
        objective, optimizer = (
            trainer.build_objective(fit, shooting_stage, freeze_weights=True),
            LevenbergMarquardt(1e-6),
        )
        result = train(
            objective,
            objective.initial_unknowns,
            optimizer,
            steps=shooting_stage.max_steps,
            tolerance=1e-3,
        )
        fit = trainer.apply_result(fit, objective, result)
    return fit.path


def _follow_events(field: VectorField, data: Trajectories, path: Array) -> None:
    """Overwrite `path` with simulations from its first states, where those complete."""
    solver = Solver(field, GUESS_TOLERANCE, GUESS_COST_BUDGET)
    for index, span in enumerate(data.slices):
        start = path[span.start]
        for given in (data.values[span.start], data.get_known_states(slice(None))[span.start]):
            start = np.where(np.isnan(given), start, given)
        solution = solve_trajectory(solver, data, index, start)
        if solution.status == "completed":
            path[span] = solution.path
