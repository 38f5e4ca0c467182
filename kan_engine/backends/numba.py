"""The CPU backend: compiled loops for small networks, and matrix products for large ones."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from kan_engine.backends.base import Backend
from kan_engine.backends.layer_pass import DeviceKernels
from kan_engine.backends.passes import PassBackend
from kan_engine.kernels import network as kernel
from kan_engine.kernels.dense.features import CpuFeatureKernels
from kan_engine.kernels.float32 import create_float32_stack
from kan_engine.kernels.plan import create_small_plan
from kan_engine.nn.derivatives import Linearization, Pullback, WeightPullback
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.kan import compute_exclusive_products


def multiply_factors(factors: Tensor) -> tuple[Tensor, Tensor]:
    others = compute_exclusive_products(factors, dim=1)
    return others[:, 0] * factors[:, 0], others


CPU_KERNELS = DeviceKernels(CpuFeatureKernels, multiply_factors, chunk_features=2**21)


class NumbaBackend(Backend):
    """Small networks use the float64 loops. Float32 training of any size has loops of its own."""

    def __init__(self, layers: Sequence[Layer], weights: Tensor) -> None:
        self._layers, self._like = layers, weights.new_empty(0)
        self.plan = create_small_plan(layers)
        self.float32_stack = (
            create_float32_stack(layers) if weights.dtype == torch.float32 else None
        )

    @cached_property
    def _passes(self) -> PassBackend:
        return PassBackend(self._layers, self._like, CPU_KERNELS)

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        if self.plan:
            return kernel.evaluate(self.plan, x, weights)
        return (self.float32_stack or self._passes).evaluate(x, weights)

    def differentiate(
        self, x: Tensor, weights: Tensor, to_inputs: bool = True
    ) -> tuple[Tensor, Pullback]:
        if self.plan and not self.float32_stack:
            return kernel.differentiate(self.plan, x, weights)
        return (self.float32_stack or self._passes).differentiate(x, weights, to_inputs)

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        values, pullback = self.differentiate(x, weights, to_inputs=False)
        return values, lambda cotangent: pullback(cotangent)[0]

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        if self.plan:
            return kernel.linearize(self.plan, x, weights)
        return self._passes.linearize(x, weights)
