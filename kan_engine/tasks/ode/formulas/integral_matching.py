"""Trajectories as a regression for each rate: a state's change is the integral of its rate.

No slope is taken of noisy data. The residuals of neighboring intervals share noise, both through
the measured ends and through the states at which the rate is evaluated, so they are whitened by
their covariance. To first order that makes least squares here the same as fitting a simulation.
"""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.linalg import block_diag, cholesky, solve_triangular
from scipy.ndimage import maximum_filter1d

from kan_engine.arrays import Array, as_array
from kan_engine.dynamics.smoothing import estimate_noise
from kan_engine.dynamics.trainer import FitState
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG


class IntegralSystem(NamedTuple):
    """`target` is `rates @ operator` plus noise of variance 1, for rates at the samples."""

    operator: Array
    target: Array


def build_integral_systems(fit: FitState) -> list[IntegralSystem]:
    """Return one system for each state, in scaled units, along the path of `fit`."""
    data, times = fit.data, [fit.data.times[span] for span in fit.data.continuous_slices]
    quadrature = block_diag(*(_build_quadrature(t, CONFIG.spline_degree) for t in times))
    coarse_quadrature = block_diag(*(_build_quadrature(t, CONFIG.spline_degree - 2) for t in times))
    difference = block_diag(*(np.diff(np.eye(len(t)), axis=0) for t in times))
    linearization = fit.field.linearize(fit.points, fit.field.weights.detach())
    jacobian = np.nan_to_num(as_array(linearization.input_jacobian), posinf=0, neginf=0)
    rates = np.vstack(
        [_estimate_rates(fit.data.times[span], fit.path[span]) for span in data.continuous_slices]
    )
    values = np.where(data.observed, data.values, fit.path)
    noise = estimate_noise(data) if fit.is_noise_free else fit.noise
    spreads = noise.compute_std(fit.path - data.zero_levels) * np.where(
        data.observed, 1.0, CONFIG.unobserved_std_factor
    )
    changes = difference @ values
    systems = []
    for state in range(values.shape[1]):
        quadrature_errors = maximum_filter1d(
            np.abs((quadrature - coarse_quadrature) @ rates[:, state]), 5
        )
        covariance = np.diag(quadrature_errors**2)
        for other in range(values.shape[1]):
            response = (other == state) * difference - quadrature * jacobian[other, state]
            covariance += (response * spreads[:, other] ** 2) @ response.T
        factor = cholesky(covariance + np.diag(1e-9 * np.diag(covariance) + 1e-24), lower=True)
        operator = solve_triangular(factor, quadrature, lower=True).T
        systems.append(
            IntegralSystem(operator, solve_triangular(factor, changes[:, state], lower=True))
        )
    return systems


def _build_quadrature(times: Array, degree: int) -> Array:
    """(intervals, samples): the integral over each interval of a spline through the samples."""
    if len(times) == 1:
        return np.zeros((0, 1))
    spline = make_interp_spline(times, np.eye(len(times)), k=_limit_degree(len(times), degree))
    return np.diff(spline.antiderivative()(times), axis=0)


def _estimate_rates(times: Array, path: Array) -> Array:
    if len(times) == 1:
        return np.zeros_like(path)
    return make_interp_spline(times, path, k=_limit_degree(len(times), CONFIG.spline_degree))(
        times, nu=1
    )


def _limit_degree(sample_count: int, degree: int) -> int:
    return min(degree, sample_count - 1 - sample_count % 2)
