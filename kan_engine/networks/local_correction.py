"""A smooth function plus Laplace kernels that are centred on the training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels.laplace import MIN_EXPONENT, sum_kernels
from kan_engine.networks.function import Function

MAX_KERNEL_ENTRIES = 4_000_000
"""Rows times centres in one call, since `forward` stores the kernel matrix."""


class LaplaceKernel(NamedTuple):
    """exp(-sum(scales * |x - center|)), and the settings with which its coefficients are solved."""

    scales: tuple[float, ...]
    """The reciprocal length scale of each input."""
    noise_ratio: float
    """The noise variance over the signal variance."""
    fits_residuals: bool = True
    """Whether it is fitted to the base function's residuals, or else to the targets."""
    weight: float = 1.0
    """The factor on its fit, which the stored coefficients include."""


class CorrectionWeights(NamedTuple):
    bias: Tensor
    """(outputs,)"""
    centers: Tensor
    """(inputs, centres)"""
    coefficients: Tensor
    """(kernels, outputs, centres)"""


class LocalCorrection(Function):
    """`base_weight * base(x) + bias`, plus each kernel's values times its coefficients.

    A kernel's sum is a two-layer KAN with fixed edges: `scale * |x - center|` from each input to
    each centre, then `coefficient * exp(-u)`. `weights` concatenates the base function's weights
    and the `CorrectionWeights`.
    """

    def __init__(
        self,
        base: Function,
        base_weight: float,
        kernels: Sequence[LaplaceKernel],
        parts: CorrectionWeights,
    ) -> None:
        input_count, output_count = base.input_count, base.output_count
        center_count = max(parts.centers.numel() // input_count, 1)
        shapes = [tuple(part.shape) for part in parts]
        expected = [
            (output_count,),
            (input_count, center_count),
            (len(kernels), output_count, center_count),
        ]
        scale_counts = {len(kernel.scales) for kernel in kernels}
        if shapes != expected or scale_counts != {input_count}:
            raise ValueError(
                f"bias, centers and coefficients must have shapes {expected} and each kernel "
                f"{input_count} scales, got {shapes} and {sorted(scale_counts)} scales."
            )
        vectors = [each.detach().flatten().to(base.weights) for each in (base.weights, *parts)]
        super().__init__(input_count, output_count, torch.cat(vectors))
        self.base_module = base
        self.base_weight = base_weight
        self.kernels = tuple(kernels)
        self.center_count = center_count
        self._weight_counts = list(map(len, vectors))

    @property
    def base(self) -> Function:
        return self.base_module.with_weights(self.split_weights()[0])

    @property
    def chunk_rows(self) -> int:
        return min(self.base_module.chunk_rows, 1 + MAX_KERNEL_ENTRIES // self.center_count)

    def split_weights(self, weights: Tensor | None = None) -> tuple[Tensor, CorrectionWeights]:
        """Return the base function's weights, and the others."""
        weights = self.weights if weights is None else weights
        base_weights, bias, centers, coefficients = weights.split_with_sizes(self._weight_counts)
        return base_weights, CorrectionWeights(
            bias,
            centers.view(self.input_count, -1),
            coefficients.view(len(self.kernels), self.output_count, -1),
        )

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        base_weights, (bias, centers, coefficients) = self.split_weights(weights)
        values = self.base_weight * self.base_module(x, base_weights) + bias
        for kernel, matrix in zip(self.kernels, coefficients, strict=True):
            scales = x.new_tensor(kernel.scales)
            distances = torch.cdist(x * scales, centers.T * scales, p=1)
            values = values + (-distances).clamp(min=MIN_EXPONENT).exp() @ matrix.T
        return values

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        base_values = self.base_module.evaluate(x, self.split_weights(weights)[0])
        corrections = torch.from_numpy(self.compute_corrections(x, weights))
        return corrections.to(base_values).add_(base_values, alpha=self.base_weight)

    def compute_corrections(
        self, x: Tensor, weights: Tensor | None = None, jacobian: Array | None = None
    ) -> Array:
        """Return the bias plus the kernel sums, computed on the CPU. See `sum_kernels`."""
        sums, centers, coefficients = map(as_array, self.split_weights(weights)[1])
        for kernel, matrix in zip(self.kernels, coefficients, strict=True):
            sums = sums + sum_kernels(
                as_array(x), np.array(kernel.scales), centers, matrix, jacobian
            )
        return sums
