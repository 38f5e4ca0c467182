"""The layer class for each layer kind of a network spec."""

from collections.abc import Callable
from typing import Any

from kan_engine.nn.layers.add import AddLayer
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.conv import ConvLayer
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.nn.layers.mult import MultLayer
from kan_engine.spec.network import LayerLayout, NetworkSpec

LAYERS: dict[str, Callable[[NetworkSpec, Any, int], Layer]] = {
    "add": AddLayer,
    "mult": MultLayer,
    "lean": LeanLayer,
    "dense": DenseLayer,
}


def make_layer(network: NetworkSpec, layout: LayerLayout) -> Layer:
    spec, patches = layout.edge_spec, layout.patches
    layer = LAYERS[spec.kind](network, spec, patches.patch_size if patches else layout.input_count)
    return ConvLayer(layer, patches, layout.output_count) if patches else layer
