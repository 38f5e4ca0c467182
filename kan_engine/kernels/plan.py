"""A network's layout as plain arrays, for the Numba kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array
from kan_engine.nn.bases.base import Basis
from kan_engine.nn.bases.bspline import BSpline
from kan_engine.nn.bases.rbf import Rbf
from kan_engine.nn.layers.add import AddLayer
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.features import Features
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.nn.layers.mult import MultLayer

MAX_WEIGHTS = 20_000
"""With more weights, matrix products are faster than the per-weight loops of `block`."""
SCRATCH_SLOTS = 4
"""The number of slots at the end of a workspace that hold temporary values."""

DENSE, RBF, BSPLINE = range(3)
NONE, TANH, SOFTSIGN, SILU, RELU = range(5)
_NONLINEARITY_CODES = {"none": NONE, "tanh": TANH, "softsign": SOFTSIGN, "silu": SILU, "relu": RELU}
_BASIS_CODES: dict[type[Basis], int] = {Rbf: RBF, BSpline: BSPLINE}

LAYER_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            # `nonlinearity` is a KAN layer's normalizer or a dense layer's activation.
            *(
                "basis",
                "nonlinearity",
                "input_count",
                "width",
                "sum_count",
                "feature_count",
                "nonzero_count",
            ),
            *("multiplied_count", "additive_count", "order"),
            # Offsets into the weight vector and into the workspace's slots.
            *(
                "weight_offset",
                "node_slot",
                "feature_slot",
                "feature_derivative_slot",
                "sum_slot",
                "sum_derivative_slot",
                "factor_slot",
            ),
            *("factor_derivative_slot", "single_row_slot"),
        )
    ]
)


class Plan(NamedTuple):
    """The layout of a workspace (slots, rows), in which a slot holds one quantity per data row.

    The first slots are the nodes, from the inputs to the outputs at `output_slot`.
    """

    layers: Array
    centers: Array
    """The centre of each node's grid."""
    radii: Array
    basis_constants: Array
    """B-spline piece coefficients, or RBF centres (row 0) and gamma (row 1)."""
    input_count: int
    output_count: int
    output_slot: int
    weight_count: int
    scratch_slot: int
    """The start of the trailing slots: each node's gradient, then `SCRATCH_SLOTS` more."""
    slot_count: int

    def check_shapes(self, x: Tensor, weights: Tensor) -> None:
        """Raise `ValueError` on a shape mismatch, since the kernels do not check bounds."""
        if x.shape[1:] != (self.input_count,) or weights.shape != (self.weight_count,):
            raise ValueError(
                f"x and weights must have shapes (rows, {self.input_count}) and "
                f"({self.weight_count},), got {tuple(x.shape)} and {tuple(weights.shape)}."
            )


def create_small_plan(layers: Sequence[Layer]) -> Plan | None:
    """Return the plan for the float64 kernels, or None if they do not support `layers`."""
    is_small = sum(layer.weight_count for layer in layers) <= MAX_WEIGHTS
    return create_plan(layers) if is_small and has_kernels(layers) else None


def has_kernels(layers: Sequence[Layer]) -> bool:
    """Return whether the kernels support every layer and basis. Others run in PyTorch."""
    return all(
        type(layer) in (AddLayer, MultLayer, LeanLayer, DenseLayer)
        and (not isinstance(layer, KanLayer) or type(layer.features.basis) in _BASIS_CODES)
        for layer in layers
    )


def create_plan(layers: Sequence[Layer], banded: bool = False) -> Plan:
    kan_layers = [layer for layer in layers if isinstance(layer, KanLayer)]
    output_slot = sum(layer.input_count for layer in layers)
    node_count = output_slot + layers[-1].width
    records = np.zeros(len(layers), LAYER_DTYPE)
    centers = np.zeros(output_slot)
    radii = np.ones(output_slot)
    weight_offset, node_slot, slot = 0, 0, node_count
    for record, layer in zip(records, layers, strict=True):
        fields = _describe_layer(layer, banded) | {
            "weight_offset": weight_offset,
            "node_slot": node_slot,
        }
        feature_count, sum_count = layer.input_count * fields["feature_count"], fields["sum_count"]
        factor_count = fields["multiplied_count"] * sum_count
        sizes = {
            "feature_slot": feature_count,
            "feature_derivative_slot": feature_count,
            "sum_slot": sum_count,
            "sum_derivative_slot": sum_count,
        }
        sizes |= {"factor_slot": factor_count, "factor_derivative_slot": factor_count}
        sizes |= {"single_row_slot": 2 * feature_count + layer.input_count * (2 + SCRATCH_SLOTS)}
        for name, slot_count in sizes.items():
            fields[name], slot = slot, slot + slot_count
        for name, value in fields.items():
            record[name] = value
        if isinstance(layer, KanLayer):
            centers[node_slot : node_slot + layer.input_count] = layer.features.center.numpy()
            radii[node_slot : node_slot + layer.input_count] = layer.features.radius.numpy()
        weight_offset, node_slot = weight_offset + layer.weight_count, node_slot + layer.input_count
    basis_constants = (
        _get_basis_constants(kan_layers[0].features.basis) if kan_layers else np.zeros((1, 1))
    )
    shape = (layers[0].input_count, layers[-1].width, output_slot, weight_offset)
    return Plan(
        records,
        centers,
        radii,
        basis_constants,
        *shape,
        scratch_slot=slot,
        slot_count=slot + node_count + SCRATCH_SLOTS,
    )


def _describe_layer(layer: Layer, banded: bool) -> dict[str, int]:
    """Return the `LAYER_DTYPE` fields that describe the layer's kind and shape."""
    fields = {
        "input_count": layer.input_count,
        "width": layer.width,
        "sum_count": layer.width,
        "feature_count": 1,
    }
    fields |= {"multiplied_count": 0, "additive_count": layer.width, "order": 1}
    if isinstance(layer, DenseLayer):
        fields |= {"basis": DENSE, "nonlinearity": _NONLINEARITY_CODES[layer.activation]}
    if isinstance(layer, KanLayer):
        fields |= {"sum_count": layer.sum_count, "feature_count": layer.features.size}
        fields |= {"basis": _BASIS_CODES[type(layer.features.basis)]}
        fields |= {"nonzero_count": _count_nonzero_functions(layer.features, banded)}
        fields |= {"nonlinearity": _NONLINEARITY_CODES[layer.features.normalizer]}
    if isinstance(layer, MultLayer):
        fields |= {"additive_count": layer.additive_count, "order": layer.order}
    if isinstance(layer, LeanLayer) and layer.multiplied_count > 1:
        fields |= {"multiplied_count": layer.multiplied_count}
    return fields


def _count_nonzero_functions(features: Features, banded: bool) -> int:
    """Return the nonzero basis functions per point. `banded` drops RBFs below machine epsilon."""
    basis = features.basis
    if isinstance(basis, BSpline):
        return basis.degree + 1
    assert isinstance(basis, Rbf)
    support_radius = math.sqrt(-math.log(torch.finfo(features.center.dtype).eps) / basis.gamma)
    return min(basis.size, math.ceil(support_radius * (basis.size - 1))) if banded else basis.size


def _get_basis_constants(basis: Basis) -> Array:
    if isinstance(basis, BSpline):
        return basis.piece_coefficients.double().numpy()
    assert isinstance(basis, Rbf)
    return np.stack([basis.centers.double().numpy(), np.full(basis.size, basis.gamma)])
