"""Estimate one trajectory's initial state and random effects, with the constants held fixed."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.least_squares import (
    ResidualModel,
    SolverSettings,
    StatePrior,
    minimize_loss,
)
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.stats.noise import NoiseModel

SETTINGS = SolverSettings(
    tolerance=1e-6, loss_tolerance=1e-6, max_iterations=25, steps_per_sample=15, base_steps=5000
)
REWEIGHTING_COUNT = 3
MIN_RELATIVE_STD = 1e-6
"""Of a state's range. The integrator's error is not weighted above this."""


def estimate_map_path(problem: EstimationProblem, prior: StatePrior, noise: NoiseModel) -> Array:
    """Return the maximum a posteriori path (samples, states), with NaN where it fails.

    Args:
        problem: Its system's bounds fix every constant.
        noise: Of each state, in the user's units.
    """
    known = problem.known_initial_states
    start = np.where(prior.precisions > 0, prior.means, problem.guess_initial_states(prior.means))
    parameters = Parameters(
        problem.system.initial_constants, np.where(np.isnan(known), start, known)
    )
    path, floors = problem.data.values, MIN_RELATIVE_STD * np.nan_to_num(problem.scales.ranges)
    for _ in range(1 if noise.kind == "constant" else REWEIGHTING_COUNT):
        stds = problem.gather_observed(np.maximum(noise.compute_std(path), floors))
        fit = minimize_loss(problem, parameters, ResidualModel(1 / stds, prior=prior), SETTINGS)
        parameters, path = fit.parameters, fit.integration.path
    return path
