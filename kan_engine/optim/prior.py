"""A Gaussian prior on each edge's mean, slope and curvature, with precisions fitted to the data.

In the first layer each input has its own precisions (automatic relevance determination), so an
irrelevant input is suppressed and a linear one stays linear.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.features import make_linspace_rows
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.optim.objective import Penalty
from kan_engine.optim.quadratic import factor_cholesky, invert_cholesky

FIRST_LAYER_PRECISIONS = (1.0, 3.0, 0.3)
"""Of the mean, slope and curvature. The evidence update changes the last two."""
LATER_LAYER_PRECISIONS = (1.0, 1.0, 2.0)
"""These stay fixed. A layer can shrink while the next grows, so if both were learned they would
drift together, until the first had suppressed every input."""
HYPERPRIOR_COUNT = 0.5
"""The effective parameter count with which the layer's mean precision enters each input's."""
MAX_PRECISION_RATIO = 10.0


class LayerPrior(NamedTuple):
    """One layer's part. Its weights are (inputs, features, sums)."""

    quadratic_forms: Tensor
    """(inputs, terms, features, features): the quadratic form of each term of an edge's cost."""
    precisions: Tensor
    """(inputs, terms)"""
    sum_count: int

    @property
    def precision_matrices(self) -> Tensor:
        return torch.einsum("it,itfg->ifg", self.precisions, self.quadratic_forms)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.quadratic_forms.shape[0], self.quadratic_forms.shape[2], self.sum_count


class EdgePrior(Penalty):
    is_quadratic_form = True
    capturable = True

    def __init__(self, layer_priors: Sequence[LayerPrior], noise_variance: float) -> None:
        self.layer_priors = tuple(layer_priors)
        self.noise_variance = noise_variance
        self._layer_matrices = [noise_variance * block.precision_matrices for block in layer_priors]
        self._weight_counts = [torch.Size(block.shape).numel() for block in layer_priors]

    @classmethod
    def from_network(cls, network: Network, noise_variance: float) -> Self:
        """Return the initial prior. `noise_variance` is divided by the number of residuals."""
        first, *later = network.layers
        blocks = [
            _build_layer_prior(layer, network.weights, LATER_LAYER_PRECISIONS) for layer in later
        ]
        return cls(
            [_build_layer_prior(first, network.weights, FIRST_LAYER_PRECISIONS), *blocks],
            noise_variance,
        )

    def compute_loss(self, weights: Tensor) -> Tensor:
        return weights @ self.compute_half_gradient(weights)

    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        pairs = zip(self._layer_matrices, self._split_weights(weights), strict=True)
        return torch.cat(
            [(matrices @ layer_weights).flatten() for matrices, layer_weights in pairs]
        )

    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        return self._precision_matrix

    def with_noise_variance(self, noise_variance: float) -> Self:
        return type(self)(self.layer_priors, noise_variance)

    def update_precisions(self, weights: Tensor, hessian: Tensor) -> tuple[Self, float]:
        """Return the prior after MacKay's evidence update, and the effective parameter count."""
        matrix = self._precision_matrix.double()
        factor = factor_cholesky(hessian.double() + matrix)
        if factor is None:
            return self, len(weights)
        posterior = invert_cholesky(factor)
        first, size = self.layer_priors[0], self._weight_counts[0]
        part = posterior[:size, :size].reshape(*first.shape, *first.shape)
        prior_covariances = first.sum_count * torch.linalg.inv(first.precision_matrices.double())
        covariance_reductions = (
            prior_covariances - self.noise_variance * torch.einsum("ifsigs->ifg", part)
        ).to(weights)
        layer_weights = self._split_weights(weights)[0]
        effective_counts = (
            first.precisions * _compute_traces(covariance_reductions, first.quadratic_forms)
        ).clamp(min=0)
        squared_norms = _compute_traces(
            layer_weights @ layer_weights.mT, first.quadratic_forms
        ).clamp(min=1e-12)
        mean_precisions = (effective_counts.sum(dim=0) + 1e-3) / squared_norms.sum(dim=0)
        target_precisions = (effective_counts + HYPERPRIOR_COUNT) / (
            squared_norms + HYPERPRIOR_COUNT / mean_precisions
        )
        precisions = target_precisions.clamp(
            first.precisions / MAX_PRECISION_RATIO, first.precisions * MAX_PRECISION_RATIO
        )
        precisions[:, 0] = first.precisions[:, 0]
        blocks = [first._replace(precisions=precisions.clamp(1e-4, 1e8)), *self.layer_priors[1:]]
        return type(self)(blocks, self.noise_variance), len(weights) - float(
            (posterior * matrix).sum()
        )

    def _split_weights(self, weights: Tensor) -> list[Tensor]:
        parts = weights.split(self._weight_counts)
        return [
            part.view(block.shape) for part, block in zip(parts, self.layer_priors, strict=True)
        ]

    @cached_property
    def _precision_matrix(self) -> Tensor:
        """Block diagonal: each edge has its input's matrix, and no two edges are coupled."""
        matrix, start = (
            self._layer_matrices[0].new_zeros(sum(self._weight_counts), sum(self._weight_counts)),
            0,
        )
        for block, matrices, size in zip(
            self.layer_priors, self._layer_matrices, self._weight_counts, strict=True
        ):
            part = matrix[start : start + size, start : start + size].view(block.shape * 2)
            edges = part.diagonal(dim1=0, dim2=3).diagonal(dim1=1, dim2=3)
            edges.copy_(matrices.permute(1, 2, 0)[..., None])
            start += size
        return matrix


def _compute_traces(matrices: Tensor, forms: Tensor) -> Tensor:
    return (matrices[:, None] * forms).sum(dim=(2, 3))


def _build_layer_prior(layer: Layer, template: Tensor, precisions: Sequence[float]) -> LayerPrior:
    if isinstance(layer := layer.edge_layer, KanLayer):
        forms, sum_count = _compute_quadratic_forms(layer), layer.sum_count
    else:
        # A dense layer's biases are means, and its other weights are slopes.
        forms, sum_count = template.new_zeros(layer.input_count + 1, 3, 1, 1), layer.width
        forms[-1, 0], forms[:-1, 1] = 1.0 / len(forms), 1.0
    # The more edges a node sums, the smaller each should be.
    return LayerPrior(
        forms, len(forms) * template.new_tensor(precisions).repeat(len(forms), 1), sum_count
    )


def _compute_quadratic_forms(layer: KanLayer) -> Tensor:
    """Return the forms of an edge's squared mean, squared slope and mean squared curvature."""
    features, point_count = layer.features, 4 * layer.features.size
    radius = features.radius * (1.0 if features.normalizer == "none" else 1.5)
    curves = features(
        make_linspace_rows(features.center - radius, features.center + radius, point_count)
    )
    positions = torch.linspace(-1, 1, point_count).to(curves)[:, None, None]
    level, slope = curves.mean(dim=0), 3 * (curves * positions).mean(dim=0)
    second_differences = curves.diff(n=2, dim=0).transpose(0, 1) * (point_count / 4) ** 2
    forms = [level[:, :, None] * level[:, None], slope[:, :, None] * slope[:, None]]
    # Features that nearly cancel would otherwise be free to grow without bound.
    ridge = 1e-3 * torch.eye(features.size).to(curves)
    return torch.stack(
        [*forms, second_differences.mT @ second_differences / point_count + ridge], dim=1
    )
