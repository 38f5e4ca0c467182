"""A perceptron layer, the baseline for comparisons."""

import torch
from torch import Tensor, nn

from kan_engine.nn.layers.base import Layer, sample_normal
from kan_engine.nn.layers.features import ElementwiseFunction, compute_silu_derivative
from kan_engine.spec.network import DenseSpec, NetworkSpec

ACTIVATIONS: dict[str, tuple[ElementwiseFunction, ElementwiseFunction]] = {
    "none": (lambda x: x, torch.ones_like),
    "tanh": (torch.tanh, lambda x: 1 - x.tanh() ** 2),
    "silu": (nn.functional.silu, compute_silu_derivative),
    "relu": (torch.relu, lambda x: (x > 0).to(x.dtype)),
}
"""(function, derivative) by name."""


class DenseLayer(Layer):
    """Its weights are (inputs + 1, width), the last row being the biases."""

    def __init__(self, network: NetworkSpec, spec: DenseSpec, input_count: int) -> None:
        super().__init__()
        self.input_count = input_count
        self.width = spec.width or 0
        self.weight_count = (input_count + 1) * self.width
        self.activation = spec.activation or "none"

    def reshape_weights(self, weights: Tensor) -> Tensor:
        return weights.view(self.input_count + 1, self.width)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation][0](self._apply_affine(x, weights))

    def apply_chain_rule(
        self, x: Tensor, weights: Tensor, node_jacobian: Tensor
    ) -> tuple[Tensor, Tensor]:
        sum_jacobian = (
            node_jacobian
            * ACTIVATIONS[self.activation][1](self._apply_affine(x, weights)).T[:, None]
        )
        weight_jacobian = torch.cat([x.T[:, None, None] * sum_jacobian, sum_jacobian[None]])
        return weight_jacobian.flatten(0, 1), torch.tensordot(
            self.reshape_weights(weights)[:-1], sum_jacobian, dims=1
        )

    def initialize_weights(
        self, x: Tensor, generator: torch.Generator, is_first_layer: bool
    ) -> Tensor:
        """Scale weights for sums of about unit variance. Random biases spread the activations."""
        is_linear = self.activation == "none"
        rms_input_norm = x.square().sum(dim=1).mean().sqrt().clamp(min=0.1)
        matrix = (
            sample_normal(generator, x, self.input_count, self.width)
            * (0.3 if is_linear else 1.0)
            / rms_input_norm
        )
        biases = sample_normal(generator, x, 1, self.width) * (0.0 if is_linear else 0.5)
        return torch.cat([matrix, biases]).flatten()

    def _apply_affine(self, x: Tensor, weights: Tensor) -> Tensor:
        matrix = self.reshape_weights(weights)
        return torch.addmm(matrix[-1], x, matrix[:-1])
