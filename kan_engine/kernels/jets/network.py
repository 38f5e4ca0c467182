"""The forward and reverse passes of jets through a layer stack.

An edge is a function g, so its jet is the sum over k of g's k-th Taylor coefficient times the k-th
power of its input's increment. The powers and the features' series are shared by an input's edges.
"""

from typing import Any

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.jets import BLOCK_ROWS
from kan_engine.kernels.jets.algebra import (
    accumulate,
    add_product,
    add_transposed_product,
    broadcast,
    compute_powers,
    copy_jet,
    read,
    set_constant,
    write,
)
from kan_engine.kernels.jets.plan import IDENTITY, JetPlan, Workspace
from kan_engine.kernels.jets.series import expand_features, expand_function
from kan_engine.kernels.lanes import store


@jit_no_alloc
def evaluate_jets(plan: JetPlan, work: Workspace, x: Array, weights: Array, out: Array) -> None:
    """Map `x` (channels, inputs, rows) to `out` (channels, outputs, rows)."""
    outputs = work.nodes[plan.layers[-1].node_offset :]
    for start in range(0, x.shape[2], BLOCK_ROWS):
        _run_forward_pass(plan, work, x, start, weights)
        for channel in range(len(out)):
            for node in range(len(outputs)):
                for row in range(min(BLOCK_ROWS, x.shape[2] - start)):
                    out[channel, node, start + row] = outputs[node, channel, row]


@jit_no_alloc
def compute_jacobian(
    plan: JetPlan, work: Workspace, x: Array, weights: Array, seeds: Array, out: Array, column: int
) -> None:
    """Write the weight gradient of each (residual, row) to consecutive columns of `out`.

    Args:
        seeds: (residuals, channels, outputs, rows): the derivatives of the residuals.
        column: The first column to write.
    """
    row_count, output_offset = x.shape[2], plan.layers[-1].node_offset
    for start in range(0, row_count, BLOCK_ROWS):
        _run_forward_pass(plan, work, x, start, weights)
        _compute_cofactors(plan, work)
        for residual in range(len(seeds)):
            _load_block(seeds[residual], start, work.node_adjoints[output_offset:])
            first_column = column + residual * row_count + start
            count = min(BLOCK_ROWS, row_count - start)
            for layer_index in range(len(plan.layers) - 1, -1, -1):
                _pull_back_nodes(plan, work, layer_index)
                _write_weight_gradients(plan, work, layer_index, out, first_column, count)
                if layer_index:
                    _pull_back_edges(plan, work, layer_index, weights)


@jit_no_alloc
def _load_block(jets: Array, start: int, out: Array) -> None:
    """Copy rows of (channels, nodes, rows) to (nodes, channels). The last row fills the block."""
    last_row = jets.shape[2] - 1
    for channel in range(len(jets)):
        for node in range(jets.shape[1]):
            for row in range(BLOCK_ROWS):
                out[node, channel, row] = jets[channel, node, min(start + row, last_row)]


@jit_no_alloc(forceinline=True)
def _get_channel_range(plan: JetPlan, order: int) -> Any:
    """Return the channels in which the increment's power `order` can be nonzero."""
    return range(plan.first_channels[order], plan.first_channels[-1] if order else 1)


@jit_no_alloc(forceinline=True)
def _evaluate_edge(layer: Any, weights: Array, first: int, series: Array, order: int) -> Any:
    """Return a Taylor coefficient of the edge whose first weight has the index `first`."""
    total = broadcast(series, 0.0)
    for feature in range(layer.feature_count):
        weight = broadcast(series, weights[first + feature * layer.sum_count])
        total = total + weight * read(series, feature * series.shape[1] + order)
    return total


@jit_no_alloc(forceinline=True)
def _locate_edges(layer: Any, source: int) -> tuple[int, int]:
    """Return the indices of the first weight and the first sum of an input's edges."""
    first_weight = layer.weight_offset + source * layer.feature_count * layer.sum_count
    return first_weight, layer.sum_offset + min(source, layer.factor_count) * layer.sum_count


@jit_no_alloc
def _run_forward_pass(plan: JetPlan, work: Workspace, x: Array, start: int, weights: Array) -> None:
    _load_block(x, start, work.nodes)
    for index in range(len(work.sums)):
        set_constant(work.sums[index], 0.0)
    for layer in plan.layers:
        for source in range(layer.input_count):
            node = layer.input_offset + source
            jet, powers, series = work.nodes[node], work.powers[node], work.series[node]
            compute_powers(plan.products, jet, powers)
            if layer.feature_count == 1:
                expand_function(IDENTITY, jet, 0.0, 1.0, series[0])
            else:
                expand_features(plan, node, jet, work.series_scratch, series)
            first_weight, first_sum = _locate_edges(layer, source)
            for order in range(len(powers)):
                power = powers[order]
                for target in range(layer.sum_count):
                    edge = _evaluate_edge(layer, weights, first_weight + target, series, order)
                    total = work.sums[first_sum + target]
                    for channel in _get_channel_range(plan, order):
                        accumulate(total, channel, edge * read(power, channel))
        for node in range(layer.node_offset, layer.node_offset + layer.width):
            if layer.activation == IDENTITY:
                _multiply_factors(plan, work, node, -1, work.nodes[node])
                addend = plan.nodes[node].addend
                if addend >= 0:
                    for channel in range(work.sums.shape[1]):
                        accumulate(work.nodes[node], channel, read(work.sums[addend], channel))
            else:
                _apply_activation(plan, work, layer.activation, node)


