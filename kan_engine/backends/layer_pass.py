"""One layer of any kind as a feature kernel, matrix products and a product kernel.

Every tensor has the members first and the rows last. A cotangent has one more axis before the
rows: the network's outputs for a Jacobian, and a single entry for a gradient.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.dense import ACTIVATIONS, DenseLayer
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.nn.layers.mult import MultLayer


class FeatureKernels(Protocol):
    """`x` is (members, inputs, rows), and `grids` has each input's centre and radius."""

    def compute_features(self, x: Tensor, grids: Tensor) -> Tensor:
        """Return (members, inputs, features, rows)."""

    def pull_back(self, x: Tensor, grids: Tensor, cotangent: Tensor) -> Tensor:
        """Map (members, inputs, features, outputs, rows) to (members, inputs, outputs, rows)."""


class DeviceKernels(NamedTuple):
    """What a pass needs from a device, besides matrix products."""

    create_feature_kernels: Callable[[KanLayer], FeatureKernels]
    multiply_factors: Callable[[Tensor], tuple[Tensor, Tensor]]
    """Along axis 1: the product, and for each factor the product of the others."""
    chunk_features: int
    """The maximum number of feature values in one chunk of rows, summed over the layers."""


class PassLayer:
    """A layer's constant data. A dense layer's features are its inputs and a row of ones."""

    def __init__(self, layer: Layer, device_kernels: DeviceKernels) -> None:
        self.layer = layer
        self.multiply_factors = device_kernels.multiply_factors
        self.kernels = (
            device_kernels.create_feature_kernels(layer) if isinstance(layer, KanLayer) else None
        )
        self.table_shape = (
            (layer.input_count, layer.features.size, layer.sum_count)
            if isinstance(layer, KanLayer)
            else (layer.input_count + 1, 1, layer.width)
        )
        has_factors = isinstance(layer, LeanLayer) and layer.multiplied_count > 1
        self.factor_count = (
            layer.multiplied_count if isinstance(layer, LeanLayer) and has_factors else 0
        )
        """The number of leading inputs whose edges are multiplied instead of added."""


class Cotangents(NamedTuple):
    sums: Tensor
    """(members, sums, outputs, rows), which is also that of each added edge."""
    factors: Tensor | None
    """(members, factors, sums, outputs, rows): that of each multiplied edge."""


class LayerPass:
    """A layer's forward pass on `x` (members, inputs, rows), and the derivatives at it."""

    def __init__(self, layer: PassLayer, x: Tensor, grids: Tensor, weights: Tensor) -> None:
        self._layer, self._x, self._grids = layer, x, grids
        self._coefficients = weights.unflatten(1, layer.table_shape)
        if layer.kernels:
            self._features = layer.kernels.compute_features(x, grids)
        else:
            self._features = pad(x, (0, 0, 0, 1), value=1.0)[:, :, None]
        self._factor_derivatives: Tensor | None = None
        self._group_derivatives: Tensor | None = None
        self._sums = self._compute_sums()
        self.nodes = self._combine_sums()
        """(members, width, rows)"""

    def distribute_cotangent(self, cotangent: Tensor) -> Cotangents:
        """Map the nodes' cotangent (members, width, outputs, rows) to those of the edges."""
        layer = self._layer.layer
        if isinstance(layer, DenseLayer) and layer.activation != "none":
            cotangent = cotangent * ACTIVATIONS[layer.activation][1](self._sums)[:, :, None]
        if isinstance(layer, MultLayer) and self._group_derivatives is not None:
            derivatives = self._group_derivatives.transpose(1, 2)[:, :, :, None]
            grouped = (cotangent[:, layer.additive_count :, None] * derivatives).flatten(1, 2)
            cotangent = torch.cat([cotangent[:, : layer.additive_count], grouped], dim=1)
        if self._factor_derivatives is None:
            return Cotangents(cotangent, None)
        return Cotangents(cotangent, self._factor_derivatives[:, :, :, None] * cotangent[:, None])

    def write_gradient(self, cotangents: Cotangents, out: Tensor) -> None:
        """Write the weight gradient, summed over the rows, to `out` (members, weights)."""
        factor_count, out = self._layer.factor_count, out.unflatten(1, self._layer.table_shape)
        if cotangents.factors is not None:
            out[:, :factor_count] = (
                self._features[:, :factor_count] @ cotangents.factors.flatten(3).mT
            )
        added = self._features[:, factor_count:].flatten(1, 2)
        torch.bmm(added, cotangents.sums.flatten(2).mT, out=out[:, factor_count:].flatten(1, 2))

    def write_jacobian(self, cotangents: Cotangents, out: Tensor) -> None:
        """Write the weight Jacobian to `out` (members, weights, outputs, rows)."""
        factor_count, out = self._layer.factor_count, out.unflatten(1, self._layer.table_shape)
        features = self._features.to(out.dtype)[:, :, :, None, None]
        if cotangents.factors is not None:
            factors = cotangents.factors.to(out.dtype)[:, :, None]
            torch.mul(features[:, :factor_count], factors, out=out[:, :factor_count])
        sums = cotangents.sums.to(out.dtype)[:, None, None]
        torch.mul(features[:, factor_count:], sums, out=out[:, factor_count:])

    def pull_back(self, cotangents: Cotangents) -> Tensor:
        """Return the inputs' cotangent, (members, inputs, outputs, rows)."""
        factor_count, coefficients = self._layer.factor_count, self._coefficients
        added = torch.bmm(coefficients[:, factor_count:].flatten(1, 2), cotangents.sums.flatten(2))
        feature_cotangent = added.unflatten(1, coefficients[:, factor_count:].shape[1:3])
        if cotangents.factors is not None:
            multiplied = coefficients[:, :factor_count] @ cotangents.factors.flatten(3)
            feature_cotangent = torch.cat([multiplied, feature_cotangent], dim=1)
        feature_cotangent = feature_cotangent.unflatten(3, cotangents.sums.shape[2:])
        if self._layer.kernels:
            return self._layer.kernels.pull_back(self._x, self._grids, feature_cotangent)
        return feature_cotangent[:, :-1, 0]

    def _compute_sums(self) -> Tensor:
        factor_count = self._layer.factor_count
        coefficients = self._coefficients
        features = self._features
        added = (
            coefficients[:, factor_count:].flatten(1, 2).mT,
            features[:, factor_count:].flatten(1, 2),
        )
        if not factor_count:
            return torch.bmm(*added)
        edges = coefficients[:, :factor_count].mT @ features[:, :factor_count]
        product, self._factor_derivatives = self._layer.multiply_factors(edges.contiguous())
        return product.baddbmm_(*added) if factor_count < coefficients.shape[1] else product

    def _combine_sums(self) -> Tensor:
        layer, sums = self._layer.layer, self._sums
        if isinstance(layer, DenseLayer):
            return ACTIVATIONS[layer.activation][0](sums)
        if isinstance(layer, MultLayer) and layer.sum_count > layer.width:
            groups = sums[:, layer.additive_count :].unflatten(1, (-1, layer.order))
            product, self._group_derivatives = self._layer.multiply_factors(groups.transpose(1, 2))
            return torch.cat([sums[:, : layer.additive_count], product], dim=1)
        return sums
