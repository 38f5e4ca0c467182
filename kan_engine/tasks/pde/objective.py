"""The weighted residuals of equations, conditions and measurements, as one objective."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.optim.objective import Objective
from kan_engine.tasks.pde.blocks import Block
from kan_engine.tasks.pde.gauss_newton import IteratedLeastSquares
from kan_engine.tasks.pde.solution import Solution, encode_points


class WeightedBlock(NamedTuple):
    block: Block
    weights: Tensor
    """(terms, rows): the factor that makes each residual dimensionless."""


class ConstantSteps(NamedTuple):
    """Each constant is its start plus `units` times an unknown, clamped to the bounds."""

    units: Tensor
    lower: Tensor
    upper: Tensor


class PdeObjective(Objective):
    """The unknowns are the network's weights, then each constant's step from `solution`."""

    def __init__(
        self, solution: Solution, blocks: Sequence[WeightedBlock], constant_steps: ConstantSteps
    ) -> None:
        self.solution, self.blocks, self.constant_steps = solution, blocks, constant_steps
        self.row_count = sum(weights.numel() for _, weights in blocks)
        self._inputs = [encode_points(solution.scaling, b.points, b.space) for b, _ in blocks]
        self._jacobian = solution.weights.new_empty(len(self.initial_unknowns), self.row_count)
        self._recent_jets: deque[tuple[Tensor, list[Tensor]]] = deque(maxlen=2)
        """By weights. The optimiser accepts, and then linearises at, one of its last two trials."""

    @property
    def initial_unknowns(self) -> Tensor:
        return torch.cat([self.solution.weights, torch.zeros_like(self.solution.constants)])

    def build_solution(self, unknowns: Tensor) -> Solution:
        weights, constants, _ = self._split_unknowns(unknowns)
        return self.solution.with_unknowns(weights, constants)

    def compute_residuals(self, unknowns: Tensor) -> Tensor:
        constants = self._split_unknowns(unknowns)[1]
        pairs = zip(self.blocks, self._compute_jets(unknowns), strict=True)
        return torch.cat(
            [(block.evaluate(jets, constants) * scale).flatten() for (block, scale), jets in pairs]
        )

    def compute_jacobian(self, unknowns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residuals and their Jacobian, (unknowns, residuals).

        The next call overwrites that Jacobian, since new memory costs more than computing it.
        """
        weights, constants, constant_rates = self._split_unknowns(unknowns)
        jacobian, residuals, column = self._jacobian, [], 0
        parts = zip(self.blocks, self._inputs, self._compute_jets(unknowns), strict=True)
        for (block, scale), inputs, jets in parts:
            linearization = block.linearize(jets, constants)
            residuals.append((linearization.values * scale).flatten())
            seeds = (
                linearization.jet_gradients * (scale[:, None] * self.solution.field_scales)[:, None]
            )
            backend = self.solution.get_backend(block.space)
            backend.compute_jacobian(inputs, weights, seeds, jacobian, column)
            if len(constants):
                gradients = (linearization.constant_gradients * scale).flatten(1)
                columns = slice(column, column + scale.numel())
                jacobian[len(weights) :, columns] = gradients * constant_rates[:, None]
            column += scale.numel()
        return torch.cat(residuals), jacobian

    def compute_loss(self, weights: Tensor) -> float:
        return float(self.compute_residuals(weights).square().mean())

    def compute_gradient(
        self, weights: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        residuals, jacobian = self.compute_jacobian(weights)
        if batch is not None:
            residuals, jacobian = residuals[batch], jacobian[:, batch]
        return residuals.square().mean(), jacobian @ residuals * (2 / len(residuals))

    def linearize(self, weights: Tensor) -> IteratedLeastSquares:
        residuals, jacobian = self.compute_jacobian(weights)
        return IteratedLeastSquares(
            jacobian, residuals, lambda step: self.compute_residuals(weights + step)
        )

    def _split_unknowns(self, unknowns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weights, the constants, and the constants' derivatives by their steps."""
        weight_count, (units, lower, upper) = len(self.solution.weights), self.constant_steps
        unclamped = self.solution.constants + units * unknowns[weight_count:]
        constants = unclamped.clamp(lower, upper)
        return unknowns[:weight_count], constants, units * (constants == unclamped)

    def _compute_jets(self, unknowns: Tensor) -> list[Tensor]:
        weights = unknowns[: len(self.solution.weights)]
        for recent_weights, jets in self._recent_jets:
            if torch.equal(recent_weights, weights):
                return jets
        pairs = zip(self.blocks, self._inputs, strict=True)
        jets = [self.solution.evaluate_inputs(x, block.space, weights) for (block, _), x in pairs]
        self._recent_jets.append((weights.clone(), jets))
        return jets
