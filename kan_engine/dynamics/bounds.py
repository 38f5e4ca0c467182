"""Bounds on the constants of known terms, for optimizers that have no constraints."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kan_engine.networks.vector_field import VectorField
from kan_engine.optim.objective import Penalty
from kan_engine.spec.bounds import Interval, get_limits

PENALTY_STRENGTH = 1e3
"""The constants are scaled so that the loss has a curvature of about 1 in each."""


class BoundPenalty(Penalty):
    """A quadratic exterior penalty on a field's weights. `clip_weights` removes what it leaves."""

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        self._lower, self._upper = lower, upper

    @classmethod
    def from_field(cls, field: VectorField, bounds: Mapping[str, Interval]) -> Self | None:
        """Return None if `bounds` names no constant of `field`."""
        known = field.known_rates if bounds else None
        if known is None or bounds.keys().isdisjoint(known.constant_names):
            return None
        limits = np.tile([-np.inf, np.inf], (len(field.weights), 1))
        limits[field.network_weight_count :] = [
            np.divide(get_limits(bounds, name), scale)
            for name, scale in zip(known.constant_names, known.constant_scales, strict=True)
        ]
        return cls(*torch.from_numpy(limits).to(field.weights).unbind(dim=1))

    def clip_weights(self, weights: Tensor) -> Tensor:
        return weights.clamp(self._lower, self._upper)

    def compute_loss(self, weights: Tensor) -> Tensor:
        return PENALTY_STRENGTH * (weights - self.clip_weights(weights)).square().sum()

    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        return PENALTY_STRENGTH * (weights - self.clip_weights(weights))

    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        is_active = (weights < self._lower) | (weights > self._upper) | (self._lower == self._upper)
        return PENALTY_STRENGTH * is_active.to(weights)
