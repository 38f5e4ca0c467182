"""A small network's forward and backward pass over one block of rows.

Every inner loop runs along the rows of a workspace (see `Plan`), so it vectorises whatever the
network's shape. Other kernels, such as ODE rollouts, call `forward` directly.
"""

from typing import Any

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.features import apply_nonlinearity, compute_band
from kan_engine.kernels.plan import DENSE, SCRATCH_SLOTS, SILU, Plan


@jit_no_alloc
def forward(plan: Plan, weights: Array, workspace: Array, row_count: int) -> None:
    """Compute the outputs, from `plan.output_slot` on, for the inputs in the first slots."""
    for index in range(len(plan.layers)):
        layer = plan.layers[index]
        if layer.basis == DENSE:
            _forward_dense(layer, weights, workspace, row_count)
        else:
            if row_count == 1:
                _compute_single_row_features(plan, layer, workspace)
            else:
                _compute_features(plan, layer, workspace, row_count)
            _compute_sums(layer, weights, workspace, row_count)
            _compute_nodes(layer, workspace, row_count)


@jit_no_alloc
def _forward_dense(layer: Any, weights: Array, workspace: Array, row_count: int) -> None:
    input_count, width, node = layer.input_count, layer.width, layer.node_slot
    for s in range(width):
        sum_slot = layer.sum_slot + s
        _fill_slot(
            workspace, sum_slot, weights[layer.weight_offset + input_count * width + s], row_count
        )
        for j in range(input_count):
            weight = weights[layer.weight_offset + j * width + s]
            for r in range(row_count):
                workspace[sum_slot, r] += weight * workspace[node + j, r]
        apply_nonlinearity(
            layer.nonlinearity,
            workspace,
            sum_slot,
            node + input_count + s,
            layer.sum_derivative_slot + s,
            row_count,
        )


@jit_no_alloc
def _compute_features(plan: Plan, layer: Any, workspace: Array, row_count: int) -> None:
    for j in range(layer.input_count):
        node, offset = layer.node_slot + j, j * layer.feature_count
        value_slot = layer.feature_slot + offset
        derivative_slot = layer.feature_derivative_slot + offset
        center, radius = plan.centers[node], plan.radii[node]
        compute_band(
            layer,
            plan.basis_constants,
            center,
            radius,
            workspace,
            node,
            value_slot,
            derivative_slot,
            row_count,
        )
        if layer.nonzero_count < layer.feature_count - 1:
            _expand_band(layer, workspace, value_slot, row_count)
            _expand_band(layer, workspace, derivative_slot, row_count)


@jit_no_alloc
def _compute_single_row_features(plan: Plan, layer: Any, workspace: Array) -> None:
    """Vectorise over the inputs instead of the rows, for single-row calls in simulations."""
    input_count = layer.input_count
    nonzero_count = layer.nonzero_count
    feature_count = layer.feature_count
    value_slot = np.int64(0)
    derivative_slot = feature_count
    input_slot = 2 * feature_count
    scaled_slot = 2 * feature_count + 1
    slot_count = scaled_slot + 1 + SCRATCH_SLOTS
    flat = workspace[layer.single_row_slot :].reshape(-1)
    transposed = flat[: slot_count * input_count].reshape(slot_count, input_count)
    for j in range(input_count):
        node = layer.node_slot + j
        transposed[input_slot, j] = workspace[node, 0]
        transposed[scaled_slot, j] = (workspace[node, 0] - plan.centers[node]) * (
            1.0 / plan.radii[node]
        )
    compute_band(
        layer,
        plan.basis_constants,
        0.0,
        1.0,
        transposed,
        scaled_slot,
        value_slot,
        derivative_slot,
        input_count,
    )
    apply_nonlinearity(
        np.int64(SILU),
        transposed,
        input_slot,
        value_slot + nonzero_count,
        derivative_slot + nonzero_count,
        input_count,
    )
    for j in range(input_count):
        first, inverse_radius = int(transposed[-1, j]), 1.0 / plan.radii[layer.node_slot + j]
        value_start = layer.feature_slot + j * feature_count
        derivative_start = layer.feature_derivative_slot + j * feature_count
        for f in range(feature_count - 1):
            k, in_band = f - first, first <= f < first + nonzero_count
            workspace[value_start + f, 0] = transposed[value_slot + k, j] if in_band else 0.0
            workspace[derivative_start + f, 0] = (
                transposed[derivative_slot + k, j] * inverse_radius if in_band else 0.0
            )
        workspace[value_start + feature_count - 1, 0] = transposed[value_slot + nonzero_count, j]
        workspace[derivative_start + feature_count - 1, 0] = transposed[
            derivative_slot + nonzero_count, j
        ]


