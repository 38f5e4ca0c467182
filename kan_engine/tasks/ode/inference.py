"""The report on an ODE's constants and the stored posterior, for a fit by multiple shooting."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.estimation import EstimationConfig, select_likelihoods
from kan_engine.dynamics.equations.problem import EstimationProblem
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.dynamics.posterior import Posterior, estimate_posterior
from kan_engine.dynamics.prior import FieldPrior
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode_population import Population
from kan_engine.spec.bounds import get_limits
from kan_engine.spec.dynamics import SeriesConstant
from kan_engine.spec.estimates import Estimate, FitStatistics
from kan_engine.stats.estimates import build_estimates, build_fit_statistics, compute_correlations
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.rounded_numbers import release_numbers


class Inference(NamedTuple):
    """What a model stores of its uncertainty."""

    constants: dict[str, Estimate]
    statistics: FitStatistics | None
    posterior: Posterior | None
    population: Population | None = None
    per_series: Mapping[str, SeriesConstant] = MappingProxyType({})


def build_estimation_config(problem: OdeProblem) -> EstimationConfig:
    spec = problem.job.spec
    return EstimationConfig(noise=problem.task.noise, loss=spec.training.loss, seed=spec.seed)


def infer_from_shooting(problem: OdeProblem, fit: FitState, simulated: Array) -> Inference:
    """Return Wald intervals, and for a formula its statistics.

    Args:
        simulated: The scaled open-loop path at every sample of the problem.
    """
    posterior, known = estimate_posterior(problem.trainer, fit), fit.field.known_rates
    if not known:
        return Inference({}, None, posterior)
    names, values = known.constant_names, known.constant_values
    limits = [get_limits(problem.trainer.bounds, name) for name in names]
    lower, upper = np.array(limits).reshape(-1, 2).T
    covariance = np.full((len(names),) * 2, np.nan)
    if posterior:
        rows = posterior.factor[posterior.constant_rows]
        rows = np.where(rows.any(axis=1, keepdims=True), rows, np.nan)
        covariance = rows @ rows.T
    freedom, confidence = (
        posterior.degrees_of_freedom if posterior else 0,
        problem.job.spec.confidence,
    )
    constants = build_estimates(
        names, values, covariance, freedom, confidence, bounds=(lower, upper)
    )
    # Under chaos the simulation leaves the data, and only the segments' path follows them.
    path = simulated[fit.data.sample_ids]
    errors = (path - fit.data.values)[fit.data.observed]
    path = path if np.median(errors**2) < 4 * max(fit.path_mse, fit.variance) else fit.path
    if fit.field.network_weight_count or not np.isfinite(path).all():
        return Inference(constants, None, posterior)
    data = problem.parsed.data.take_samples(fit.data.sample_ids, fit.data.offsets)
    estimation = EstimationProblem.from_trajectories(
        EquationSystem(known.expressions, problem.task.variables, problem.trainer.bounds),
        replace(data, values=np.where(fit.data.observed, data.values, np.nan)),
        problem.parsed.observations,
    )
    count, config = estimation.unknown_count, build_estimation_config(problem)
    likelihoods = select_likelihoods(estimation, problem.scaling.invert_values(path), config, count)
    statistics = build_fit_statistics(
        list(likelihoods.values()), count, confidence, compute_correlations(names, covariance)
    )
    return Inference(constants, statistics, _release_posterior(problem, fit) or posterior)


def _release_posterior(problem: OdeProblem, fit: FitState) -> Posterior | None:
    """Return the posterior of a formula with its rounded numbers free, if it has any."""
    assert fit.field.known_rates
    rates = release_numbers(problem, fit.field.known_rates.expressions)
    if not (rates and EquationSystem(rates, problem.task.variables).is_small):
        return None
    field = problem.build_field(None, rates, fit.points)
    released = replace(fit, field=field, prior=FieldPrior.from_field(field))
    posterior = estimate_posterior(problem.trainer, released)
    return posterior and posterior._replace(rates=tuple(rates))
