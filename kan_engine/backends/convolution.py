"""A backend for a stack with convolutions: each filter's own backend, run on the patches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kan_engine.backends.base import Backend
from kan_engine.backends.pytorch import TorchBackend
from kan_engine.nn.derivatives import CHUNK_ROWS, Pullback, WeightPullback
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.conv import ConvLayer

CHUNK_PATCH_VALUES = 2_000_000


class ConvolutionBackend(TorchBackend):
    """Each convolution is one stage, and the layers after them are another."""

    def __init__(
        self,
        layers: Sequence[Layer],
        weights: Tensor,
        create_backend: Callable[[Sequence[Layer], Tensor], Backend],
    ) -> None:
        super().__init__(layers, weights)
        convolutions = [layer for layer in layers if isinstance(layer, ConvLayer)]
        self._stages: list[tuple[ConvLayer | None, Backend]] = [
            (layer, create_backend([layer.filter_layer], weights)) for layer in convolutions
        ]
        self._weight_counts = [layer.weight_count for layer in convolutions]
        if head := layers[len(convolutions) :]:
            self._stages.append((None, create_backend(head, weights)))
            self._weight_counts.append(sum(layer.weight_count for layer in head))
        self.capturable = all(backend.capturable for _, backend in self._stages)
        row_size = max(layer.patch_indices.numel() + layer.width for layer in convolutions)
        self.chunk_rows = max(1, min(CHUNK_ROWS, CHUNK_PATCH_VALUES // row_size))

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        parts = weights.detach().split(self._weight_counts)
        chunks = []
        for nodes in x.detach().split(self.chunk_rows):
            for (layer, backend), part in zip(self._stages, parts, strict=True):
                nodes = backend.evaluate(layer.gather_edge_inputs(nodes) if layer else nodes, part)
                nodes = layer.collect_nodes(nodes) if layer else nodes
            chunks.append(nodes)
        return torch.cat(chunks)

    def differentiate(
        self, x: Tensor, weights: Tensor, to_inputs: bool = True
    ) -> tuple[Tensor, Pullback]:
        nodes = x.detach()
        pullbacks: list[Pullback | WeightPullback] = []
        parts = weights.detach().split(self._weight_counts)
        for (layer, backend), part in zip(self._stages, parts, strict=True):
            differentiate = (
                backend.differentiate if pullbacks or to_inputs else backend.differentiate_weights
            )
            nodes, pullback = differentiate(
                layer.gather_edge_inputs(nodes) if layer else nodes, part
            )
            nodes = layer.collect_nodes(nodes) if layer else nodes
            pullbacks.append(pullback)

        def pull_back(cotangent: Tensor) -> tuple[Tensor, Tensor]:
            cotangent, gradients = cotangent.expand_as(nodes), []
            for (layer, _), pullback in zip(self._stages[::-1], pullbacks[::-1], strict=True):
                result = pullback(layer.distribute_node_gradient(cotangent) if layer else cotangent)
                if isinstance(result, Tensor):  # The first stage, without its input gradient.
                    gradients.append(result)
                else:
                    gradients.append(result[0])
                    cotangent = layer.scatter_patch_gradient(result[1]) if layer else result[1]
            return torch.cat(gradients[::-1]), cotangent

        return nodes, pull_back

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        values, pullback = self.differentiate(x, weights, to_inputs=False)
        return values, lambda cotangent: pullback(cotangent)[0]
