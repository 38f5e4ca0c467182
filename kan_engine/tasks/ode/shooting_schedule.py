"""Multiple shooting with increasing segment lengths, since short segments cannot diverge."""

from dataclasses import replace

from kan_engine.dynamics.forecasts import compute_simulation_mse
from kan_engine.dynamics.state_noise import NOISE_FREE_STD
from kan_engine.dynamics.trainer import FitState, OdeTrainer, ShootingStage
from kan_engine.tasks.ode.config import SEARCH_CONFIG
from kan_engine.tasks.ode.problem import OdeProblem

FIXED_START_STAGE = ShootingStage(1, None, max_steps=12)
FIRST_STAGE = ShootingStage(2, 1.0, max_steps=8)
LATER_STAGES = (
    ShootingStage(4, 4.0, 10),
    ShootingStage(8, 15.0, 12),
    ShootingStage(16, 60.0, 15),
    ShootingStage(32, 300.0, 15),
)


def run_shooting_schedule(
    trainer: OdeTrainer,
    fit: FitState,
    stage: str,
    *,
    target_mse: float = SEARCH_CONFIG.target_mse,
    warm_start: bool = False,
) -> FitState:
    """Return the stage with the lowest open-loop MSE. `warm_start` skips the first stage."""
    target_mse = (
        target_mse
        if trainer.select_optimizer(fit) == "lm"
        else SEARCH_CONFIG.first_order_target_mse
    )
    if fit.is_noise_free or not warm_start:
        fit = _run_first_stage(trainer, fit, stage, target_mse)
    best, best_mse = fit, compute_simulation_mse(fit)
    max_mse_ratio = min(
        SEARCH_CONFIG.mse_ratio_tolerance,
        1 + SEARCH_CONFIG.tolerated_residual_count / fit.data.observed.sum(),
    )
    for shooting_stage in LATER_STAGES:
        if trainer.progress.stop_reason or best_mse < min(
            100 * target_mse, SEARCH_CONFIG.first_order_target_mse
        ):
            break
        previous, fit = fit, trainer.run_shooting_stage(fit, shooting_stage, stage_name=stage)
        error = compute_simulation_mse(fit)
        if error < SEARCH_CONFIG.mse_ratio_tolerance * best_mse:
            best, best_mse = fit, error
        has_diverged = fit.stop_reason == "diverged" or fit.variance > max(
            SEARCH_CONFIG.divergence_variance_ratio * previous.variance,
            SEARCH_CONFIG.divergence_variance,
        )
        if has_diverged or (
            error < max_mse_ratio * fit.path_mse and fit.stop_reason == "converged"
        ):
            break
    return finalize_stop_reason(trainer, best)


def polish_fit(problem: OdeProblem, fit: FitState) -> FitState:
    """Train on the validation samples too."""
    train, validation = problem.compute_split_mses(fit)
    return run_shooting_schedule(
        problem.trainer, problem.extend_fit(fit), "polish", warm_start=validation < 10 * train
    )


def finalize_stop_reason(trainer: OdeTrainer, fit: FitState) -> FitState:
    """A stage that used all its steps has not stopped the run: only the run's own budget can."""
    if fit.stop_reason == "diverged":
        return fit
    return replace(fit, stop_reason=trainer.progress.stop_reason or "converged")


def _run_first_stage(trainer: OdeTrainer, fit: FitState, stage: str, target_mse: float) -> FitState:
    shooting_stage = FIRST_STAGE
    for _ in range(SEARCH_CONFIG.max_first_stage_rounds):
        if fit.is_noise_free or shooting_stage is FIXED_START_STAGE:
            # An undertrained network's error is not noise, and must not strengthen the prior.
            shooting_stage, fit = (
                FIXED_START_STAGE,
                replace(fit, variance=min(fit.variance, NOISE_FREE_STD**2), variance_inflation=1.0),
            )
        previous, fit = fit, trainer.run_shooting_stage(fit, shooting_stage, stage_name=stage)
        if (
            fit.stop_reason == "diverged"
            or fit.loss > SEARCH_CONFIG.max_loss_ratio * previous.loss
            or trainer.progress.stop_reason
        ):
            break
        if (
            shooting_stage is FIRST_STAGE
            and fit.variance > SEARCH_CONFIG.max_loss_ratio * previous.variance
        ):
            break
        if fit.is_noise_free and compute_simulation_mse(fit) < target_mse:
            break
    return fit
