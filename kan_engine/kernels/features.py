"""One input's features for a block of rows, stored as a band of nonzero basis functions."""

from typing import Any

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.elementary import cast_like, clamp, exp, sigmoid, tanh
from kan_engine.kernels.plan import NONE, RBF, SILU, SOFTSIGN, TANH, Plan
from kan_engine.nn.bases.rbf import MIN_EXPONENT


@jit_no_alloc
def apply_nonlinearity(
    kind: int,
    workspace: Array,
    input_slot: int,
    value_slot: int,
    derivative_slot: int,
    row_count: int,
) -> None:
    """Write a normaliser's or activation's value and derivative. The three slots must differ."""
    zero, one = workspace.dtype.type(0), workspace.dtype.type(1)
    if kind == NONE:
        for r in range(row_count):
            workspace[value_slot, r], workspace[derivative_slot, r] = workspace[input_slot, r], one
    elif kind == TANH:
        for r in range(row_count):
            z = tanh(workspace[input_slot, r])
            workspace[value_slot, r], workspace[derivative_slot, r] = z, one - z * z
    elif kind == SOFTSIGN:
        for r in range(row_count):
            reciprocal = one / (one + abs(workspace[input_slot, r]))
            workspace[value_slot, r], workspace[derivative_slot, r] = (
                workspace[input_slot, r] * reciprocal,
                reciprocal * reciprocal,
            )
    elif kind == SILU:
        for r in range(row_count):
            x = workspace[input_slot, r]
            gate = sigmoid(x)
            workspace[value_slot, r], workspace[derivative_slot, r] = (
                x * gate,
                gate * (one + x * (one - gate)),
            )
    else:
        for r in range(row_count):
            x = workspace[input_slot, r]
            workspace[value_slot, r], workspace[derivative_slot, r] = (
                (zero if x < zero else x),
                (one if x > zero else zero),
            )


@jit_no_alloc
def compute_input_band(
    plan: Plan,
    layer: Any,
    x: Array,
    j: int,
    start: int,
    row_count: int,
    workspace: Array,
    input_slot: int,
    value_slot: int,
    derivative_slot: int,
) -> None:
    """Copy input `j` of `x` (inputs, rows) to `input_slot`, and call `compute_band` on it."""
    node, values = layer.node_slot + j, x[j, start:]
    for r in range(row_count):
        workspace[input_slot, r] = values[r]
    center, radius = plan.centers[node], plan.radii[node]
    compute_band(
        layer,
        plan.basis_constants,
        center,
        radius,
        workspace,
        input_slot,
        value_slot,
        derivative_slot,
        row_count,
    )


@jit_no_alloc
def compute_band(
    layer: Any,
    constants: Array,
    center: float,
    radius: float,
    workspace: Array,
    input_slot: int,
    value_slot: int,
    derivative_slot: int,
    row_count: int,
) -> None:
    """Write the nonzero basis functions, then SiLU, from `value_slot` and `derivative_slot` on.

    The workspace's last slot receives the index of each row's first nonzero function.
    """
    scaled_slot = len(workspace) - 4
    z = len(workspace) - 3
    chain_slot = len(workspace) - 2
    float_type = workspace.dtype.type
    inverse_radius = 1.0 / radius
    for r in range(row_count):
        workspace[scaled_slot, r] = (workspace[input_slot, r] - float_type(center)) * float_type(
            inverse_radius
        )
    apply_nonlinearity(layer.nonlinearity, workspace, scaled_slot, z, chain_slot, row_count)
    apply_nonlinearity(
        np.int64(SILU),
        workspace,
        input_slot,
        value_slot + layer.nonzero_count,
        derivative_slot + layer.nonzero_count,
        row_count,
    )
    if layer.basis == RBF:
        _evaluate_gaussians(
            constants,
            layer.nonzero_count,
            inverse_radius,
            workspace,
            value_slot,
            derivative_slot,
            row_count,
        )
    else:
        _evaluate_splines(
            constants,
            layer.feature_count - layer.nonzero_count,
            inverse_radius,
            workspace,
            value_slot,
            derivative_slot,
            row_count,
        )


