"""LeanKAN: each node multiplies the edges of the first inputs, and adds the rest."""

import torch
from torch import Tensor

from kan_engine.nn.layers.kan import KanLayer, compute_exclusive_products, evaluate_edges, sum_edges
from kan_engine.spec.network import LeanSpec, NetworkSpec


class LeanLayer(KanLayer):
    def __init__(self, network: NetworkSpec, spec: LeanSpec, input_count: int) -> None:
        super().__init__(network, spec, input_count)
        # Zero factors and one factor both give a purely additive layer.
        self.multiplied_count = max(spec.multiplied or 0, 1)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        features = self.features(x)
        coefficients = self.reshape_weights(weights)
        factor_count = self.multiplied_count
        product = evaluate_edges(features[:, :factor_count], coefficients[:factor_count]).prod(
            dim=1
        )
        return product + sum_edges(features[:, factor_count:], coefficients[factor_count:])

    def combine_edges(self, edges: Tensor) -> Tensor:
        factor_count = self.multiplied_count
        return edges[:, :factor_count].prod(dim=1) + edges[:, factor_count:].sum(dim=1)

    def compute_edge_derivatives(self, edges: Tensor) -> Tensor:
        cofactors = compute_exclusive_products(edges[:, : self.multiplied_count], dim=1)
        return torch.cat([cofactors, torch.ones_like(edges[:, self.multiplied_count :])], dim=1)

    def get_initial_levels(self) -> Tensor:
        levels = super().get_initial_levels()
        if self.multiplied_count > 1:
            levels[: self.multiplied_count] = 0.5 ** (1 / self.multiplied_count)
        return levels
