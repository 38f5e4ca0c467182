"""A stack of layers with one flat weight vector."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from kan_engine.backends import create_backend
from kan_engine.backends.base import Backend
from kan_engine.networks.function import Function
from kan_engine.nn.derivatives import Linearization, Pullback, WeightPullback
from kan_engine.nn.layers.base import Layer, compute_nodes
from kan_engine.nn.layers.registry import make_layer
from kan_engine.spec.network import NetworkSpec

INITIALIZATION_ROWS = 2048
"""The size of the sample to which initial weights and grids are fitted."""


class Network(Function):
    """Convolutions, then AddKAN, MultKAN, LeanKAN and dense layers. Make one with `build`.

    It expects inputs of about unit size; the tasks scale a user's columns to that.
    """

    def __init__(self, spec: NetworkSpec, layers: Sequence[Layer], weights: Tensor) -> None:
        super().__init__(layers[0].input_count, layers[-1].width, weights)
        self.spec = spec
        self.layers = tuple(layers)
        self.layer_modules = nn.ModuleList(layers)
        self.weight_counts = [layer.weight_count for layer in layers]
        if weights.shape != (sum(self.weight_counts),):
            raise ValueError(
                f"weights must have shape ({sum(self.weight_counts)},), got {tuple(weights.shape)}."
            )

    @classmethod
    def build(cls, spec: NetworkSpec, x: Tensor, outputs: int, seed: int = 0) -> Self:
        """Return an untrained network with the dtype and device of `x` (rows, inputs)."""
        spec.check_size(x.shape[1], outputs)
        spec = spec.resolve_defaults(x.shape[1], outputs)
        generator = torch.Generator().manual_seed(seed)
        layers, weights = make_layers(spec, x.shape[1], like=x), []
        x = sample_rows(x)
        for layer in layers:
            weights.append(
                layer.initialize_weights(x, generator, is_first_layer=layer is layers[0])
            )
            if layer is not layers[-1]:
                x = layer(x, weights[-1])
        return cls(spec, layers, torch.cat(weights))

    def split_weights(self, weights: Tensor | None = None) -> list[tuple[Layer, Tensor]]:
        """Return each layer with its slice of `weights`."""
        slices = (self.weights if weights is None else weights).split(self.weight_counts)
        return list(zip(self.layers, slices, strict=True))

    def compute_nodes(self, x: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        """Return the inputs of every layer, then the outputs."""
        return compute_nodes(self.layers, x, self.weights if weights is None else weights)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.compute_nodes(x, weights)[-1]

    @cached_property
    def backend(self) -> Backend:
        return create_backend(self.layers, self.weights)

    @property
    def capturable(self) -> bool:
        return self.backend.capturable

    @property
    def chunk_rows(self) -> int:
        return self.backend.chunk_rows

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.backend.evaluate(x, self.weights if weights is None else weights)

    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
        return self.backend.differentiate(x, weights)

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        return self.backend.differentiate_weights(x, weights)

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        return self.backend.linearize(x, weights)


def make_layers(spec: NetworkSpec, input_count: int, like: Tensor) -> list[Layer]:
    """Return the layers of a resolved `spec`, with the dtype and device of `like`."""
    layouts = spec.lay_out_layers(input_count, spec.layers[-1].width or 0)
    return [make_layer(spec, layout).to(like.device, like.dtype) for layout in layouts]


def sample_rows(x: Tensor, max_rows: int = INITIALIZATION_ROWS) -> Tensor:
    """Return about `max_rows` evenly spaced rows, plus those with each column's extremes."""
    if len(x) <= max_rows:
        return x
    return torch.cat([x[:: len(x) // max_rows], x[x.argmin(dim=0)], x[x.argmax(dim=0)]])
