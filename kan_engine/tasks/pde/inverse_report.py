"""The uncertainty of an inverse problem's constants and fields, by the Laplace approximation."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from kan_engine.arrays import as_array
from kan_engine.optim.quadratic import add_shift, compute_gram, factor_cholesky
from kan_engine.spec.metrics import Scores
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.stats.estimates import (
    ConstantsReport,
    build_estimates,
    build_fit_statistics,
    compute_correlations,
)
from kan_engine.stats.likelihood import Likelihood, build_outlier_notices
from kan_engine.stats.scores import compute_scores
from kan_engine.tasks.pde.collocation import draw_points
from kan_engine.tasks.pde.error_estimate import (
    ERROR_PER_RESIDUAL,
    RELATIVE_DAMPINGS,
    ErrorEstimate,
)
from kan_engine.tasks.pde.solution import encode_points
from kan_engine.tasks.pde.trial import Trial

SAMPLE_POINTS = 1024
MAX_UNIT_ERROR = 30.0
"""A constant whose standard error would change its terms by this factor is not identifiable."""
MIN_SERIAL_CORRELATION = 0.4
"""Between the residuals of neighbouring measurements. Noise has none, but a wrong equation does."""


class InverseReport(NamedTuple):
    constants: ConstantsReport
    error: ErrorEstimate
    scores: Scores
    likelihoods: dict[str, LikelihoodSummary]
    notices: list[str]


def report_inverse_problem(trial: Trial) -> InverseReport:
    """The network's weights are nuisance parameters, so an unknown initial state is allowed for."""
    problem, solution, misfit, measured = (
        trial.problem,
        trial.solution,
        trial.misfit,
        trial.measured,
    )
    assert misfit
    assert measured
    objective, prior = trial.build_objective(trial.collocation)
    assert prior
    _, jacobian = objective.compute_jacobian(objective.initial_unknowns)
    precision = add_shift(compute_gram(jacobian), prior.strength * objective.row_count)
    inverse_factor = _invert_cholesky_factor(precision)
    value_count, weight_count = misfit.weights.numel(), len(solution.weights)
    # The trace of the hat matrix counts the constants and what the equations leave open.
    used_freedom = float((inverse_factor @ jacobian[:, -value_count:]).square().sum().nan_to_num())
    freedom = value_count - used_freedom
    noise_variance = trial.noise_variance * value_count / max(freedom, 1.0)
    factor = inverse_factor * noise_variance**0.5

    steps, names = objective.constant_steps, problem.constant_names
    covariance = as_array(compute_gram(factor[:, weight_count:].T.contiguous()))
    values, units, lower, upper = map(as_array, (solution.constants, *steps))
    is_free = (values > lower) & (values < upper)
    is_identified = covariance.diagonal() < MAX_UNIT_ERROR**2
    units = np.where(is_free & is_identified, units, np.nan)
    covariance = covariance * units * units[:, None]
    confidence = trial.context.job.spec.confidence
    likelihoods = misfit.likelihoods
    constants = ConstantsReport(
        build_estimates(names, values, covariance, freedom, confidence, bounds=(lower, upper)),
        build_fit_statistics(
            list(likelihoods.values()),
            round(used_freedom),
            confidence,
            compute_correlations(names, covariance),
        ),
    )
    indices = dict(measured.iter_fields(problem))
    summaries = {
        name: each.build_summary(measured.row_indices[indices[name]])
        for name, each in likelihoods.items()
    }
    notices = build_outlier_notices(summaries)
    notices += [
        f"The measurements do not determine {name!r}. Fix it, or another constant, with equal "
        '"bounds".'
        for name, is_known in zip(names, is_identified | ~is_free, strict=True)
        if not is_known
    ]
    if misfit.size > 10 * trial.collocation.residual + 1e-4:
        notices += [
            f"The residuals of {name!r} are alike at neighbouring points, so the equations or "
            "conditions may not describe these measurements, and the standard errors are too small."
            for name, each in likelihoods.items()
            if _has_serial_correlation(trial, each)
        ]
    if trial.context.measured and len(trial.context.measured.values) > value_count:
        notices.append(f"A random sample of {value_count:,} measured values was fitted.")
    error = _estimate_field_errors(trial, factor[:, :weight_count])
    return InverseReport(constants, error, _score_measurements(trial), summaries, notices)


def _invert_cholesky_factor(matrix: Tensor) -> Tensor:
    """Return F such that F'F is the inverse of `matrix`, with the least damping that allows it."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    for damping in RELATIVE_DAMPINGS:
        factor = factor_cholesky(add_shift(matrix, damping * matrix.diagonal().max()))
        if factor is not None:
            return torch.linalg.solve_triangular(factor, identity, upper=False)
    return identity * torch.nan


def _estimate_field_errors(trial: Trial, factor: Tensor) -> ErrorEstimate:
    """Average the posterior variance of each field. `factor'factor` is that of the weights."""
    solution, space = trial.solution, trial.problem.value_space
    points = draw_points(solution.scaling, {}, SAMPLE_POINTS, torch.Generator().manual_seed(0))
    points, scales = points.to(trial.problem.device), solution.field_scales[:, 0]
    seeds = scales.diag()[:, None, :, None].expand(-1, 1, -1, SAMPLE_POINTS)
    gradients = points.new_empty(len(solution.weights), len(scales) * SAMPLE_POINTS)
    inputs = encode_points(solution.scaling, points, space)
    solution.get_backend(space).compute_jacobian(inputs, solution.weights, seeds, gradients, 0)
    variances = (factor @ gradients).square().sum(dim=0).view(len(scales), -1).mean(dim=1)
    rough_errors = ERROR_PER_RESIDUAL * trial.collocation.residual * scales
    values = solution.compute_jets(points, space)[0]
    return ErrorEstimate(solution, variances + rough_errors**2, values.mean(1), values.var(1))


def _has_serial_correlation(trial: Trial, likelihood: Likelihood) -> bool:
    inputs, observed = likelihood.measurements.inputs, likelihood.measurements.observed
    if inputs is None or len(observed) < 20:
        return False
    inputs = inputs / np.ptp(trial.solution.scaling.limits, axis=1)
    pairs = KDTree(inputs).query(inputs, k=2)[1]
    scores = (likelihood.predicted - observed) * likelihood.residual_weights
    correlation = scores[pairs].prod(axis=1).mean() / max(np.mean(scores**2), 1e-300)
    return bool(correlation > max(MIN_SERIAL_CORRELATION, 4 / len(observed) ** 0.5))


def _score_measurements(trial: Trial) -> Scores:
    assert trial.measured
    assert trial.misfit
    rows, positions = np.unique(trial.measured.row_indices, return_inverse=True)
    likelihoods = trial.misfit.likelihoods
    actual, predicted = np.full((2, len(rows), len(likelihoods)), np.nan)
    for column, (name, indices) in enumerate(trial.measured.iter_fields(trial.problem)):
        actual[positions[indices], column] = likelihoods[name].measurements.observed
        predicted[positions[indices], column] = likelihoods[name].predicted
    return compute_scores(actual, predicted, list(likelihoods))
