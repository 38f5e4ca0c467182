"""AddKAN: each node is the sum of its edges."""

import torch
from torch import Tensor

from kan_engine.nn.layers.kan import KanLayer, sum_edges


class AddLayer(KanLayer):
    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return sum_edges(self.features(x), self.reshape_weights(weights))

    def combine_edges(self, edges: Tensor) -> Tensor:
        return edges.sum(dim=1)

    def compute_edge_derivatives(self, edges: Tensor) -> Tensor:
        return torch.ones_like(edges)
