"""Conversion of a network without learned edges to one expression per output."""

import operator
from collections.abc import Sequence
from functools import reduce

import numpy as np

from kan_engine.networks.edited_network import (
    REMOVED,
    EditedLayer,
    EditedNetwork,
    LayerParameters,
    get_factor_mask,
)
from kan_engine.networks.network import Network
from kan_engine.simplify.matching import build_edge_expression
from kan_engine.spec.expression import Constant, Expression, Number, count_nodes

MAX_EXPRESSION_NODES = 5_000
"""A hidden node's subtree is repeated at each use, so tree size grows exponentially with depth."""


def is_symbolic(network: Network) -> bool:
    return isinstance(network, EditedNetwork) and not any(
        layer.has_learned_edges for layer in network.layers
    )


def compose_expressions(network: Network, inputs: Sequence[Expression]) -> list[Expression] | None:
    """Return one expression per output, or None if they exceed `MAX_EXPRESSION_NODES`."""
    nodes = list(inputs)
    for layer_index, (layer, weights) in enumerate(network.split_weights()):
        assert isinstance(layer, EditedLayer)
        parameters = layer.unpack_weights(weights.detach())
        node_indices = layer.base_layer.node_indices.cpu().numpy()
        sums = [
            _compose_sum(layer, parameters, nodes, layer_index, target)
            for target in range(len(node_indices))
        ]
        nodes = [
            reduce(operator.mul, (sums[target] for target in np.flatnonzero(node_indices == node)))
            for node in range(layer.width)
        ]
        if sum(map(count_nodes, nodes)) > MAX_EXPRESSION_NODES:
            return None
    return nodes


def _compose_sum(
    layer: EditedLayer,
    parameters: LayerParameters,
    nodes: Sequence[Expression],
    layer_index: int,
    target: int,
) -> Expression:
    factors: list[Expression] = []
    addends: list[Expression] = []
    factor_mask = get_factor_mask(layer.base_layer)[:, target]
    for source in np.flatnonzero(layer.edge_types[:, target] != REMOVED).tolist():
        values = zip("abcd", parameters.constants[source, :, target].tolist(), strict=True)
        constants = [Constant(f"{name}_{layer_index}_{source}_{target}", v) for name, v in values]
        edge = build_edge_expression(layer.edge_types[source, target], constants, nodes[source])
        (factors if factor_mask[source] else addends).append(edge)
    if factors:
        addends.insert(0, reduce(operator.mul, factors))
    if layer.offset_mask[target]:
        addends.append(
            Constant(f"offset_{layer_index}_{target}", float(parameters.offsets[target]))
        )
    return reduce(operator.add, addends) if addends else Number(0.0)
