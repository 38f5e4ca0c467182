"""The reference backend: the layers' own PyTorch definitions, on any device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kan_engine.backends.base import Backend
from kan_engine.nn.derivatives import (
    Linearization,
    Pullback,
    WeightPullback,
    differentiate_by_autograd,
)
from kan_engine.nn.layers.base import Layer, compute_nodes


class TorchBackend(Backend):
    def __init__(self, layers: Sequence[Layer], weights: Tensor) -> None:
        self.layers = tuple(layers)

    @torch.no_grad()
    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._forward(x, weights)

    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
        return differentiate_by_autograd(self._forward, x, weights)

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        # Skip the input gradient, which takes up to half of autograd's time.
        leaf = weights.detach().requires_grad_()
        with torch.enable_grad():
            values = self._forward(x.detach(), leaf)
        grad = partial(torch.autograd.grad, values, leaf, materialize_grads=True)
        return values.detach(), lambda cotangent: grad(cotangent)[0]

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        weights = weights.detach()
        *inputs, values = compute_nodes(self.layers, x.to(weights.dtype), weights)
        identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
        cotangent, blocks = identity[:, :, None].expand(-1, -1, len(x)), []
        parts = weights.split([layer.weight_count for layer in self.layers])
        for layer, part, layer_inputs in reversed([*zip(self.layers, parts, inputs, strict=True)]):
            block, cotangent = layer.apply_chain_rule(layer_inputs, part, cotangent)
            blocks.append(block)
        return Linearization(values.to(x), torch.cat(blocks[::-1]).to(x), cotangent.to(x))

    def _forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return compute_nodes(self.layers, x, weights)[-1]
