"""Confidence intervals and correlations of typed constants."""

from collections.abc import Sequence

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.stats.estimates import build_estimates, compute_correlations, compute_critical_value
from kan_engine.stats.least_squares_profile import LeastSquaresProfile
from kan_engine.stats.least_squares_report import MAX_PROFILED_ENTRIES
from kan_engine.stats.noise_averaging import MATCHED_COVERAGE
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.weighting import TargetSample
from kan_engine.tasks.table.constants_report import ConstantsFit, make_residual_function
from kan_engine.tasks.table.typed.estimation import Estimation
from kan_engine.tasks.table.typed.noise_mixture import fit_noise_mixture
from kan_engine.tasks.table.typed.uncertainty import Uncertainty


def describe_typed_constants(
    problem: ConstantProblem,
    samples: Sequence[TargetSample],
    estimation: Estimation,
    uncertainty: Uncertainty,
    confidence: float,
) -> ConstantsFit:
    constants, bounds = estimation.constants, (problem.lower_bounds, problem.upper_bounds)
    linearize = make_residual_function(problem, 1 / uncertainty.cell_stds)
    min_cost = float(np.sum(linearize(constants[None])[0] ** 2))
    profile = LeastSquaresProfile(linearize, min_cost, bounds)
    factors = _compute_error_factors(problem, samples[0], estimation, uncertainty)

    def compute_scaled_profile(indices: IndexArray, starts: Array) -> tuple[Array, Array]:
        deviances, solutions = profile(indices, starts)
        return deviances / factors[indices] ** 2, solutions

    is_small = 2 * len(constants) ** 2 * len(problem.observed) <= MAX_PROFILED_ENTRIES
    estimates = build_estimates(
        problem.names,
        constants,
        uncertainty.covariance * np.outer(factors, factors),
        uncertainty.degrees_of_freedom,
        confidence,
        bounds=bounds,
        profile=compute_scaled_profile if is_small else None,
    )
    return ConstantsFit(
        estimates,
        compute_correlations(problem.names, uncertainty.covariance),
        len(problem.observed) - uncertainty.degrees_of_freedom,
        estimation.likelihoods,
        [sample.row_weights for sample in samples],
    )


def _compute_error_factors(
    problem: ConstantProblem, sample: TargetSample, estimation: Estimation, uncertainty: Uncertainty
) -> Array:
    """Return the factor on each standard error that allows for the other noise models."""
    factors, constants = np.ones(len(problem.names)), estimation.constants
    if mixture := fit_noise_mixture(problem, constants, sample, estimation.likelihoods[0]):
        is_free = problem.find_interior(constants)
        half_widths = np.sqrt(uncertainty.covariance.diagonal()[is_free])
        half_widths *= compute_critical_value(MATCHED_COVERAGE, uncertainty.degrees_of_freedom)
        factors[is_free] = np.fmax(mixture.compute_half_widths(MATCHED_COVERAGE) / half_widths, 1)
    return factors
