"""The types in which functions and backends return derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_JACOBIAN_ELEMENTS = 4_000_000
"""A larger Jacobian is computed in chunks of rows, which bounds memory."""

type Pullback = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A vector-Jacobian product: maps the output gradient to the weight and input gradients."""
type WeightPullback = Callable[[Tensor], Tensor]
CHUNK_ROWS = 8192


class Linearization(NamedTuple):
    """Values and exact first derivatives. Rows come last, which is how kernels write them."""

    values: Tensor
    """(rows, outputs)"""
    weight_jacobian: Tensor
    """(weights, outputs, rows)"""
    input_jacobian: Tensor
    """(inputs, outputs, rows)"""


def differentiate_by_autograd(
    forward: Callable[[Tensor, Tensor], Tensor], x: Tensor, weights: Tensor
) -> tuple[Tensor, Pullback]:
    leaves = (weights.detach().requires_grad_(), x.detach().requires_grad_())
    with torch.enable_grad():
        values = forward(leaves[1], leaves[0])

    def pullback(cotangent: Tensor) -> tuple[Tensor, Tensor]:
        gradients = torch.autograd.grad(values, leaves, cotangent, materialize_grads=True)
        return gradients[0], gradients[1]

    return values.detach(), pullback
