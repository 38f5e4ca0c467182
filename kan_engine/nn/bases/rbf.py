"""Gaussian radial basis functions on evenly spaced centres."""

import torch
from torch import Tensor

from kan_engine.expressions.graph import Value
from kan_engine.nn.bases.base import Basis
from kan_engine.spec.network import NetworkSpec

MIN_EXPONENT = -40.0
"""The exponent is clamped here (4e-18 of the peak), since subnormal products are slow."""


class Rbf(Basis):
    """exp(-(z - c)^2 / (2 h^2)), where h is `spread` times the spacing of the centres c."""

    centers: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.gamma = 0.5 / (spec.spread * 2 / (spec.grid - 1)) ** 2
        centers = torch.linspace(-1, 1, spec.grid, dtype=torch.float64)
        self.register_buffer("centers", centers, persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        distance = z[..., None] - self.centers
        return (-self.gamma * distance * distance).clamp(min=MIN_EXPONENT).exp()

    def compute_derivatives(self, z: Tensor) -> Tensor:
        return -2 * self.gamma * (z[..., None] - self.centers) * self.forward(z)

    def export(self, z: Value) -> Value:
        distance = z - self.centers
        exponent = z.graph.apply("maximum", distance * distance * -self.gamma, MIN_EXPONENT)
        return z.graph.apply("exp", exponent)
