"""Tests for a lack of fit, which is a wrong formula or a local optimum of the right one."""

import numpy as np

from kan_engine.stats.likelihood import Likelihood

MIN_R2 = 0.5
MIN_AUTOCORRELATION = 0.3
MIN_AUTOCORRELATION_Z_SCORE = 2.8
MIN_WHITE_NOISE_POINTS = 12
MIN_WHITE_NOISE_R2 = 0.95
MAX_WHITE_NOISE_AUTOCORRELATION = 0.2
MAX_ROUNDING_ERROR = 1e-9
"""Residuals below this fraction of the values come from rounding."""


def has_misfit(likelihood: Likelihood) -> bool:
    return compute_weighted_r2(likelihood) < MIN_R2 or has_residual_trend(likelihood)


def has_white_residuals(likelihood: Likelihood) -> bool:
    """Return whether the residuals are so clearly noise that no other optimum can be much better.

    Neighbours show a misfit only along a single input, and only with enough rows.
    """
    inputs = likelihood.measurements.inputs
    if inputs is None or inputs.shape[1] != 1 or len(np.unique(inputs)) < MIN_WHITE_NOISE_POINTS:
        return False
    is_explained = compute_weighted_r2(likelihood) > MIN_WHITE_NOISE_R2
    is_clean = is_explained and not likelihood.outlier_mask.any()
    return is_clean and _compute_autocorrelation(likelihood) < MAX_WHITE_NOISE_AUTOCORRELATION


def compute_weighted_r2(likelihood: Likelihood) -> float:
    """Return the fraction of the weighted variance that the fit explains, or 1 if there is none."""
    observed, weights = likelihood.measurements.observed, likelihood.residual_weights
    if not np.ptp(observed):
        return 1.0
    weights = weights / weights.max()
    deviations = (observed - np.average(observed, weights=weights**2)) * weights
    residuals, scale = (observed - likelihood.predicted) * weights, np.abs(deviations).max()
    return float(1 - np.sum((residuals / scale) ** 2) / np.sum((deviations / scale) ** 2))


def has_residual_trend(likelihood: Likelihood) -> bool:
    """Run a Durbin-Watson test."""
    noise_limit = MIN_AUTOCORRELATION_Z_SCORE / np.sqrt(len(likelihood.predicted))
    return _compute_autocorrelation(likelihood) > max(MIN_AUTOCORRELATION, noise_limit)


def _compute_autocorrelation(likelihood: Likelihood) -> float:
    """Return the largest at lag 1 of the residuals, in the order of each input and of the fit."""
    measurements, predicted = likelihood.measurements, likelihood.predicted
    residuals = measurements.observed - predicted
    rounding = MAX_ROUNDING_ERROR * (np.abs(predicted) + np.median(np.abs(predicted)))
    if (np.abs(residuals) <= rounding).all():
        return 0.0
    residuals = residuals * likelihood.residual_weights
    inputs = () if measurements.inputs is None else measurements.inputs.T
    # Replicates are shuffled, so that their order in the file cannot look like a trend.
    shuffled = np.random.default_rng(0).permutation(len(residuals))
    orders = [shuffled[np.argsort(key[shuffled], kind="stable")] for key in (predicted, *inputs)]
    roughness = np.sum(np.diff(residuals[orders]) ** 2, axis=1).min()
    return float(1 - roughness / (2 * residuals @ residuals))
