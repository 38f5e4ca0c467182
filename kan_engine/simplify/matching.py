"""Ranking of library functions f by their least-squares fit c f(a x + b) + d to a curve."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.networks.edited_network import call_library_function
from kan_engine.spec.expression import LIBRARY, Expression

POINT_COUNT = 65
MAX_ARGUMENT = 40.0
"""The maximum absolute value of a x + b."""
REFINEMENT_STEPS = 20
FINITE_DIFFERENCE_STEP = 1e-7
ERROR_FLOOR = 3e-3
"""The typical relative error of a learned curve. Closer matches are ranked by complexity."""
MAX_CANCELLATION = 1e4
"""Reject a match whose terms exceed the curve by this factor, as it imitates a simpler function."""


class Match(NamedTuple):
    function: str
    constants: tuple[float, float, float, float]
    """a, b, c and d."""
    r2: float
    cost: float
    """Log error plus complexity. Lower is better."""


def build_edge_expression(
    function: str, constants: Sequence[Expression], x: Expression
) -> Expression:
    a, b, c, d = constants
    return c * (x if function == "linear" else LIBRARY[function](a * x + b)) + d


def sample_points(quantiles: Tensor) -> Tensor:
    """Return (POINT_COUNT, nodes) points that blend each node's quantiles with a uniform grid."""
    quantile_points = torch.nn.functional.interpolate(
        quantiles.T[None], size=POINT_COUNT, mode="linear", align_corners=True
    )[0].T
    uniform_points = torch.linspace(0, 1, POINT_COUNT).to(quantiles)[:, None]
    return quantile_points.lerp(quantiles[0].lerp(quantiles[-1], uniform_points), 0.1)


@torch.no_grad()
def match_functions(
    x: Tensor, y: Tensor, functions: Sequence[str] | None = None
) -> list[list[Match]]:
    """Return each curve's matches, best first. `x` and `y` have shape (curves, points).

    A function that is undefined or has a pole anywhere on the curve's range is left out.
    """
    x, y = x.double().cpu(), y.double().cpu()
    low, high = x.aminmax(dim=1, keepdim=True)
    is_nonconstant = (high - low > 1e-9 * high.abs()) & (y.std(dim=1, keepdim=True) > 1e-12)
    x_range = torch.where(is_nonconstant, high - low, 1.0)
    positions = (x - low) / x_range
    names = list(dict.fromkeys(functions or LIBRARY))
    endpoints = _search_arguments(names, positions, y)
    if "linear" in names:
        endpoints[names.index("linear")] = torch.cat([low, low + x_range], dim=1)
    values = _evaluate_functions(names, endpoints, positions)
    c, residuals = _fit_scale(values, y)
    a = (endpoints[..., 1:] - endpoints[..., :1]) / x_range
    d = (y - c * values).mean(dim=-1, keepdim=True)
    constants = torch.cat([a, endpoints[..., :1] - a * low, c, d], dim=-1)
    errors = residuals.norm(dim=-1) / _subtract_mean(y).norm(dim=-1)
    has_cancellation = (c * values).mean(dim=-1).abs() > MAX_CANCELLATION * y.std(dim=-1)
    has_cancellation &= torch.tensor([name != "linear" for name in names])[:, None]
    valid_mask = is_nonconstant[:, 0] & constants.isfinite().all(dim=-1) & ~has_cancellation
    matches: list[list[Match]] = [[] for _ in x]
    for function_index, curve_index in valid_mask.nonzero().tolist():
        name, error = names[function_index], float(errors[function_index, curve_index])
        cost = math.log(error + ERROR_FLOOR) + get_complexity(name)
        match = Match(
            name, tuple(constants[function_index, curve_index].tolist()), 1 - error**2, cost
        )
        matches[curve_index].append(match)
    return [sorted(curve_matches, key=lambda match: match.cost) for curve_matches in matches]


@cache
def get_complexity(name: str) -> float:
    """Return the function's penalty on the log error, which grows with its index in `LIBRARY`.

    Only the linear function has no penalty, because all others have two more free constants.
    """
    if name == "linear":
        return 0.0
    return 1.0 + 0.7 * list(LIBRARY).index(name) / len(LIBRARY)