@jit_no_alloc
def _expand_band(layer: Any, workspace: Array, start: int, row_count: int) -> None:
    """Scatter each row's nonzero basis values to their feature slots, and zero the others."""
    nonzero_count, basis_size = layer.nonzero_count, layer.feature_count - 1
    for r in range(row_count):
        workspace[start + basis_size, r] = workspace[start + nonzero_count, r]
    for f in range(nonzero_count, basis_size):
        _fill_slot(workspace, start + f, 0.0, row_count)
    for k in range(start + nonzero_count - 1, start - 1, -1):
        for r in range(row_count):
            value, workspace[k, r] = workspace[k, r], 0.0
            workspace[k + int(workspace[-1, r]), r] = value


@jit_no_alloc
def _compute_sums(layer: Any, weights: Array, workspace: Array, row_count: int) -> None:
    feature_count = layer.feature_count
    sum_count = layer.sum_count
    multiplied_count = layer.multiplied_count
    for s in range(sum_count):
        sum_slot = layer.sum_slot + s
        _fill_slot(workspace, sum_slot, 1.0 if multiplied_count else 0.0, row_count)
        for j in range(multiplied_count):
            factor = layer.factor_slot + s * multiplied_count + j
            _fill_slot(workspace, factor, 0.0, row_count)
            _add_features(
                layer,
                weights,
                workspace,
                factor,
                layer.feature_slot,
                s,
                j * feature_count,
                feature_count,
                row_count,
            )
            _multiply_slots(workspace, sum_slot, sum_slot, factor, row_count)
        first = multiplied_count * feature_count
        count = (layer.input_count - multiplied_count) * feature_count
        _add_features(
            layer, weights, workspace, sum_slot, layer.feature_slot, s, first, count, row_count
        )


@jit_no_alloc
def _compute_nodes(layer: Any, workspace: Array, row_count: int) -> None:
    s = layer.sum_slot
    for i in range(layer.width):
        node = layer.node_slot + layer.input_count + i
        _fill_slot(workspace, node, 1.0, row_count)
        for _ in range(1 if i < layer.additive_count else layer.order):
            _multiply_slots(workspace, node, node, s, row_count)
            s += 1


@jit_no_alloc
def compute_product_derivatives(plan: Plan, workspace: Array, row_count: int) -> None:
    """After `forward`, compute each product's derivative with respect to each factor."""
    for index in range(len(plan.layers)):
        layer = plan.layers[index]
        if layer.basis == DENSE:
            continue
        for s in range(layer.additive_count):
            _fill_slot(workspace, layer.sum_derivative_slot + s, 1.0, row_count)
        for s in range(layer.additive_count, layer.sum_count, layer.order):
            _compute_exclusive_products(
                workspace,
                layer.sum_slot + s,
                layer.sum_derivative_slot + s,
                layer.order,
                plan.slot_count - 1,
                row_count,
            )
        count = layer.multiplied_count
        for s in range(layer.sum_count if count else 0):
            offset = s * count
            _compute_exclusive_products(
                workspace,
                layer.factor_slot + offset,
                layer.factor_derivative_slot + offset,
                count,
                plan.slot_count - 1,
                row_count,
            )


