"""A KAN layer on a coarse grid as tiled dense products, where a band would save little.

The features of a group of inputs for a block of rows stay in cache. Vectors run along the rows, and
each product is computed three sums or features at a time, so that its accumulators stay in
registers.
"""

from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.features import compute_input_band
from kan_engine.kernels.lanes import load, reduce_sum, splat, splat_at, store, where_equal, zeros
from kan_engine.kernels.passes import (
    BLOCK_ROWS,
    FACTOR_EPSILON,
    SLOT_STRIDE,
    LayerKernels,
    Operands,
)
from kan_engine.kernels.plan import SCRATCH_SLOTS, Plan

MAX_TILED_FEATURES = 12
"""The maximum features per edge. With more, the banded kernels are faster."""
GROUP_FEATURES = 24
"""The number of features that are tabulated at once."""
LANE_COUNT = 64 if get_host_cpu_features().get("avx512f") else 16
"""Three accumulators with this many lanes fill about half of the vector registers."""
VECTOR_WIDTH = LANE_COUNT // 4 if LANE_COUNT > 16 else 8

# Workspace slots: a group's features, their derivatives, one input, then three per sum.
_DERIVATIVE_SLOT = GROUP_FEATURES
_INPUT_SLOT = 2 * GROUP_FEATURES
_SUM_SLOT = 2 * GROUP_FEATURES + 1


def create_tiled_passes(sum_count: int) -> LayerKernels:
    return LayerKernels(
        _forward,
        _backward,
        slot_count=_SUM_SLOT + 3 * sum_count + SCRATCH_SLOTS,
        sum_alignment=1,
        rows_last=True,
    )


@jit_no_alloc
def _forward(plan: Plan, index: int, begin: int, end: int, operands: Operands, sums: Array) -> None:
    layer = plan.layers[index]
    workspace = operands.workspace
    zero = zeros(operands.workspace, LANE_COUNT)
    sum_slot, product_slot = _SUM_SLOT, _SUM_SLOT + layer.sum_count
    for start in range(begin, end, BLOCK_ROWS):
        row_count, j = min(BLOCK_ROWS, end - start), 0
        _load_sums(sums, start, row_count, workspace, sum_slot)
        _load_sums(operands.products, start, row_count, workspace, product_slot)
        while j < layer.input_count:
            group_size = _tabulate_features(
                plan, layer, operands, j, start, row_count, np.bool_(False)
            )
            for r in range(0, row_count, LANE_COUNT):
                for first in range(0, layer.sum_count, 3):
                    edges = _compute_edges(zero, layer, operands, j, group_size, first, r)
                    for s in range(first, min(first + 3, layer.sum_count)):
                        edge = _select_of_three(edges, s - first)
                        if j < layer.multiplied_count:
                            offset = (product_slot + s) * SLOT_STRIDE + r
                            store(
                                workspace,
                                offset,
                                load(zero, workspace, offset)
                                * (edge + splat(zero, FACTOR_EPSILON)),
                            )
                        else:
                            offset = (sum_slot + s) * SLOT_STRIDE + r
                            store(workspace, offset, load(zero, workspace, offset) + edge)
            j += group_size
        _store_sums(sums, start, row_count, workspace, sum_slot)
        _store_sums(operands.products, start, row_count, workspace, product_slot)


@jit_no_alloc
def _backward(
    plan: Plan,
    index: int,
    begin: int,
    end: int,
    operands: Operands,
    sum_gradient: Array,
    weight_gradient: Array,
    input_gradient: Array,
) -> None:
    layer, workspace = plan.layers[index], operands.workspace
    to_inputs = len(input_gradient) > 0
    for start in range(begin, end, BLOCK_ROWS):
        row_count, j = min(BLOCK_ROWS, end - start), 0
        _load_sums(sum_gradient, start, row_count, workspace, np.int64(_SUM_SLOT))
        _load_sums(operands.products, start, row_count, workspace, _SUM_SLOT + layer.sum_count)
        while j < layer.input_count:
            group_size = _tabulate_features(plan, layer, operands, j, start, row_count, to_inputs)
            edge_gradient_slot = _SUM_SLOT
            if j < layer.multiplied_count:
                edge_gradient_slot = _compute_factor_gradients(layer, operands, j, row_count)
            _accumulate_weight_gradient(
                layer, workspace, j, group_size, row_count, edge_gradient_slot, weight_gradient
            )
            for k in range(group_size if to_inputs else 0):
                _compute_input_gradient(layer, operands, j, k, row_count, edge_gradient_slot)
                for r in range(row_count):
                    input_gradient[j + k, start + r] = workspace[_INPUT_SLOT, r]
            j += group_size


