"""The entry points: find a system's constants from measured trajectories, or refine them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.least_squares import (
    Evaluation,
    ResidualModel,
    SolverSettings,
    StepCallback,
    minimize_loss,
)
from kan_engine.dynamics.equations.multistart import MultistartConfig, MultistartSearch
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.random_effects import RandomEffect
from kan_engine.dynamics.equations.windows import (
    MAX_LOSS_RATIO,
    MIN_CHAOTIC_GROWTH,
    WindowFit,
    fit_growing_windows,
    measure_perturbation_growth,
    split_into_windows,
    transfer_parameters,
)
from kan_engine.spec.noise import NoiseName
from kan_engine.stats.likelihood import (
    DEFAULT_ROBUST_LOSS,
    Likelihood,
    Measurements,
    select_likelihood,
)

REFINEMENT_SETTINGS = SolverSettings(
    tolerance=1e-8, loss_tolerance=1e-7, max_iterations=30, steps_per_sample=200, base_steps=50_000
)


@dataclass(frozen=True)
class EstimationConfig:
    """The likelihood that the request asks for, and the effort."""

    noise: NoiseName = "auto"
    loss: str = "auto"
    seed: int = 0
    multistart: MultistartConfig = field(default_factory=MultistartConfig)
    refinement: SolverSettings = REFINEMENT_SETTINGS
    """Its tolerances are the tightest, which exact data get."""
    max_tolerance: float = 1e-5
    tolerance_per_std: float = 2e-4
    """The integrator's error in one step, in standard deviations of the most precise value."""
    deviance_tolerance: float = 2e-4
    """A smaller gain in chi-square ends a fit, about 0.01 standard errors from its optimum."""
    max_reweightings: int = 8
    reweighting_tolerance: float = 0.03
    """Reweighting stops when no prediction moves by more than this many standard deviations."""
    min_relative_std: float = 1e-8
    """Of a state's magnitude. The integrator's error is not weighted above this."""


class EquationFit(NamedTuple):
    """A maximum-likelihood fit. Everything is in the user's units."""

    problem: EstimationProblem
    """Under chaos, its trajectories are windows of the measured ones."""
    evaluation: Evaluation
    residual_model: ResidualModel
    """Its weights give the residuals unit variance."""
    likelihoods: dict[int, Likelihood]
    """By measured state. Empty if the equations could not be integrated."""
    alternatives: tuple[Array, ...] = ()
    """The constants of the other fits that were not significantly worse."""
    perturbation_growth: float | None = None
    """Only under chaos: the factor by which a trajectory amplifies a perturbation."""
    effects: tuple[RandomEffect, ...] = ()
    """The last states of `problem` are their deviations."""
    tolerance: float = REFINEMENT_SETTINGS.tolerance
    """The integrator's, in `evaluation`."""

    @property
    def effect_stds(self) -> Array:
        """The standard deviation of each effect's deviations in the population."""
        prior = self.residual_model.prior
        return prior.precisions[-len(self.effects) :] ** -0.5 if prior else np.zeros(0)


def search_constants(
    problem: EstimationProblem,
    guesses: dict[str, float],
    config: EstimationConfig,
    *,
    search_data: Trajectories | None = None,
    on_step: StepCallback = lambda _: False,
) -> EquationFit:
    """Search globally on `search_data`, a subset of the samples, then refine on all of them."""
    subset = problem if search_data is None else problem.with_data(search_data)
    search = MultistartSearch(subset, guesses, config.multistart, config.seed, on_step)
    chaotic_fit = None
    for index in range(len(config.multistart.spreads)):
        if search.run_round(index):
            break
        if index < 2 and not search.explains_data(search.best_fit):
            chaotic_fit = _try_multiple_shooting(search)
        if chaotic_fit:
            data = chaotic_fit.problem.data
            duration = np.median(data.times[data.offsets[1:] - 1] - data.times[data.offsets[:-1]])
            windows = problem.with_data(split_into_windows(problem.data, duration))
            fit = refine_constants(
                windows, transfer_parameters(*chaotic_fit, windows), config, on_step
            )
            return fit._replace(
                perturbation_growth=measure_perturbation_growth(subset, chaotic_fit)
            )
    search.try_exchanged_constants()
    best = search.best_fit
    fit = refine_constants(problem, transfer_parameters(subset, best, problem), config, on_step)
    others = (
        each.parameters.constants for each in search.list_plausible_fits() if each is not best
    )
    return fit._replace(alternatives=tuple(others))


