"""The interface of the float32 kernels: a forward and a backward pass over one layer."""

from collections.abc import Callable
from typing import NamedTuple

from kan_engine.arrays import Array

BLOCK_ROWS = 256
SLOT_STRIDE = BLOCK_ROWS + 16
"""The length of a workspace slot. The padding avoids cache-set conflicts between slots."""
FACTOR_EPSILON = 1e-18
"""Added to each factor, far below its rounding error, so that a product can be divided by it."""


class Operands(NamedTuple):
    weights: Array
    """(inputs x features, sums)"""
    x: Array
    """(inputs, rows)"""
    products: Array
    """The multiplied part of a LeanKAN layer, laid out like the sums, or empty."""
    workspace: Array
    """(slots, SLOT_STRIDE)"""


class LayerKernels(NamedTuple):
    """Each kernel takes the plan, the layer index, a row range, `Operands`, then its arrays."""

    forward: Callable[..., None]
    """Adds to the sums, and multiplies the products."""
    backward: Callable[..., None]
    """Accumulates the weight gradient and, except in the first layer, the input gradient."""
    slot_count: int
    sum_alignment: int
    """The sums are padded to a multiple of this."""
    rows_last: bool
    """Whether the sums are (sums, rows), and not (rows, sums)."""
