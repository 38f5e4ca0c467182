"""The states' noise model in scaled units, for training networks by multiple shooting."""

from collections.abc import Sequence

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.spec.noise import NoiseName
from kan_engine.stats.noise import NoiseModel, fit_noise_model

NOISE_FREE_STD = 2e-3
"""Below this scaled standard deviation, the measurements are taken as the states themselves."""
MIN_STD = 1e-9
RELATIVE_VARIANCE_FRACTIONS = np.array([0.0, 0.5, 0.9, 0.99, 0.998])
"""The fractions of the variance that are tried for the relative part."""
MIN_LOG_LIKELIHOOD_GAIN = 0.08
"""The gain per residual that a relative part must bring, in addition to 4 in total."""
MAX_WEIGHT_RATIO = 30.0
"""No state has more than this many times the weight of the noisiest, so that all are fitted."""
MAX_FLOOR_RATIO = 30.0
"""A requested relative or Poisson model has a floor of at least its RMS value over this."""
_NORMAL_MAD = 0.6745


def fit_state_noise(
    samples: Sequence[Array], zero_levels: Array, kind: NoiseName = "auto", *, robust: bool = False
) -> NoiseModel:
    """Fit each state's noise to its (2, count) array of residuals and of the values at them."""
    models = []
    for (residuals, values), zero_level in zip(samples, zero_levels, strict=True):
        magnitudes = values - zero_level
        if not np.any(residuals):
            model = NoiseModel(MIN_STD)
        elif kind == "auto":
            model = _select_state_noise(residuals, magnitudes, robust)
        else:
            model = fit_noise_model(magnitudes, residuals, kind)
            rms_std = np.sqrt(np.mean(model.compute_std(magnitudes) ** 2))
            model = model._replace(floor=max(model.floor, rms_std / MAX_FLOOR_RATIO, MIN_STD))
        models.append(model)
    return NoiseModel.from_columns(models)


def fit_path_noise(
    path: Array, data: Trajectories, kind: NoiseName = "auto", *, robust: bool = False
) -> NoiseModel:
    """Fit the noise of a measurement of weight 1 to the distances of `data` from `path`."""
    residuals = (path - data.values) * data.measurement_weights
    samples = np.stack([residuals, path]).transpose(2, 0, 1)
    observed = [each[:, mask] for each, mask in zip(samples, data.observed.T, strict=True)]
    return fit_state_noise(observed, data.zero_levels, kind, robust=robust)


def compute_residual_weights(noise: NoiseModel, path: Array, data: Trajectories) -> Array:
    """Return inverse standard deviations (samples, states), with a geometric mean of 1."""
    stds, is_measured = noise.compute_std(path - data.zero_levels), data.observed.any(axis=0)
    levels = np.sqrt(np.mean(stds**2, axis=0))
    stds *= np.maximum(levels, levels[is_measured].max() / MAX_WEIGHT_RATIO) / levels
    typical_std = np.exp(np.log(stds[data.observed]).mean())
    return np.where(is_measured, typical_std / stds, 1.0)


def _select_state_noise(residuals: Array, values: Array, robust: bool) -> NoiseModel:
    """Select a floor and a relative part by Gaussian likelihood.

    Unlike `fit_noise_model`, this counts large residuals in full unless `robust` is set. During
    training they are the network's own error, which the weights must not discount.
    """
    power, fractions = max(float(np.mean(values**2)), MIN_STD), RELATIVE_VARIANCE_FRACTIONS
    shapes = 1 - fractions[:, None] + fractions[:, None] * values**2 / power
    variances = np.mean(residuals**2 / shapes, axis=1)
    costs = (np.log(variances) + np.log(shapes).mean(axis=1)) / 2
    is_relative = costs[0] - costs.min() > MIN_LOG_LIKELIHOOD_GAIN + 4 / len(residuals)
    best = int(costs.argmin()) if is_relative else 0
    std = np.sqrt(variances[best])
    if robust:  # A fast transient leaves large differences that are not noise.
        std = min(std, 1.2 * (np.median(np.abs(residuals) / np.sqrt(shapes[best])) / _NORMAL_MAD))
    return NoiseModel(
        max(std * np.sqrt(1 - fractions[best]), MIN_STD), std * np.sqrt(fractions[best] / power)
    )