@jit_no_alloc
def _evaluate_gaussians(
    constants: Array,
    nonzero_count: int,
    inverse_radius: float,
    workspace: Array,
    value_slot: int,
    derivative_slot: int,
    row_count: int,
) -> None:
    z = len(workspace) - 3
    chain_slot = len(workspace) - 2
    band_start_slot = len(workspace) - 1
    float_type = workspace.dtype.type
    spacing, gamma = constants[0, 1] - constants[0, 0], constants[1, 0]
    inverse_spacing = float_type(1 / spacing)
    band_offset = float_type(1 - nonzero_count / 2 - constants[0, 0] / spacing)
    max_index = constants.shape[1] - nonzero_count
    derivative_scale = float_type(-2 * gamma * inverse_radius)
    for r in range(row_count):
        workspace[band_start_slot, r] = _find_interval(
            workspace[z, r] * inverse_spacing + band_offset, max_index
        )
        workspace[z, r] -= workspace[band_start_slot, r] * float_type(spacing)
    for k in range(nonzero_count):
        center = float_type(constants[0, k])
        for r in range(row_count):
            distance = workspace[z, r] - center
            gaussian = exp(float_type(-gamma) * distance * distance, MIN_EXPONENT)
            workspace[value_slot + k, r], workspace[derivative_slot + k, r] = (
                gaussian,
                derivative_scale * distance * gaussian * workspace[chain_slot, r],
            )


@jit_no_alloc
def _evaluate_splines(
    piece_coefficients: Array,
    grid: int,
    inverse_radius: float,
    workspace: Array,
    value_slot: int,
    derivative_slot: int,
    row_count: int,
) -> None:
    offset_slot = len(workspace) - 4
    overshoot_slot = len(workspace) - 3
    chain_slot = len(workspace) - 2
    band_start_slot = len(workspace) - 1
    degree, float_type = len(piece_coefficients) - 1, workspace.dtype.type
    half_grid, derivative_scale = float_type(grid / 2), float_type(inverse_radius * grid / 2)
    for r in range(row_count):
        # The slot still holds z here.
        position = workspace[overshoot_slot, r] * half_grid + half_grid
        interval = _find_interval(position, grid - 1)
        clamped = clamp(position - interval, 0.0, 1.0)
        workspace[band_start_slot, r], workspace[offset_slot, r], workspace[overshoot_slot, r] = (
            interval,
            clamped,
            position - interval - clamped,
        )
    for k in range(degree + 1):
        spline_slot, spline_derivative_slot = value_slot + k, derivative_slot + k
        leading = float_type(piece_coefficients[degree, k])
        subleading = float_type(piece_coefficients[degree - 1, k])
        for r in range(row_count):
            workspace[spline_slot, r], workspace[spline_derivative_slot, r] = (
                leading * workspace[offset_slot, r] + subleading,
                leading,
            )
        for power in range(degree - 2, -1, -1):
            coefficient = float_type(piece_coefficients[power, k])
            for r in range(row_count):
                t, partial_value = workspace[offset_slot, r], workspace[spline_slot, r]
                workspace[spline_derivative_slot, r] = (
                    workspace[spline_derivative_slot, r] * t + partial_value
                )
                workspace[spline_slot, r] = partial_value * t + coefficient
        for r in range(row_count):
            derivative = workspace[spline_derivative_slot, r]
            workspace[spline_slot, r] += derivative * workspace[overshoot_slot, r]
            workspace[spline_derivative_slot, r] = (
                derivative * workspace[chain_slot, r] * derivative_scale
            )


@jit_no_alloc(forceinline=True)
def _find_interval(position: float, max_index: int) -> float:
    """Return floor(position), clamped to [0, max_index]. NaN gives 0, so it is a valid index."""
    low, high = cast_like(position, 0), cast_like(position, max_index)
    position = position if position > low else low
    return np.floor(position if position < high else high)
