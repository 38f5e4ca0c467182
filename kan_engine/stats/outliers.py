"""The test for outliers: residuals that neither the noise nor a local misfit explains."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from kan_engine.arrays import Array


@dataclass(frozen=True)
class OutlierConfig:
    """The thresholds of the outlier test."""

    false_alarm_rate: float = 1e-3
    """The probability that a sample with Gaussian noise has any outlier."""
    min_score: float = 5.0
    """In standard deviations."""
    min_relative_error: float = 1e-3
    """A smaller error, as a fraction of the value, is rounding or approximation error."""
    min_error_fraction: float = 1e-6
    """Likewise, as a fraction of the median magnitude of the values."""
    min_degrees_of_freedom: int = 3
    neighbor_count: int = 2
    min_neighbor_ratio: float = 0.25
    """A neighbour whose residual is this fraction of an outlier's confirms it as signal."""
    max_tested_rows: int = 200


DEFAULT_OUTLIER_CONFIG = OutlierConfig()


def find_outliers(
    observed: Array,
    predicted: Array,
    stds: Array,
    parameter_count: float = 0,
    config: OutlierConfig = DEFAULT_OUTLIER_CONFIG,
) -> Array:
    """Return the mask of the rows that fail a Bonferroni-corrected t test."""
    errors = np.abs(observed - predicted)
    mask = errors > config.min_score * stds
    mask &= errors > config.min_relative_error * np.abs(predicted)
    mask &= errors > config.min_error_fraction * np.median(np.abs(observed))
    degrees_of_freedom = len(errors) - mask.sum() - parameter_count
    if degrees_of_freedom < config.min_degrees_of_freedom:
        return np.zeros_like(mask)
    threshold = -stdtrit(degrees_of_freedom, config.false_alarm_rate / (2 * len(errors)))
    return mask & (errors > threshold * stds)


def find_isolated_rows(
    rows: Array, residuals: Array, inputs: Array, config: OutlierConfig = DEFAULT_OUTLIER_CONFIG
) -> Array:
    """Return for each index in `rows` whether none of its nearest neighbours shares its residual.

    A gross error is independent of its neighbours, whereas a peak that the model misses is not.
    `inputs` has shape (all rows, coordinates), in any units.
    """
    points = np.nan_to_num(inputs - np.nanmean(inputs, axis=0))
    points = points / np.where(points.any(axis=0), points.std(axis=0), 1.0)
    count = min(config.neighbor_count, len(points) - 1)
    is_isolated = np.ones(len(rows), dtype=bool)
    for index, row in enumerate(rows):
        distances = np.square(points - points[row]).sum(axis=1)
        distances[row] = np.inf
        neighbors = np.argpartition(distances, count - 1)[:count]
        is_isolated[index] = (
            residuals[neighbors] / residuals[row] < config.min_neighbor_ratio
        ).all()
    return is_isolated
