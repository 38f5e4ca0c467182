"""Compute the edge statistics that a model stores with its networks."""

import pandas as pd

from kan_engine.models.base import Model
from kan_engine.networks.edited_network import REMOVED, EditedNetwork
from kan_engine.networks.network import Network
from kan_engine.simplify.attribution import compute_attribution


def attach_attributions(model: Model, frame: pd.DataFrame) -> Model:
    """Return the model with each network's attribution on `frame`, and its edge count."""
    networks = model.describe_structure().networks
    if not networks:
        return model
    inputs = model.compute_network_inputs(frame)
    edge_count = sum(_count_edges(network) for network in networks)
    model = model.with_card(edges=edge_count, network_inputs=networks[0].input_count)
    model.attributions = [compute_attribution(network, inputs) for network in networks]
    return model


def _count_edges(network: Network) -> int:
    if isinstance(network, EditedNetwork):
        return sum(int((layer.edge_types != REMOVED).sum()) for layer in network.layers)
    return network.spec.count_parameters(network.input_count, network.output_count).edges
