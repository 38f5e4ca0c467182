"""A PDE task as regions of the domain, each with the residuals that must vanish on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.nn.jets import JetSpace
from kan_engine.spec.bounds import get_limits
from kan_engine.spec.expression import collect_constants, with_constants
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.pde_conditions import find_time_axis
from kan_engine.spec.pde_equations import collect_derivatives
from kan_engine.tasks.pde.blocks import AffineBlock, Block, ExpressionBlock
from kan_engine.tasks.pde.config import DEFAULT_CONFIG, PdeConfig
from kan_engine.tasks.pde.solution import Solution
from kan_engine.tasks.pde.terms import Term


class Region(NamedTuple):
    """The interior, or a face, line or point."""

    at: dict[int, float]
    """The value of each fixed coordinate, by axis."""
    build_block: Callable[[Tensor], Block]
    """Returns the residuals at some points, (coordinates, rows)."""
    terms: Sequence[Term]
    """Empty at the interface with the previous window."""
    first_index: int
    """Of its terms, among the equations and then the conditions."""


@dataclass(frozen=True)
class Window:
    """The whole domain, or an interval of its time axis."""

    scaling: PdeScaling
    regions: Sequence[Region]
    """The interior comes first."""


class PdeProblem:
    def __init__(
        self, task: PdeTask, device: torch.device, config: PdeConfig = DEFAULT_CONFIG
    ) -> None:
        self.task, self.system, self.device, self.config = task, task.system, device, config
        system = self.system
        self.constant_names = task.free_constants
        limits = {n: get_limits(task.bounds, n) for n in collect_constants(system.residuals)}
        self.initial_constants = {
            name: task.guesses.get(name, _choose_start(*limits[name])) for name in limits
        }
        """Of the fixed constants too."""
        self.initial_values = self.to_tensor(
            [self.initial_constants[n] for n in self.constant_names]
        )
        bounds = self.to_tensor([limits[name] for name in self.constant_names]).reshape(-1, 2)
        self.lower_bounds, self.upper_bounds = bounds.T
        texts = (*task.equations, *(condition.equation for condition in task.conditions))
        self.terms = [
            Term(text, with_constants(residual, self.initial_constants), self.constant_names)
            for text, residual in zip(texts, system.residuals, strict=True)
        ]
        self.time_axis = None if task.measured else find_time_axis(system)
        """Measurements couple all times, so an inverse problem has one window."""
        self._continuous_orders = self._list_continuous_derivatives()
        equation_count, dimension = len(system.equations), len(system.coordinates)
        self.interior_space, self.boundary_space = (
            JetSpace(dimension, [*extra, *(d.orders for term in terms for d in term.derivatives)])
            for terms, extra in (
                (self.terms[:equation_count], []),
                (self.terms[equation_count:], [orders for _, orders in self._continuous_orders]),
            )
        )
        self.value_space = JetSpace(dimension)

    @property
    def initial_time(self) -> float:
        """The limit of the time axis that has the conditions. It can be the upper one."""
        axis = self.time_axis
        return next(each.at[axis] for each in self.system.conditions if axis in each.at)

    def to_tensor(self, values: object) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float64).to(self.device)

    def create_window(self, scaling: PdeScaling, previous: Solution | None = None) -> Window:
        """Return the regions within the limits of `scaling`, which continue from `previous`."""
        count = len(self.system.equations)
        regions = [self._create_region({}, 0, count, self.interior_space)]
        for index, (at, _) in enumerate(self.system.conditions, start=count):
            if all(scaling.limits[a][0] <= at[a] <= scaling.limits[a][1] for a in at):
                regions.append(self._create_region(at, index, 1, self.boundary_space))
        if previous is not None and (axis := self.time_axis) is not None:
            [time] = set(scaling.limits[axis]) & set(previous.scaling.limits[axis])
            for field_index, orders in self._continuous_orders:
                channel = self.boundary_space.channels.index(orders)
                build_block = partial(self._build_interface, previous, channel, field_index)
                regions.append(Region({axis: time}, build_block, (), len(self.terms)))
        return Window(scaling, regions)

    def _create_region(
        self, at: dict[int, float], first_index: int, term_count: int, space: JetSpace
    ) -> Region:
        terms = self.terms[first_index : first_index + term_count]
        return Region(at, partial(self._build_block, terms, space), terms, first_index)

    def _build_block(self, terms: Sequence[Term], space: JetSpace, points: Tensor) -> Block:
        block = ExpressionBlock(points, space, terms, self.system.coordinates)
        if not all(term.is_affine for term in terms):
            return block
        zeros = points.new_zeros(len(space.channels), len(self.system.fields), points.shape[1])
        offsets, coefficients, _ = block.linearize(zeros, torch.zeros_like(self.lower_bounds))
        return AffineBlock(points, space, coefficients, offsets)

    def _build_interface(
        self, previous: Solution, channel: int, field_index: int, points: Tensor
    ) -> Block:
        jets = previous.compute_jets(points, self.boundary_space)
        mask = torch.zeros_like(jets)
        mask[channel, field_index] = 1
        return AffineBlock.from_targets(points, self.boundary_space, mask, jets)

    def _list_continuous_derivatives(self) -> list[tuple[int, tuple[int, ...]]]:
        """Return the state that one window hands to the next, as (field index, multi-index)."""
        if (axis := self.time_axis) is None:
            return []
        states = {
            (derivative.field_index, order)
            for derivative in collect_derivatives(self.system.equations)
            for order in range(derivative.orders[axis])
        }
        axes = range(len(self.system.coordinates))
        return [
            (field, tuple(order * (a == axis) for a in axes)) for field, order in sorted(states)
        ]


def _choose_start(lower: float, upper: float) -> float:
    """Return 1 if it lies strictly within the bounds, and otherwise a point that does."""
    if lower < 1 < upper:
        return 1.0
    if upper - lower < float("inf"):
        return (lower + upper) / 2
    return 2 * lower if lower >= 1 else upper - max(abs(upper) / 2, upper == 0)
