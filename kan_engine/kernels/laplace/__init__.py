"""Sums of Laplace kernels, exp(-sum(scales * |x - center|)), without storing the kernel matrix."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.elementary import exp

BLOCK_CENTERS = 512
"""A block's coordinates and kernel values stay in the L1 cache."""
MIN_EXPONENT = -60.0
"""The exponent is clamped here, since subnormal products are slow."""


def sum_kernels(
    x: Array, scales: Array, centers: Array, coefficients: Array, jacobian: Array | None = None
) -> Array:
    """Return the kernel values times the coefficients, (rows, outputs).

    Args:
        x: (rows, inputs)
        scales: (inputs,)
        centers: (inputs, centres)
        coefficients: (outputs, centres)
        jacobian: (inputs, outputs, rows), to which the derivatives by `x` are added. At a kink,
            the derivative is the mean of the two one-sided derivatives.
    """
    (row_count, input_count), (output_count, center_count) = x.shape, coefficients.shape
    if jacobian is None:
        jacobian = np.empty((0, output_count, row_count))
    shapes = scales.shape, centers.shape, jacobian.shape[1:]
    expected = (input_count,), (input_count, center_count), (output_count, row_count)
    if shapes != expected or len(jacobian) not in (0, input_count):
        raise ValueError(
            f"scales, centers and each input's jacobian must have shapes {expected}, got {shapes}."
        )
    arrays = (np.ascontiguousarray(each, float) for each in (x, scales, centers, coefficients))
    sums = np.zeros((row_count, output_count))
    _sum_blocks(*arrays, np.empty(BLOCK_CENTERS), sums, jacobian)
    return sums


@jit_no_alloc
def _sum_blocks(
    x: Array,
    scales: Array,
    centers: Array,
    coefficients: Array,
    buffer: Array,
    sums: Array,
    jacobian: Array,
) -> None:
    for start in range(0, centers.shape[1], len(buffer)):
        stop = min(start + len(buffer), centers.shape[1])
        values = buffer[: stop - start]
        for row in range(len(x)):
            values[:] = 0
            for j in range(len(scales)):
                coordinate, scale, coordinates = x[row, j], scales[j], centers[j, start:stop]
                for k in range(len(values)):
                    values[k] -= scale * abs(coordinate - coordinates[k])
            for k in range(len(values)):
                values[k] = exp(values[k], MIN_EXPONENT)
            for output in range(len(coefficients)):
                factors = coefficients[output, start:stop]
                sums[row, output] += _sum_products(values, factors)
                for j in range(len(jacobian)):
                    total = _sum_signed_products(values, factors, centers[j, start:stop], x[row, j])
                    jacobian[j, output, row] += scales[j] * total


# Reassociation vectorises a sum, but would break the range reduction in `exp`.
@jit_no_alloc(fastmath={"contract", "reassoc"})
def _sum_products(first: Array, second: Array) -> float:
    total = 0.0
    for k in range(len(first)):
        total += first[k] * second[k]
    return total


@jit_no_alloc(fastmath={"contract", "reassoc"})
def _sum_signed_products(first: Array, second: Array, coordinates: Array, origin: float) -> float:
    total = 0.0
    for k in range(len(first)):
        product = first[k] * second[k]
        positive = product if coordinates[k] > origin else 0.0
        total += -product if coordinates[k] < origin else positive
    return total
