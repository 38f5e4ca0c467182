"""Fit the constants of expressions that keep their written shape, by weighted least squares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import Expression, collect_constants, with_constants
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.estimation.search import ConstantSearch

ROUND_COUNT = 2


@dataclass(frozen=True)
class Sample:
    """Rows to fit. `targets` and `weights` are (expressions, rows); a weight of 0 skips a cell."""

    names: Sequence[str]
    columns: Array
    targets: Array
    weights: Array


@np.errstate(all="ignore")
def fit_constants(
    expressions: Sequence[Expression], sample: Sample, is_interrupted: Callable[[], bool]
) -> list[Expression]:
    """Search globally. Of equally good fits, the one from the constants' own values wins."""
    is_observed = sample.weights > 0
    targets, weights = np.where(is_observed, sample.targets, np.nan), sample.weights[is_observed]
    problem = ConstantProblem(expressions, sample.names, sample.columns, targets, bounds={})
    search = ConstantSearch(problem, {}, np.random.default_rng(0))
    constants = np.array([*collect_constants(expressions).values()])
    for _ in range(ROUND_COUNT):
        constants = search.run_round(weights[None], constants).constants[0]
        if is_interrupted():
            break
    best = search.refine_constants(constants, weights)
    if not np.isfinite(best.costs[0]):
        raise InputError(
            "formula_undefined",
            "The typed formula is undefined or infinite at some rows from every start tried. "
            'Check its logarithms, roots and divisions against the data, or give "guesses".',
        )
    values = dict(zip(problem.names, best.constants[0].tolist(), strict=True))
    return [with_constants(expression, values) for expression in expressions]
