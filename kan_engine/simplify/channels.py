"""How a listing shows a convolution: one node for each channel, and each filter's edges once."""

from collections.abc import Sequence
from typing import NamedTuple

from kan_engine.models.structure import Port
from kan_engine.networks.network import Network
from kan_engine.nn.layers.conv import ConvLayer


class EdgeSource(NamedTuple):
    node: int
    position: int | None


def locate_sources(network: Network, layer_index: int) -> list[EdgeSource]:
    """Return the node and position behind each input of a layer's `edge_layer`."""
    layer, previous = network.layers[layer_index], network.layers[layer_index - 1]
    indices = range(layer.edge_layer.input_count)
    channel_count = previous.edge_layer.width if layer_index else 1
    if isinstance(layer, ConvLayer):
        return [EdgeSource(*divmod(index, len(indices) // channel_count)) for index in indices]
    if layer_index and channel_count < previous.width:
        return [EdgeSource(*divmod(index, channel_count)[::-1]) for index in indices]
    return [EdgeSource(index, None) for index in indices]


def list_edge_ports(network: Network, inputs: Sequence[Port]) -> Sequence[Port]:
    """Return the port that each input of the first `edge_layer` reads.

    The columns under a convolution share one scaling, so they are one port.
    """
    if not isinstance(layer := network.layers[0], ConvLayer):
        return inputs
    label = f"{inputs[0].label} … {inputs[-1].label}"
    return [inputs[0]._replace(label=label, expression=label)] * layer.edge_layer.input_count
