"""Grid extension: refitting a network's edges on a grid of another size."""

import torch
from torch import Tensor

from kan_engine.networks.network import Network, make_layers, sample_rows
from kan_engine.nn.layers.features import append_linspace_rows
from kan_engine.nn.layers.kan import KanLayer

MAX_PATCH_ROWS = 20_000


@torch.no_grad()
def extend_grid(network: Network, grid: int, x: Tensor) -> Network:
    """Refit every edge on `grid`, by least squares over its inputs for the rows `x`.

    Adaptive grids move to their inputs' current ranges, so extending to the same size recentres a
    B-spline network whose hidden nodes have drifted.
    """
    spec = network.spec.model_copy(update={"grid": grid})
    spec.check_size(network.input_count, network.output_count)
    layers, weights = make_layers(spec, network.input_count, like=x), []
    nodes = network.compute_nodes(sample_rows(x))
    for new_layer, (old_layer, layer_weights), layer_inputs in zip(
        layers, network.split_weights(), nodes, strict=False
    ):
        layer_inputs = sample_rows(old_layer.gather_edge_inputs(layer_inputs), MAX_PATCH_ROWS)
        new_layer, old_layer = new_layer.edge_layer, old_layer.edge_layer
        if isinstance(new_layer, KanLayer) and isinstance(old_layer, KanLayer):
            new_layer.features.fit_grid(layer_inputs)
            points = append_linspace_rows(layer_inputs, 4 * new_layer.features.size)
            layer_weights = new_layer.features.fit_edge_weights(
                points, old_layer.compute_edges(points, layer_weights), ridge=1e-13
            ).flatten()
        weights.append(layer_weights)
    return Network(spec, layers, torch.cat(weights))
