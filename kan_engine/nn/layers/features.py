"""The fixed functions of each input in which a KAN layer's edges are linear."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from kan_engine.nn.bases.registry import make_basis
from kan_engine.spec.network import NetworkSpec

type ElementwiseFunction = Callable[[Tensor], Tensor]

NORMALIZERS: dict[str, tuple[ElementwiseFunction, ElementwiseFunction]] = {
    "none": (lambda u: u, torch.ones_like),
    "tanh": (torch.tanh, lambda z: 1 - z * z),
    "softsign": (nn.functional.softsign, lambda z: (1 - z.abs()) ** 2),
}
"""(function, derivative) by name. The derivative takes the function's value as its argument."""


def compute_silu_derivative(x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return sigmoid * (1 + x * (1 - sigmoid))


class Features(nn.Module):
    """Maps (rows, inputs) to (rows, inputs, size): the basis, then SiLU of the raw input.

    The basis is evaluated at `normalizer((x - center) / radius)`. `center` and `radius` are 0 and 1
    unless the normaliser is "none", in which case they map each input's range to [-1, 1].
    """

    center: Tensor
    radius: Tensor

    def __init__(self, spec: NetworkSpec, input_count: int) -> None:
        super().__init__()
        self.basis = make_basis(spec)
        self.normalizer = spec.normalizer or "none"
        self.size = self.basis.size + 1
        self.register_buffer("center", torch.zeros(input_count, dtype=torch.float64))
        self.register_buffer("radius", torch.ones(input_count, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(
            [self.basis(self.normalize_inputs(x)), nn.functional.silu(x)[..., None]], dim=-1
        )

    def compute_derivatives(self, x: Tensor) -> Tensor:
        z = self.normalize_inputs(x)
        normalizer_derivative = NORMALIZERS[self.normalizer][1](z) / self.radius
        return torch.cat(
            [
                self.basis.compute_derivatives(z) * normalizer_derivative[..., None],
                compute_silu_derivative(x)[..., None],
            ],
            -1,
        )

    def normalize_inputs(self, x: Tensor) -> Tensor:
        return NORMALIZERS[self.normalizer][0]((x - self.center) / self.radius)

    def fit_grid(self, x: Tensor, min_radius: float = 0.0) -> None:
        """Set `center` and `radius` to the range of `x`, if the normaliser is "none"."""
        if self.normalizer != "none":
            return
        low, high = x.aminmax(dim=0)
        radius = ((high - low) / 2).clamp(min=min_radius)
        self.center = (low + high) / 2
        # A constant input has zero range, so use a unit radius.
        self.radius = torch.where(radius > 1e-6 * (1 + self.center.abs()), radius, 1.0)

    def fit_edge_weights(self, x: Tensor, curves: Tensor, ridge: float = 1e-14) -> Tensor:
        """Return ridge-regression weights (inputs, size, k) for `curves` (rows, inputs, k)."""
        design = self.forward(x).double().transpose(0, 1)
        gram = design.mT @ design
        diagonal = gram.diagonal(dim1=1, dim2=2)
        diagonal += ridge * diagonal.sum(dim=1, keepdim=True)
        return torch.linalg.solve(gram, design.mT @ curves.double().transpose(0, 1)).to(x.dtype)


def make_linspace_rows(low: Tensor, high: Tensor, point_count: int) -> Tensor:
    """Return (point_count, inputs) evenly spaced rows from `low` to `high`."""
    steps = torch.linspace(0, 1, point_count, dtype=low.dtype, device=low.device)
    return low + steps[:, None] * (high - low)


def append_linspace_rows(x: Tensor, point_count: int = 256) -> Tensor:
    """Append evenly spaced rows to `x`, which constrain a fit where `x` has gaps."""
    return torch.cat([x, make_linspace_rows(*x.aminmax(dim=0), point_count)])
