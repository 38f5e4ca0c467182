"""The noise model of networks, formulas and ODEs, and its robust estimation from residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.noise import NoiseKind, NoiseName

MIN_STD = 1e-150
_NORMAL_MAD = 0.6745
_MIN_RELATIVE_SCALE = 1e-12
"""Of the largest residual. It keeps the scale positive when most residuals are exactly zero."""


@dataclass(frozen=True)
class NoiseConfig:
    """The thresholds of `fit_noise_model`."""

    min_gain: float = 4.0
    """The log likelihood by which a noise model must beat the default one."""
    min_gain_per_residual: float = 0.0
    """Added to `min_gain` for each residual. Raise it where residuals are correlated."""
    inlier_threshold: float = 4.0
    """In standard deviations. Larger residuals do not enter the estimate of the scale."""
    crossover_count: int = 12
    """How many values are tried for the magnitude at which the floor stops dominating."""
    max_dynamic_range: float = 1e12
    max_residuals: int = 5000
    """Longer samples are thinned to select the shape."""


DEFAULT_NOISE_CONFIG = NoiseConfig()


class NoiseModel(NamedTuple):
    """The variance at a value v is `floor**2 + (relative * v)**2 + poisson * |v|`.

    Each field is a number, or an array with one entry for each column of the values.
    """

    floor: Array | float
    relative: Array | float = 0.0
    poisson: Array | float = 0.0

    @classmethod
    def from_columns(cls, models: Sequence[Self]) -> Self:
        """Stack the models of single columns."""
        return cls(*np.array(models, dtype=float).T)

    @property
    def kind(self) -> NoiseKind:
        if np.any(self.relative):
            return "relative"
        return "poisson" if np.any(self.poisson) else "constant"

    def compute_std(self, values: Array, sigma: Array | None = None) -> Array:
        """Return the standard deviation at predicted `values`, measured from their true zero.

        A model that was fitted with given standard deviations `sigma` is a factor on them.
        """
        std = np.hypot(self.floor, self.relative * values)
        if np.any(self.poisson):
            std = np.hypot(std, np.sqrt(self.poisson * np.abs(values)))
        return std if sigma is None else std * sigma

    def scale_std(self, factor: Array | float) -> Self:
        """Return the model whose standard deviation is `factor` times this one's."""
        return type(self)(
            self.floor * factor, self.relative * factor, self.poisson * factor * factor
        )


def estimate_scale(
    residuals: Array, parameter_count: float = 0, config: NoiseConfig = DEFAULT_NOISE_CONFIG
) -> float:
    """Return the standard deviation of the inliers: a reweighted median absolute deviation.

    A fit can bring `parameter_count` residuals to zero, so that many are discounted.
    """
    return float(_estimate_scales(residuals[None], parameter_count, config)[0])


def _estimate_scales(residuals: Array, parameter_count: float, config: NoiseConfig) -> Array:
    """Return `estimate_scale` for each row of `residuals`."""
    magnitudes, count = np.sort(np.abs(residuals)), residuals.shape[1]
    fitted_count = min(int(parameter_count), count - 1)
    min_scales = np.maximum(_MIN_RELATIVE_SCALE * magnitudes[:, -1], MIN_STD)
    scales = np.maximum(magnitudes[:, (count + fitted_count) // 2] / _NORMAL_MAD, min_scales)
    for _ in range(2):
        is_inlier = magnitudes < config.inlier_threshold * scales[:, None]
        inliers = np.where(is_inlier, magnitudes, 0.0) / scales[:, None]
        freedom = np.maximum(is_inlier.sum(axis=1) - fitted_count, 1)
        scales = np.maximum(scales * np.sqrt(np.vecdot(inliers, inliers) / freedom), min_scales)
    return scales


def fit_noise_model(
    predicted: Array,
    residuals: Array,
    noise: NoiseName = "auto",
    *,
    sigma: Array | None = None,
    parameter_count: float = 0,
    config: NoiseConfig = DEFAULT_NOISE_CONFIG,
) -> NoiseModel:
    """Fit one column's noise by maximum likelihood, with little influence from outliers.

    All arrays are finite and have shape (rows,). `sigma` takes precedence over `noise`.
    """
    shape = NoiseModel(1.0)
    if sigma is None and noise != "constant" and predicted.any() and residuals.any():
        stride = -(-len(residuals) // config.max_residuals)
        shape = _select_shape(predicted[::stride], residuals[::stride], noise, config)
    standardized = residuals / shape.compute_std(predicted, sigma)
    return shape.scale_std(estimate_scale(standardized, parameter_count, config))


def fill_missing_sigma(sigma: Array) -> Array:
    """Replace the missing entries of one column of standard deviations by its median."""
    is_given = np.isfinite(sigma)
    return np.where(is_given, sigma, np.median(sigma[is_given]) if is_given.any() else 1.0)


def _select_shape(
    predicted: Array, residuals: Array, noise: NoiseName, config: NoiseConfig
) -> NoiseModel:
    """Return the most likely model up to a factor. The first candidate is the default."""
    magnitudes = np.abs(predicted)
    largest = max(magnitudes.max(), MIN_STD)
    smallest = max(magnitudes.min(), largest / config.max_dynamic_range)
    crossovers = np.geomspace(smallest / 10, largest, config.crossover_count).tolist()
    candidates = [NoiseModel(1.0)] if noise == "auto" else []
    if noise in ("auto", "relative"):
        candidates += [NoiseModel(1.0, relative=1 / value) for value in crossovers]
    if noise in ("auto", "poisson"):
        candidates += [NoiseModel(1.0, poisson=1 / value) for value in crossovers]
    shapes = NoiseModel(*np.array(candidates, dtype=float).T[:, :, None])
    costs = _compute_noise_costs(residuals, shapes.compute_std(predicted), config)
    costs[0] -= config.min_gain + config.min_gain_per_residual * len(residuals)
    return candidates[int(costs.argmin())]


def compute_noise_cost(
    residuals: Array, stds: Array, config: NoiseConfig = DEFAULT_NOISE_CONFIG
) -> float:
    """Return the negative log likelihood under a Gaussian core with log-uniform tails.

    In the tails the standard deviation cancels, so an outlier favours no candidate.
    """
    return float(_compute_noise_costs(residuals, np.atleast_2d(stds), config)[0])


def _compute_noise_costs(residuals: Array, stds: Array, config: NoiseConfig) -> Array:
    """Return `compute_noise_cost` for each row of `stds` (candidates, residuals)."""
    stds = stds * _estimate_scales(residuals / stds, 0, config)[:, None]
    scores, threshold = np.abs(residuals) / stds, config.inlier_threshold
    core, tail = scores.clip(max=threshold) ** 2 / 2, np.log((scores / threshold).clip(min=1))
    return np.sum(np.log(stds) + core + tail, axis=1)
