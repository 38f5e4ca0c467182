"""Draw collocation points by their residual, and weight each residual by the size of its terms."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.tasks.pde.blocks import AffineBlock, Block
from kan_engine.tasks.pde.config import CollocationConfig
from kan_engine.tasks.pde.objective import WeightedBlock
from kan_engine.tasks.pde.problem import Region, Window
from kan_engine.tasks.pde.solution import Solution


class Collocation(NamedTuple):
    blocks: list[WeightedBlock]
    residuals: list[Tensor]
    """For each region, the RMS of each term's relative residual on fresh uniform points."""

    @property
    def residual(self) -> float:
        """The root of the sum of their squares."""
        return float(torch.cat(self.residuals).norm())


def draw_collocation(
    window: Window,
    solution: Solution,
    point_count: int,
    generator: torch.Generator,
    config: CollocationConfig,
) -> Collocation:
    """Draw `point_count` interior points, and a matching number in each other region.

    The mean squared residual of every equation and condition gets the same weight.
    """
    blocks, residuals = [], []
    for region in window.regions:
        count = _count_points(window, region, point_count)
        (block, weights), rms = _draw_region(window, region, solution, count, generator, config)
        blocks.append(WeightedBlock(block, weights * math.sqrt(point_count / count)))
        residuals.append(rms)
    return Collocation(_merge_affine_blocks(blocks), residuals)


def draw_points(
    scaling: PdeScaling, at: dict[int, float], count: int, generator: torch.Generator
) -> Tensor:
    """Return (coordinates, count) points on the CPU, of which every prefix is evenly spread.

    They are a Kronecker sequence with a random shift.
    """
    free_axes = [axis for axis in range(len(scaling.limits)) if axis not in at]
    shifts = torch.rand(len(free_axes), 1, generator=generator, dtype=torch.float64)
    steps = _compute_kronecker_steps(len(free_axes))
    points = torch.empty(len(scaling.limits), count, dtype=torch.float64)
    for axis, units in zip(free_axes, (shifts + steps * torch.arange(count)).frac(), strict=True):
        lower, upper = scaling.limits[axis]
        points[axis] = lower + (upper - lower) * units
    for axis, value in at.items():
        points[axis] = value
    return points


@cache
def _compute_kronecker_steps(dimension: int) -> Tensor:
    """Return the inverse powers of the generalised golden ratio, (dimension, 1)."""
    ratio = 2.0
    for _ in range(60):
        ratio = (1 + ratio) ** (1 / (dimension + 1))
    return ratio ** -torch.arange(1, dimension + 1, dtype=torch.float64)[:, None]


def _count_points(window: Window, region: Region, interior_count: int) -> int:
    """Give a face a finer spacing than the interior has, since little else constrains it."""
    dimension = len(window.scaling.limits)
    if not region.at or len(region.at) == dimension:
        return 1 if region.at else interior_count
    count = 2.5 * interior_count ** (1 - len(region.at) / dimension)
    return math.ceil(min(count, interior_count / 6))


def _draw_region(
    window: Window,
    region: Region,
    solution: Solution,
    count: int,
    generator: torch.Generator,
    config: CollocationConfig,
) -> tuple[WeightedBlock, Tensor]:
    pool = draw_points(window.scaling, region.at, config.pool_factor * count, generator)
    pool = pool.to(solution.weights.device)
    residuals, weights = compute_term_weights(region.build_block(pool), solution, config)
    # A point is unusable where the candidate leaves the domain of a function such as `sqrt`.
    relative = (residuals * weights).cpu()
    usable = relative.isfinite().all(dim=0).nonzero()[:, 0]
    if 2 * len(usable) < pool.shape[1]:
        empty = WeightedBlock(region.build_block(pool[:, :1]), weights[:, :1] * math.nan)
        return empty, torch.full((len(relative),), math.inf, dtype=torch.float64)
    relative = relative.clamp(-1, 1)  # Else a few points beside a singularity decide the RMS.
    uniform_count = count - int(config.adaptive_fraction * count)
    chosen, candidates = usable[:uniform_count], usable[uniform_count:]
    if count > uniform_count:
        density = relative[:, candidates].norm(dim=0) ** config.adaptive_power + 1e-300
        drawn = torch.multinomial(density, count - uniform_count, generator=generator)
        chosen = torch.cat([chosen, candidates[drawn]])
    block = WeightedBlock(region.build_block(pool[:, chosen]), weights[:, chosen])
    return block, relative[:, usable].square().mean(dim=1).sqrt()


def compute_term_weights(
    block: Block, solution: Solution, config: CollocationConfig
) -> tuple[Tensor, Tensor]:
    """Return the residuals (terms, rows), and the inverse of the size of their terms.

    A term's size is its coefficient in the linearised residual, times the RMS of its derivative. So
    the weighted residual is the same in any units, and however the equation is multiplied through.
    """
    jets = solution.compute_jets(block.points, block.space)
    residuals, gradients, _ = block.linearize(jets, solution.constants)
    min_sizes = compute_jet_sizes(
        solution.scaling, block, [config.min_wavenumber] * len(block.points)
    )
    squares = min_sizes.square() + jets.square().mean(dim=2, keepdim=True)
    squares[0] = min_sizes[0].square()  # A field's mean says nothing of its variation.
    sizes = (gradients.square() * squares).flatten(1, 2).sum(dim=1)
    typical = sizes.nanmedian(dim=1, keepdim=True).values
    forcing = residuals.square().nanmean(dim=1, keepdim=True)
    return residuals, ((sizes + typical) / 2 + forcing).clamp(min=1e-300).rsqrt()


def compute_jet_sizes(scaling: PdeScaling, block: Block, wavenumbers: Sequence[float]) -> Tensor:
    """Return the size (channels, fields, 1) of the jets of waves, with wavenumbers on [-1, 1]."""
    pairs = zip(wavenumbers, scaling.limits, strict=True)
    rates = [2 * wavenumber / (upper - lower) for wavenumber, (lower, upper) in pairs]
    sizes = [
        math.prod(map(pow, rates, orders)) / block.space.get_factorial(orders)
        for orders in block.space.channels
    ]
    return block.points.new_tensor([[[s * scale] for scale in scaling.field_scales] for s in sizes])


def _merge_affine_blocks(blocks: list[WeightedBlock]) -> list[WeightedBlock]:
    """Join the affine conditions, so that they take one pass through the network."""
    interior, *conditions = blocks
    affine = [(block, weights) for block, weights in conditions if isinstance(block, AffineBlock)]
    if not affine:
        return blocks
    merged = WeightedBlock(
        AffineBlock.concatenate([block for block, _ in affine]),
        torch.cat([weights for _, weights in affine], dim=1),
    )
    others = [each for each in conditions if not isinstance(each.block, AffineBlock)]
    return [interior, *others, merged]