@np.errstate(all="ignore")
def refine_constants(
    problem: EstimationProblem,
    start: Parameters,
    config: EstimationConfig,
    on_step: StepCallback | None = None,
) -> EquationFit:
    """Fit locally from `start`, and select each state's noise model and loss from the residuals."""
    model = ResidualModel.for_search(problem)
    settings = replace(config.refinement, tolerance=config.max_tolerance, loss_tolerance=1e-3)
    fit = minimize_loss(problem, start, model, settings, on_step)
    if not np.isfinite(problem.gather_observed(fit.integration.path)).all():
        return EquationFit(problem, fit, model, {})
    # Least squares would mask outliers, so the loss is selected at the robust fit.
    first_loss = DEFAULT_ROBUST_LOSS if config.loss == "auto" else config.loss
    likelihoods = select_likelihoods(
        problem, fit.integration.path, replace(config, loss=first_loss), problem.unknown_count
    )
    for iteration in range(config.max_reweightings):
        model = build_residual_model(problem, likelihoods, config)
        previous, (fit, settings) = (
            fit,
            minimize_weighted_loss(problem, fit, model, settings, config, on_step),
        )
        likelihoods = select_likelihoods(
            problem, fit.integration.path, config, problem.unknown_count
        )
        change = problem.gather_observed(fit.integration.path - previous.integration.path)
        if iteration and np.abs(change * model.weights).max() < config.reweighting_tolerance:
            break
    return EquationFit(problem, fit, model, likelihoods, tolerance=settings.tolerance)


def minimize_weighted_loss(
    problem: EstimationProblem,
    start: Evaluation,
    model: ResidualModel,
    settings: SolverSettings,
    config: EstimationConfig,
    on_step: StepCallback | None,
) -> tuple[Evaluation, SolverSettings]:
    """Continue from `start`, as precisely as the noise warrants. Also return the new settings.

    Args:
        model: Its weights give the residuals unit variance.
        settings: Those with which `start` was integrated.
    """
    floors, ranges = problem.error_limits
    magnitudes = problem.gather_observed(floors + np.abs(start.integration.path).clip(max=ranges))
    tolerance = config.tolerance_per_std / np.max(magnitudes * model.weights)
    is_precise = settings.tolerance <= max(3 * tolerance, config.refinement.tolerance)
    settings = replace(
        settings,
        tolerance=settings.tolerance if is_precise else max(config.refinement.tolerance, tolerance),
        loss_tolerance=max(
            config.deviance_tolerance / len(magnitudes), config.refinement.loss_tolerance
        ),
    )
    integration = start.integration if is_precise else None
    return minimize_loss(problem, start.parameters, model, settings, on_step, integration), settings


def _try_multiple_shooting(search: MultistartSearch) -> WindowFit | None:
    """Offer `search` a start from growing windows. Return those windows under chaos."""
    problem, config = search.problem, search.config
    constants = search.matched_constants
    if constants is None:
        return None
    windows = fit_growing_windows(problem, constants, config.fitting, config.exact_loss)
    if windows is None or not windows.fit.loss < config.poor_loss:
        return None
    search.fit_start(transfer_parameters(*windows, problem))
    is_lost = search.best_fit.loss > MAX_LOSS_RATIO * windows.fit.loss + config.exact_loss
    is_chaotic = is_lost and measure_perturbation_growth(problem, windows) > MIN_CHAOTIC_GROWTH
    return windows if is_chaotic else None


def select_likelihoods(
    problem: EstimationProblem, path: Array, config: EstimationConfig, unknown_count: float
) -> dict[int, Likelihood]:
    """Return each measured state's likelihood, for a `path` with `unknown_count` fitted values."""
    observations, path = problem.observations, problem.gather_observed(path)
    likelihoods = {}
    for state in np.unique(observations.state_indices).tolist():
        mask = observations.state_indices == state
        predicted, sigma = path[mask], observations.sigma[mask]
        # A row of weight w has 1 / w times the variance, which this rescaling removes.
        errors = np.sqrt(observations.weights[mask]) * (observations.values[mask] - predicted)
        is_weighted = observations.weights[mask] != 1
        measurements = Measurements(
            observed=np.where(is_weighted, predicted + errors, observations.values[mask]),
            noise=config.noise,
            loss=config.loss,
            sigma=sigma if np.isfinite(sigma).all() else None,
            inputs=np.arange(len(predicted), dtype=float)[:, None],
            parameter_count=unknown_count * mask.mean(),
        )
        likelihoods[state] = select_likelihood(measurements, predicted)
    return likelihoods


def build_residual_model(
    problem: EstimationProblem,
    likelihoods: dict[int, Likelihood],
    config: EstimationConfig,
) -> ResidualModel:
    observations, weights = problem.observations, np.sqrt(problem.observations.weights)
    for state, likelihood in likelihoods.items():
        floor, span = (limits[state] for limits in problem.error_limits)
        magnitudes = floor + np.abs(likelihood.predicted).clip(max=span)
        stds = np.maximum(likelihood.stds, config.min_relative_std * magnitudes)
        errors = likelihood.predicted - likelihood.measurements.observed
        robust_weights = likelihood.loss.compute_weights(errors / stds)
        weights[observations.state_indices == state] *= np.sqrt(robust_weights) / stds
    return ResidualModel(weights)
