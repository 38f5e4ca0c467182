"""A network's arithmetic as graph operations."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from torch import Tensor

from kan_engine.expressions.graph import Value
from kan_engine.networks.edited_network import (
    EditedLayer,
    LayerParameters,
    as_edited,
    get_factor_mask,
)
from kan_engine.networks.network import Network
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.conv import ConvLayer
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.features import Features
from kan_engine.nn.layers.mult import MultLayer
from kan_engine.simplify.matching import build_edge_expression
from kan_engine.spec.expression import Number, Variable

NONLINEARITIES: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "tanh": lambda x: x.graph.apply("tanh", x),
    "softsign": lambda x: x / (x.graph.apply("abs", x) + 1),
    "silu": lambda x: x / (x.graph.apply("exp", -x) + 1),
    "relu": lambda x: x.graph.apply("maximum", x, 0),
}
"""The normalizers and activations, by name."""


def write_network(network: Network, x: Value) -> Value:
    """Map (rows, inputs) to (rows, outputs)."""
    for layer, weights in network.split_weights():
        x = _write_layer(layer, weights.detach(), x)
    return x


def _write_layer(layer: Layer, weights: Tensor, x: Value) -> Value:
    if isinstance(layer, ConvLayer):
        return _write_convolution(layer, weights, x)
    if isinstance(layer, DenseLayer):
        matrix = layer.reshape_weights(weights)
        return NONLINEARITIES[layer.activation](x @ matrix[:-1] + matrix[-1])
    edited = as_edited(layer)
    return _write_kan_layer(edited, edited.unpack_weights(weights), x)


def _write_convolution(layer: ConvLayer, weights: Tensor, x: Value) -> Value:
    graph, filter_layer, position_count = x.graph, layer.filter_layer, layer.position_count
    patches = graph.reshape(graph.take(x, layer.patch_indices.flatten()), filter_layer.input_count)
    channels = _write_layer(filter_layer, weights, patches)
    nodes = graph.reshape(channels, position_count * filter_layer.width)
    if not layer.is_pooled:
        return nodes
    return nodes @ np.tile(np.eye(layer.width) / position_count, (position_count, 1))


def _write_kan_layer(layer: EditedLayer, parameters: LayerParameters, x: Value) -> Value:
    graph, base_layer = x.graph, layer.base_layer
    features = (
        _write_features(base_layer.features, x, layer.input_count)
        if layer.has_learned_edges
        else None
    )

    def write_sums(sources: Sequence[int]) -> Value:
        """Write the sums, (rows, sums), over the edges from the inputs `sources`."""
        if features is None:
            result = graph.take(x, [0]) * 0 + layer.neutral_values[sources].sum(dim=0)
        else:
            matrix = parameters.coefficients[sources].flatten(0, 1)
            result = graph.reshape(graph.take(features, sources), len(matrix)) @ matrix
            if layer.neutral_values[sources].any():
                result += layer.neutral_values[sources].sum(dim=0)
        for source, target in layer.fixed_edges.T.tolist():
            if source in sources:
                constants = [Number(c) for c in parameters.constants[source, :, target].tolist()]
                expression = build_edge_expression(
                    layer.edge_types[source, target], constants, Variable("x")
                )
                edge = graph.add_expression(expression, {"x": graph.take(x, [source])})
                target_mask = np.arange(base_layer.sum_count) == target
                result = graph.apply("where", target_mask, result + edge, result)
        return result

    factor_count = int(get_factor_mask(base_layer)[:, 0].sum())
    parts = (
        [write_sums(list(range(factor_count, layer.input_count)))]
        if factor_count < layer.input_count
        else []
    )
    if factor_count:
        parts.append(reduce(operator.mul, (write_sums([source]) for source in range(factor_count))))
    sums = reduce(operator.add, parts)
    if layer.offset_mask.any():
        sums += parameters.offsets
    return _write_products(base_layer, sums) if isinstance(base_layer, MultLayer) else sums


def _write_products(layer: MultLayer, sums: Value) -> Value:
    graph, parts = sums.graph, []
    if layer.additive_count:
        parts.append(graph.take(sums, np.arange(layer.additive_count)))
    if layer.additive_count < layer.width:
        factors = np.arange(layer.additive_count, layer.sum_count).reshape(-1, layer.order).T
        parts.append(reduce(operator.mul, (graph.take(sums, each) for each in factors)))
    return graph.concatenate(parts)


def _write_features(features: Features, x: Value, input_count: int) -> Value:
    """Write the basis functions and the SiLU of each input, (rows, inputs, size)."""
    graph = x.graph
    x = graph.reshape(x, input_count, 1)
    z = NONLINEARITIES[features.normalizer](
        (x - features.center[:, None]) / features.radius[:, None]
    )
    return graph.concatenate([features.basis.export(z), NONLINEARITIES["silu"](x)], axis=2)
