"""A regularization path from the best linear model, for data with unmodeled dynamics.

Evidence takes a system's unmodelled behaviour for signal, and so overfits it. Here the prior is
centered on the linear model and weakened in stages, which cross-validation chooses among.
"""

from dataclasses import replace

import numpy as np
import torch

from kan_engine.dynamics.gauge import Gauge
from kan_engine.dynamics.trainer import FitState, OdeTrainer, ShootingStage
from kan_engine.spec.network import DenseSpec, NetworkSpec
from kan_engine.tasks.ode.initialization import (
    NetworkConfig,
    initialize_fit,
    pretrain_by_gradient_matching,
)
from kan_engine.tasks.ode.problem import OdeProblem
from kan_engine.tasks.ode.selection_metrics import estimate_generalization_mse
from kan_engine.tasks.ode.shooting_schedule import finalize_stop_reason, run_shooting_schedule

SHOOTING_STAGE = ShootingStage(32, 300.0, max_steps=10)
INITIAL_VARIANCE_INFLATION = 100.0
"""The prior starts this much stronger than the linear model's errors call for."""
PRIOR_DECAY_FACTOR = 4.0
STAGE_COUNT_RANGE = range(5, 14)
"""At least the first of these numbers of stages are tried, and at most the last."""
MAX_STAGES_WITHOUT_GAIN = 2
DISTILLATION_POINTS = 200
"""Points on and off the path at which a network first copies the linear model."""


def fit_linear_model(problem: OdeProblem) -> FitState:
    config = NetworkConfig(NetworkSpec(layers=(DenseSpec(),)), seed=problem.job.spec.seed)
    return run_shooting_schedule(
        problem.trainer, pretrain_by_gradient_matching(problem, config, problem.noise), "linear"
    )


def initialize_from_linear_model(
    problem: OdeProblem, config: NetworkConfig, linear: FitState
) -> FitState:
    """Distill the linear model into a network, and center the prior on its weights."""
    # Each of these defines the hidden states, so the gauge must not change.
    task = problem.task
    is_fixed = linear.field.known_rates or task.initial or task.events or task.conserved
    fixed_state_count = linear.field.output_count if is_fixed else len(task.states)
    gauge = Gauge.from_path(linear.path, fixed_state_count)
    fit = initialize_fit(problem, config, gauge.transform_path(linear.path), linear.noise)
    assert fit.field.network
    low, high = fit.points.aminmax(dim=0)
    fractions = torch.from_numpy(
        np.random.default_rng(0).random((DISTILLATION_POINTS, len(low)))
    ).to(low)
    points = torch.cat(
        [fit.points[:: len(fit.path) // DISTILLATION_POINTS + 1], low.lerp(high, fractions)]
    )
    fit = replace(fit, field=linear.field.with_network(fit.field.network))
    fit = problem.trainer.fit_by_gradient_matching(
        fit, points, gauge.transform_rates(linear.field, points), 1e-4
    )
    prior = replace(fit.prior, mean=fit.field.weights.detach())
    return replace(
        fit,
        prior=prior,
        variance=linear.variance,
        variance_inflation=INITIAL_VARIANCE_INFLATION * linear.variance_inflation,
    )


def fit_regularization_path(problem: OdeProblem, start: FitState) -> tuple[FitState, FitState]:
    """The fit to the training samples, and the one to deliver, under priors of equal strength."""
    trainer = problem.trainer
    if not problem.should_polish:
        best, _ = _select_prior_strength(trainer, start, "shooting")
        return best, best
    with trainer.progress.limit_fraction(0.7):
        best, best_decay_count = _select_prior_strength(
            trainer, problem.extend_fit(start), "polish"
        )
    for decay_count in np.diff(np.linspace(0, best_decay_count, best_decay_count // 2 + 2)):
        start = _train_with_weaker_prior(trainer, start, decay_count, "shooting")
    return start, best


def _select_prior_strength(trainer: OdeTrainer, fit: FitState, stage: str) -> tuple[FitState, int]:
    """Return the best fit, and how many times its prior was weakened."""
    best, best_mse, decay_count = fit, np.inf, 0
    for stage_index in range(STAGE_COUNT_RANGE.stop):
        fit = _train_with_weaker_prior(trainer, fit, min(stage_index, 1), stage)
        if (error := estimate_generalization_mse(trainer, fit)) < best_mse:
            best, best_mse, decay_count = fit, error, stage_index
        if trainer.progress.stop_reason or (
            stage_index + 1 in STAGE_COUNT_RANGE
            and stage_index - decay_count >= MAX_STAGES_WITHOUT_GAIN
        ):
            break
    if np.isfinite(best.loss):
        estimated = trainer.estimate_hyperparameters(best, SHOOTING_STAGE)
        best = replace(
            best,
            noise=estimated.noise,
            effective_parameter_count=estimated.effective_parameter_count,
            covariance=estimated.covariance,
        )
    return finalize_stop_reason(trainer, best), decay_count


def _train_with_weaker_prior(
    trainer: OdeTrainer, fit: FitState, decay_count: float, stage: str
) -> FitState:
    strength = fit.variance * fit.variance_inflation / PRIOR_DECAY_FACTOR**decay_count
    variance = float(np.fmin(fit.variance, max(fit.loss, 1e-16)))
    fit = replace(fit, variance=variance, variance_inflation=strength / variance)
    return trainer.run_shooting_stage(
        fit, SHOOTING_STAGE, stage_name=stage, update_hyperparameters=False
    )
