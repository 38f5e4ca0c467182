"""Edge and input importances, and each node's quantiles, which a model stores for inspection."""

import torch
from torch import Tensor

from kan_engine.models.attribution import MAX_ROWS, LayerAttribution
from kan_engine.networks.edited_network import as_edited
from kan_engine.networks.network import Network, sample_rows
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.conv import ConvLayer
from kan_engine.nn.layers.dense import ACTIVATIONS, DenseLayer

QUANTILE_COUNT = 33
MIN_ROWS = 16
MAX_LAYER_ELEMENTS = 20_000_000
"""Weights times rows. A large layer is measured on fewer rows, which bounds the memory."""


@torch.no_grad()
def compute_attribution(network: Network, x: Tensor) -> list[LayerAttribution]:
    """Return each layer's attribution, computed on a bounded sample of `x` (rows, inputs)."""
    feature_count = 1 + max(
        layer.position_count * layer.weight_count // layer.edge_layer.width
        for layer in network.layers
    )
    max_rows = min(MAX_ROWS, max(MIN_ROWS, MAX_LAYER_ELEMENTS // (4 * feature_count)))
    # Keeping each input's minimum and maximum adds two rows per input.
    x = (
        sample_rows(x, max_rows)
        if network.input_count <= max_rows // 4
        else x[:: 1 + len(x) // max_rows]
    )
    x = x.to(network.weights)
    if (finite_mask := network.evaluate(x).isfinite().all(dim=1)).any():
        x = x[finite_mask]
    nodes, node_gradients = _compute_node_sensitivities(network, x)
    quantile_levels = torch.linspace(0, 1, QUANTILE_COUNT, dtype=x.dtype, device=x.device)
    layers = []
    for (layer, weights), layer_inputs, node_gradient in zip(
        network.split_weights(), nodes, node_gradients, strict=False
    ):
        if isinstance(layer, ConvLayer):
            # The effects at all positions add up, here as if they were independent.
            layer_inputs = layer.gather_edge_inputs(layer_inputs)
            node_gradient = (
                layer.distribute_node_gradient(node_gradient) * layer.position_count**0.5
            )
        max_layer_rows = max(MIN_ROWS, MAX_LAYER_ELEMENTS // (layer.weight_count + 1))
        rows = slice(None, None, 1 + len(layer_inputs) // max_layer_rows)
        edges, edge_derivatives, node_indices = compute_edge_terms(
            layer.edge_layer, layer_inputs[rows], weights
        )
        effects = (
            (edges - edges.mean(dim=0))
            * edge_derivatives
            * node_gradient[rows][:, None, node_indices]
        )
        # The derivative is infinite at the boundary of a root's domain.
        effects = effects.nan_to_num(0, 0, 0)
        importances = (part.square().mean(dim=0).sqrt() for part in (effects, effects.sum(dim=2)))
        layers.append(LayerAttribution(layer_inputs.quantile(quantile_levels, dim=0), *importances))
    return layers


def compute_edge_terms(layer: Layer, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the edge values, the derivatives of nodes with respect to them, and node indices.

    The edge values have shape (rows, inputs, sums), and there is one node index per sum.
    """
    if isinstance(layer, DenseLayer):
        weight_matrix = layer.reshape_weights(weights)
        edges = x[:, :, None] * weight_matrix[:-1]
        edge_derivatives = ACTIVATIONS[layer.activation][1](
            edges.sum(dim=1, keepdim=True) + weight_matrix[-1]
        )
        return edges, edge_derivatives, torch.arange(layer.width)
    edited = as_edited(layer)
    terms = edited.compute_terms(x, weights)
    return (
        terms[:, :-1],
        edited.base_layer.compute_edge_derivatives(terms)[:, :-1],
        edited.base_layer.node_indices,
    )


def _compute_node_sensitivities(
    network: Network, x: Tensor
) -> tuple[list[Tensor], tuple[Tensor, ...]]:
    """Return each layer's inputs, and the output gradient with respect to each layer's nodes.

    The outputs are summed with random signs (Hutchinson's estimator), so one backward pass gives a
    gradient whose expected square is the sum of the outputs' squared gradients.
    """
    with torch.enable_grad():
        nodes = network.compute_nodes(x, network.weights.detach().requires_grad_())
        output_std = nodes[-1].detach().var(dim=0, correction=0).mean().sqrt().clamp(min=1e-9)
        signs = torch.randint(2, nodes[-1].shape, generator=torch.Generator().manual_seed(0))
        total = (nodes[-1] * (2 * signs - 1).to(x)).sum() / output_std
        node_gradients = torch.autograd.grad(total, nodes[1:], materialize_grads=True)
    return [node.detach() for node in nodes], node_gradients
