"""Build the report on fitted constants. Nothing here depends on the task."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from kan_engine.arrays import Array
from kan_engine.losses.base import Loss
from kan_engine.spec.estimates import Estimate, FitStatistics
from kan_engine.spec.metrics import finite_or_none
from kan_engine.stats.likelihood import Likelihood
from kan_engine.stats.profile_likelihood import ProfileFunction, find_profile_intervals

MAX_CORRELATED_CONSTANTS = 50
"""The correlation matrix covers the first this many constants."""
MIN_PROFILED_RELATIVE_ERROR = 1e-6
"""A more precise constant keeps its Wald interval, since rounding error would distort a profile."""
_SCALE_ITERATIONS = 8


class ConstantsReport(NamedTuple):
    """`constants` go in the card's `formula`, `dynamics` or `pde`; `statistics` in the card."""

    constants: dict[str, Estimate]
    statistics: FitStatistics


def build_estimates(
    names: Sequence[str],
    values: Array,
    covariance: Array,
    degrees_of_freedom: float,
    confidence: float,
    *,
    bounds: tuple[Array, Array] | None = None,
    profile: ProfileFunction | None = None,
) -> dict[str, Estimate]:
    """Return each constant's standard error and confidence interval.

    Args:
        names: Of the leading parameters. Any further ones are nuisance parameters.
        covariance: Of all parameters, with NaN on the diagonal for one that has no standard error.
        bounds: The lower and upper bounds of all parameters, which no interval exceeds.
        profile: If given, it replaces the Wald intervals that mislead.
    """
    bounds = bounds or (np.full(len(values), -np.inf), np.full(len(values), np.inf))
    errors = np.sqrt(np.abs(covariance.diagonal()))[: len(names)]
    has_error = np.isfinite(errors) & (degrees_of_freedom > 0)
    critical_value = compute_critical_value(confidence, degrees_of_freedom)
    is_profiled = has_error & (errors > MIN_PROFILED_RELATIVE_ERROR * np.abs(values[: len(names)]))
    intervals = {}
    if profile:
        indices = np.flatnonzero(is_profiled).tolist()
        intervals = find_profile_intervals(
            profile, values, covariance, indices, bounds, critical_value
        )
    estimates = {}
    for index, name in enumerate(names):
        value, half_width = float(values[index]), critical_value * errors[index]
        if not has_error[index]:
            estimates[name] = Estimate(value=value)
            continue
        lower, upper = intervals.get(index, (value - half_width, value + half_width))
        estimates[name] = Estimate(
            value=value,
            standard_error=errors[index],
            lower=finite_or_none(max(lower, bounds[0][index])),
            upper=finite_or_none(min(upper, bounds[1][index])),
            interval_method="profile" if index in intervals else "wald",
        )
    return estimates


def compute_critical_value(confidence: float, degrees_of_freedom: float) -> float:
    """Return the two-sided quantile of Student's t."""
    return float(stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def compute_correlations(names: Sequence[str], covariance: Array) -> dict[str, dict[str, float]]:
    """Return the correlation matrix of the leading parameters `names` that have a variance."""
    variances = covariance.diagonal()[: len(names)]
    indices = np.flatnonzero(np.isfinite(variances) & (variances > 0))[:MAX_CORRELATED_CONSTANTS]
    stds, kept = np.sqrt(variances[indices]), [names[index] for index in indices]
    matrix = np.nan_to_num(covariance[np.ix_(indices, indices)] / stds / stds[:, None])
    matrix = ((matrix + matrix.T) / 2).clip(-1, 1)
    np.fill_diagonal(matrix, 1.0)
    return {
        name: dict(zip(kept, row, strict=True))
        for name, row in zip(kept, matrix.tolist(), strict=True)
    }


def merge_correlations(
    blocks: Sequence[Mapping[str, Mapping[str, float]]],
) -> dict[str, dict[str, float]]:
    """Return the block-diagonal matrix of constants that were fitted independently."""
    rows = [item for block in blocks for item in block.items()][:MAX_CORRELATED_CONSTANTS]
    return {name: {other: row.get(other, 0.0) for other, _ in rows} for name, row in rows}


def build_fit_statistics(
    likelihoods: Sequence[Likelihood],
    parameter_count: int,
    confidence: float,
    correlations: Mapping[str, dict[str, float]],
    *,
    row_weights: Sequence[Array] | None = None,
) -> FitStatistics:
    """Return the statistics of a fit from the likelihood of each target, state or field.

    Args:
        parameter_count: The fitted constants and initial states, without the noise model's.
        row_weights: For each likelihood, given factors on its residuals.
    """
    count = sum(len(likelihood.predicted) for likelihood in likelihoods)
    factors = [1.0] * len(likelihoods) if row_weights is None else row_weights
    log_likelihood = sum(map(compute_log_likelihood, likelihoods, factors))
    total = parameter_count + sum(1 + (each.noise.kind != "constant") for each in likelihoods)
    aic = 2 * total - 2 * log_likelihood
    correction = 2 * total * (total + 1) / (count - total - 1) if count > total + 1 else math.inf
    chi_square = reduced_chi_square = None
    scores = [
        ((each.predicted - each.measurements.observed) / sigma)[~each.outlier_mask]
        for each in likelihoods
        if (sigma := each.measurements.sigma) is not None
    ]
    if scores:
        inliers = np.concatenate(scores)
        chi_square = float(inliers @ inliers)
        freedom = len(inliers) - parameter_count * sum(map(len, scores)) / count
        reduced_chi_square = chi_square / freedom if freedom > 0 else None
    return FitStatistics(
        observations=count,
        parameters=total,
        degrees_of_freedom=max(count - parameter_count, 0),
        confidence=confidence,
        correlations=dict(correlations),
        chi_square=finite_or_none(chi_square),
        reduced_chi_square=finite_or_none(reduced_chi_square),
        log_likelihood=finite_or_none(log_likelihood),
        aic=finite_or_none(aic),
        aicc=finite_or_none(aic + correction),
        bic=finite_or_none(total * math.log(count) - 2 * log_likelihood),
    )


def compute_log_likelihood(likelihood: Likelihood, row_weights: Array | float = 1.0) -> float:
    """Return the log likelihood under the density `exp(-loss / 2)`, maximised over its scale.

    The density is normalised, so fits under different losses and noise models can be compared.
    """
    stds, loss = likelihood.stds / row_weights, likelihood.loss
    is_weighted = np.isfinite(stds)
    observed, stds = likelihood.measurements.observed[is_weighted], stds[is_weighted]
    scores = (likelihood.predicted[is_weighted] - observed) / stds
    # Residuals below rounding error would rank exact fits at random.
    rounding = np.finfo(float).eps * np.abs(observed / stds).max()
    min_scale, scale = max(1e3 * rounding, np.finfo(float).tiny), 1.0
    for _ in range(_SCALE_ITERATIONS if loss.is_robust else 1):
        variance = np.mean(loss.compute_weights(scores / scale) * scores**2)
        scale = max(math.sqrt(variance), min_scale)
    losses = loss.compute_values(scores / scale)
    return -float(np.sum(losses / 2 + np.log(stds) + math.log(scale * _integrate_density(loss))))


@cache
def _integrate_density(loss: Loss) -> float:
    """Integrate `exp(-loss / 2)` over the real line, with the substitution z = sinh(u)."""
    grid = np.linspace(-12, 12, 2001)
    density = np.exp(-loss.compute_values(np.sinh(grid)) / 2) * np.cosh(grid)
    return float(np.trapezoid(density, grid))