@jit_no_alloc
def backward(
    plan: Plan,
    weights: Array,
    workspace: Array,
    row_count: int,
    out: Array,
    column: int,
    accumulate: bool,
) -> None:
    """After `compute_product_derivatives`, backpropagate the output gradient.

    The gradient of node n is in slot `plan.scratch_slot + n`. With `accumulate`, the gradient of
    weight w is summed over the rows into `out[w, 0]`. Otherwise it is written per row from `out[w,
    column]` on.
    """
    node_gradient_slot = plan.scratch_slot
    sum_gradient_slot = plan.slot_count - 3
    factor_gradient_slot = plan.slot_count - 2
    derivative_slot = plan.slot_count - 1
    for node in range(plan.output_slot):
        _fill_slot(workspace, node_gradient_slot + node, 0.0, row_count)
    for index in range(len(plan.layers) - 1, -1, -1):
        layer = plan.layers[index]
        feature_count = layer.feature_count
        sum_count = layer.sum_count
        is_dense = layer.basis == DENSE
        for s in range(sum_count):
            i = (
                s
                if s < layer.additive_count
                else layer.additive_count + (s - layer.additive_count) // layer.order
            )
            _multiply_slots(
                workspace,
                sum_gradient_slot,
                node_gradient_slot + layer.node_slot + layer.input_count + i,
                layer.sum_derivative_slot + s,
                row_count,
            )
            for j in range(layer.input_count):
                edge_gradient_slot, first = sum_gradient_slot, j * feature_count
                if j < layer.multiplied_count:
                    edge_gradient_slot = factor_gradient_slot
                    cofactor_slot = layer.factor_derivative_slot + s * layer.multiplied_count + j
                    _multiply_slots(
                        workspace, edge_gradient_slot, sum_gradient_slot, cofactor_slot, row_count
                    )
                for f in range(first, first + feature_count):
                    feature = (layer.node_slot if is_dense else layer.feature_slot) + f
                    weight = layer.weight_offset + f * sum_count + s
                    _write_weight_gradient(
                        workspace,
                        edge_gradient_slot,
                        feature,
                        row_count,
                        out,
                        weight,
                        column,
                        accumulate,
                    )
                _fill_slot(
                    workspace,
                    derivative_slot,
                    weights[layer.weight_offset + j * sum_count + s] if is_dense else 0.0,
                    row_count,
                )
                if not is_dense:
                    feature_derivative_slot = layer.feature_derivative_slot
                    _add_features(
                        layer,
                        weights,
                        workspace,
                        derivative_slot,
                        feature_derivative_slot,
                        s,
                        first,
                        feature_count,
                        row_count,
                    )
                input_gradient_slot = node_gradient_slot + layer.node_slot + j
                for r in range(row_count):
                    workspace[input_gradient_slot, r] += (
                        workspace[edge_gradient_slot, r] * workspace[derivative_slot, r]
                    )
            if is_dense:
                _fill_slot(workspace, derivative_slot, 1.0, row_count)
                bias = layer.weight_offset + layer.input_count * sum_count + s
                _write_weight_gradient(
                    workspace,
                    sum_gradient_slot,
                    derivative_slot,
                    row_count,
                    out,
                    bias,
                    column,
                    accumulate,
                )


@jit_no_alloc(forceinline=True, fastmath={"contract", "reassoc"})
def _write_weight_gradient(
    workspace: Array,
    a: int,
    b: int,
    row_count: int,
    out: Array,
    weight: int,
    column: int,
    accumulate: bool,
) -> None:
    if accumulate:
        total = 0.0
        for r in range(row_count):
            total += workspace[a, r] * workspace[b, r]
        out[weight, 0] += total
    else:
        target = out[weight, column:]
        for r in range(row_count):
            target[r] = workspace[a, r] * workspace[b, r]


@jit_no_alloc(forceinline=True)
def _add_features(
    layer: Any,
    weights: Array,
    workspace: Array,
    target: int,
    source: int,
    s: int,
    first: int,
    count: int,
    row_count: int,
) -> None:
    """Add `count` features (or derivatives), weighted for sum `s`, to slot `target`."""
    offset, step = layer.weight_offset + first * layer.sum_count + s, layer.sum_count
    a, stop = source + first, source + first + count
    if row_count == 1:
        total = workspace[target, 0]
        for k in range(count):  # Unsigned indices skip the negative-index check.
            total += weights[np.uint64(offset + k * step)] * workspace[np.uint64(a + k), 0]
        workspace[target, 0] = total
        return
    while a + 2 < stop:  # Unrolled by three, to reduce stores.
        u, v, w = weights[offset], weights[offset + step], weights[offset + 2 * step]
        for r in range(row_count):
            workspace[target, r] += (
                u * workspace[a, r] + v * workspace[a + 1, r] + w * workspace[a + 2, r]
            )
        a, offset = a + 3, offset + 3 * step
    while a < stop:
        u = weights[offset]
        for r in range(row_count):
            workspace[target, r] += u * workspace[a, r]
        a, offset = a + 1, offset + step


@jit_no_alloc
def _compute_exclusive_products(
    workspace: Array, factor: int, cofactor_slot: int, count: int, suffix_slot: int, row_count: int
) -> None:
    """For each of `count` factors, write the product of all other factors."""
    _fill_slot(workspace, cofactor_slot, 1.0, row_count)
    for k in range(1, count):
        _multiply_slots(
            workspace, cofactor_slot + k, cofactor_slot + k - 1, factor + k - 1, row_count
        )
    _fill_slot(workspace, suffix_slot, 1.0, row_count)
    for k in range(count - 1, 0, -1):
        _multiply_slots(workspace, suffix_slot, suffix_slot, factor + k, row_count)
        _multiply_slots(
            workspace, cofactor_slot + k - 1, cofactor_slot + k - 1, suffix_slot, row_count
        )


@jit_no_alloc(forceinline=True)
def _fill_slot(workspace: Array, target: int, value: float, row_count: int) -> None:
    for r in range(row_count):
        workspace[target, r] = value


@jit_no_alloc(forceinline=True)
def _multiply_slots(workspace: Array, target: int, a: int, b: int, row_count: int) -> None:
    for r in range(row_count):
        workspace[target, r] = workspace[a, r] * workspace[b, r]
