"""Fit equations that the task gives in full: a search for their constants, with no network."""

from dataclasses import replace

import numpy as np

from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.estimation import (
    REFINEMENT_SETTINGS,
    EquationFit,
    refine_constants,
    search_constants,
)
from kan_engine.dynamics.equations.identifiability import estimate_uncertainty
from kan_engine.dynamics.equations.least_squares import StepCallback
from kan_engine.dynamics.equations.mixed_effects import fit_mixed_effects
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.random_effects import augment_trajectories
from kan_engine.dynamics.equations.system import MAX_CONSTANTS, MAX_STATES, EquationSystem
from kan_engine.dynamics.equations.windows import transfer_parameters
from kan_engine.dynamics.forecasts import Forecast
from kan_engine.dynamics.state_noise import fit_path_noise
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.vector_field import VectorField
from kan_engine.optim.progress import Progress
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import with_constants
from kan_engine.tasks.ode.inference import build_estimation_config
from kan_engine.tasks.ode.likelihoods import summarize_likelihoods
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.report import build_ode_model
from kan_engine.tasks.ode.typed_diagnostics import build_fit_notices, check_usable_fit
from kan_engine.tasks.ode.typed_inference import infer_from_equations

MAX_SENSITIVITY_ELEMENTS = 50_000_000
SEARCH_BUDGET_FRACTION = 0.8
MIN_SUBJECT_COUNT = 2
POOLED_AGREEMENT_COUNT, POOLED_POOR_LOSS = 3, 4.0


def uses_implicit_solver(problem: OdeProblem) -> bool:
    """Return whether the task is typed and small enough, and the optimizer is "auto" or LM."""
    task, training = problem.task, problem.job.spec.training
    if not task.is_typed:
        return False
    system, size = _build_system(problem), len(task.all_states) + len(task.per_series)
    element_count = len(problem.data) * size * (size + len(system.constant_names))
    is_small = system.is_small and element_count <= MAX_SENSITIVITY_ELEMENTS
    if is_small and training.select_optimizer(1, 1) == "lm":
        return True
    if task.per_series or system.bolus_factors:
        raise InputError(
            "invalid_task",
            '"per_series" and an event\'s "factor" need the "lm" optimizer, up to '
            f"{MAX_STATES} states and {MAX_CONSTANTS} constants, and up to "
            f"{MAX_SENSITIVITY_ELEMENTS:,} sensitivities. This run has {element_count:,}.",
        )
    return False


def fit_typed_equations(problem: OdeProblem) -> OdeModel:
    parsed, progress, config = (
        problem.parsed,
        problem.job.progress,
        build_estimation_config(problem),
    )
    system, guesses = _build_system(problem), dict(problem.task.guesses)
    if problem.parent:
        guesses |= zip(system.constant_names, system.initial_constants.tolist(), strict=True)
    train = EstimationProblem.from_trajectories(
        system, parsed.data.select_samples(problem.split.train), parsed.observations
    )
    if names := problem.task.per_series:
        if len(train.data.offsets) <= MIN_SUBJECT_COUNT:
            raise InputError(
                "too_few_points",
                f'"per_series" needs {MIN_SUBJECT_COUNT} or more trajectories to train on.',
            )
        # The pooled fit leaves systematic residuals, and is only a start.
        multistart = replace(
            config.multistart,
            misfit_agreement_count=POOLED_AGREEMENT_COUNT,
            poor_loss=POOLED_POOR_LOSS,
        )
        config = replace(config, multistart=multistart)
    search_data = _unscale_subset(problem, problem.train) if problem.is_subsampled else None
    with progress.limit_fraction(SEARCH_BUDGET_FRACTION if problem.should_polish or names else 1.0):
        pooled = search_constants(
            train,
            guesses,
            config,
            search_data=search_data,
            on_step=_report_steps(progress, "shooting"),
        )
    check_usable_fit(problem, pooled)

    def refit(target: EstimationProblem, stage: str) -> EquationFit:
        start = transfer_parameters(pooled.problem, pooled.evaluation, target)
        on_step = _report_steps(progress, stage)
        if names:
            fit = fit_mixed_effects(target, start, names, config, on_step)
        else:
            fit = refine_constants(target, start, config, on_step)
        check_usable_fit(problem, fit)
        return fit._replace(alternatives=pooled.alternatives)

    fit = refit(train, "shooting") if names else pooled
    if not problem.should_polish or fit.perturbation_growth:
        return build_equation_model(problem, fit)
    non_test = replace(train, observations=parsed.observations).with_data(
        parsed.data.select_samples(~problem.split.test)
    )
    return build_equation_model(problem, fit, refit(non_test, "polish"))


