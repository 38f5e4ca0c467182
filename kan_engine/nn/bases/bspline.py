"""B-splines on evenly spaced knots."""

from math import comb, factorial

import torch
from torch import Tensor

from kan_engine.expressions.graph import Value
from kan_engine.nn.bases.base import Basis
from kan_engine.spec.network import NetworkSpec


class BSpline(Basis):
    """`grid + degree` splines, `degree + 1` of them nonzero at a point. Extrapolation is linear."""

    piece_coefficients: Tensor

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__(spec)
        self.grid = spec.grid
        self.degree = spec.degree
        self.register_buffer(
            "piece_coefficients", _compute_piece_coefficients(spec.degree), persistent=False
        )

    def forward(self, z: Tensor) -> Tensor:
        interval, values, derivatives = self._evaluate_nonzero(z)
        return self._scatter_nonzero(
            interval, values + derivatives * (z - z.clamp(-1, 1))[..., None]
        )

    def compute_derivatives(self, z: Tensor) -> Tensor:
        interval, _, derivatives = self._evaluate_nonzero(z)
        return self._scatter_nonzero(interval, derivatives)

    def export(self, z: Value) -> Value:
        graph, clamped = z.graph, z.graph.clip(z, -1, 1)
        position = (clamped + 1) * (self.grid / 2)
        interval = graph.apply("minimum", graph.apply("floor", position), self.grid - 1)
        offset, overshoot = position - interval, (z - clamped) * (self.grid / 2)
        values, derivatives = graph.to_value(self.piece_coefficients[-1]), graph.to_value(0)
        for coefficients in self.piece_coefficients.flip(0)[1:]:
            values, derivatives = values * offset + coefficients, derivatives * offset + values
        nonzero_values, result = values + derivatives * overshoot, graph.to_value(0)
        for k in range(self.degree + 1):
            mask = graph.apply("==", interval, torch.arange(self.size) - k)
            result = graph.apply("where", mask, graph.take(nonzero_values, [k], axis=2), result)
        return result

    def _evaluate_nonzero(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Clamp `z` to [-1, 1]; return its interval and the nonzero values and derivatives."""
        position = (z.clamp(-1, 1) + 1) * (self.grid / 2)
        interval = position.detach().nan_to_num().floor().clamp(max=self.grid - 1)
        offset = (position - interval)[..., None]
        values = self.piece_coefficients[-1].expand(*z.shape, -1)
        derivatives = torch.zeros_like(values)
        for coefficients in self.piece_coefficients.flip(0)[1:]:
            derivatives = derivatives * offset + values
            values = values * offset + coefficients
        return interval.long(), values, derivatives * (self.grid / 2)

    def _scatter_nonzero(self, interval: Tensor, nonzero_values: Tensor) -> Tensor:
        index = interval[..., None] + torch.arange(self.degree + 1, device=interval.device)
        return nonzero_values.new_zeros(*interval.shape, self.size).scatter(
            -1, index, nonzero_values
        )


def _compute_piece_coefficients(degree: int) -> Tensor:
    """Return a matrix whose [p, k] is the coefficient of t^p in an interval's k-th spline."""

    def compute_coefficient(power: int, spline: int) -> float:
        # The cardinal B-spline as a sum of truncated powers, expanded about the interval's start.
        start = degree - spline
        terms = (
            (-1) ** knot * comb(degree + 1, knot) * (start - knot) ** (degree - power)
            for knot in range(start + 1)
        )
        return comb(degree, power) * sum(terms) / factorial(degree)

    indices = range(degree + 1)
    return torch.tensor(
        [[compute_coefficient(p, k) for k in indices] for p in indices], dtype=torch.float64
    )