@jit_no_alloc
def _multiply_factors(plan: JetPlan, work: Workspace, node: int, skipped: int, out: Array) -> None:
    """Set `out` to the product of a node's factors, without the one at position `skipped`."""
    record, partial_product = plan.nodes[node], work.jet_scratch[0]
    set_constant(out, 1.0)
    is_first = True
    for position in range(record.factor_count):
        factor = work.sums[record.first_factor + position * record.factor_stride]
        if position == skipped:
            continue
        if is_first:
            copy_jet(factor, out)
        else:
            copy_jet(out, partial_product)
            set_constant(out, 0.0)
            add_product(plan.products, partial_product, factor, out)
        is_first = False


@jit_no_alloc
def _apply_activation(plan: JetPlan, work: Workspace, activation: int, node: int) -> None:
    """Set a dense layer's node and its cofactor, which is the activation's derivative."""
    index, series, powers = plan.nodes[node].first_factor, work.series_scratch[0], work.jet_scratch
    expand_function(activation, work.sums[index], 0.0, 1.0, series)
    compute_powers(plan.products, work.sums[index], powers)
    for channel in range(powers.shape[1]):
        value = derivative = broadcast(series, 0.0)
        for order in range(len(powers)):
            power = read(powers[order], channel)
            value = value + power * read(series, order)
            derivative = derivative + power * read(series, order + 1) * broadcast(
                series, order + 1.0
            )
        write(work.nodes[node], channel, value)
        write(work.cofactors[index], channel, derivative)


@jit_no_alloc
def _compute_cofactors(plan: JetPlan, work: Workspace) -> None:
    for layer in plan.layers:
        if layer.activation == IDENTITY:
            for node in range(layer.node_offset, layer.node_offset + layer.width):
                record = plan.nodes[node]
                for position in range(record.factor_count):
                    index = record.first_factor + position * record.factor_stride
                    _multiply_factors(plan, work, node, position, work.cofactors[index])


@jit_no_alloc
def _pull_back_nodes(plan: JetPlan, work: Workspace, layer_index: int) -> None:
    """Set the adjoints of a layer's sums from those of its nodes."""
    layer = plan.layers[layer_index]
    for node in range(layer.node_offset, layer.node_offset + layer.width):
        record, adjoint = plan.nodes[node], work.node_adjoints[node]
        for position in range(record.factor_count):
            index = record.first_factor + position * record.factor_stride
            out = work.sum_adjoints[index]
            set_constant(out, 0.0)
            add_transposed_product(plan.products, work.cofactors[index], adjoint, out)
        if record.addend >= 0:
            copy_jet(adjoint, work.sum_adjoints[record.addend])


@jit_no_alloc
def _write_weight_gradients(
    plan: JetPlan, work: Workspace, layer_index: int, out: Array, column: int, row_count: int
) -> None:
    layer, projections = plan.layers[layer_index], work.series_scratch[0]
    order_count = work.powers.shape[1]
    for source in range(layer.input_count):
        node = layer.input_offset + source
        powers, series = work.powers[node], work.series[node]
        first_weight, first_sum = _locate_edges(layer, source)
        for target in range(layer.sum_count):
            adjoint = work.sum_adjoints[first_sum + target]
            for order in range(order_count):
                total = broadcast(out, 0.0)
                for channel in _get_channel_range(plan, order):
                    total = total + read(adjoint, channel) * read(powers[order], channel)
                write(projections, order, total)
            for feature in range(layer.feature_count):
                total = broadcast(out, 0.0)
                for order in range(order_count):
                    total = total + read(projections, order) * read(series[feature], order)
                weight = first_weight + feature * layer.sum_count + target
                if row_count == BLOCK_ROWS:
                    store(out, weight * out.shape[1] + column, total)
                else:
                    write(projections, order_count, total)
                    for row in range(row_count):
                        out[weight, column + row] = projections[order_count, row]


@jit_no_alloc
def _pull_back_edges(plan: JetPlan, work: Workspace, layer_index: int, weights: Array) -> None:
    """Set the adjoints of a layer's inputs. An edge's differential is its derivative's jet."""
    layer, weighted = plan.layers[layer_index], work.jet_scratch[0]
    for source in range(layer.input_count):
        node = layer.input_offset + source
        powers, series = work.powers[node], work.series[node]
        first_weight, first_sum = _locate_edges(layer, source)
        set_constant(work.node_adjoints[node], 0.0)
        for order in range(len(powers)):
            set_constant(weighted, 0.0)
            for target in range(layer.sum_count):
                edge = _evaluate_edge(layer, weights, first_weight + target, series, order + 1)
                edge = edge * broadcast(series, order + 1.0)
                adjoint = work.sum_adjoints[first_sum + target]
                for channel in range(plan.first_channels[order], len(weighted)):
                    accumulate(weighted, channel, edge * read(adjoint, channel))
            add_transposed_product(plan.products, powers[order], weighted, work.node_adjoints[node])
