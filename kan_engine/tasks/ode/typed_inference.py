"""The report on the constants, the posterior and the population of an equation fit."""

import math
from dataclasses import replace

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.estimation import REFINEMENT_SETTINGS, EquationFit
from kan_engine.dynamics.equations.identifiability import Uncertainty, estimate_uncertainty
from kan_engine.dynamics.equations.least_squares import evaluate_parameters
from kan_engine.dynamics.equations.mixed_effects import compute_marginal_penalty
from kan_engine.dynamics.equations.profiles import estimate_constants
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.dynamics.posterior import Posterior, measure_initial_spread
from kan_engine.models.ode_population import Population, compute_checksum
from kan_engine.spec.dynamics import SeriesConstant
from kan_engine.spec.estimates import Estimate, FitStatistics
from kan_engine.spec.metrics import finite_or_none
from kan_engine.stats.estimates import (
    build_fit_statistics,
    compute_correlations,
    compute_critical_value,
)
from kan_engine.stats.noise import MIN_STD, NoiseModel
from kan_engine.tasks.ode.inference import Inference
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.rounded_numbers import release_numbers


@np.errstate(all="ignore")
def infer_from_equations(
    problem: OdeProblem, fit: EquationFit, uncertainty: Uncertainty
) -> Inference:
    confidence, effect_count = problem.job.spec.confidence, len(fit.effects)
    subject_count = len(fit.problem.data.offsets) - 1
    # An effect's deviations are integrated out, which leaves its spread as one parameter.
    parameter_count = fit.problem.unknown_count - (subject_count - 1) * effect_count
    statistics = build_fit_statistics(
        list(fit.likelihoods.values()),
        parameter_count,
        confidence,
        compute_correlations(fit.problem.system.constant_names, uncertainty.covariance),
    )
    freedom = statistics.degrees_of_freedom
    constants = estimate_constants(fit, uncertainty, freedom, confidence)
    posterior = _build_posterior(problem, fit, uncertainty, max(freedom, 1.0))
    if not fit.effects:
        released = _release_posterior(problem, fit, max(freedom, 1.0))
        return Inference(constants, statistics, released or posterior)
    population = _build_population(problem, fit, uncertainty)
    per_series = {}
    for index, effect in enumerate(fit.effects):
        estimate = _convert_interval(population, index, constants[effect.name], confidence)
        constants[effect.name] = estimate
        row = uncertainty.factor[fit.problem.system.constant_names.index(effect.name)]
        per_series[effect.name] = _describe_effect(population, index, estimate, row, confidence)
    statistics = _add_deviance(statistics, compute_marginal_penalty(fit))
    return Inference(constants, statistics, posterior, population, per_series)


def _build_posterior(
    problem: OdeProblem, fit: EquationFit, uncertainty: Uncertainty, degrees_of_freedom: float
) -> Posterior | None:
    scaling, system, size = problem.scaling, fit.problem.system, problem.scaling.state_count
    states = fit.evaluation.parameters.initial_states[:, :size]
    scales = scaling.compute_state_scales(states.mean(axis=0))
    stds = measure_initial_spread(states)
    if len(states) == 1:
        stds = np.sqrt(uncertainty.state_covariances[0].diagonal()[:size].clip(min=0))
    state_factor = uncertainty.state_factors[:, :size].mean(axis=0) / scales[:, None]
    noises = [NoiseModel(MIN_STD)] * size
    for state, likelihood in fit.likelihoods.items():
        sigma, scale = likelihood.measurements.sigma, scales[state]
        noise = likelihood.noise.scale_std(1.0 if sigma is None else float(np.median(sigma)))
        noises[state] = NoiseModel(noise.floor / scale, noise.relative, noise.poisson / scale)
    is_free = system.lower_bounds < system.upper_bounds
    is_undetermined = is_free & np.isnan(uncertainty.standard_errors)
    factor = np.vstack([uncertainty.factor, state_factor])
    if not (np.isfinite(factor).all() and np.isfinite(stds).all()):
        return None
    return Posterior(
        constant_names=system.constant_names,
        factor=factor,
        degrees_of_freedom=degrees_of_freedom,
        initial_stds=stds / scales,
        noise=NoiseModel.from_columns(noises),
        undetermined_names=tuple(np.array(system.constant_names)[is_undetermined].tolist()),
    )


