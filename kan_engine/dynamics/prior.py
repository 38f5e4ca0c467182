"""The prior of a vector field: Gaussian on the edges, and flat on the known terms' constants."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor
from torch.nn.functional import pad

from kan_engine.arrays import Array, as_array
from kan_engine.networks.network import Network
from kan_engine.networks.vector_field import VectorField
from kan_engine.optim import prior
from kan_engine.optim.objective import Ridge
from kan_engine.stats.covariance import invert_information

MAX_EVIDENCE_WEIGHTS = 1500
"""A larger network gets a plain ridge, since evidence takes full matrices."""
RIDGE_STRENGTH = 1.0
PRECISION_FACTORS = (0.1, 0.1, 1.2)
"""Multiplies the precisions of level, slope and curvature, since rates vary more than targets."""

SmoothnessFactors = tuple[float, float]
"""Multiplies the precision of second differences, in the first layer and in later ones."""


@dataclass(frozen=True)
class FieldPrior:
    network_weight_count: int
    """How many weights are the network's."""
    edge_prior: prior.EdgePrior | None = None
    """None selects a weak ridge penalty with a fixed strength."""
    mean: Tensor | None = None
    """The prior mean. None is zero."""

    @classmethod
    def from_field(cls, field: VectorField, smoothness: SmoothnessFactors = (1.0, 1.0)) -> Self:
        network = field.network
        if type(network) is not Network or field.network_weight_count > MAX_EVIDENCE_WEIGHTS:
            return cls(field.network_weight_count)
        blocks = []
        for layer_index, block in enumerate(
            prior.EdgePrior.from_network(network, noise_variance=1.0).layer_priors
        ):
            factors = block.precisions.new_tensor(PRECISION_FACTORS)
            factors[-1] *= smoothness[min(layer_index, 1)]
            blocks.append(block._replace(precisions=block.precisions * factors))
        return cls(field.network_weight_count, prior.EdgePrior(blocks, noise_variance=1.0))

    def build_penalty(self, variance: float, prototype: Tensor) -> Ridge:
        """For a loss that is `variance` times twice the negative log likelihood."""
        constant_count = len(prototype) - self.network_weight_count
        if self.edge_prior is None:
            ridge = prototype.new_tensor(RIDGE_STRENGTH * variance)
            return Ridge(
                pad(ridge.expand(self.network_weight_count), (0, constant_count))
                if constant_count
                else ridge
            )
        strength = pad(
            variance * self.edge_prior.compute_half_hessian(prototype),
            (0, constant_count, 0, constant_count),
        )
        return Ridge(strength) if self.mean is None else _CenteredRidge(strength, self.mean)

    def update_precisions(self, weights: Tensor, information: Tensor) -> tuple[Self, float] | None:
        """Take one evidence maximization step. Also return the effective parameter count."""
        count = self.network_weight_count
        if self.edge_prior is None:
            return self, len(weights) - count
        deviations = weights if self.mean is None else weights - self.mean
        edge_prior, effective_parameter_count = self.edge_prior.update_precisions(
            deviations[:count], information[:count, :count]
        )
        if edge_prior is self.edge_prior:  # Rounding has left the curvature indefinite.
            return None
        return replace(self, edge_prior=edge_prior), effective_parameter_count + len(
            weights
        ) - count

    def compute_covariance(self, information: Tensor) -> Array | None:
        """Return the weights' posterior covariance, or None if rounding made it indefinite."""
        if self.edge_prior:
            information = information + self.build_penalty(1.0, information[0]).strength
        covariance = invert_information(as_array(information))
        return covariance if (covariance.diagonal() > 0).all() else None


class _CenteredRidge(Ridge):
    def __init__(self, strength: Tensor, center: Tensor) -> None:
        super().__init__(strength)
        self.center = center

    def compute_loss(self, weights: Tensor) -> Tensor:
        return (weights - self.center) @ self.compute_half_gradient(weights)

    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        return super().compute_half_gradient(weights - self.center)
