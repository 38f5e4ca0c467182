"""A fit's sensitivity to noise in the initial state, and data augmentation that reduces it.

One noisy trajectory can be fitted by a field that follows it only from one exact start, which no
user can measure.
"""

from dataclasses import replace

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.forecasts import compute_simulation_mse
from kan_engine.dynamics.trainer import FitState, OdeTrainer, ShootingStage

SHOOTING_STAGES = (
    ShootingStage(4, 10.0, 6),
    ShootingStage(8, 50.0, 10),
    ShootingStage(16, 300.0, 12),
)
PERTURBED_START_WEIGHT = 30.0
"""The residual weight of a perturbed initial state, relative to a measurement."""
MAX_DIRECTIONS = 6
MAX_SAMPLES = 4000
"""Over all copies. Larger datasets constrain the field near their paths without augmentation."""


def compute_perturbations(fit: FitState) -> Array:
    """(shifts, trajectories, states): each start moved up and down by one state's noise."""
    data = fit.data
    stds = fit.noise.compute_std(fit.path[data.offsets[:-1]] - data.zero_levels)
    directions = np.eye(fit.field.output_count)[data.observed.any(axis=0)][:MAX_DIRECTIONS]
    return np.concatenate([directions, -directions])[:, None] * stds


def compute_perturbed_mse(fit: FitState) -> float:
    """The mean error of free simulations from the fitted starts and from those around them."""
    perturbed_mses = (
        []
        if fit.is_noise_free
        else [compute_simulation_mse(fit, shift) for shift in compute_perturbations(fit)]
    )
    return float(np.mean([compute_simulation_mse(fit), *perturbed_mses]))


def train_on_perturbed_starts(trainer: OdeTrainer, fit: FitState) -> FitState:
    """Train on copies of the trajectories whose starts are pinned around the fitted ones."""
    data, perturbations = fit.data, compute_perturbations(fit)
    copy_count = len(perturbations) + 1
    if copy_count * len(data) > MAX_SAMPLES:
        return fit
    augmented_data, path = (
        data.take_slices(list(data.slices) * copy_count),
        np.tile(fit.path, (copy_count, 1)),
    )
    pinned_indices, sample_weights = (
        augmented_data.offsets[len(data.offsets) - 1 : -1],
        np.ones((len(augmented_data), 1)),
    )
    path[pinned_indices] += perturbations.reshape(len(pinned_indices), -1)
    augmented_data.values[pinned_indices] = np.where(
        data.observed.any(axis=0), path[pinned_indices], np.nan
    )
    sample_weights[pinned_indices] = PERTURBED_START_WEIGHT
    # The copies add no information, so the prior keeps its weight.
    augmented_fit = replace(
        fit,
        data=augmented_data,
        path=path,
        sample_weights=sample_weights,
        variance_inflation=copy_count * fit.variance_inflation,
    )
    for shooting_stage in SHOOTING_STAGES:
        augmented_fit = trainer.run_shooting_stage(
            augmented_fit, shooting_stage, stage_name="steady", update_hyperparameters=False
        )
    return replace(fit, field=augmented_fit.field, path=augmented_fit.path[: len(data)])
