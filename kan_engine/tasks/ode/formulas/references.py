"""The path and the noise model from which a search fits its candidates."""

from dataclasses import replace

import numpy as np

from kan_engine.arrays import Array, as_array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.smoothing import estimate_noise, smooth_trajectories
from kan_engine.dynamics.state_noise import fit_path_noise
from kan_engine.dynamics.trainer import FitState
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.expression import Number
from kan_engine.stats.noise import NoiseModel
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.problem import OdeProblem


def build_smoothed_reference(problem: OdeProblem) -> FitState:
    """Return a smoothing spline through the measurements. Its field has zero rates."""
    data = problem.non_test if problem.should_polish else problem.train
    noise = (
        problem.noise if problem.should_polish else estimate_noise(data, problem.trainer.noise_kind)
    )
    path = smooth_trajectories(data, noise).states
    rates = [Number(0.0)] * path.shape[1]
    field = problem.build_field(None, rates, problem.build_points(data, path))
    return _build_reference(noise, field, data, path)


def choose_network_reference(fit: FitState) -> FitState:
    """Return a network's `fit`, or the smoothed data if its residuals exceed the noise."""
    data = fit.data
    data_fit = _build_reference(estimate_noise(data), fit.field, data, fit.path)
    if data_fit.is_noise_free:
        return data_fit
    is_close = fit.path_mse < CONFIG.max_path_mse_ratio * data_fit.variance
    if is_close or not data.observed.any(axis=0).all():
        return fit
    return replace(data_fit, path=smooth_trajectories(data, data_fit.noise).states)


def update_reference(problem: OdeProblem, fit: FitState) -> FitState:
    """Return a formula's `fit` with the noise of its residuals."""
    if fit.is_noise_free:  # The residuals are then not noise.
        return fit
    noise = fit_path_noise(fit.path, fit.data, problem.trainer.noise_kind)
    return _build_reference(noise, fit.field, fit.data, fit.path)


def compute_columns(problem: OdeProblem, fit: FitState) -> Array:
    """Return the variables along the path of `fit` in the user's units, (variables, samples)."""
    return problem.scaling.invert_values(as_array(fit.points)).T.copy()


def _build_reference(
    noise: NoiseModel, field: VectorField, data: Trajectories, path: Array
) -> FitState:
    fit = FitState.from_noise_model(noise, field, data, path)
    return replace(fit, path=np.array(data.values)) if fit.is_noise_free else fit
