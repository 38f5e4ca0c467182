"""The interface of a layer. Layers are stateless in their weights, which each call receives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Layer(nn.Module, ABC):
    """Maps (rows, inputs) to (rows, width), given `weight_count` weights."""

    input_count: int
    width: int
    weight_count: int
    position_count: int = 1
    """How often it applies `edge_layer` to one row."""

    @property
    def edge_layer(self) -> "Layer":
        """The layer that has the edges and the weights. In a convolution, it is the filter."""
        return self

    def gather_edge_inputs(self, x: Tensor) -> Tensor:
        """Return the rows that `edge_layer` reads when this layer reads `x`."""
        return x

    @abstractmethod
    def forward(self, x: Tensor, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def apply_chain_rule(
        self, x: Tensor, weights: Tensor, node_jacobian: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Backpropagate `node_jacobian` (width, outputs, rows) through this layer.

        Return the weight Jacobian (weights, outputs, rows) and the input Jacobian (inputs, outputs,
        rows).
        """

    @abstractmethod
    def initialize_weights(
        self, x: Tensor, generator: torch.Generator, is_first_layer: bool
    ) -> Tensor:
        """Fit any grid to the input sample `x`, and return random initial weights."""


def compute_nodes(layers: Sequence[Layer], x: Tensor, weights: Tensor) -> list[Tensor]:
    """Return the inputs of every layer, then the outputs of the last."""
    nodes = [x]
    for layer, layer_weights in zip(
        layers, weights.split([layer.weight_count for layer in layers]), strict=True
    ):
        nodes.append(layer(nodes[-1], layer_weights))
    return nodes


def sample_normal(generator: torch.Generator, like: Tensor, *shape: int) -> Tensor:
    """Sample on the CPU in float64, so that a seed gives equal values on any device and dtype."""
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(like)
