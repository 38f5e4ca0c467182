"""Backend selection: which implementation computes a layer stack on which device."""

from collections.abc import Callable, Sequence

from torch import Tensor

from kan_engine.backends.base import Backend
from kan_engine.backends.convolution import ConvolutionBackend
from kan_engine.backends.numba import NumbaBackend
from kan_engine.backends.pytorch import TorchBackend
from kan_engine.kernels.plan import has_kernels
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.conv import ConvLayer


def create_cuda_backend(layers: Sequence[Layer], weights: Tensor) -> Backend:
    # Imported on first use, because Triton is installed only beside CUDA builds of PyTorch.
    from kan_engine.backends.cuda import CudaBackend

    return CudaBackend(layers, weights)


BACKENDS: dict[str, Callable[[Sequence[Layer], Tensor], Backend]] = {
    "cpu": NumbaBackend,
    "cuda": create_cuda_backend,
}
"""The tuned backend of each device type."""


def create_backend(layers: Sequence[Layer], weights: Tensor) -> Backend:
    """Return the backend for the device and dtype of `weights`.

    A layer or basis that the kernels do not implement runs on the PyTorch definition.
    """
    if isinstance(layers[0], ConvLayer):
        return ConvolutionBackend(layers, weights, create_backend)
    factory = (
        BACKENDS.get(weights.device.type, TorchBackend) if has_kernels(layers) else TorchBackend
    )
    return factory(layers, weights)
