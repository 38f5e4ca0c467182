"""Integral matching in transformed coordinates, on the measurements alone.

With g the state transform and u the warped time, a state's change in g is the integral of
g' * rate * dt/du over u. That integrand is smooth for exponentials and power laws over any range.

Each term of a rate inherits the noise of the states. In a stiff system large terms nearly cancel,
so their noise exceeds the net change, and the weights depend on the size of the unknown terms. The
`estimate_*_noise` methods give that size under different assumptions.
"""

from itertools import pairwise

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.ndimage import maximum_filter1d

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.coordinates import StateCoordinates, warp_times
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.kernels.tape import differentiate_tape
from kan_engine.symbolic.problem import RegressionProblem, describe_inputs
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG
from kan_engine.tasks.ode.formulas.multiscale.config import MULTISCALE_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.rate_forms import make_rate_description_length

STENCIL_SIZE = 4
"""The quadrature integrates a cubic through the nearest samples."""


class RateRegressions:
    """Builds each state's regression from trajectories with every state at every sample."""

    def __init__(self, data: Trajectories, coordinates: StateCoordinates) -> None:
        self._data, self._coordinates = data, coordinates
        self.columns = np.hstack([data.values, data.exogenous_inputs]).T.copy()
        self._transformed = coordinates.transform_values(data.values)
        self._derivatives = coordinates.compute_derivatives(data.values)
        self._warped_times, self._time_derivatives = np.hstack(
            [warp_times(data.times[span]) for span in data.slices]
        )
        peaks = np.abs(data.values).max(axis=0)
        relative_stds = coordinates.stds / (peaks * coordinates.compute_derivatives(peaks))
        self._rate_error = max(relative_stds[peaks > 0].max(initial=0), CONFIG.min_rate_error)

    def estimate_nonstiff_noise(self, state: int) -> Array:
        """Return no noise beyond that of the net rate, which `build_problem` always includes."""
        return np.zeros_like(self._data.values[:, state])

    def estimate_stiff_noise(self, state: int) -> Array:
        """Return a rate's noise at each sample if its terms stay as large as its peak."""
        data, threshold = self._data, CONFIG.significant_change * self._coordinates.stds[state]
        peak_rates = []
        for span in data.slices:
            times, values = data.times[span], data.values[span, state]
            transformed, peak_rate = self._transformed[span, state], 0.0
            for lag in (1, STENCIL_SIZE):
                is_significant = np.abs(transformed[lag:] - transformed[:-lag]) > threshold
                rates = np.abs(values[lag:] - values[:-lag]) / (times[lag:] - times[:-lag])
                peak_rate = rates[is_significant].max(initial=peak_rate)
            peak_rates.append(peak_rate)
        return self._rate_error * data.repeat_per_sample(np.array(peak_rates))

    def estimate_system_noise(self, state: int, system: EquationSystem) -> Array:
        """Return a rate's noise at each sample, propagated through the Jacobian of `system`."""
        jacobian = differentiate_tape(system.tape, system.initial_constants, self.columns)[1]
        state_stds = (self._coordinates.stds / self._derivatives).T
        terms = jacobian[state, : len(state_stds)] * state_stds
        return np.nan_to_num(np.linalg.norm(terms, axis=0), posinf=0.0)

    def build_problem(self, state: int, rate_noise: Array) -> RegressionProblem:
        """Return the regression, whitened by the covariance of its residuals."""
        transformed, std = self._transformed[:, state], self._coordinates.stds[state]
        runs = self._split_runs(state)
        starts = np.concatenate([run[:-1] for run in runs])
        identity = np.eye(len(transformed))
        difference = identity[starts + 1] - identity[starts]
        quadrature = np.vstack([_build_quadrature(self._warped_times, run) for run in runs])
        quadrature *= self._derivatives[:, state] * self._time_derivatives
        changes = difference @ transformed
        curvatures = np.concatenate([_measure_curvature(transformed[run], std) for run in runs])
        variances = (
            (self._rate_error * changes) ** 2
            + (CONFIG.curvature_error * curvatures) ** 2
            + (np.abs(quadrature) @ rate_noise) ** 2
        )
        factor = cholesky(std**2 * difference @ difference.T + np.diag(variances), lower=True)
        return RegressionProblem(
            describe_inputs(self.columns),
            self.columns,
            solve_triangular(factor, changes, lower=True),
            make_rate_description_length(len(self.columns)),
            operator=solve_triangular(factor, quadrature, lower=True).T,
            error_floor=FORMULA_CONFIG.whitened_error_floor,
        )

    def _split_runs(self, state: int) -> list[Array]:
        """Return runs of sample indices, split where the state jumps to or from zero."""
        magnitudes, offsets = np.abs(self._transformed[:, state]), self._data.continuous_offsets
        is_jump = np.abs(np.diff(magnitudes)) > CONFIG.max_jump
        is_jump &= np.minimum(magnitudes[1:], magnitudes[:-1]) < 1
        edges = np.union1d(offsets, np.flatnonzero(is_jump) + 1)
        if (np.diff(edges) < STENCIL_SIZE).all():
            edges = offsets
        return [np.arange(start, stop) for start, stop in pairwise(edges) if stop - start > 1]


def _build_quadrature(times: Array, run: Array) -> Array:
    """Return (intervals of `run`, samples): the integrals of local Lagrange polynomials."""
    size, intervals = min(STENCIL_SIZE, len(run)), np.arange(len(run) - 1)
    stencils = run[(intervals - 1).clip(0, len(run) - size)[:, None] + np.arange(size)]
    durations = np.diff(times[run])[:, None]
    nodes = (times[stencils] - times[run[:-1], None]) / durations
    powers = np.arange(size)[:, None]
    weights = np.linalg.solve(nodes[:, None, :] ** powers, 1 / (powers + 1))[..., 0]
    quadrature = np.zeros((len(intervals), len(times)))
    quadrature[intervals[:, None], stencils] = durations * weights
    return quadrature


def _measure_curvature(values: Array, std: float) -> Array:
    """Return, for each interval, how far the nearby third differences exceed the noise."""
    if len(values) < STENCIL_SIZE:
        return np.abs(np.diff(values))
    excess = np.abs(np.diff(values, 3)) - 3 * np.sqrt(20) * std
    return maximum_filter1d(np.pad(excess.clip(min=0), 1, mode="edge"), 3)
