"""Integral matching: compare each change of the measured states with the integral of the rates.

It needs no ODE solver, and the constants that enter the rates linearly are solved exactly.
"""

from itertools import compress

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.problem import EstimationProblem
from kan_engine.kernels.tape import differentiate_tape
from kan_engine.spec.expression import collect_constants, find_linear_constants

MAX_WINDOWS = 200
WINDOW_INTERVAL_FRACTION = 0.04
"""A window has this fraction of a trajectory's intervals, so that its change exceeds the noise."""
QUADRATURE_ERROR = 0.3
"""The assumed error of an integral, as a fraction of its terms. It dominates for stiff rates."""


class IntegralMatcher:
    """Matches over windows in which every state was measured. `window_count` can be 0."""

    def __init__(self, problem: EstimationProblem) -> None:
        self._system = system = problem.system
        data, path, scales = problem.data, problem.interpolated_path, problem.scales
        lengths = np.diff(data.offsets) - 1
        length = int(np.clip(WINDOW_INTERVAL_FRACTION * np.median(lengths), 1, 8))
        intervals = np.arange(len(data.durations) - length + 1)[::length, None] + np.arange(length)
        samples = data.interval_starts[intervals]
        is_usable = samples[:, -1] - samples[:, 0] == length - 1
        is_usable &= np.isfinite(path[samples[:, -1] + 1]).all(axis=1)
        if data.has_events.any():  # The interpolated path is wrong beside a jump.
            is_usable &= ~data.has_events[samples].any(axis=1)
            is_usable &= data.observed[[samples[:, 0], samples[:, -1] + 1]].all(axis=(0, 2))
        stride = int(is_usable.sum()) // MAX_WINDOWS + 1
        intervals, samples = intervals[is_usable][::stride], samples[is_usable][::stride]
        self.window_count = len(intervals)
        states = np.stack([path[samples], path[samples + 1]], axis=2)
        points = np.concatenate([states, data.interval_inputs[intervals]], axis=3)
        self._points = points.reshape(-1, len(system.variables)).T.copy()
        self._quadrature = np.repeat(data.durations[intervals] / 2, 2, axis=1)
        first, last = path[samples[:, 0]], path[samples[:, -1] + 1]
        self._changes = (last - first).T
        magnitudes = np.maximum(np.abs(first), np.abs(last))
        self._stds = (np.hypot(magnitudes, scales.crossovers) * scales.spreads).T
        is_free = system.lower_bounds < system.upper_bounds
        free_names = list(compress(collect_constants(system.rates), is_free))
        linear = list(find_linear_constants(system.rates, free_names))
        self._is_linear = np.isin(system.constant_names, linear)

    def match_constants(self, constants: Array) -> tuple[Array, float]:
        """Return `constants` with the linear ones solved, and the robust loss of the match."""
        solved = np.where(self._is_linear, 0.0, constants)
        rates, _, jacobian = differentiate_tape(self._system.tape, solved, self._points)
        rates, jacobian = rates[: len(self._changes)], jacobian[: len(self._changes)]
        targets = self._changes - self._integrate(rates)
        columns = self._integrate(jacobian[:, self._is_linear]).transpose(0, 2, 1)
        if not (np.isfinite(targets).all() and np.isfinite(columns).all()):
            return constants, np.inf
        stds, solution = self._stds, constants[self._is_linear]
        for _ in range(2 if len(solution) else 0):
            term_sizes = np.abs(columns) @ np.abs(solution)
            stds = np.hypot(self._stds, QUADRATURE_ERROR * term_sizes)
            design = (columns / stds[..., None]).reshape(-1, len(solution))
            norms = np.linalg.norm(design, axis=0)
            if not (np.isfinite(norms) & (norms > 0)).all():
                return constants, np.inf
            solution = np.linalg.lstsq(design / norms, (targets / stds).ravel())[0] / norms
        solved[self._is_linear] = solution
        solved = self._system.clip_constants(solved)
        residuals = (columns @ solved[self._is_linear] - targets) / self._stds
        return solved, float(np.log1p((10 * residuals) ** 2).mean())

    def _integrate(self, values: Array) -> Array:
        """Apply the trapezoidal rule, from (..., points) to (..., windows)."""
        shape = *values.shape[:-1], *self._quadrature.shape
        return (values.reshape(shape) * self._quadrature).sum(axis=-1)