def _release_posterior(
    problem: OdeProblem, fit: EquationFit, degrees_of_freedom: float
) -> Posterior | None:
    """Return the posterior of a searched formula with its rounded numbers free, if it has any."""
    system, parameters = fit.problem.system, fit.evaluation.parameters
    if not (rates := release_numbers(problem, system.build_expressions(parameters.constants))):
        return None
    released = replace(fit.problem, system=EquationSystem(rates, system.variables, system.bounds))
    parameters = parameters._replace(constants=released.system.initial_constants)
    settings = replace(REFINEMENT_SETTINGS, tolerance=fit.tolerance)
    evaluation = evaluate_parameters(released, parameters, fit.residual_model, settings)
    fit = fit._replace(problem=released, evaluation=evaluation)
    posterior = _build_posterior(problem, fit, estimate_uncertainty(fit), degrees_of_freedom)
    # Released numbers are redundant, as in a numerator and a denominator, which does no harm.
    return posterior and posterior._replace(rates=tuple(rates), undetermined_names=())


def _build_population(
    problem: OdeProblem, fit: EquationFit, uncertainty: Uncertainty
) -> Population:
    parsed, data, effects = problem.parsed, fit.problem.data, slice(-len(fit.effects), None)
    first_ids, spans = data.sample_ids[data.offsets[:-1]], list(parsed.data.slices)
    indices = (parsed.data.offsets.searchsorted(first_ids, "right") - 1).tolist()
    start_times = data.times[data.offsets[:-1]]
    return Population(
        effects=fit.effects,
        stds=fit.effect_stds,
        start_time=None if np.ptp(start_times) else float(start_times[0]),
        labels=tuple(str(parsed.labels[k]) for k in indices),
        checksums=tuple(compute_checksum(parsed.data.values[spans[k]]) for k in indices),
        deviations=fit.evaluation.parameters.initial_states[:, effects],
        responses=uncertainty.state_factors[:, effects],
        covariances=uncertainty.state_covariances[:, effects, effects],
    )


def _convert_interval(
    population: Population, index: int, estimate: Estimate, confidence: float
) -> Estimate:
    """Take the Wald interval on the deviations' scale, with the subjects' degrees of freedom."""
    if estimate.standard_error is None:
        return estimate
    effect = population.effects[index]
    multiple = compute_critical_value(confidence, len(population.labels) - 1)
    slope = effect.evaluate(estimate.value, np.zeros(1))[1]
    deviations = multiple * estimate.standard_error / slope * np.array([-1, 1])
    lower, upper = map(finite_or_none, effect.evaluate(estimate.value, deviations)[0].tolist())
    return estimate.model_copy(update={"lower": lower, "upper": upper})


def _describe_effect(
    population: Population, index: int, estimate: Estimate, root: Array, confidence: float
) -> SeriesConstant:
    """`root` is the row of the posterior's factor for the population value."""
    effect, deviations = population.effects[index], population.deviations[:, index]
    values, slopes, population_slopes = effect.evaluate(estimate.value, deviations)
    responses = population.responses[:, index] + np.outer(population_slopes / slopes, root)
    stds = np.sqrt(np.sum(responses**2, axis=1) + population.covariances[:, index, index])
    half_widths = compute_critical_value(confidence, math.inf) * stds * np.sign(slopes)
    limits = (effect.evaluate(estimate.value, deviations + k * half_widths)[0] for k in (-1, 1))
    subjects = [Estimate(value=value) for value in values.tolist()]
    if estimate.standard_error is not None:
        cells = np.transpose([stds * np.abs(slopes), *limits]).tolist()
        subjects = [
            Estimate(
                value=value, standard_error=error, lower=low, upper=high, interval_method="wald"
            )
            for value, (error, low, high) in zip(
                values.tolist(), (map(finite_or_none, row) for row in cells), strict=True
            )
        ]
    spread = abs(effect.evaluate(estimate.value, np.zeros(1))[1].item()) * population.stds[index]
    return SeriesConstant(
        value=estimate.value,
        standard_error=estimate.standard_error,
        distribution=effect.distribution,
        spread=spread,
        relative_spread=spread / abs(estimate.value) if estimate.value else None,
        series=dict(zip(population.labels, subjects, strict=True)),
    )


def _add_deviance(statistics: FitStatistics, deviance: float) -> FitStatistics:
    """Return the statistics of a likelihood whose -2 log is larger by `deviance`."""
    changes = {"log_likelihood": -deviance / 2, "aic": deviance, "aicc": deviance, "bic": deviance}
    return statistics.model_copy(
        update={
            name: finite_or_none(value + change)
            for name, change in changes.items()
            if (value := getattr(statistics, name)) is not None
        }
    )
