"""Random effects: how a trajectory's constants deviate from the population's.

Each effect is an extra state whose rate is zero and whose initial value has a normal prior. The
solver then gives its sensitivities, and the optimizer eliminates it like any initial state.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.problem import EstimationProblem, StateScales
from kan_engine.dynamics.equations.system import EquationSystem
from kan_engine.kernels.tape import compile_tape, differentiate_tape
from kan_engine.spec.expression import Call, Constant, Expression, Number, Variable, map_leaves


class RandomEffect(NamedTuple):
    """Maps a population value and a deviation to one trajectory's value of a constant."""

    name: str
    distribution: Literal["lognormal", "normal", "logitnormal"]
    origin: float = 0.0
    """The bound that no value crosses."""
    width: float = 1.0
    """The distance to the other bound if logit-normal, and the deviation's unit if normal."""

    @classmethod
    def from_bounds(cls, name: str, lower: float, upper: float) -> Self:
        """Return the effect that keeps every value within the bounds, or else keeps its sign."""
        if math.isfinite(upper - lower):
            return cls(name, "logitnormal", lower, upper - lower)
        return cls(name, "lognormal", next(filter(math.isfinite, (lower, upper)), 0.0))

    @property
    def variable(self) -> str:
        """The name of its state. The null character keeps it apart from any column's."""
        return f"\0{self.name}"

    def build_expression(self, population_value: Expression) -> Expression:
        if self.distribution == "normal":
            return population_value + self.width * Variable(self.variable)
        distance = population_value - self.origin if self.origin else population_value
        moved = distance * Call("exp", Variable(self.variable))
        if self.distribution == "logitnormal":
            moved = self.width * moved / (self.width - distance + moved)
        return self.origin + moved if self.origin else moved

    def evaluate(self, population_value: float, deviations: Array) -> tuple[Array, Array, Array]:
        """Return the values, and their derivatives by the deviation and by the population value."""
        tape = compile_tape([self.build_expression(Constant(self.name, 0.0))], [self.variable])
        values, *derivatives = differentiate_tape(
            tape, np.array([population_value]), deviations[None]
        )
        return values[0], derivatives[0][0, 0], derivatives[1][0, 0]


def augment_system(system: EquationSystem, effects: Sequence[RandomEffect]) -> EquationSystem:
    """Return the system with a state for each effect after its own. Constants keep their order."""
    by_name, size = {effect.name: effect for effect in effects}, len(system.rates)

    def replace_leaf(leaf: Expression) -> Expression:
        if isinstance(leaf, Constant) and leaf.name in by_name:
            return by_name[leaf.name].build_expression(leaf)
        return leaf

    return EquationSystem(
        [*(map_leaves(rate, replace_leaf) for rate in system.rates), *[Number(0.0)] * len(effects)],
        (*system.variables[:size], *(each.variable for each in effects), *system.variables[size:]),
        system.bounds,
        {name: map_leaves(factor, replace_leaf) for name, factor in system.bolus_factors.items()},
    )


def augment_trajectories(data: Trajectories, effect_count: int) -> Trajectories:
    """Return `data` with unmeasured states for the effects."""

    def pad_states(array: Array | None, value: float) -> Array | None:
        return None if array is None else append_columns(array, effect_count, value)

    return replace(
        data,
        values=append_columns(data.values, effect_count, np.nan),
        zero_levels=append_columns(data.zero_levels, effect_count, 0.0),
        precisions=pad_states(data.precisions, 1.0),
        known_states=pad_states(data.known_states, np.nan),
        boluses=pad_states(data.boluses, 0.0),
        resets=pad_states(data.resets, np.nan),
    )


def augment_problem(
    problem: EstimationProblem, effects: Sequence[RandomEffect]
) -> EstimationProblem:
    return EstimationProblem(
        augment_system(problem.system, effects),
        augment_trajectories(problem.data, len(effects)),
        problem.observations,
        StateScales(*append_columns(np.array(problem.scales), len(effects), 1.0)),
    )


def append_columns(array: Array, count: int, value: float) -> Array:
    """Return `array` with `count` more entries of `value` along its last axis."""
    return np.concatenate([array, np.full((*array.shape[:-1], count), value)], axis=-1)