def _search_arguments(names: Sequence[str], positions: Tensor, y: Tensor) -> Tensor:
    """Return the optimal a x + b at both ends of each curve, (functions, curves, 2), or NaN.

    A grid search initialises Levenberg-Marquardt, with c and d eliminated by variable projection.
    """
    # The cached grid curves use uniform points, so interpolate the edge to the same points.
    uniform_points = torch.linspace(0, 1, POINT_COUNT, dtype=y.dtype).repeat(len(y), 1)
    curves = torch.nn.functional.normalize(
        _subtract_mean(_interpolate_linear(uniform_points, positions, y))
    ).float()
    endpoints = torch.stack(
        [
            grid[(curves @ table.T).abs().argmax(dim=1)]
            for grid, table in map(_tabulate_function, names)
        ]
    )
    poles = torch.stack([_find_poles(name) for name in names])[:, None]
    perturbations = FINITE_DIFFERENCE_STEP * torch.tensor([[0, 0], [1, 0], [0, 1]], dtype=y.dtype)

    def linearize_residuals(endpoints: Tensor) -> Tensor:
        """Return the residuals and both endpoint derivatives, (functions, curves, 3, points)."""
        values = _evaluate_functions(
            names, endpoints[:, :, None] + perturbations, positions[:, None]
        )
        residuals = _fit_scale(values, y[:, None])[1]
        residuals[:, :, 1:] = (residuals[:, :, 1:] - residuals[:, :, :1]) / FINITE_DIFFERENCE_STEP
        return residuals.where(_is_valid_range(endpoints, poles)[..., None, None], math.nan)

    linearization = linearize_residuals(endpoints)
    damping = torch.full_like(endpoints[..., :1], 1e-3)
    for _ in range(REFINEMENT_STEPS):
        products = linearization[:, :, 1:] @ linearization.mT
        gradient, normal_matrix = products[..., 0], products[..., 1:].clone()
        diagonal = normal_matrix.diagonal(dim1=2, dim2=3)
        diagonal += damping * diagonal.sum(dim=2, keepdim=True)
        trial_endpoints = (
            endpoints - torch.linalg.solve_ex(normal_matrix, gradient[..., None])[0][..., 0]
        )
        trial_linearization = linearize_residuals(trial_endpoints)
        improved_mask = (
            trial_linearization[:, :, :1].norm(dim=-1) < linearization[:, :, :1].norm(dim=-1)
        ) & (trial_linearization.sum(dim=(2, 3)).isfinite()[..., None])
        endpoints, linearization = (
            trial_endpoints.where(improved_mask, endpoints),
            trial_linearization.where(improved_mask[..., None], linearization),
        )
        damping = (damping * torch.where(improved_mask, 0.1, 10.0)).clamp(min=1e-10)
    return endpoints.where(linearization[:, :, 0].isfinite().all(dim=-1, keepdim=True), math.nan)


def _evaluate_functions(names: Sequence[str], endpoints: Tensor, positions: Tensor) -> Tensor:
    arguments = endpoints[..., :1].lerp(endpoints[..., 1:], positions)
    return torch.stack(
        [
            call_library_function(name, argument)
            for name, argument in zip(names, arguments, strict=True)
        ]
    )


@cache
def _tabulate_function(name: str) -> tuple[Tensor, Tensor]:
    """Return a grid of endpoint pairs, and the function's normalised curve between each pair."""
    # The grid is dense near the domain boundaries 0 and 1, and spans several periods.
    offsets = torch.tensor([1e-6, 1e-3, 0.005, 0.02, 0.07, 0.25], dtype=torch.float64)
    steps = torch.cat(
        [offsets, 1 - offsets, 1 + offsets, torch.arange(0.5, 4, 0.35), torch.arange(4.0, 18)]
    )
    steps = torch.cat([-steps, steps]).double()
    endpoints = torch.cartesian_prod(steps, steps)
    uniform_points = torch.linspace(0, 1, POINT_COUNT, dtype=torch.float64)
    curves = _subtract_mean(
        call_library_function(name, endpoints[:, :1].lerp(endpoints[:, 1:], uniform_points))
    )
    norms = curves.norm(dim=1, keepdim=True)
    valid_mask = (
        _is_valid_range(endpoints, _find_poles(name)) & (norms[:, 0] > 1e-3) & (norms[:, 0] < 1e9)
    )
    # Break ties from periodicity or symmetry in favour of small, increasing arguments.
    tie_break_penalty = 1e-5 * (
        endpoints.abs().sum(dim=1, keepdim=True) + (endpoints[:, :1] > endpoints[:, 1:])
    )
    return endpoints[valid_mask], (curves / norms * (1 - tie_break_penalty))[valid_mask].float()


def _is_valid_range(endpoints: Tensor, poles: Tensor) -> Tensor:
    low, high = endpoints.aminmax(dim=-1, keepdim=True)
    return ~((low <= poles) & (poles <= high)).any(dim=-1) & (endpoints.abs() <= MAX_ARGUMENT).all(
        dim=-1
    )


@cache
def _find_poles(name: str) -> Tensor:
    """Return the function's poles, padded with NaN. All library poles are multiples of pi / 2."""
    candidates = torch.arange(-MAX_ARGUMENT, MAX_ARGUMENT + 1, dtype=torch.float64) * (math.pi / 2)
    is_pole = call_library_function(name, candidates + 1e-9).abs() > 1e3 * (
        1 + call_library_function(name, candidates + 0.01).abs()
    )
    return candidates.where(is_pole, math.nan)


def _fit_scale(values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least-squares c in y = c * values + d, and the residuals."""
    values, y = _subtract_mean(values), _subtract_mean(y)
    c = (values * y).sum(dim=-1, keepdim=True) / values.square().sum(dim=-1, keepdim=True)
    return c, y - c * values


def _subtract_mean(values: Tensor) -> Tensor:
    return values - values.mean(dim=-1, keepdim=True)


def _interpolate_linear(query_points: Tensor, x: Tensor, y: Tensor) -> Tensor:
    right = torch.searchsorted(x.contiguous(), query_points).clamp(1, x.shape[1] - 1)
    x0, x1, y0, y1 = (part.gather(1, right - shift) for part in (x, y) for shift in (1, 0))
    return y0.lerp(y1, ((query_points - x0) / (x1 - x0)).nan_to_num(0, 0, 0))
