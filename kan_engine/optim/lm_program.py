"""Levenberg-Marquardt iterations for a batch of members, captured as one CUDA graph.

Damping and acceptance are tensors with one entry a member, so an iteration makes no host read.
Accepted steps are written to a history on the device, which the host reads afterwards.
"""

import copy
from collections.abc import Callable, Sequence
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.backends.graphs import capture_graph
from kan_engine.networks.network import Network
from kan_engine.optim.batched_quadratic import BatchedModel, multiply_vectors
from kan_engine.optim.lm import MAX_DAMPING, MIN_DAMPING
from kan_engine.optim.objective import Losses
from kan_engine.optim.rows import RowObjective, Rows

MAX_STEPS = 16
"""The length of the history."""
ITERATIONS_PER_READ = 5


class Member(NamedTuple):
    """One network's problem. Its objective's function must be a `Network` with a batch."""

    objective: RowObjective
    penalty: Tensor | None
    """The matrix A of the penalty w'Aw."""
    weights: Tensor
    damping: float
    max_steps: int

    @property
    def network(self) -> Network:
        assert isinstance(self.objective.function, Network)
        return self.objective.function

    @property
    def data(self) -> list[Tensor | None]:
        """Every tensor that is constant while it trains."""
        batch = self.network.backend.batch
        assert batch
        validation = self.objective.validation or (None,) * len(Rows._fields)
        return [batch.grids[0], self.penalty, *self.objective.train, *validation]


class Iterate(NamedTuple):
    weights: Tensor
    losses: Losses
    damping: float


