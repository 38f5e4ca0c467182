"""The L1 and entropy penalty, which drives a network towards a few strong edges."""

import math

import torch
from torch import Tensor

from kan_engine.networks.edited_network import LEARNED, REMOVED, as_edited
from kan_engine.networks.network import Network
from kan_engine.optim.objective import Penalty

MAX_ROWS = 256
SMOOTHING = 1e-4
"""|v| is replaced by sqrt(v^2 + SMOOTHING^2), which is twice differentiable at zero."""
MAX_DENSE_HESSIAN_WEIGHTS = 3000
"""With more weights, only the diagonal of the Hessian is computed."""


class SparsityPenalty(Penalty):
    """l1 * sum |Phi| + entropy * sum S, summed over the layers.

    An edge's magnitude |phi| is its mean absolute contribution to its node: its centred output
    times its cofactors. A constant edge therefore has no penalty, as pruning can fold it into an
    offset, and the penalty is invariant to moving scale between the factors of a product.
    """

    def __init__(self, network: Network, x: Tensor, l1: float, entropy: float) -> None:
        self.layers = [as_edited(layer) for layer in network.layers]
        self.weight_counts = network.weight_counts
        self.x = x[:: math.ceil(len(x) / MAX_ROWS)]
        self.l1, self.entropy = l1, entropy

    def compute_loss(self, weights: Tensor) -> Tensor:
        layer_penalties = [
            self._compute_layer_penalty(magnitudes.mean(dim=0))
            for _, _, magnitudes in self._measure_edges(weights)
        ]
        return torch.stack(layer_penalties).sum()

    @torch.enable_grad()
    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        weights = weights.detach().requires_grad_()
        return torch.autograd.grad(self.compute_loss(weights), weights)[0] / 2

    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        """Return half the Hessian of the quadratic majoriser of |v| (IRLS), one block per edge."""
        is_dense = len(weights) <= MAX_DENSE_HESSIAN_WEIGHTS
        hessian = weights.new_zeros((len(weights),) * (2 if is_dense else 1))
        diagonal = hessian.diagonal() if is_dense else hessian
        weight_indices = self._split_weights(torch.arange(len(weights)).to(weights))
        layer_data = zip(self.layers, weight_indices, self._measure_edges(weights), strict=True)
        for layer, layer_indices, (x, edge_derivatives, magnitudes) in layer_data:
            penalty_gradient = self._compute_penalty_gradient(magnitudes.mean(dim=0))
            parameter_indices = layer.unpack_weights(layer_indices)
            curvature = (
                penalty_gradient
                * edge_derivatives**2
                / magnitudes.clamp(min=SMOOTHING)
                / (2 * len(x))
            )
            linear_mask = torch.from_numpy(layer.edge_types == "linear")
            slope_curvature = torch.einsum("rjs,rj->js", curvature, (x - x.mean(dim=0)) ** 2)
            diagonal[parameter_indices.constants[:, 2][linear_mask].long()] = slope_curvature[
                linear_mask
            ]
            features = layer.base_layer.features(x)
            features = features - features.mean(dim=0)
            learned_mask = torch.from_numpy(layer.edge_types == LEARNED)
            index = parameter_indices.coefficients.transpose(1, 2)[learned_mask].long()
            if is_dense:
                weighted = curvature[..., None] * features[:, :, None]
                blocks = torch.einsum("rjsf,rjg->jsfg", weighted, features)
                hessian[index[:, :, None], index[:, None, :]] = blocks[learned_mask]
            else:
                hessian[index] = torch.einsum("rjs,rjf->jsf", curvature, features**2)[learned_mask]
        return hessian

    def _measure_edges(self, weights: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each layer's inputs, and its edges' derivatives and magnitudes per row."""
        x, measurements = self.x, []
        for layer, layer_weights in zip(self.layers, self._split_weights(weights), strict=True):
            terms = layer.compute_terms(x, layer_weights)
            edge_derivatives = layer.base_layer.compute_edge_derivatives(terms)[:, :-1]
            contributions = (terms - terms.mean(dim=0))[:, :-1] * edge_derivatives
            active_mask = torch.from_numpy(layer.edge_types != REMOVED).to(x)
            measurements.append(
                (x, edge_derivatives, (contributions**2 + SMOOTHING**2).sqrt() * active_mask)
            )
            x = layer.base_layer.combine_edges(terms)
        return measurements

    def _split_weights(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Split `weights` by layer. Trailing weights, such as ODE constants, are not penalised."""
        return weights[: sum(self.weight_counts)].split(self.weight_counts)

    def _compute_layer_penalty(self, magnitudes: Tensor) -> Tensor:
        magnitudes = magnitudes[magnitudes > 0]
        fractions = magnitudes / magnitudes.sum()
        return self.l1 * magnitudes.sum() - self.entropy * (fractions * fractions.log()).sum()

    @torch.enable_grad()
    def _compute_penalty_gradient(self, magnitudes: Tensor) -> Tensor:
        """Return the penalty's gradient with respect to `magnitudes`, clamped at zero."""
        magnitudes = magnitudes.detach().requires_grad_()
        return torch.autograd.grad(self._compute_layer_penalty(magnitudes), magnitudes)[0].clamp(
            min=0
        )
