"""A small network over whole tables, a block of rows at a time. The arithmetic is float64."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.block import backward, compute_product_derivatives, forward
from kan_engine.kernels.plan import Plan
from kan_engine.nn.derivatives import Linearization, Pullback

BLOCK_ROWS = 120
"""Large enough to fill the vector units, and small enough for the workspace to fit in cache."""


def evaluate(plan: Plan, x: Tensor, weights: Tensor) -> Tensor:
    values = np.empty((len(x), plan.output_count))
    _evaluate_blocks(plan, *_prepare_arguments(plan, x, weights), values)
    return torch.from_numpy(values).to(x.dtype)


def differentiate(plan: Plan, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
    def pullback(output_gradient: Tensor) -> tuple[Tensor, Tensor]:
        weight_gradient, input_gradient = np.zeros((plan.weight_count, 1)), np.empty(x.shape)
        cotangent = as_array(output_gradient).reshape(len(x), plan.output_count)
        _pull_back_blocks(
            plan, *_prepare_arguments(plan, x, weights), cotangent, weight_gradient, input_gradient
        )
        return torch.from_numpy(weight_gradient[:, 0]).to(weights), torch.from_numpy(
            input_gradient
        ).to(x)

    return evaluate(plan, x, weights), pullback


def linearize(plan: Plan, x: Tensor, weights: Tensor) -> Linearization:
    values = np.empty((len(x), plan.output_count))
    weight_jacobian = x.new_empty(plan.weight_count, plan.output_count, len(x))
    input_jacobian = np.empty((plan.input_count, plan.output_count, len(x)))
    arguments = (
        *_prepare_arguments(plan, x, weights),
        values,
        weight_jacobian.flatten(1).numpy(),
        input_jacobian,
    )
    _linearize_blocks(plan, *arguments)
    return Linearization(
        torch.from_numpy(values).to(x.dtype),
        weight_jacobian,
        torch.from_numpy(input_jacobian).to(x.dtype),
    )


def _prepare_arguments(plan: Plan, x: Tensor, weights: Tensor) -> tuple[Array, Array, Array]:
    plan.check_shapes(x, weights)
    return (
        as_array(weights),
        as_array(x),
        np.empty((plan.slot_count, max(1, min(len(x), BLOCK_ROWS)))),
    )


@jit_no_alloc
def _load_block(matrix: Array, start: int, workspace: Array, slot: int) -> int:
    row_count = min(workspace.shape[1], len(matrix) - start)
    for column in range(matrix.shape[1]):
        for r in range(row_count):
            workspace[slot + column, r] = matrix[start + r, column]
    return row_count


@jit_no_alloc
def _store_block(matrix: Array, start: int, workspace: Array, slot: int, row_count: int) -> None:
    for column in range(matrix.shape[1]):
        for r in range(row_count):
            matrix[start + r, column] = workspace[slot + column, r]


@jit_no_alloc
def _evaluate_blocks(plan: Plan, weights: Array, x: Array, workspace: Array, values: Array) -> None:
    for start in range(0, len(x), BLOCK_ROWS):
        row_count = _load_block(x, start, workspace, np.int64(0))
        forward(plan, weights, workspace, row_count)
        _store_block(values, start, workspace, plan.output_slot, row_count)


@jit_no_alloc
def _pull_back_blocks(
    plan: Plan,
    weights: Array,
    x: Array,
    workspace: Array,
    output_gradient: Array,
    weight_gradient: Array,
    input_gradient: Array,
) -> None:
    for start in range(0, len(x), BLOCK_ROWS):
        row_count = _load_block(x, start, workspace, np.int64(0))
        forward(plan, weights, workspace, row_count)
        compute_product_derivatives(plan, workspace, row_count)
        _load_block(output_gradient, start, workspace, plan.scratch_slot + plan.output_slot)
        backward(plan, weights, workspace, row_count, weight_gradient, np.int64(0), np.bool_(True))
        _store_block(input_gradient, start, workspace, plan.scratch_slot, row_count)


@jit_no_alloc
def _linearize_blocks(
    plan: Plan,
    weights: Array,
    x: Array,
    workspace: Array,
    values: Array,
    weight_jacobian: Array,
    input_jacobian: Array,
) -> None:
    for start in range(0, len(x), BLOCK_ROWS):
        row_count = _load_block(x, start, workspace, np.int64(0))
        forward(plan, weights, workspace, row_count)
        compute_product_derivatives(plan, workspace, row_count)
        _store_block(values, start, workspace, plan.output_slot, row_count)
        for output in range(plan.output_count):
            for other in range(plan.output_count):
                for r in range(row_count):
                    workspace[plan.scratch_slot + plan.output_slot + other, r] = (
                        1.0 if other == output else 0.0
                    )
            column = output * len(x) + start
            backward(plan, weights, workspace, row_count, weight_jacobian, column, np.bool_(False))
            for j in range(plan.input_count):
                for r in range(row_count):
                    input_jacobian[j, output, start + r] = workspace[plan.scratch_slot + j, r]
