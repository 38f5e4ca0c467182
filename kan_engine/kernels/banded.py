"""A KAN layer on a fine grid as a banded matrix product, without a full feature matrix.

Each input touches only the weights of its nonzero basis functions, so the cost is nearly
independent of the grid size. The inner loops run over the layer's sums, padded to a multiple of the
vector width.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.features import compute_input_band
from kan_engine.kernels.lanes import load, reduce_sum, splat, store, zeros
from kan_engine.kernels.passes import BLOCK_ROWS, FACTOR_EPSILON, LayerKernels, Operands
from kan_engine.kernels.plan import SCRATCH_SLOTS, Plan


def create_banded_passes(nonzero_count: int, sum_count: int) -> LayerKernels:
    return _compile_passes(nonzero_count, 16 if sum_count % 64 else 64)


@cache
def _compile_passes(nonzero_count: int, lane_count: int) -> LayerKernels:
    """The workspace holds one input's nonzero features, their derivatives, then the input."""
    input_slot, value_slot, derivative_slot = map(
        np.int64, (2 * (nonzero_count + 1), 0, nonzero_count + 1)
    )

    def compile_variant(function: Callable[..., None]) -> Callable[..., None]:
        # Each variant has its own cache file, since workers may compile variants concurrently.
        function.__qualname__ = f"{function.__name__}_{nonzero_count}_{lane_count}"
        return jit_no_alloc(function)

    @compile_variant
    def forward(
        plan: Plan, index: int, begin: int, end: int, operands: Operands, sums: Array
    ) -> None:
        weights, x, products, workspace = operands
        layer = plan.layers[index]
        width = weights.shape[1]
        zero = zeros(x, lane_count)
        interval_slot = len(workspace) - 1
        feature_count, multiplied_count = layer.feature_count, layer.multiplied_count
        for start in range(begin, end, BLOCK_ROWS):
            row_count = min(BLOCK_ROWS, end - start)
            for j in range(layer.input_count):
                compute_input_band(
                    plan,
                    layer,
                    x,
                    j,
                    start,
                    row_count,
                    workspace,
                    input_slot,
                    value_slot,
                    derivative_slot,
                )
                for s in range(0, width, lane_count):
                    silu_weight = load(zero, weights, ((j + 1) * feature_count - 1) * width + s)
                    for r in range(row_count):
                        band_offset = (
                            j * feature_count + int(workspace[interval_slot, r])
                        ) * width + s
                        edge = splat(zero, workspace[nonzero_count, r]) * silu_weight
                        row_offset = (start + r) * width + s
                        for k in range(nonzero_count):
                            weight = load(zero, weights, band_offset + k * width)
                            edge = edge + splat(zero, workspace[k, r]) * weight
                        if j < multiplied_count:
                            product = (edge + splat(zero, FACTOR_EPSILON)) * load(
                                zero, products, row_offset
                            )
                            store(products, row_offset, product)
                        else:
                            store(sums, row_offset, load(zero, sums, row_offset) + edge)

    @compile_variant
    def backward(
        plan: Plan,
        index: int,
        begin: int,
        end: int,
        operands: Operands,
        sum_gradient: Array,
        weight_gradient: Array,
        input_gradient: Array,
    ) -> None:
        weights, x, products, workspace = operands
        layer = plan.layers[index]
        width = weights.shape[1]
        zero = zeros(x, lane_count)
        interval_slot = len(workspace) - 1
        feature_count = layer.feature_count
        for start in range(begin, end, BLOCK_ROWS):
            row_count = min(BLOCK_ROWS, end - start)
            for j in range(layer.input_count):
                compute_input_band(
                    plan,
                    layer,
                    x,
                    j,
                    start,
                    row_count,
                    workspace,
                    input_slot,
                    value_slot,
                    derivative_slot,
                )
                is_factor = j < layer.multiplied_count
                for s in range(0, width, lane_count):
                    silu_offset = ((j + 1) * feature_count - 1) * width + s
                    silu_weight = load(zero, weights, silu_offset)
                    silu_gradient = load(zero, weight_gradient, silu_offset)
                    for r in range(row_count):
                        band_offset = (
                            j * feature_count + int(workspace[interval_slot, r])
                        ) * width + s
                        row_offset = (start + r) * width + s
                        edge_gradient = load(zero, sum_gradient, row_offset)
                        if is_factor:
                            edge = splat(zero, workspace[nonzero_count, r]) * silu_weight
                            for k in range(nonzero_count):
                                weight = load(zero, weights, band_offset + k * width)
                                edge = edge + splat(zero, workspace[k, r]) * weight
                            cofactor = load(zero, products, row_offset) / (
                                edge + splat(zero, FACTOR_EPSILON)
                            )
                            edge_gradient = edge_gradient * cofactor
                        if len(input_gradient):
                            derivative = (
                                splat(zero, workspace[2 * nonzero_count + 1, r]) * silu_weight
                            )
                            for k in range(nonzero_count):
                                weight = load(zero, weights, band_offset + k * width)
                                derivative = (
                                    derivative
                                    + splat(zero, workspace[nonzero_count + 1 + k, r]) * weight
                                )
                            input_gradient[j, start + r] += reduce_sum(derivative * edge_gradient)
                        silu_gradient = (
                            silu_gradient + splat(zero, workspace[nonzero_count, r]) * edge_gradient
                        )
                        for k in range(nonzero_count):
                            accumulated = load(zero, weight_gradient, band_offset + k * width)
                            increment = splat(zero, workspace[k, r]) * edge_gradient
                            store(weight_gradient, band_offset + k * width, accumulated + increment)
                    store(weight_gradient, silu_offset, silu_gradient)

    return LayerKernels(
        forward,
        backward,
        slot_count=int(input_slot) + 1 + SCRATCH_SLOTS,
        sum_alignment=lane_count,
        rows_last=False,
    )
