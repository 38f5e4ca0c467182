"""The whole report on the constants of a least-squares fit, from its residual function."""

from collections.abc import Sequence

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.estimates import Estimate
from kan_engine.stats.estimates import (
    ConstantsReport,
    build_estimates,
    build_fit_statistics,
    compute_correlations,
)
from kan_engine.stats.least_squares_profile import (
    LeastSquaresProfile,
    ResidualFunction,
    compute_identifiable_covariance,
)
from kan_engine.stats.likelihood import Likelihood
from kan_engine.stats.noise import MIN_STD

MAX_PROFILED_ENTRIES = 2_000_000
"""Of the Jacobians of all endpoints. A larger fit keeps its Wald intervals."""


@np.errstate(all="ignore")
def report_least_squares(
    names: Sequence[str],
    values: Array,
    linearize: ResidualFunction,
    likelihoods: Sequence[Likelihood],
    confidence: float,
    *,
    bounds: tuple[Array, Array] | None = None,
    use_profile: bool = True,
) -> ConstantsReport:
    """Report on the optimum `values`. The noise variance is the residuals' reduced chi-square.

    Args:
        names: Of the leading parameters. Any further ones are nuisance parameters.
        linearize: Its residuals need their standard deviations only up to a common factor.
        likelihoods: Of each target, state or field at the optimum.
        bounds: Lower and upper, for all parameters. A parameter at a bound counts as fixed.
    """
    estimates, correlations = estimate_least_squares(
        names, values, linearize, confidence, bounds=bounds, use_profile=use_profile
    )
    free_count = int(np.sum((values > bounds[0]) & (values < bounds[1]))) if bounds else len(values)
    return ConstantsReport(
        estimates, build_fit_statistics(likelihoods, free_count, confidence, correlations)
    )


@np.errstate(all="ignore")
def estimate_least_squares(
    names: Sequence[str],
    values: Array,
    linearize: ResidualFunction,
    confidence: float,
    *,
    bounds: tuple[Array, Array] | None = None,
    use_profile: bool = True,
) -> tuple[dict[str, Estimate], dict[str, dict[str, float]]]:
    """Return the estimates and correlations of `report_least_squares`."""
    bounds = bounds or (np.full(len(values), -np.inf), np.full(len(values), np.inf))
    residuals, jacobian = (array[0] for array in linearize(values[None]))
    is_free = (values > bounds[0]) & (values < bounds[1])
    freedom = len(residuals) - int(is_free.sum())
    std = max(np.hypot.reduce(residuals) / np.sqrt(max(freedom, 1)), MIN_STD)
    covariance = compute_identifiable_covariance(jacobian / std, is_free & (freedom > 0))

    def linearize_standardized(parameters: Array) -> tuple[Array, Array]:
        residuals, jacobian = linearize(parameters)
        return residuals / std, jacobian / std

    profile = None
    if use_profile and 2 * len(names) * jacobian.size <= MAX_PROFILED_ENTRIES:
        profile = LeastSquaresProfile(linearize_standardized, freedom, bounds)
    estimates = build_estimates(
        names, values, covariance, freedom, confidence, bounds=bounds, profile=profile
    )
    return estimates, compute_correlations(names, covariance)
