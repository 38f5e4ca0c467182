"""A small network's Jacobian by its inputs: one forward pass, and a backward pass per output."""

import numpy as np
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.block import backward, compute_product_derivatives, forward
from kan_engine.kernels.network import BLOCK_ROWS
from kan_engine.kernels.plan import Plan


def differentiate_inputs(plan: Plan, x: Tensor, weights: Tensor) -> tuple[Array, Array]:
    """Return the values (rows, outputs) and the Jacobian (inputs, outputs, rows)."""
    plan.check_shapes(x, weights)
    values = np.empty((len(x), plan.output_count))
    jacobian = np.empty((plan.input_count, plan.output_count, len(x)))
    workspace = np.empty((plan.slot_count, max(1, min(len(x), BLOCK_ROWS))))
    weight_gradient = np.zeros((plan.weight_count, 1))
    _differentiate_blocks(
        plan, as_array(weights), as_array(x), workspace, weight_gradient, values, jacobian
    )
    return values, jacobian


@jit_no_alloc
def _differentiate_blocks(
    plan: Plan,
    weights: Array,
    x: Array,
    workspace: Array,
    weight_gradient: Array,
    values: Array,
    jacobian: Array,
) -> None:
    """`weight_gradient` is scratch space, which `backward` requires."""
    for start in range(0, len(x), BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, len(x) - start)
        for j in range(plan.input_count):
            for r in range(row_count):
                workspace[j, r] = x[start + r, j]
        forward(plan, weights, workspace, row_count)
        compute_product_derivatives(plan, workspace, row_count)
        for output in range(plan.output_count):
            for r in range(row_count):
                values[start + r, output] = workspace[plan.output_slot + output, r]
            for other in range(plan.output_count):
                for r in range(row_count):
                    workspace[plan.scratch_slot + plan.output_slot + other, r] = other == output
            backward(
                plan, weights, workspace, row_count, weight_gradient, np.int64(0), np.bool_(True)
            )
            for j in range(plan.input_count):
                for r in range(row_count):
                    jacobian[j, output, start + r] = workspace[plan.scratch_slot + j, r]
