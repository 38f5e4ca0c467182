"""The CUDA backend: explicit passes with Triton kernels.

No call reads from the device, so whole optimiser steps can be captured as CUDA graphs.
"""

from collections.abc import Sequence

from torch import Tensor

from kan_engine.backends.layer_pass import DeviceKernels
from kan_engine.backends.passes import PassBackend
from kan_engine.kernels.cuda import products
from kan_engine.kernels.cuda.features import FeatureKernels
from kan_engine.nn.layers.base import Layer


class CudaBackend(PassBackend):
    capturable = True

    def __init__(self, layers: Sequence[Layer], weights: Tensor) -> None:
        kernels = DeviceKernels(
            lambda layer: FeatureKernels(layer.features), products.multiply_factors, 2**28
        )
        super().__init__(layers, weights, kernels)
        self.batch = self._batch
