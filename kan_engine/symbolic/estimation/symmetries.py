"""Select among constants that give the same curve, such as either sign of a peak's width."""

from collections.abc import Iterator

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.expression import Call, Constant, collect_constants, iter_nodes
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.estimation.solver import project_starts
from kan_engine.symbolic.estimation.starts import PERIODIC_FUNCTIONS, flatten_operands


def apply_symmetries(
    problem: ConstantProblem, constants: Array, weights: Array, max_cost: float, is_held: Array
) -> Array:
    """Return constants within `max_cost`: positive where possible, with phases in [-pi, pi].

    Nonlinear constants take precedence over linear ones, and those in `is_held` do not change.
    """
    nodes = (node for tree in problem.expressions for node in iter_nodes(tree))
    calls = [node for node in nodes if isinstance(node, Call)]
    terms = (
        term
        for call in calls
        if call.function in PERIODIC_FUNCTIONS
        for term, _ in flatten_operands(call.argument, "+", "-")
    )
    is_phase = np.isin(problem.names, [term.name for term in terms if isinstance(term, Constant)])
    single_masks = np.eye(len(constants), dtype=bool)
    argument_masks = [np.isin(problem.names, [*collect_constants([call])]) for call in calls]

    def rank_constants(values: Array) -> tuple[int, ...]:
        is_negative = (values < 0) & ~is_phase
        masks = (
            is_negative & ~problem.is_linear,
            is_negative,
            is_phase & (np.abs(values) > np.pi),
        )
        return tuple(int(mask.sum()) for mask in masks)

    def iter_variants() -> Iterator[Array]:
        """Each variant applies to the latest `constants`."""
        for mask in (*argument_masks, *single_masks[~problem.is_linear]):
            if (mask & (constants < 0)).any():
                yield np.where(mask, -constants, constants)
        for mask in single_masks[is_phase]:
            for shift in (np.pi, 0.0):
                yield np.where(mask, (constants + shift + np.pi) % (2 * np.pi) - np.pi, constants)

    for variant in iter_variants():
        trial = project_starts(problem, problem.clip_constants(variant[None]), weights[None])
        is_preferred = rank_constants(trial.constants[0]) < rank_constants(constants)
        keeps_held = np.allclose(trial.constants[0, is_held], constants[is_held], atol=0)
        if trial.costs[0] <= max_cost and is_preferred and keeps_held:
            constants = trial.constants[0]
    return constants