class LmProgram:
    """Buffers and a graph for `member_count` members that are shaped like `template`."""

    def __init__(self, template: Member, member_count: int) -> None:
        def allocate(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
            return template.weights.new_zeros(member_count, *shape, dtype=dtype)

        self._data = [None if each is None else allocate(*each.shape) for each in template.data]
        grids, self._penalty, *rows = self._data
        batch = copy.copy(template.network.backend.batch)
        assert batch
        assert grids is not None
        self._batch, batch.grids = batch, grids
        self._objective, self._chunk_rows = template.objective, template.network.chunk_rows
        self._train, self._validation = (
            _to_rows(*part) for part in batched(rows, len(Rows._fields))
        )
        self._weights = allocate(len(template.weights))
        self._state = allocate(6, dtype=torch.float64)
        """For each member: damping, its growth factor, the penalised loss, the steps taken, the
        step limit, and whether it is still training."""
        self._weight_history = allocate(MAX_STEPS + 2, len(template.weights))
        self._loss_history = allocate(MAX_STEPS + 2, 4, dtype=torch.float64)
        """The loss, penalty, validation loss and damping, at the start and each step."""
        self._replay: Callable[[], None] | None = None

    @torch.no_grad()
    def run(self, members: Sequence[Member]) -> list[list[Iterate]]:
        """Return each member's start, then its accepted steps: fewer than asked if it converged."""
        padding_member = members[0]._replace(max_steps=0)
        self._load_members([*members, *[padding_member] * (len(self._weights) - len(members))])
        remaining = max(member.max_steps for member in members)
        while True:
            for _ in range(min(remaining, ITERATIONS_PER_READ)):
                if self._replay:
                    self._replay()
                else:
                    self._replay = capture_graph(self._run_iteration, self._weights.device)
            state = self._state.tolist()
            remaining = int(
                max(
                    (max_steps - step_count) * active for *_, step_count, max_steps, active in state
                )
            )
            if not remaining:
                return self._read_history([int(row[3]) for row in state[: len(members)]])

    def _load_members(self, members: Sequence[Member]) -> None:
        columns = zip(*(member.data for member in members), strict=True)
        for buffer, tensors in zip(self._data, columns, strict=True):
            if buffer is not None:
                torch.stack(tensors, out=buffer)
        torch.stack([member.weights for member in members], out=self._weights)
        state = [[m.damping, 2, 0, 0, m.max_steps, float(m.max_steps > 0)] for m in members]
        self._state.copy_(torch.tensor(state, dtype=torch.float64))
        losses = self._measure_losses(self._weights)
        self._state[:, 2:3] = losses[0] + losses[1]
        self._loss_history[:, 0] = torch.cat([*losses, self._state[:, :1]], dim=1)
        self._weight_history[:, 0] = self._weights

    def _run_iteration(self) -> None:
        """Try one step for each member, with the rules of `LevenbergMarquardt`."""
        assert self._train
        damping, damping_growth, total_loss, step_count, max_steps, active = self._state.split(
            1, dim=1
        )
        weights = self._weights
        model = BatchedModel(self._batch, self._objective, self._train, weights, self._penalty)
        step = model.solve_damped(damping)
        predicted = (step * (damping * step - model.half_gradient)).sum(dim=1, keepdim=True)
        trial = weights + model.apply_geodesic_acceleration(step)
        losses = self._measure_losses(trial)
        trial_total = losses[0] + losses[1]
        gain_ratio = (total_loss - trial_total) / predicted
        # A NaN fails every comparison, so it is neither convergence nor an accepted step.
        proceeds = active.bool() & ~(predicted <= torch.finfo(weights.dtype).eps * total_loss)
        accepted = proceeds & (gain_ratio > 0)
        reduction = (1 - (2 * gain_ratio.clamp(max=1) - 1) ** 3).clamp(min=1 / 3)
        damping = (damping * torch.where(accepted, reduction, damping_growth)).clamp(
            min=MIN_DAMPING
        )
        # A rejected trial is written to the next free entry too, where it is never read.
        entry = (step_count.long() + 1)[:, :, None]
        record = torch.cat([*losses, damping], dim=1)
        for history, values in ((self._weight_history, trial), (self._loss_history, record)):
            history.scatter_(1, entry.expand(-1, -1, values.shape[1]), values[:, None])
        torch.where(accepted, trial, weights, out=weights)
        step_count = step_count + accepted
        active = proceeds & (damping < MAX_DAMPING) & (step_count < max_steps)
        damping_growth = torch.where(accepted, 2.0, 2 * damping_growth)
        total_loss = torch.where(accepted, trial_total, total_loss)
        self._state.copy_(
            torch.cat(
                [damping, damping_growth, total_loss, step_count, max_steps, active.double()], dim=1
            )
        )

    def _measure_losses(self, weights: Tensor) -> list[Tensor]:
        """Return the loss, the penalty and the validation loss, each (members, 1) in float64."""
        zeros = weights.new_zeros(len(weights))
        penalty = zeros
        if self._penalty is not None:
            penalty = torch.linalg.vecdot(weights, multiply_vectors(self._penalty, weights))
        loss, validation_loss = (
            self._compute_mean_loss(rows, weights) if rows else zeros
            for rows in (self._train, self._validation)
        )
        return [each[:, None].double() for each in (loss, penalty, validation_loss)]

    def _compute_mean_loss(self, rows: Rows, weights: Tensor) -> Tensor:
        first, *others = (
            self._objective.sum_row_losses(chunk, self._batch.evaluate(chunk.x, weights))
            for chunk in rows.iter_chunks(max(1, self._chunk_rows // len(weights)))
        )
        return sum(others, first) / rows.x.shape[1]

    def _read_history(self, step_counts: Sequence[int]) -> list[list[Iterate]]:
        length = max(step_counts) + 1
        weights, records = self._weight_history[:, :length].clone(), self._loss_history.tolist()
        histories = []
        for member, count in enumerate(step_counts):
            entries = zip(weights[member].unbind(), records[member][: count + 1], strict=False)
            histories.append(
                [
                    Iterate(
                        each,
                        Losses(loss, penalty, validation_loss if self._validation else None),
                        damping,
                    )
                    for each, (loss, penalty, validation_loss, damping) in entries
                ]
            )
        return histories


def _to_rows(x: Tensor | None, y: Tensor | None, *optional: Tensor | None) -> Rows | None:
    return None if x is None or y is None else Rows(x, y, *optional)
