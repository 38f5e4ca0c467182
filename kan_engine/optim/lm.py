"""Levenberg-Marquardt: damped Gauss-Newton steps with geodesic acceleration."""

import torch
from torch import Tensor

from kan_engine.optim.objective import PenalizedObjective
from kan_engine.optim.optimizer import Optimizer, StepResult
from kan_engine.optim.quadratic import Quadratic, add_shift

INITIAL_DAMPING = 1e-2
MIN_DAMPING = 1e-16
MAX_DAMPING = 1e8


class LevenbergMarquardt(Optimizer):
    """Damps with the identity: Marquardt scaling lets weights without data grow without bound."""

    name = "lm"

    def __init__(self, damping: float = INITIAL_DAMPING) -> None:
        super().__init__()
        self.state = {"damping": damping}
        self.known_model: tuple[Tensor, Quadratic] | None = None
        """Weights and the objective's model there, which saves the next step from computing it."""

    def advance_weights(
        self, problem: PenalizedObjective, weights: Tensor, total_loss: float, max_steps: int
    ) -> StepResult | None:
        known, self.known_model, penalty = self.known_model, None, problem.penalty
        if known and known[0].is_set_to(weights):
            model = known[1]
        else:
            model = problem.objective.linearize(weights)
        penalty_half_gradient = (
            penalty.compute_half_gradient(weights) if penalty else torch.zeros_like(weights)
        )
        penalty_half_hessian = (
            penalty.compute_half_hessian(weights) if penalty else weights.new_zeros(())
        )
        damping, damping_growth = self.state["damping"], 2.0
        while damping < MAX_DAMPING:
            damping_tensor = weights.new_tensor(damping)
            step = model.solve(
                add_shift(penalty_half_hessian, damping_tensor)
                if penalty_half_hessian.dim() == 2
                else penalty_half_hessian + damping_tensor,
                penalty_half_gradient,
            )
            if step is not None:
                predicted_reduction = float(
                    step @ (damping * step - model.half_gradient - penalty_half_gradient)
                )
                if predicted_reduction <= torch.finfo(weights.dtype).eps * total_loss:
                    return None
                trial = weights + model.apply_geodesic_acceleration(step)
                loss = problem.objective.compute_loss(trial)
                gain_ratio = (
                    total_loss - loss - problem.compute_penalty(trial)
                ) / predicted_reduction
                if gain_ratio > 0:  # A NaN fails this too. The update is Nielsen's.
                    damping *= max(1 / 3, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
                    self.state = {"damping": max(damping, MIN_DAMPING)}
                    return StepResult(trial, [loss])
            damping, damping_growth = damping * damping_growth, damping_growth * 2
        return None
