"""Adding nodes to a hidden layer without changing what the network computes."""

import copy

import numpy as np
import torch
from torch import Tensor

from kan_engine.networks.edited_network import LEARNED, REMOVED, as_edited
from kan_engine.nn.layers.features import append_linspace_rows
from kan_engine.simplify.draft import EditableLayer, EditableNetwork, Mask
from kan_engine.spec.network import LeanSpec, MultSpec

NEW_INDEX = -1
"""The original index of a node or sum that the parent network did not have."""


def widen_layer(
    network: EditableNetwork,
    layer_index: int,
    node_count: int,
    add_products: bool,
    generator: torch.Generator,
) -> None:
    """Add `node_count` randomly initialised nodes whose outgoing edges have no effect."""
    layer = network.layers[layer_index]
    next_layer = network.layers[layer_index + 1]
    x = network.compute_layer_inputs(layer_index)
    spec = layer.spec.layers[0]
    width = spec.width or 0
    insert_index = (
        (spec.additive or 0) if isinstance(spec, MultSpec) and not add_products else width
    )
    new_mask = np.insert(np.zeros(width, dtype=bool), insert_index, [True] * node_count)
    _add_nodes(layer, new_mask, add_products, x, generator, is_first_layer=layer_index == 0)
    _add_inputs(next_layer, new_mask, network.compute_layer_inputs(layer_index + 1))


def _add_nodes(
    layer: EditableLayer,
    new_mask: Mask,
    add_products: bool,
    x: Tensor,
    generator: torch.Generator,
    is_first_layer: bool,
) -> None:
    old_layer, spec = copy.copy(layer), layer.spec.layers[0]
    layer.update_spec(width=len(new_mask))
    if isinstance(spec, MultSpec) and not add_products:
        layer.update_spec(additive=(spec.additive or 0) + int(new_mask.sum()))
    new_layer = layer.build_base_layer()
    weights = new_layer.initialize_weights(x, generator, is_first_layer)
    # Initialisation refits the grids, so project the new curves onto the layer's existing grids.
    points = append_linspace_rows(x)
    weights = layer.build_base_layer().features.fit_edge_weights(
        points, new_layer.compute_edges(points, weights), ridge=1e-8
    )
    initialized = EditableLayer.from_layer(layer.spec, as_edited(new_layer), weights.flatten())
    old_sum_mask = ~new_mask[new_layer.node_indices.cpu().numpy()]
    layer.parameters = initialized.parameters
    layer.edge_types = initialized.edge_types
    layer.original_sums = np.full(len(old_sum_mask), NEW_INDEX)
    layer.edge_types[:, old_sum_mask], layer.original_sums[old_sum_mask] = (
        old_layer.edge_types,
        old_layer.original_sums,
    )
    layer.edge_types[~old_layer.active_mask.any(axis=1)] = (
        REMOVED  # An input that was removed stays so.
    )
    for tensor, old_tensor in zip(layer.parameters, old_layer.parameters, strict=True):
        tensor[..., old_sum_mask] = old_tensor


def _add_inputs(layer: EditableLayer, new_mask: Mask, x: Tensor) -> None:
    # A new input copies the input at its index, so it is a factor if that input is.
    source_indices = np.cumsum(~new_mask) - ~new_mask
    layer.take_inputs(np.minimum(source_indices, len(layer.edge_types) - 1))
    spec = layer.spec.layers[0]
    if isinstance(spec, LeanSpec) and new_mask[-1]:
        layer.update_spec(multiplied=min(spec.multiplied or 0, int((~new_mask).sum())))
    features = layer.build_base_layer().features
    features.fit_grid(x, min_radius=1.0)
    layer.center[new_mask], layer.radius[new_mask] = (
        features.center[new_mask],
        features.radius[new_mask],
    )
    layer.edge_types[new_mask], layer.original_inputs[new_mask] = REMOVED, NEW_INDEX
    points = append_linspace_rows(x)
    neutral_weights = layer.build_base_layer().features.fit_edge_weights(
        points, layer.compute_edges(points).nan_to_num(0, 0, 0)
    )
    layer.parameters.coefficients[new_mask], layer.edge_types[new_mask] = (
        neutral_weights[new_mask],
        LEARNED,
    )
