"""Adam on mini-batches."""

import math

import torch
from torch import Tensor

from kan_engine.optim.objective import PenalizedObjective
from kan_engine.optim.optimizer import Optimizer, StepResult

BETAS = (0.9, 0.999)
EPSILON = 1e-8
PEAK_LEARNING_RATE = 1e-2
DEFAULT_BATCH_SIZE = 256
STEPS_BETWEEN_CHECKS = (10, 500)
"""An epoch, within these bounds. Between checks nothing waits for the device."""


class Adam(Optimizer):
    """A given rate stays constant. Without one, it warms up and then decays over each stage."""

    name = "adam"
    is_monotonic = False

    def __init__(
        self, learning_rate: float | None = None, batch_size: int | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.batch_size = batch_size or DEFAULT_BATCH_SIZE
        self.seed = seed
        self._permutation: tuple[tuple[int, int], Tensor] | None = None

    def begin_stage(self, steps: int) -> None:
        self.state = {"step": 0, "steps": steps}

    def advance_weights(
        self, problem: PenalizedObjective, weights: Tensor, total_loss: float, max_steps: int
    ) -> StepResult | None:
        row_count, (min_interval, max_interval) = problem.objective.row_count, STEPS_BETWEEN_CHECKS
        weights, step_count = (
            weights.clone(),
            max(min_interval, min(max_interval, row_count // self.batch_size)),
        )
        losses = self.take_steps(problem, weights, min(max_steps, step_count))
        # A step's loss is known from the batch after it.
        return StepResult(weights, [*losses[1:].tolist(), problem.objective.compute_loss(weights)])

    def take_steps(self, problem: PenalizedObjective, weights: Tensor, step_count: int) -> Tensor:
        """Update `weights` in place, and return the loss of each step's batch."""
        losses = []
        for _ in range(step_count):
            batch = self.draw_batch(problem.objective.row_count)
            batch = None if batch is None else batch.to(weights.device)
            loss, gradient = problem.compute_gradient(weights, batch)
            self.update_weights(weights, gradient)
            losses.append(loss)
        return torch.stack(losses)

    def get_moments(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        state = self.state
        if "mean" not in state:
            state["mean"], state["square"] = torch.zeros_like(weights), torch.zeros_like(weights)
        return state["mean"], state["square"]

    def update_weights(self, weights: Tensor, gradient: Tensor) -> None:
        """Apply one Adam update to `weights` in place."""
        state, (mean, square) = self.state, self.get_moments(weights)
        state["step"] += 1
        # The kernel behind torch.optim.Adam(fused=True): one pass over the weights. The class
        # itself imports the compiler, which would add seconds to a first run.
        torch._fused_adam_(
            *([weights], [gradient.contiguous()], [mean], [square], []),
            [torch.full((), state["step"], dtype=torch.float32, device=weights.device)],
            lr=self.get_learning_rate(),
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=0.0,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def get_learning_rate(self) -> float:
        if self.learning_rate:
            return self.learning_rate
        completed_fraction = self.state["step"] / (self.state["steps"] + 1)
        return (
            PEAK_LEARNING_RATE
            * min(1.0, completed_fraction / 0.03)
            * (1 + math.cos(math.pi * completed_fraction))
            / 2
        )

    def draw_batch(self, row_count: int) -> Tensor | None:
        """Return the next row indices. They depend only on the seed and the step, for resuming."""
        batch_count = row_count // self.batch_size
        if batch_count <= 1:
            return None
        epoch, batch = divmod(self.state["step"], batch_count)
        if self._permutation is None or self._permutation[0] != (epoch, row_count):
            generator = torch.Generator().manual_seed(hash((self.seed, epoch)) % 2**32)
            self._permutation = ((epoch, row_count), torch.randperm(row_count, generator=generator))
        return self._permutation[1][batch * self.batch_size : (batch + 1) * self.batch_size]
