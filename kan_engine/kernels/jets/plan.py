"""A layer stack as plain arrays, and the memory for one block of rows."""

from collections.abc import Sequence
from math import comb
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array, IndexArray, allocate_aligned
from kan_engine.kernels.jets import BLOCK_ROWS
from kan_engine.nn.bases.bspline import BSpline
from kan_engine.nn.bases.rbf import Rbf
from kan_engine.nn.jets import JetSpace
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.nn.layers.mult import MultLayer

IDENTITY, TANH, SOFTSIGN, SILU, RELU = np.arange(5)
"""NumPy integers, since Numba compiles a function again for each Python literal."""
_FUNCTION_CODES = {"none": IDENTITY, "tanh": TANH, "softsign": SOFTSIGN, "silu": SILU, "relu": RELU}

_LAYER_FIELDS = (
    "input_count",  # In a dense layer, the last input is the constant 1.
    "feature_count",  # In a dense layer, the one feature is the input.
    "sum_count",
    "width",
    "factor_count",  # Each of this many inputs has sums of its own, and the rest share theirs.
    "activation",
    "weight_offset",
    "input_offset",
    "node_offset",
    "sum_offset",
)
_LAYER_DTYPE = np.dtype([(name, np.int64) for name in _LAYER_FIELDS])
_NODE_FIELDS = ("first_factor", "factor_stride", "factor_count", "addend")
_NODE_DTYPE = np.dtype([(name, np.int64) for name in _NODE_FIELDS])


class JetPlan(NamedTuple):
    """A node is a product of sums, plus the sum `addend` unless that index is negative."""

    layers: NDArray[Any]
    nodes: NDArray[Any]
    """For each layer's inputs and a constant, then for the outputs."""
    centers: Array
    radii: Array
    normalizer: int
    gamma: float
    """Of the RBF basis."""
    spline_series: Array
    """[order, power, spline]: the polynomial in an interval of each Taylor coefficient of its
    nonzero B-splines. Empty for the RBF basis."""
    products: IndexArray
    first_channels: IndexArray
    """For each order, the first channel of at least that order, then the channel count."""


class Workspace(NamedTuple):
    """The last dimension of each array is the block's rows."""

    nodes: Array
    """(nodes, channels)"""
    node_adjoints: Array
    powers: Array
    """(nodes, orders, channels)"""
    series: Array
    """(nodes, features, orders + 1): the Taylor coefficients of each feature."""
    sums: Array
    """(sums, channels)"""
    cofactors: Array
    """The jet of the derivative of each sum's node with respect to that sum."""
    sum_adjoints: Array
    jet_scratch: Array
    """(orders, channels)"""
    series_scratch: Array
    """(orders + 3, orders + 1)"""


def create_plan(layers: Sequence[Layer], space: JetSpace) -> JetPlan:
    """Describe layers for which `kernels.plan.has_kernels` holds."""
    node_count = sum(layer.input_count + 1 for layer in layers) + layers[-1].width
    records, nodes = np.zeros(len(layers), _LAYER_DTYPE), np.zeros(node_count, _NODE_DTYPE)
    centers, radii = np.zeros(node_count), np.ones(node_count)
    weight_offset = input_offset = sum_offset = 0
    for index, layer in enumerate(layers):
        node_offset = input_offset + layer.input_count + 1
        factor_count = layer.multiplied_count if isinstance(layer, LeanLayer) else 0
        if isinstance(layer, KanLayer):
            shape = layer.input_count, layer.features.size, layer.sum_count
            centers[input_offset : node_offset - 1] = layer.features.center.numpy()
            radii[input_offset : node_offset - 1] = layer.features.radius.numpy()
        else:
            shape = layer.input_count + 1, 1, layer.width
        activation = _FUNCTION_CODES[layer.activation if isinstance(layer, DenseLayer) else "none"]
        offsets = weight_offset, input_offset, node_offset, sum_offset
        records[index] = (*shape, layer.width, factor_count, activation, *offsets)
        for node in range(layer.width):
            nodes[node_offset + node] = _describe_node(layer, node, sum_offset)
        weight_offset, input_offset = weight_offset + layer.weight_count, node_offset
        sum_offset += (factor_count + 1) * shape[2]
    features = next((layer.features for layer in layers if isinstance(layer, KanLayer)), None)
    basis = features and features.basis
    orders = [sum(channel) for channel in space.channels]
    return JetPlan(
        records,
        nodes,
        centers,
        radii,
        int(_FUNCTION_CODES[features.normalizer if features else "none"]),
        basis.gamma if isinstance(basis, Rbf) else 0.0,
        _expand_splines(basis, space) if isinstance(basis, BSpline) else np.zeros((0, 0, 0)),
        np.array(space.products, np.int64),
        np.searchsorted(orders, np.arange(space.max_order + 2)),
    )


def create_workspace(plan: JetPlan) -> Workspace:
    last, node_count = plan.layers[-1], len(plan.nodes)
    sum_count = last["sum_offset"] + (last["factor_count"] + 1) * last["sum_count"]
    order_count, channel_count = len(plan.first_channels) - 1, plan.first_channels[-1]
    shapes = [
        *[(node_count, channel_count)] * 2,
        (node_count, order_count, channel_count),
        (node_count, plan.layers["feature_count"].max(), order_count + 1),
        *[(sum_count, channel_count)] * 3,
        (order_count, channel_count),
        (order_count + 3, order_count + 1),
    ]
    workspace = Workspace._make(allocate_aligned(*shape, BLOCK_ROWS) for shape in shapes)
    workspace.nodes[plan.layers["node_offset"] - 1, 0] = 1
    return workspace


def _describe_node(layer: Layer, node: int, sum_offset: int) -> tuple[int, int, int, int]:
    first = sum_offset + node
    if isinstance(layer, LeanLayer):
        count = layer.multiplied_count
        return first, layer.width, count, first + count * layer.width
    if isinstance(layer, MultLayer) and node >= layer.additive_count:
        return first + (node - layer.additive_count) * (layer.order - 1), 1, layer.order, -1
    return first, 1, 1, -1


def _expand_splines(basis: BSpline, space: JetSpace) -> Array:
    pieces = basis.piece_coefficients.numpy()
    series = np.zeros((space.max_order + 2, *pieces.shape))
    for order in range(len(series)):
        for power in range(order, len(pieces)):
            factor = comb(power, order) * (basis.grid / 2) ** order
            series[order, power - order] = factor * pieces[power]
    return series
