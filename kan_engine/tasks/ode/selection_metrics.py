"""Estimates of a fit's open-loop error on unseen samples."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy import linalg

from kan_engine.arrays import as_array
from kan_engine.dynamics.events import chain_segments
from kan_engine.dynamics.forecasts import (
    MAX_ABSOLUTE_ERROR,
    compute_squared_errors,
    simulate_trajectories,
)
from kan_engine.dynamics.trainer import FitState, OdeTrainer, ShootingStage
from kan_engine.tasks.ode.initial_state_robustness import compute_perturbed_mse

FOLD_COUNT = 8
WINDOW_DURATION = 8.0
"""In scaled time, where an oscillation takes about 4."""
MIN_WINDOW_COUNT = 3
MAX_GENERALIZATION_RATIO = 25.0
"""A fit gets no credit for following its own samples this many times better than others."""


def estimate_generalization_mse(
    trainer: OdeTrainer, fit: FitState, perturbed_mse: float | None = None
) -> float:
    """The geometric mean of the errors on its own samples and in cross-validation.

    The first alone rewards overfitting. The second alone punishes learning any rare event.
    """
    perturbed_mse = compute_perturbed_mse(fit) if perturbed_mse is None else perturbed_mse
    cross_validated_mse = cross_validate(trainer, fit) or perturbed_mse
    return float(
        np.sqrt(
            max(perturbed_mse, cross_validated_mse / MAX_GENERALIZATION_RATIO)
            * max(cross_validated_mse, perturbed_mse)
        )
    )


def compute_windowed_mse(fit: FitState) -> float:
    """The median MSE of simulations that restart on the path every few oscillations.

    Chaos leaves that small for a good field. Infinite if the trajectories are too short to tell.
    """
    data, spans = fit.data, []
    for span in data.slices:
        window_indices = (data.times[span] - data.times[span.start]) // WINDOW_DURATION
        if window_indices[-1] >= MIN_WINDOW_COUNT:
            first_indices = span.start + np.unique(window_indices, return_index=True)[1]
            spans += [slice(first, last + 1) for first, last in pairwise(first_indices.tolist())]
    if not spans:
        return np.inf
    windows = data.take_slices(spans)
    path = simulate_trajectories(
        fit.field, windows, fit.path[[span.start for span in spans]], fit.solver_tolerance
    )
    squared_errors = compute_squared_errors(path, windows)
    # The median, since a window that passes near a saddle diverges under any field.
    return float(
        np.median(
            [
                squared_errors[s][windows.observed[s]].mean()
                for s in windows.slices
                if windows.observed[s].any()
            ]
        )
    )


def compute_excursion_mse(fit: FitState) -> float:
    """How far the paths leave the measured range in half as much time again, as a mean square."""
    data, ends = fit.data, fit.data.offsets[1:] - 1
    continuation = replace(
        data,
        times=data.times / 2,
        exogenous_inputs=data.repeat_per_sample(data.exogenous_inputs[ends]),
    )
    path = simulate_trajectories(fit.field, continuation, fit.path[ends], fit.solver_tolerance)
    nearest = path.clip(np.fmin.reduce(data.values), np.fmax.reduce(data.values))
    return float(
        compute_squared_errors(path, replace(data, values=nearest))[
            :, data.observed.any(axis=0)
        ].mean()
    )


def cross_validate(trainer: OdeTrainer, fit: FitState) -> float | None:
    """Return the block cross-validation MSE.

    One Gauss-Newton step stands for each refit. Hidden states start at their mean, as in a
    simulation. None where the network is too large for that.
    """
    data, weights = fit.data, fit.field.weights.detach()
    if not fit.prior.edge_prior or trainer.select_optimizer(fit) != "lm":
        return None
    initial_states = fit.path[data.offsets[:-1]]
    initial_states = np.where(
        data.observed.any(axis=0), initial_states, initial_states.mean(axis=0)
    )
    rollout = trainer.build_objective(fit, ShootingStage(len(data), 1.0, 0)).rollout
    end_states, sensitivities = chain_segments(rollout, data, initial_states)
    is_observed, residual_weights = (
        data.observed[data.interval_starts + 1],
        (fit.residual_weights * data.measurement_weights)[data.interval_starts + 1],
    )
    residuals = ((end_states - data.values[data.interval_starts + 1]) * residual_weights)[
        is_observed
    ]
    if not np.abs(residuals / residual_weights[is_observed]).max() < MAX_ABSOLUTE_ERROR:
        return MAX_ABSOLUTE_ERROR**2
    jacobian = sensitivities[is_observed]
    jacobian *= residual_weights[is_observed, None]
    hessian = jacobian.T @ jacobian + as_array(
        fit.prior.build_penalty(fit.variance * fit.variance_inflation, weights).strength
    )
    for block in np.array_split(np.arange(len(residuals)), FOLD_COUNT):
        block_jacobian = jacobian[block]
        *_, step, failed = linalg.lapack.dposv(
            hessian - block_jacobian.T @ block_jacobian, residuals[block] @ block_jacobian
        )
        residuals[block] = np.inf if failed else residuals[block] + block_jacobian @ step
    return float(
        np.mean(np.fmin(np.abs(residuals / residual_weights[is_observed]), MAX_ABSOLUTE_ERROR) ** 2)
    )
