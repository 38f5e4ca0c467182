"""Fit rate expressions and their path to measurements, fast enough to compare hundreds of systems.

The state at every sample is an unknown, and each interval's flow joins it to the next. Linearized
along the current path, the defects of the measurements have a block tridiagonal covariance, and
whitening them eliminates the states (the Gauss-Helmert model, or an iterated Kalman smoother).
Where the path has converged, the whitened residuals give the likelihood of a simulation. No
integration is longer than one interval, so neither chaos nor a poor start makes a fit diverge.
"""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpbtrf, dtbtrs

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.dynamics.interval_flows import Intervals, integrate_intervals
from kan_engine.kernels.tape import Tape, compile_tape, run_tape

_CALL_COST = 5e5
"""The Python overhead of one linearization, as a number of arithmetic operations."""
_NO_TERMS = compile_tape([], [])


@dataclass(frozen=True)
class PathFitConfig:
    """The limits of one fit. A standard deviation is a multiple of a measurement's."""

    unobserved_std: float = 100.0
    """Around the current path, so it only limits the step of a value that was not measured."""
    max_iterations: int = 14
    max_rejections: int = 4
    max_steps: int = 200
    """The integrator's limit for one interval."""
    max_loss_increase: float = 1.5
    """The loss is an estimate until the path converges, so a step may raise it by this factor."""
    deviance_tolerance: float = 0.1
    min_loss_tolerance: float = 1e-3
    """For noise-free data, as a fraction of the loss."""


PATH_FIT_CONFIG = PathFitConfig()


class PathLinearization(NamedTuple):
    """`residuals - columns @ step` estimates the whitened residuals after a step."""

    constants: Array
    path: Array
    residuals: Array
    """(intervals x states)"""
    columns: Array
    """(intervals x states, constants + states x terms)"""
    transitions: Array
    """(intervals, states, states): the derivative of each flow by its first sample."""
    cholesky_factor: Array | None
    """Of the defects' covariance, in LAPACK's lower band storage. None without noise."""

    @property
    def loss(self) -> float:
        return float(self.residuals @ self.residuals)


