"""One target's rows, and the weight that the noise model and the robust loss give each."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.stats.likelihood import Likelihood, Measurements
from kan_engine.stats.noise import estimate_scale
from kan_engine.symbolic.dimensions import Dimensions
from kan_engine.symbolic.display import compute_rms

MIN_ROBUST_WEIGHT = 1e-6
"""An outlier with a lower IRLS weight gets none, so that the other rows can be fitted exactly."""
MAX_OUTLIER_LENGTH = 12.5
"""The nats that a residual of five standard deviations costs."""
EXACT_RELATIVE_STD = 1e-12
"""Noise below this fraction of the values is rounding, whose shape says nothing."""
INITIAL_NOISE_FLOOR = 0.5
"""As a fraction of the typical magnitude."""


@dataclass(frozen=True)
class TargetSample:
    """Finite inputs of shape (inputs, rows), with the measurements of one target."""

    columns: Array
    measurements: Measurements
    row_weights: Array
    """Given factors on the residuals, which apply besides the noise model."""
    dimensions: Dimensions | None = None
    multiplier: Array | None = None
    """A known positive factor of the target at each row. Forms then give the other factor."""

    @property
    def observed(self) -> Array:
        return self.measurements.observed

    def select_rows(self, rows: slice | IndexArray) -> Self:
        columns, sigma = self.columns[:, rows], self.measurements.sigma
        measurements = replace(
            self.measurements,
            observed=self.observed[rows],
            sigma=None if sigma is None else sigma[rows],
            inputs=columns.T,
        )
        multiplier = None if self.multiplier is None else self.multiplier[rows]
        return type(self)(
            columns, measurements, self.row_weights[rows], self.dimensions, multiplier
        )

    def is_fitted_exactly(self, predicted: Array) -> bool:
        errors = (predicted - self.observed) * self.compute_initial_weights()
        magnitude = compute_rms(self.observed * self.compute_initial_weights())
        return compute_rms(errors) <= EXACT_RELATIVE_STD * magnitude

    def compute_initial_weights(self) -> Array:
        """Return weights for use without residuals: relative errors, with a floor near zero."""
        magnitudes = np.abs(self.observed)
        if not magnitudes.any():
            return self.row_weights
        typical = max(np.median(magnitudes[magnitudes > 0]), 1e-4 * np.quantile(magnitudes, 0.9))
        return self.row_weights / np.hypot(magnitudes / typical, INITIAL_NOISE_FLOOR)

    def compute_weights(self, likelihood: Likelihood) -> Array:
        """Return each residual's factor for least squares, up to a constant.

        Under the automatic loss only outliers are down-weighted. Weights on the other rows would
        favor the form that the likelihood came from.
        """
        robust_weights = likelihood.robust_weights
        if self.measurements.loss == "auto":
            robust_weights = np.where(likelihood.outlier_mask, robust_weights, 1.0)
        factors = np.sqrt(robust_weights) * (robust_weights > MIN_ROBUST_WEIGHT)
        return factors * self.compute_noise_weights(likelihood)

    def compute_log_error(self, predicted: Array, weights: Array, is_robust: bool) -> float:
        """Return the mean negative log likelihood, up to a constant, at the best noise scale.

        If `is_robust`, no row costs more than `MAX_OUTLIER_LENGTH`. An unbounded loss would pay
        for a spike in the formula at each gross error.
        """
        residuals = (predicted - self.observed) * weights
        if not np.isfinite(residuals).all():
            return np.inf
        min_scale = max(1e-12 * compute_rms(self.observed * weights), 1e-300)
        if not is_robust:
            return float(np.log(max(compute_rms(residuals), min_scale)))
        scale = max(estimate_scale(residuals), min_scale)
        lengths = np.minimum((residuals / scale) ** 2 / 2, MAX_OUTLIER_LENGTH)
        return float(np.log(scale) + max(lengths.mean(), 0.5))

    def compute_noise_weights(self, likelihood: Likelihood) -> Array:
        """Return each residual's factor under the noise model alone."""
        stds = likelihood.stds
        if np.median(stds) < EXACT_RELATIVE_STD * np.median(np.abs(self.observed)):
            return self.compute_initial_weights()
        return self.row_weights * (np.median(stds) / stds)