@jit_no_alloc
def _tabulate_features(
    plan: Plan,
    layer: Any,
    operands: Operands,
    j: int,
    start: int,
    row_count: int,
    with_derivatives: bool,
) -> int:
    """Tabulate the features of the group that starts at input `j`, and return its size.

    A multiplied input forms a group by itself.
    """
    group_size = (
        1
        if j < layer.multiplied_count
        else min(GROUP_FEATURES // layer.feature_count, layer.input_count - j)
    )
    for k in range(group_size):
        value_slot = k * layer.feature_count
        compute_input_band(
            plan,
            layer,
            operands.x,
            j + k,
            start,
            row_count,
            operands.workspace,
            _INPUT_SLOT,
            value_slot,
            _DERIVATIVE_SLOT + value_slot,
        )
        if layer.nonzero_count < layer.feature_count - 1:
            _expand_band(layer, operands.workspace, value_slot, row_count)
            if with_derivatives:
                _expand_band(layer, operands.workspace, _DERIVATIVE_SLOT + value_slot, row_count)
    return group_size


@jit_no_alloc
def _expand_band(layer: Any, workspace: Array, start: int, row_count: int) -> None:
    """Scatter each row's nonzero basis values to their feature slots, and zero the others."""
    zero, basis_size = zeros(workspace, LANE_COUNT), layer.feature_count - 1
    for r in range(0, row_count, LANE_COUNT):
        offset = start * SLOT_STRIDE + r
        interval = load(zero, workspace, (len(workspace) - 1) * SLOT_STRIDE + r)
        store(
            workspace,
            offset + basis_size * SLOT_STRIDE,
            load(zero, workspace, offset + layer.nonzero_count * SLOT_STRIDE),
        )
        for f in range(basis_size - 1, -1, -1):
            value = zero
            for k in range(
                max(0, f + layer.nonzero_count - basis_size), min(f + 1, layer.nonzero_count)
            ):
                value = where_equal(
                    interval,
                    splat(zero, f - k),
                    load(zero, workspace, offset + k * SLOT_STRIDE),
                    value,
                )
            store(workspace, offset + f * SLOT_STRIDE, value)


@jit_no_alloc(forceinline=True)
def _compute_edges(
    zero: Any, layer: Any, operands: Operands, j: int, group_size: int, first: int, r: int
) -> Any:
    """Return the tabulated inputs' contribution to three consecutive sums."""
    offset = j * layer.feature_count * layer.sum_count + first
    count = group_size * layer.feature_count
    return _accumulate_three(
        zero, operands, offset, 1, layer.sum_count - first, layer.sum_count, r, count
    )


@jit_no_alloc(forceinline=True)
def _accumulate_three(
    zero: Any,
    operands: Operands,
    offset: int,
    stride: int,
    remaining_count: int,
    step: int,
    source: int,
    count: int,
) -> Any:
    """Return three weighted sums of `count` slots. Beyond `remaining_count`, the last repeats."""
    second, third = stride * min(1, remaining_count - 1), stride * min(2, remaining_count - 1)
    a = b = c = zero
    for k in range(count):
        values = load(zero, operands.workspace, source + k * SLOT_STRIDE)
        weight_index = offset + k * step
        a = a + splat_at(zero, operands.weights, weight_index) * values
        b = b + splat_at(zero, operands.weights, weight_index + second) * values
        c = c + splat_at(zero, operands.weights, weight_index + third) * values
    return a, b, c


@jit_no_alloc(forceinline=True)
def _select_of_three(vectors: Any, index: int) -> Any:
    return vectors[0] if index == 0 else vectors[1] if index == 1 else vectors[2]


@jit_no_alloc
def _compute_factor_gradients(layer: Any, operands: Operands, j: int, row_count: int) -> int:
    """Compute the gradient of each factor of input `j`, and return their first slot."""
    workspace = operands.workspace
    zero = zeros(operands.workspace, LANE_COUNT)
    stride = layer.sum_count * SLOT_STRIDE
    for r in range(0, row_count, LANE_COUNT):
        for first in range(0, layer.sum_count, 3):
            edges = _compute_edges(zero, layer, operands, j, 1, first, r)
            for s in range(first, min(first + 3, layer.sum_count)):
                offset, edge = (_SUM_SLOT + s) * SLOT_STRIDE + r, _select_of_three(edges, s - first)
                cofactor = load(zero, workspace, offset + stride) / (
                    edge + splat(zero, FACTOR_EPSILON)
                )
                store(workspace, offset + 2 * stride, load(zero, workspace, offset) * cofactor)
    return _SUM_SLOT + 2 * layer.sum_count


@jit_no_alloc
def _compute_input_gradient(
    layer: Any, operands: Operands, j: int, k: int, row_count: int, edge_gradient_slot: int
) -> None:
    """Write the gradient of the group's `k`-th input to `_INPUT_SLOT`."""
    workspace = operands.workspace
    zero = zeros(operands.workspace, LANE_COUNT)
    feature_count = layer.feature_count
    for r in range(0, row_count, LANE_COUNT):
        input_gradient = zero
        for first in range(0, feature_count, 3):
            offset = ((j + k) * feature_count + first) * layer.sum_count
            source = edge_gradient_slot * SLOT_STRIDE + r
            feature_gradients = _accumulate_three(
                zero,
                operands,
                offset,
                layer.sum_count,
                feature_count - first,
                1,
                source,
                layer.sum_count,
            )
            for f in range(first, min(first + 3, feature_count)):
                derivative = load(
                    zero, workspace, (_DERIVATIVE_SLOT + k * feature_count + f) * SLOT_STRIDE + r
                )
                input_gradient = input_gradient + derivative * _select_of_three(
                    feature_gradients, f - first
                )
        store(workspace, _INPUT_SLOT * SLOT_STRIDE + r, input_gradient)


@jit_no_alloc
def _accumulate_weight_gradient(
    layer: Any,
    workspace: Array,
    j: int,
    group_size: int,
    row_count: int,
    edge_gradient_slot: int,
    weight_gradient: Array,
) -> None:
    """Accumulate `weight_gradient` in tiles of three features by three sums."""
    zero, count = zeros(workspace, VECTOR_WIDTH), group_size * layer.feature_count
    for s in range(0, layer.sum_count, 3):
        for f in range(0, count, 3):
            a = b = c = (zero, zero, zero)
            for r in range(0, row_count, VECTOR_WIDTH):
                offset = f * SLOT_STRIDE + r
                gradients = _load_three(zero, workspace, (edge_gradient_slot + s) * SLOT_STRIDE + r)
                u, v, w = _load_three(zero, workspace, offset)
                a, b, c = (
                    _multiply_add_three(a, u, gradients),
                    _multiply_add_three(b, v, gradients),
                    _multiply_add_three(c, w, gradients),
                )
            for row, totals in enumerate((a, b, c)):
                for column in range(3):
                    if f + row < count and s + column < layer.sum_count:
                        weight_gradient[j * layer.feature_count + f + row, s + column] += (
                            reduce_sum(totals[column])
                        )


@jit_no_alloc(forceinline=True)
def _load_three(zero: Any, workspace: Array, offset: int) -> Any:
    return (
        load(zero, workspace, offset),
        load(zero, workspace, offset + SLOT_STRIDE),
        load(zero, workspace, offset + 2 * SLOT_STRIDE),
    )


@jit_no_alloc(forceinline=True)
def _multiply_add_three(totals: Any, factor: Any, gradients: Any) -> Any:
    return (
        totals[0] + factor * gradients[0],
        totals[1] + factor * gradients[1],
        totals[2] + factor * gradients[2],
    )


@jit_no_alloc
def _load_sums(matrix: Array, start: int, row_count: int, workspace: Array, slot: int) -> None:
    """Load a block of `matrix` (sums, rows), and zero the lanes after the last row."""
    for s in range(len(matrix)):
        for r in range(row_count):
            workspace[slot + s, r] = matrix[s, start + r]
        for r in range(row_count, min(row_count + LANE_COUNT, BLOCK_ROWS)):
            workspace[slot + s, r] = 0


@jit_no_alloc
def _store_sums(matrix: Array, start: int, row_count: int, workspace: Array, slot: int) -> None:
    for s in range(len(matrix)):
        for r in range(row_count):
            matrix[s, start + r] = workspace[slot + s, r]
