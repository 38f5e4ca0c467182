"""The base class of KAN layers: one learned function (an edge) from each input to each sum."""

from abc import abstractmethod

import torch
from torch import Tensor

from kan_engine.nn.layers.base import Layer, sample_normal
from kan_engine.nn.layers.features import Features, make_linspace_rows
from kan_engine.spec.network import LayerSpec, NetworkSpec, count_sums

INITIAL_SLOPE_STD = 0.5
INITIAL_NOISE_STD = 0.1


class KanLayer(Layer):
    """The weights have shape (inputs, features, sums). Subclasses define how edges combine."""

    node_indices: Tensor
    """The node index of each sum."""

    def __init__(self, network: NetworkSpec, spec: LayerSpec, input_count: int) -> None:
        super().__init__()
        self.input_count = input_count
        self.width = spec.width or 0
        self.sum_count = count_sums(spec)
        self.features = Features(network, input_count)
        self.weight_count = input_count * self.features.size * self.sum_count
        self.register_buffer("node_indices", torch.arange(self.sum_count), persistent=False)

    @abstractmethod
    def combine_edges(self, edges: Tensor) -> Tensor:
        """Map edge values (rows, inputs, sums) to nodes (rows, width)."""

    @abstractmethod
    def compute_edge_derivatives(self, edges: Tensor) -> Tensor:
        """Return each node's derivative with respect to its edges, with the shape of `edges`."""

    def get_initial_levels(self) -> Tensor:
        """Return the initial mean of each edge, (inputs, sums).

        Factors must start away from zero, where a product and its gradient both vanish.
        """
        return self.features.center.new_zeros(self.input_count, self.sum_count)

    def reshape_weights(self, weights: Tensor) -> Tensor:
        return weights.view(self.input_count, self.features.size, self.sum_count)

    def compute_edges(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the edge values (rows, inputs, sums), which `forward` avoids allocating."""
        return evaluate_edges(self.features(x), self.reshape_weights(weights))

    def apply_chain_rule(
        self, x: Tensor, weights: Tensor, node_jacobian: Tensor
    ) -> tuple[Tensor, Tensor]:
        features, coefficients = self.features(x), self.reshape_weights(weights)
        edge_derivatives = self.compute_edge_derivatives(evaluate_edges(features, coefficients))
        edge_jacobian = (
            edge_derivatives.permute(1, 2, 0)[:, :, None] * node_jacobian[self.node_indices]
        )
        weight_jacobian = features.permute(1, 2, 0)[:, :, None, None] * edge_jacobian[:, None]
        input_derivatives = evaluate_edges(
            self.features.compute_derivatives(x), coefficients
        ).permute(1, 2, 0)
        return weight_jacobian.flatten(0, 2), (edge_jacobian * input_derivatives[:, :, None]).sum(
            dim=1
        )

    def initialize_weights(
        self, x: Tensor, generator: torch.Generator, is_first_layer: bool
    ) -> Tensor:
        """Initialise each edge as a linear function with a random slope, plus small noise."""
        # Hidden node values drift during training, so their grids get a minimum radius.
        self.features.fit_grid(x, min_radius=0.0 if is_first_layer else 1.0)
        center, radius = self.features.center, self.features.radius
        points = make_linspace_rows(center - radius, center + radius, 4 * self.features.size)
        lines = torch.stack([torch.ones_like(points), points - x.mean(dim=0)], dim=-1)
        constant, line = self.features.fit_edge_weights(points, lines, ridge=1e-4).split(1, dim=-1)
        slopes = INITIAL_SLOPE_STD * sample_normal(
            generator, x, self.input_count, 1, self.sum_count
        )
        noise = INITIAL_NOISE_STD * sample_normal(
            generator, x, self.input_count, self.features.size, self.sum_count
        )
        varying = (line * slopes + noise) / self.input_count**0.5
        return (constant * self.get_initial_levels()[:, None] + varying).flatten()


def evaluate_edges(features: Tensor, coefficients: Tensor) -> Tensor:
    """Return the edge values, (rows, inputs, sums)."""
    return torch.bmm(features.transpose(0, 1), coefficients).transpose(0, 1)


def sum_edges(features: Tensor, coefficients: Tensor) -> Tensor:
    """Return the edges summed over their inputs, (rows, sums), in one matrix product."""
    return features.flatten(1) @ coefficients.flatten(0, 1)


def compute_exclusive_products(factors: Tensor, dim: int) -> Tensor:
    """Return the product of all other factors along `dim`, without dividing by any factor."""
    ones = torch.ones_like(factors.narrow(dim, 0, 1))

    def compute_prefix_products(factors: Tensor) -> Tensor:
        return torch.cat([ones, factors], dim).cumprod(dim).narrow(dim, 0, factors.shape[dim])

    return compute_prefix_products(factors) * compute_prefix_products(factors.flip(dim)).flip(dim)
