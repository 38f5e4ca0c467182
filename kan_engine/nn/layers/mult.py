"""MultKAN: the first sums pass through, and the rest multiply in adjacent groups."""

import torch
from torch import Tensor

from kan_engine.nn.layers.kan import KanLayer, compute_exclusive_products, sum_edges
from kan_engine.spec.network import MultSpec, NetworkSpec


class MultLayer(KanLayer):
    def __init__(self, network: NetworkSpec, spec: MultSpec, input_count: int) -> None:
        super().__init__(network, spec, input_count)
        self.additive_count = spec.additive or 0
        self.order = spec.order
        products = torch.arange(self.additive_count, self.width).repeat_interleave(self.order)
        self.node_indices = torch.cat([torch.arange(self.additive_count), products])

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._multiply_groups(sum_edges(self.features(x), self.reshape_weights(weights)))

    def combine_edges(self, edges: Tensor) -> Tensor:
        return self._multiply_groups(edges.sum(dim=1))

    def compute_edge_derivatives(self, edges: Tensor) -> Tensor:
        additive_sums, factors = self._group_sums(edges.sum(dim=1))
        cofactors = compute_exclusive_products(factors, dim=2).flatten(1)
        return torch.cat([torch.ones_like(additive_sums), cofactors], dim=1)[:, None].expand_as(
            edges
        )

    def get_initial_levels(self) -> Tensor:
        levels = super().get_initial_levels()
        levels[:, self.additive_count :] = 0.5 ** (1 / self.order) / self.input_count
        return levels

    def _group_sums(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        factors = sums[:, self.additive_count :].unflatten(
            1, (self.width - self.additive_count, self.order)
        )
        return sums[:, : self.additive_count], factors

    def _multiply_groups(self, sums: Tensor) -> Tensor:
        additive_sums, factors = self._group_sums(sums)
        return torch.cat([additive_sums, factors.prod(dim=2)], dim=1)
