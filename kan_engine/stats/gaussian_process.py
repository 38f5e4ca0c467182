"""A Gaussian process with a Matern 5/2 kernel and closed-form leave-one-out residuals."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import blas, lapack
from scipy.optimize import minimize

from kan_engine.arrays import Array

_INITIAL_NOISE_RATIO = 1e-3
_INITIAL_DISTANCE = 0.8
"""The root mean square scaled distance between two standardised rows, before any fit."""
_LOG_NOISE_BOUNDS = (-13.0, 3.0)
_LOG_SCALE_BOUNDS = (-7.0, 5.0)
_SCALE_PRIOR_PRECISION = 0.2
_MAX_EVALUATIONS = 20


class Kernel(NamedTuple):
    """The hyperparameters, for standardised inputs and unit signal variance."""

    input_scales: Array
    """The reciprocal length scale of each input."""
    noise_ratio: float

    @classmethod
    def from_input_count(cls, input_count: int) -> Self:
        scale = _INITIAL_DISTANCE / np.sqrt(2 * input_count)
        return cls(np.full(input_count, scale), _INITIAL_NOISE_RATIO)

    @classmethod
    def from_data(cls, x: Array, y: Array) -> Self:
        """Maximise the marginal likelihood of centred `y`, with the signal variance eliminated."""
        initial = cls.from_input_count(x.shape[1])
        start = np.log(np.append(initial.input_scales, initial.noise_ratio))

        def compute_cost(logs: Array) -> tuple[float, Array]:
            kernel = cls(np.exp(logs[:-1]), np.exp(logs[-1]))
            points = x * kernel.input_scales
            distances = _compute_distances(points, points)
            precision, log_determinant = kernel.invert_covariance(_compute_matern(distances))
            alpha = precision @ y
            variance = y @ alpha / len(y) + 1e-300
            adjoint = precision - np.outer(alpha, alpha / variance)
            pairs = adjoint * (1 + distances) * np.exp(-distances) / 3
            by_scales = (points * (pairs @ points)).sum(axis=0) - pairs.sum(axis=0) @ points**2
            shift = (logs - start)[:-1]
            cost = len(y) * np.log(variance) + log_determinant
            cost += _SCALE_PRIOR_PRECISION * shift @ shift
            by_noise = kernel.noise_ratio * np.trace(adjoint)
            gradient = np.append(2 * (by_scales + _SCALE_PRIOR_PRECISION * shift), by_noise)
            return cost / len(y), gradient / len(y)

        bounds = [_LOG_SCALE_BOUNDS] * x.shape[1] + [_LOG_NOISE_BOUNDS]
        options = {"maxfun": _MAX_EVALUATIONS, "ftol": 1e-3}
        logs = minimize(compute_cost, start, jac=True, bounds=bounds, options=options).x
        return cls(np.exp(logs[:-1]), float(np.exp(logs[-1])))

    def compute_covariance(self, first: Array, second: Array) -> Array:
        scales = self.input_scales
        return _compute_matern(_compute_distances(first * scales, second * scales))

    def invert_covariance(self, covariance: Array) -> tuple[Array, float]:
        """Return the inverse and log determinant of `covariance` plus noise. Overwrites it."""
        covariance[np.diag_indices_from(covariance)] += self.noise_ratio
        factor, _ = lapack.dpotrf(covariance.T, lower=True, overwrite_a=True)
        log_determinant = 2 * np.log(factor.diagonal()).sum()
        lower, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
        inverse = lower + lower.T
        inverse[np.diag_indices_from(inverse)] /= 2
        return np.asfortranarray(inverse.T), log_determinant


class GaussianProcess:
    """The posterior given centred `y` at `x`, from which rows can be removed one by one."""

    def __init__(self, kernel: Kernel, x: Array, y: Array) -> None:
        self.kernel, self.x, self.y = kernel, x, y
        self.is_retained = np.ones(len(y), dtype=bool)
        self._precision, _ = kernel.invert_covariance(kernel.compute_covariance(x, x))
        self._alpha = self._precision @ y

    def compute_loo_residuals(self) -> tuple[Array, Array]:
        """Return each retained row's leave-one-out residual and its relative standard deviation."""
        precisions = self._precision.diagonal()[self.is_retained]
        return self._alpha[self.is_retained] / precisions, precisions**-0.5

    def remove_row(self, index: int) -> None:
        """Condition on the other rows only, by a rank-one update of the precision matrix."""
        column = self._precision[:, index].copy()
        self._alpha -= column * (self._alpha[index] / column[index])
        self._precision = blas.dger(
            -1 / column[index], column, column, a=self._precision, overwrite_a=True
        )
        self.is_retained[index] = False

    def predict_means(self, x: Array) -> Array:
        return self.kernel.compute_covariance(x, self.x) @ self._alpha

    def predict_stds(self, x: Array) -> Array:
        """Return the relative standard deviation of a new measurement at each row of `x`."""
        covariance = self.kernel.compute_covariance(x, self.x)
        explained = ((covariance @ self._precision) * covariance).sum(axis=1)
        return np.sqrt((1 - explained).clip(min=0) + self.kernel.noise_ratio)


def _compute_distances(first: Array, second: Array) -> Array:
    squares = first @ (-2 * second.T)
    squares += np.square(first).sum(axis=1)[:, None]
    squares += np.square(second).sum(axis=1)
    return np.sqrt(squares.clip(min=0, out=squares), out=squares)


def _compute_matern(distances: Array) -> Array:
    """Return (1 + d + d**2 / 3) * exp(-d), in place where possible: these arrays are large."""
    values = distances / 3
    values += 1
    values *= distances
    values += 1
    decay = np.negative(distances)
    values *= np.exp(decay, out=decay)
    return values
