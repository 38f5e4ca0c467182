"""A KAN layer's features and their pullback, each as one kernel. See `nn.layers.features.Features`.

Rows are the last axis of every tensor, so that neighbouring threads touch neighbouring addresses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kan_engine.kernels.cuda import compile_kernel
from kan_engine.nn.bases.bspline import BSpline
from kan_engine.nn.bases.rbf import MIN_EXPONENT, Rbf
from kan_engine.nn.layers.features import Features

BLOCK_SIZE = 128
NORMALIZER_CODES = {"none": 0, "tanh": 1, "softsign": 2}
EXPONENT_FLOOR = tl.constexpr(MIN_EXPONENT)


class FeatureKernels:
    """Launches the kernels for one layer's basis and normaliser.

    `x` is (members, inputs, rows) with any strides. `grids` is (members, 2, inputs): the centre
    and radius of each input's grid.
    """

    def __init__(self, features: Features) -> None:
        self.features, basis = features, features.basis
        if isinstance(basis, BSpline):
            self._constants, self._degree = basis.piece_coefficients, basis.degree
        else:
            assert isinstance(basis, Rbf)
            sharpness = basis.centers.new_full((1,), basis.gamma)
            self._constants, self._degree = torch.cat([basis.centers, sharpness]), 0

    def compute_features(self, x: Tensor, grids: Tensor) -> Tensor:
        """Return (members, inputs, features, rows)."""
        features = x.new_empty(*x.shape[:2], self.features.size, x.shape[2])
        self._launch(x, grids, features, features, x.shape[2], backward=False)
        return features

    def pull_back(self, x: Tensor, grids: Tensor, cotangent: Tensor) -> Tensor:
        """Map (members, inputs, features, outputs, rows) to (members, inputs, outputs, rows)."""
        gradient = x.new_empty(*x.shape[:2], *cotangent.shape[3:])
        column_count = cotangent.shape[3:].numel()
        self._launch(x, grids, cotangent.contiguous(), gradient, column_count, backward=True)
        return gradient

    def _launch(
        self, x: Tensor, grids: Tensor, table: Tensor, out: Tensor, columns: int, backward: bool
    ) -> None:
        count, basis = x.shape[1] * columns, self.features.basis
        if count:
            features_kernel[triton.cdiv(count, BLOCK_SIZE), len(x)](
                *(x, grids, self._constants, table, out, *x.stride(), *grids.stride()[:2]),
                *(x.shape[1], x.shape[2], columns, basis.size, self._degree),
                NORMALIZER_CODES[self.features.normalizer],
                SPLINE=isinstance(basis, BSpline),
                BACKWARD=backward,
                BLOCK=BLOCK_SIZE,
                enable_fp_fusion=True,
            )


@compile_kernel
def features_kernel(
    x_pointer: tl.tensor,
    grid_pointer: tl.tensor,
    constant_pointer: tl.tensor,
    table_pointer: tl.tensor,
    gradient_pointer: tl.tensor,
    x_member_stride: tl.int64,
    x_input_stride: tl.int64,
    x_row_stride: tl.int64,
    grid_member_stride: tl.int32,
    radius_offset: tl.int32,
    input_count: tl.int32,
    row_count: tl.int32,
    column_count: tl.int32,
    basis_size: tl.int32,
    degree: tl.int32,
    normalizer: tl.int32,
    SPLINE: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One thread handles one input of one row.

    Forward, it writes that input's features to the table. With `BACKWARD` it reads their cotangent
    from the table, whose columns are (outputs, rows), and writes the input's gradient.
    """
    member = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source, column = index // column_count, index % column_count
    mask = source < input_count
    x_pointer += member * x_member_stride + source * x_input_stride
    x = tl.load(x_pointer + column % row_count * x_row_stride, mask, 0.0)
    grid_pointer += member * grid_member_stride + source
    radius = tl.load(grid_pointer + radius_offset, mask, 1.0)
    z = (x - tl.load(grid_pointer, mask, 0.0)) / radius
    z_slope = 1 / radius
    if normalizer == 1:
        z = 1 - 2 / (tl.exp(2 * z) + 1)
        z_slope *= 1 - z * z
    if normalizer == 2:
        z = z / (1 + tl.abs(z))
        z_slope *= (1 - tl.abs(z)) * (1 - tl.abs(z))

    node, stride = member * input_count + source, column_count.to(tl.int64)
    table_pointer += node * (basis_size + 1) * stride + column
    z_gradient = 0 * radius
    if SPLINE:
        interval_count = basis_size - degree
        inside = tl.minimum(tl.maximum(z, -1.0), 1.0)
        position = (inside + 1) * interval_count / 2
        # The clamp also keeps a NaN input from addressing memory outside the table.
        cell = tl.minimum(tl.maximum(position.to(tl.int32), 0), interval_count - 1)
        offset = position - cell
        if not BACKWARD:
            for feature in range(basis_size):
                is_zero = (feature < cell) | (feature > cell + degree)
                tl.store(table_pointer + feature * stride, 0.0, mask & is_zero)
        for spline in range(degree + 1):
            value, slope = 0 * radius, 0 * radius
            for term in range(degree + 1):  # Horner's rule, from the highest power.
                slope = slope * offset + value
                value = value * offset + tl.load(
                    constant_pointer + (degree - term) * (degree + 1) + spline
                )
            slope = slope * interval_count / 2
            entry_pointer = table_pointer + (cell + spline) * stride
            if BACKWARD:
                z_gradient += slope * tl.load(entry_pointer, mask, 0.0)
            else:
                tl.store(entry_pointer, value + slope * (z - inside), mask)
    else:
        sharpness = tl.load(constant_pointer + basis_size)
        for feature in range(basis_size):
            distance = z - tl.load(constant_pointer + feature)
            value = tl.exp(tl.maximum(-sharpness * distance * distance, EXPONENT_FLOOR))
            entry_pointer = table_pointer + feature * stride
            if BACKWARD:
                z_gradient -= 2 * sharpness * distance * value * tl.load(entry_pointer, mask, 0.0)
            else:
                tl.store(entry_pointer, value, mask)

    gate, silu_pointer = 1 / (1 + tl.exp(-x)), table_pointer + basis_size * stride
    if BACKWARD:
        silu_gradient = gate * (1 + x * (1 - gate)) * tl.load(silu_pointer, mask, 0.0)
        gradient = z_gradient * z_slope + silu_gradient
        tl.store(gradient_pointer + node * stride + column, gradient, mask)
    else:
        tl.store(silu_pointer, x * gate, mask)
