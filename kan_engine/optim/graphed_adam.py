"""Adam on a GPU: a whole step, from drawing the batch to the update, is one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from kan_engine.backends.graphs import capture_graph
from kan_engine.optim.adam import BETAS, EPSILON, STEPS_BETWEEN_CHECKS, Adam
from kan_engine.optim.objective import PenalizedObjective


class GraphedAdam(Adam):
    """Takes the same steps as its base class, which handles what cannot be captured."""

    _program: "_AdamProgram | None" = None

    def take_steps(self, problem: PenalizedObjective, weights: Tensor, step_count: int) -> Tensor:
        if not problem.capturable:
            return super().take_steps(problem, weights, step_count)
        schedule, batches = [], []
        for _ in range(step_count):
            batches.append(self.draw_batch(problem.objective.row_count))
            self.state["step"] += 1
            mean_correction, square_correction = (1 - beta ** self.state["step"] for beta in BETAS)
            step_size = self.get_learning_rate() * square_correction**0.5 / mean_correction
            schedule.append(
                [1 - BETAS[0], 1 - BETAS[1], step_size, EPSILON * square_correction**0.5]
            )
        indices = [batch for batch in batches if batch is not None]
        if self._program is None or self._program.problem != problem:
            self._program = _AdamProgram(problem, weights, self.batch_size if indices else 0)
        tensors = weights, *self.get_moments(weights)
        return self._program.run(tensors, torch.tensor(schedule, dtype=weights.dtype), indices)


class _AdamProgram:
    """The schedule and the batch indices of many steps are uploaded at once, for a cursor."""

    def __init__(self, problem: PenalizedObjective, weights: Tensor, batch_size: int) -> None:
        self.problem, length = problem, STEPS_BETWEEN_CHECKS[1]
        self._tensors = [torch.empty_like(weights) for _ in range(3)]
        """The weights and their two moments."""
        self._schedule, self._losses = weights.new_empty(length, 4), weights.new_empty(length)
        # Only small batches make epochs long enough to fill the whole schedule.
        batch_count = max(
            STEPS_BETWEEN_CHECKS[0], problem.objective.row_count // max(batch_size, 1)
        )
        self._indices = weights.new_empty(min(length, batch_count), batch_size, dtype=torch.long)
        self._cursor = weights.new_zeros(1, dtype=torch.long)
        self._replay: Callable[[], None] | None = None

    def run(self, tensors: tuple[Tensor, ...], schedule: Tensor, indices: list[Tensor]) -> Tensor:
        """Update the weights and moments in `tensors` in place, and return each step's loss."""
        for buffer, tensor in zip(self._tensors, tensors, strict=True):
            buffer.copy_(tensor)
        self._schedule[: len(schedule)].copy_(schedule)
        if indices:
            self._indices[: len(indices)].copy_(torch.stack(indices))
        self._cursor.zero_()
        for _ in range(len(schedule)):
            if self._replay:
                self._replay()
            else:
                self._replay = capture_graph(self._take_step, self._cursor.device)
        for buffer, tensor in zip(self._tensors, tensors, strict=True):
            tensor.copy_(buffer)
        return self._losses[: len(schedule)]

    def _take_step(self) -> None:
        from kan_engine.kernels.cuda import adam  # Triton exists only beside CUDA.

        weights, mean, square = self._tensors
        batch = self._indices.index_select(0, self._cursor)[0] if self._indices.numel() else None
        loss, gradient = self.problem.compute_gradient(weights, batch)
        adam.update_weights(weights, gradient, mean, square, self._schedule, self._cursor)
        self._losses.index_copy_(0, self._cursor, loss[None])
        self._cursor += 1