def build_equation_model(
    problem: OdeProblem, fit: EquationFit, polished: EquationFit | None = None
) -> OdeModel:
    """Make the model of a fit to the training samples, as `build_ode_model` does."""
    final = polished or fit
    likelihoods = summarize_likelihoods(
        problem.parsed, problem.task, final.problem.observations, final.likelihoods
    )
    uncertainty, state = estimate_uncertainty(final), to_fit_state(problem, fit)
    return build_ode_model(
        problem,
        state,
        polished and to_fit_state(problem, polished),
        likelihoods=likelihoods,
        notices=build_fit_notices(problem.task, final, uncertainty),
        is_chaotic=final.perturbation_growth is not None,
        inference=infer_from_equations(problem, final, uncertainty),
        simulate=lambda each: _simulate_samples(problem, fit if each is state else final, each),
    )


def to_fit_state(problem: OdeProblem, fit: EquationFit) -> FitState:
    """Convert to scaled units, with the population's constants and the implicit solver."""
    scaling, system, size = problem.scaling, fit.problem.system, problem.scaling.state_count
    values = dict(zip(system.constant_names, fit.evaluation.parameters.constants, strict=True))
    typed_rates = problem.task.build_known_rates() if fit.effects else None
    # A scale of 1 keeps each constant exactly as it was fitted.
    rates = KnownRates(
        [with_constants(rate, values) for rate in typed_rates or system.rates],
        scaling,
        error_floors=fit.problem.scales.error_floors[:size],
    )
    data = _unscale_subset(problem, fit.problem.data) if fit.effects else fit.problem.data
    data = data.apply_scaling(scaling)
    path = scaling.transform_values(fit.evaluation.integration.path[:, :size])
    noise = fit_path_noise(path, data, robust=True)
    state = FitState.from_noise_model(
        noise, VectorField(problem.field_layout, None, rates), data, path
    )
    return replace(state, loss=state.path_mse)


def _simulate_samples(problem: OdeProblem, fit: EquationFit, state: FitState) -> Forecast:
    """Simulate every sample. A trajectory that was not fitted has the population's constants."""
    data, fitted = problem.parsed.data, fit.problem
    if np.array_equal(fitted.data.offsets, data.offsets):
        return Forecast(state.path, np.zeros(len(data), bool))
    if not (fit.effects or fitted.system.bolus_factors):
        return problem.simulate_fit(state, problem.data)
    size, data = problem.scaling.state_count, augment_trajectories(data, len(fit.effects))
    target = replace(fitted, observations=problem.parsed.observations).with_data(data)
    constants, states = transfer_parameters(fitted, fit.evaluation, target)
    first_indices, history_mask = data.offsets[:-1], np.zeros(len(data), bool)
    is_new = ~np.isin(first_indices, fitted.data.sample_ids)
    history_mask[first_indices], states[is_new, size:] = is_new, 0.0
    # A later measurement follows a dose, so it says nothing of the start.
    is_unknown = np.isnan(target.known_initial_states) & ~data.observed[first_indices]
    means = fit.evaluation.parameters.initial_states.mean(axis=0)
    states[:, :size] = np.where(is_unknown & is_new[:, None], means, states)[:, :size]
    max_steps = REFINEMENT_SETTINGS.count_max_steps(target)
    path = target.integrate(Parameters(constants, states), fit.tolerance, max_steps).path
    return Forecast(problem.scaling.transform_values(path[:, :size]), history_mask)


def _build_system(problem: OdeProblem) -> EquationSystem:
    """With the parent's constants, if there is a parent."""
    task, known = problem.task, problem.parent and problem.parent.function.known_rates
    rates = known.expressions if known else task.build_known_rates()
    assert rates
    factors = task.build_bolus_factors()
    if problem.parent:
        values = problem.parent.constant_values
        factors = {name: with_constants(factor, values) for name, factor in factors.items()}
    return EquationSystem(rates, task.variables, task.bounds, factors)


def _unscale_subset(problem: OdeProblem, subset: Trajectories) -> Trajectories:
    """Return the samples of a scaled or augmented `subset` in the user's units."""
    data = problem.parsed.data.take_samples(subset.sample_ids, subset.offsets)
    is_observed = subset.observed[:, : problem.scaling.state_count]
    return replace(data, values=np.where(is_observed, data.values, np.nan))


def _report_steps(progress: Progress, stage: str) -> StepCallback:
    def report_step(mse: float) -> bool:
        if not progress.stop_reason:
            progress.report_step(stage, mse)
        return progress.stop_reason is not None

    return report_step
