"""The training loop: every task, stage and optimiser goes through `train`."""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kan_engine.optim.objective import Losses, Objective, PenalizedObjective, Penalty
from kan_engine.optim.optimizer import Optimizer
from kan_engine.optim.progress import Progress
from kan_engine.spec.metrics import StopReason

CONVERGENCE_WINDOW = 5
"""Convergence is judged over this many steps, since one short step proves little."""


class StageResult(NamedTuple):
    """A stage's best weights: by validation loss if that selects them, else by penalised loss."""

    weights: Tensor
    loss: float
    validation_loss: float | None
    step_count: int
    stop_reason: StopReason


@dataclass
class _StageState:
    """The loop's complete state, as a checkpoint stores it."""

    selects_by_validation: bool
    """Whether the held-out loss decides which weights are best."""
    weights: Tensor
    recent_losses: list[float]
    """The latest penalised losses."""
    best_weights: Tensor
    best_loss: float
    best_validation_loss: float | None
    best_score: float
    best_step: int = 0
    step_count: int = 0
    stop_reason: StopReason | None = None
    optimizer_state: dict[str, Any] = field(default_factory=dict)


@torch.no_grad()
def train(
    objective: Objective,
    weights: Tensor,
    optimizer: Optimizer,
    progress: Progress | None = None,
    *,
    steps: int,
    stage: str = "train",
    penalty: Penalty | None = None,
    select_by_validation: bool = True,
    patience: int = 0,
    tolerance: float = 1e-4,
    target_loss: float = 0.0,
) -> StageResult:
    """Minimise from `weights` for at most `steps` steps, within the run's budget.

    Args:
        select_by_validation: Return the weights with the lowest validation loss. Otherwise that
            loss is only reported.
        patience: Stop after this many steps without a lower validation loss. 0 disables it.
        tolerance: The stage has converged when the loss falls by less than this fraction a step.
        target_loss: The stage has also converged at this loss.
    """
    progress, problem = progress or Progress(), PenalizedObjective(objective, penalty)
    weights = weights.detach()
    steps = math.ceil(min(steps, progress.steps_left))
    optimizer.begin_stage(steps)
    restored_state = progress.restore_stage_state(
        zlib.crc32(weights.cpu().numpy().tobytes(), len(stage))
    )
    if restored_state:
        stage_state = _StageState(**_move_to_device(restored_state, weights.device))
    else:
        stage_state = _start_stage(
            optimizer.measure_losses(problem, weights), weights, select_by_validation
        )
    optimizer.state = stage_state.optimizer_state or optimizer.state

    def get_stop_reason() -> StopReason | None:
        recent = stage_state.recent_losses
        if not math.isfinite(recent[-1]):
            return "diverged"
        has_stalled = (
            len(recent) > CONVERGENCE_WINDOW
            and recent[0] - recent[-1] < CONVERGENCE_WINDOW * tolerance * recent[-1]
        )
        if stage_state.best_loss <= target_loss or (has_stalled and optimizer.is_monotonic):
            return "converged"
        if (
            patience
            and stage_state.selects_by_validation
            and stage_state.step_count - stage_state.best_step >= patience
        ):
            return "early_stop"
        return "max_steps" if stage_state.step_count >= steps else progress.stop_reason

    while not stage_state.stop_reason:
        stage_state.stop_reason = get_stop_reason() or _advance_stage(
            stage_state, problem, optimizer, steps - stage_state.step_count, progress, stage
        )
        # A finished stage keeps only what is light, since a journal holds every stage.
        stage_state.optimizer_state = (
            _drop_tensors(optimizer.state) if stage_state.stop_reason else optimizer.state
        )
        if stage_state.stop_reason != "canceled":
            progress.record_stage_state(vars(stage_state))
    return StageResult(
        stage_state.best_weights,
        stage_state.best_loss,
        stage_state.best_validation_loss,
        stage_state.step_count,
        stage_state.stop_reason,
    )


def _start_stage(losses: Losses, weights: Tensor, select_by_validation: bool) -> _StageState:
    loss, validation_loss, total_loss = (
        losses.training,
        losses.validation,
        losses.training + losses.penalty,
    )
    selects_by_validation = select_by_validation and validation_loss is not None
    score = _to_score(validation_loss if selects_by_validation else total_loss)
    return _StageState(
        selects_by_validation, weights, [total_loss], weights, loss, validation_loss, score
    )


def _advance_stage(
    stage_state: _StageState,
    problem: PenalizedObjective,
    optimizer: Optimizer,
    max_steps: int,
    progress: Progress,
    stage: str,
) -> StopReason | None:
    step_result = optimizer.advance_weights(
        problem, stage_state.weights, stage_state.recent_losses[-1], max_steps
    )
    if step_result is None:
        return "converged"
    stage_state.weights, (*earlier_losses, loss), measured = step_result
    _, penalty, validation_loss = measured or problem.measure_losses(stage_state.weights, loss)
    loss_scale = problem.objective.loss_scale
    for batch_loss in earlier_losses:
        progress.report_step(stage, batch_loss * loss_scale)
    progress.report_step(
        stage, loss * loss_scale, None if validation_loss is None else validation_loss * loss_scale
    )
    stage_state.step_count += len(step_result.losses)
    stage_state.recent_losses = [*stage_state.recent_losses[-CONVERGENCE_WINDOW:], loss + penalty]
    score = _to_score(
        validation_loss if stage_state.selects_by_validation else stage_state.recent_losses[-1]
    )
    if score < stage_state.best_score:
        stage_state.best_weights, stage_state.best_loss, stage_state.best_validation_loss = (
            stage_state.weights,
            loss,
            validation_loss,
        )
        stage_state.best_score, stage_state.best_step = score, stage_state.step_count
    return None


def _to_score(loss: float | None) -> float:
    return math.inf if loss is None or math.isnan(loss) else loss


def _drop_tensors(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not isinstance(value, Tensor)}


def _move_to_device(state: Any, device: torch.device) -> Any:
    if isinstance(state, dict):
        return {name: _move_to_device(value, device) for name, value in state.items()}
    return state.to(device) if isinstance(state, Tensor) else state