class PathFitter:
    """Everything is in the user's units.

    Args:
        stds: (samples, states): the measurements' standard deviations, up to one factor.
        tolerance: The error of an integration step, as a multiple of `stds`.
        is_noise_free: Whether to take the measurements as the path, and fit one-step errors.
    """

    def __init__(
        self, data: Trajectories, stds: Array, tolerance: float, *, is_noise_free: bool
    ) -> None:
        self.data, self.is_noise_free, self._starts = data, is_noise_free, data.interval_starts
        known = data.get_known_states(slice(None))
        self._values = np.where(np.isnan(known), data.values, known)
        self._is_given, self._end_stds = np.isfinite(self._values), stds[self._starts + 1]
        factors = np.where(data.observed, 1.0, PATH_FIT_CONFIG.unobserved_std)
        self._variances = np.where(np.isnan(known), factors * stds, 0.0) ** 2
        self._gains = data.get_jumps(self._starts)[0][:, None]
        self._is_joined = (np.diff(self._starts) == 1)[:, None, None]
        self._tolerances = tolerance * self._end_stds
        self._durations, self._inputs = (
            np.require(each, float, ["C", "W"]) for each in (data.durations, data.interval_inputs)
        )
        self.cost = 0.0
        """About how many arithmetic operations all calls have taken."""

    def fit_system(self, system: EquationSystem, path: Array) -> PathLinearization | None:
        """Run Levenberg-Marquardt from `path`. Return None if the rates cannot be integrated."""
        config, step_sizes = PATH_FIT_CONFIG, self._durations.copy()
        path = self._values if self.is_noise_free else path
        current = self._linearize(system, system.initial_constants, path, step_sizes)
        if current is None:
            return None
        tolerance = max(
            config.deviance_tolerance / len(current.residuals),
            config.min_loss_tolerance * self.is_noise_free,
        )
        damping, loss_change = 1e-9, 0.0 if self.is_noise_free else math.inf
        for iteration in range(config.max_iterations):
            max_loss = current.loss * (1.0 if self.is_noise_free else config.max_loss_increase)
            for rejection_count in range(config.max_rejections + 1):
                constants = _solve_step(system, current, damping)
                residuals = current.residuals - current.columns @ (constants - current.constants)
                reduction = current.loss - residuals @ residuals
                if max(reduction, loss_change) <= tolerance * current.loss:
                    return current
                path = self._estimate_path(current, residuals, 0.5**rejection_count)
                trial = self._linearize(system, constants, path, step_sizes)
                # The first loss is not that of a consistent path.
                if trial and (trial.loss < max_loss or not (iteration or self.is_noise_free)):
                    break
                damping = max(30 * damping, 1e-5)
            else:
                return current if self.is_noise_free else None
            if not self.is_noise_free:
                loss_change = abs(trial.loss - residuals @ residuals)
            damping *= 0.1 if trial.loss < current.loss else 10
            current = trial
        return current

    def linearize_terms(
        self, system: EquationSystem, path: Array, terms: Tape, *, use_quadrature: bool
    ) -> PathLinearization | None:
        """Return further columns, for each state and term. One is not finite if its term is not.

        Args:
            use_quadrature: Integrate the terms along `path` instead of the flow of `system`.
        """
        flows = self._integrate(
            system, system.initial_constants, path, terms, self._durations.copy()
        )
        if flows is not None and use_quadrature:
            integrals = self._integrate_along_path(terms, path)
            columns = np.kron(np.eye(path.shape[1]), integrals[:, None])
            flows[:, :, -columns.shape[2] :] = columns
        return self._whiten_flows(flows, system.initial_constants, path)

    def _linearize(
        self, system: EquationSystem, constants: Array, path: Array, step_sizes: Array
    ) -> PathLinearization | None:
        flows = self._integrate(system, constants, path, _NO_TERMS, step_sizes)
        return self._whiten_flows(flows, constants, path)

    def _integrate(
        self, system: EquationSystem, constants: Array, path: Array, terms: Tape, step_sizes: Array
    ) -> Array | None:
        """Return the output of `integrate_intervals`, or None if the integration fails."""
        starts, size, count = self._starts, path.shape[1], len(constants)
        flows = np.empty((len(starts), size, 1 + size + count + size * len(terms.output_slots)))
        intervals = Intervals(
            np.ascontiguousarray(self.data.apply_events(path[starts], starts)),
            self._durations,
            self._inputs,
            self._tolerances,
            step_sizes,
        )
        max_steps = PATH_FIT_CONFIG.max_steps
        step_count = integrate_intervals(system.tape, constants, terms, intervals, max_steps, flows)
        step_cost = 6 * size * (system.tape.slot_count + 6 * flows.shape[2])
        self.cost += _CALL_COST + step_cost * (step_count if step_count >= 0 else 10 * len(starts))
        is_finite = step_count >= 0 and np.isfinite(flows[:, :, : 1 + size + count]).all()
        return flows if is_finite else None

    def _integrate_along_path(self, terms: Tape, path: Array) -> Array:
        """Return (intervals, terms) by Simpson's rule, with midpoints from a local cubic."""
        starts, durations = self._starts, self._durations[:, None]
        first, last = self.data.apply_events(path[starts], starts), path[starts + 1]
        slopes, middle = (last - first) / durations, (first + last) / 2
        is_smooth = self._is_joined[:, 0] & ~self.data.has_events[starts[1:], None]
        curvatures = (slopes[2:] - slopes[:-2]) * is_smooth[1:] * is_smooth[:-1]
        curvatures /= durations[1:-1] + (durations[2:] + durations[:-2]) / 2
        middle[1:-1] -= curvatures * durations[1:-1] ** 2 / 8
        inputs = self._inputs[:, 0], self._inputs.mean(axis=1), self._inputs[:, 1]
        values = (
            run_tape(terms, np.zeros(0), np.hstack(point).T).T
            for point in zip((first, middle, last), inputs, strict=True)
        )
        return durations / 6 * sum(map(operator.mul, (1, 4, 1), values))

    def _whiten_flows(
        self, flows: Array | None, constants: Array, path: Array
    ) -> PathLinearization | None:
        if flows is None:
            return None
        starts, size, count = self._starts, path.shape[1], len(constants)
        transitions = flows[:, :, 1 : 1 + size] * self._gains
        right_sides = flows[:, :, size:]
        right_sides[:, :, 0] = path[starts + 1] - flows[:, :, 0]
        if self.is_noise_free:
            factor, whitened = None, right_sides / self._end_stds[:, :, None]
            whitened = whitened.reshape(len(starts) * size, -1)
        else:
            errors = np.where(self._is_given, self._values - path, 0.0)
            right_sides[:, :, 0] += errors[starts + 1]
            right_sides[:, :, 0] -= np.einsum("kij,kj->ki", transitions, errors[starts])
            factor, status = dpbtrf(self._build_covariance(transitions), lower=1)
            if status:
                return None
            whitened = dtbtrs(factor, right_sides.reshape(len(starts) * size, -1), uplo="L")[0]
        result = PathLinearization(
            constants, path, whitened[:, 0], whitened[:, 1:], transitions, factor
        )
        return result if np.abs(whitened[:, : 1 + count]).max() < 1e140 else None

    def _build_covariance(self, transitions: Array) -> Array:
        """Return the covariance of the measurements' defects, in lower band storage."""
        count, size, _ = transitions.shape
        weighted = transitions * self._variances[self._starts, None]
        # Each interval has its diagonal block, the block below that, and zeros.
        blocks, indices = np.zeros((count, 3 * size, size)), np.arange(size)
        blocks[:, :size] = np.einsum("kij,klj->kil", weighted, transitions)
        blocks[:, indices, indices] += self._variances[self._starts + 1]
        blocks[:-1, size : 2 * size] = -weighted[1:] * self._is_joined
        band = blocks[:, indices[:, None] + np.arange(2 * size), indices[:, None]]
        return band.reshape(count * size, 2 * size).T

    def _estimate_path(
        self, current: PathLinearization, residuals: Array, fraction: float
    ) -> Array:
        """Move by `fraction` toward the smoothed path that has these whitened `residuals`."""
        if current.cholesky_factor is None:
            return current.path
        multipliers = dtbtrs(current.cholesky_factor, residuals[:, None], uplo="L", trans="T")[0]
        multipliers, errors = (
            multipliers.reshape(len(self._starts), -1),
            np.zeros(current.path.shape),
        )
        errors[self._starts + 1] = multipliers
        errors[self._starts] -= np.einsum("kij,ki->kj", current.transitions, multipliers)
        path = np.where(self._is_given, self._values, current.path) - self._variances * errors
        return current.path + fraction * (path - current.path)


def _solve_step(system: EquationSystem, current: PathLinearization, damping: float) -> Array:
    """Return the constants after a Marquardt step. One that is held at a bound does not move."""
    constants, gradient = current.constants, current.residuals @ current.columns
    hessian = current.columns.T @ current.columns
    is_held = (constants <= system.lower_bounds) & (gradient <= 0)
    is_held |= (constants >= system.upper_bounds) & (gradient >= 0)
    norms = np.sqrt(hessian.diagonal())
    units = np.where(is_held | (norms < 1e-140), 0.0, 1 / norms.clip(min=1e-140))
    scaled = hessian * np.outer(units, units) + max(damping, 1e-13) * np.eye(len(units))
    return system.clip_constants(constants + units * np.linalg.solve(scaled, units * gradient))
