"""Nonlinear mixed effects: the population's constants, their spread, and each trajectory's own.

The method alternates penalized least squares with a variance update on the linearized model, as
Lindstrom and Bates (1990) do. The update is the fixed point of the restricted likelihood (REML).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kan_engine.dynamics.equations.estimation import (
    EquationFit,
    EstimationConfig,
    build_residual_model,
    minimize_weighted_loss,
    select_likelihoods,
)
from kan_engine.dynamics.equations.identifiability import estimate_uncertainty
from kan_engine.dynamics.equations.least_squares import (
    ResidualModel,
    StatePrior,
    StepCallback,
    compute_normal_equations,
    evaluate_parameters,
)
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.random_effects import (
    RandomEffect,
    append_columns,
    augment_problem,
)
from kan_engine.stats.estimates import compute_log_likelihood
from kan_engine.stats.likelihood import DEFAULT_ROBUST_LOSS


@dataclass(frozen=True)
class MixedEffectsConfig:
    """Standard deviations are those of the deviations, which are about relative changes."""

    initial_std: float = 1.0
    std_range: tuple[float, float] = (1e-3, 5.0)
    max_iterations: int = 40
    std_tolerance: float = 2e-3
    """The change of each standard deviation at which the iteration has converged."""
    min_skewed_std: float = 0.8
    """A wider log-normal effect is compared with a normal one, which can change its sign."""
    min_deviance_gain: float = 4.0
    """By which the normal effect must be better."""


CONFIG = MixedEffectsConfig()


def fit_mixed_effects(
    problem: EstimationProblem,
    pooled: Parameters,
    names: Sequence[str],
    config: EstimationConfig,
    on_step: StepCallback | None = None,
) -> EquationFit:
    """Let the constants `names` differ between trajectories, from a fit in which none does."""
    system = problem.system
    indices = [system.constant_names.index(name) for name in names]
    effects = [
        RandomEffect.from_bounds(name, float(system.lower_bounds[k]), float(system.upper_bounds[k]))
        for name, k in zip(names, indices, strict=True)
    ]
    best = _fit_effects(problem, pooled, effects, config, on_step)
    for position, (name, index) in enumerate(zip(names, indices, strict=True)):
        if not best.likelihoods or best.effect_stds[position] < CONFIG.min_skewed_std:
            continue
        if np.isinf([system.lower_bounds[index], system.upper_bounds[index]]).all():
            deviations = best.evaluation.parameters.initial_states[:, position - len(names)]
            value = best.evaluation.parameters.constants[index]
            width = float(np.abs(effects[position].evaluate(value, deviations)[0]).mean()) or 1.0
            effects = list(best.effects)
            effects[position] = RandomEffect(name, "normal", width=width)
            trial = _fit_effects(problem, pooled, effects, config, on_step)
            if _compute_deviance(trial) < _compute_deviance(best) - CONFIG.min_deviance_gain:
                best = trial
    return best


def compute_marginal_penalty(fit: EquationFit) -> float:
    """Return what integrating over the effects adds to -2 log likelihood (Laplace's method)."""
    count, stds, evaluation = len(fit.effects), fit.effect_stds, fit.evaluation
    hessians = compute_normal_equations(fit.problem, evaluation, fit.residual_model)[0]
    log_determinants = np.linalg.slogdet(hessians[:, -count:, -count:] * stds * stds[:, None])[1]
    prior_squares = np.sum((evaluation.parameters.initial_states[:, -count:] / stds) ** 2)
    ratio = prior_squares / max(float(evaluation.residuals @ evaluation.residuals), 1e-300)
    return float(len(evaluation.residuals) * np.log1p(ratio) + log_determinants.sum())


def _compute_deviance(fit: EquationFit) -> float:
    if not fit.likelihoods:
        return np.inf
    log_likelihood = sum(map(compute_log_likelihood, fit.likelihoods.values()))
    return compute_marginal_penalty(fit) - 2 * log_likelihood


@np.errstate(all="ignore")
def _fit_effects(
    problem: EstimationProblem,
    pooled: Parameters,
    effects: Sequence[RandomEffect],
    config: EstimationConfig,
    on_step: StepCallback | None,
) -> EquationFit:
    count, fixed_count = len(effects), problem.unknown_count
    problem, settings = (
        augment_problem(problem, effects),
        replace(config.refinement, tolerance=config.max_tolerance),
    )
    parameters = Parameters(pooled.constants, append_columns(pooled.initial_states, count, 0.0))
    evaluation = evaluate_parameters(
        problem, parameters, ResidualModel.for_search(problem), settings
    )
    path = evaluation.integration.path
    if not np.isfinite(problem.gather_observed(path)).all():
        return EquationFit(problem, evaluation, ResidualModel.for_search(problem), {})
    # The pooled residuals mostly hold differences between trajectories, which are no outliers.
    likelihoods = select_likelihoods(problem, path, replace(config, loss="squared"), fixed_count)
    stds, zeros = np.full(count, CONFIG.initial_std), np.zeros(path.shape[1])
    for iteration in range(CONFIG.max_iterations):
        prior = StatePrior(zeros, np.append(zeros[:-count], stds**-2))
        model = build_residual_model(problem, likelihoods, config)._replace(prior=prior)
        evaluation, settings = minimize_weighted_loss(
            problem, evaluation, model, settings, config, on_step
        )
        fit = EquationFit(problem, evaluation, model, likelihoods, effects=tuple(effects))
        if not evaluation.loss < np.inf:
            return fit._replace(likelihoods={})
        parameters, previous_path, path = evaluation.parameters, path, evaluation.integration.path
        variances = estimate_uncertainty(fit).state_variances[:, -count:]
        # The effective number of deviations that the data determine, for each effect.
        determined_counts = np.sum(1 - variances / stds**2, axis=0).clip(min=1e-9)
        squares = np.sum(parameters.initial_states[:, -count:] ** 2, axis=0)
        previous_stds, stds = stds, np.sqrt(squares / determined_counts).clip(*CONFIG.std_range)
        # Least squares would mask outliers, so the loss is selected after a robust fit.
        loss = DEFAULT_ROBUST_LOSS if config.loss == "auto" and iteration < 3 else config.loss
        likelihoods = select_likelihoods(
            problem, path, replace(config, loss=loss), fixed_count + determined_counts.sum()
        )
        change = np.abs(problem.gather_observed(path - previous_path) * model.weights).max()
        is_steady = np.abs(stds - previous_stds).max() < CONFIG.std_tolerance
        if iteration > 3 and is_steady and change < config.reweighting_tolerance:
            break
    return fit._replace(likelihoods=likelihoods, tolerance=settings.tolerance)
