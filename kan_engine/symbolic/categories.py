"""One shared form in which a category selects the values of some constants."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels.tape import compile_tape
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Number,
    Variable,
    collect_constants,
    find_linear_constants,
    map_leaves,
)
from kan_engine.stats.likelihood import select_likelihood
from kan_engine.symbolic.display import compute_rms, evaluate_on_columns
from kan_engine.symbolic.least_squares import Observations, minimize_from_starts, minimize_sse
from kan_engine.symbolic.problem import RELATIVE_ERROR_FLOOR
from kan_engine.symbolic.weighting import TargetSample

LEVEL_LENGTH = 4.0
"""The nats for each value of a constant after its first."""
SELECTOR_LENGTH = 1.5
START_SPREADS = np.repeat([0.0, 0.02, 0.2, 1.0], [1, 8, 8, 12])
"""The standard deviations of the logarithms of a level's starting values."""


class Category(NamedTuple):
    """A category column. Its first level is the most common, and stands in for unknown ones."""

    column: str
    levels: tuple[str, ...]

    @property
    def indicator_names(self) -> list[str]:
        """The inputs that are 1 for each level but the first."""
        return [f"{self.column} = {level}" for level in self.levels[1:]]


class Selector(NamedTuple):
    """The constants among which a category selects, in the order of its levels."""

    category: Category
    constant_names: tuple[str, ...]


class CategoryFit(NamedTuple):
    expression: Expression
    selectors: tuple[Selector, ...]
    extra_length: float
    """The nats that the selectors add to the shared form."""
    score: float
    """That length, plus the nats of the residuals."""


class _Values(NamedTuple):
    """A constant's value at each level of `category`, or its one value."""

    values: Sequence[float]
    category: Category | None = None


type _Assignment = Mapping[str, _Values]


@dataclass
class CategoryFitter:
    """Fits shared forms to a sample whose columns `names` include the categories' indicators."""

    sample: TargetSample
    names: Sequence[str]
    categories: Sequence[Category]

    def fit_expression(self, expression: Expression) -> CategoryFit | None:
        """Return the best choice of constants to vary, or None if all should be shared."""
        weights = self.sample.compute_initial_weights()
        starts = [self._fit_levels(expression, each, weights) for each in self.categories]
        fits = [self._refit(expression, each, weights) for each in starts if each]
        assignment, fit = min(fits, key=lambda pair: pair[1].score, default=({}, None))
        if not (fit and fit.score < math.inf):
            return None
        predicted = evaluate_on_columns(fit.expression, self.names, self.sample.columns)
        measurements = replace(self.sample.measurements, parameter_count=len(assignment))
        weights = self.sample.compute_weights(select_likelihood(measurements, predicted))
        assignment, fit = self._refit(expression, assignment, weights)
        while True:
            trials = [self._refit(expression, a, weights) for a in self._iter_neighbors(assignment)]
            best = min(trials, key=lambda pair: pair[1].score)
            if not best[1].score < fit.score:
                return fit if fit.selectors else None
            assignment, fit = best

    def get_level_masks(self, category: Category) -> list[Array]:
        """Return the rows of each level."""
        masks = [self.sample.columns[self.names.index(n)] > 0 for n in category.indicator_names]
        return [~np.any(masks, axis=0), *masks]

    def _fit_levels(
        self, expression: Expression, category: Category, weights: Array
    ) -> _Assignment:
        """Fit all constants to each level alone, from starts around the expression's values."""
        constants, rng = collect_constants([expression]), np.random.default_rng(0)
        tape, linear = compile_tape([expression], self.names), _find_linear_indices(expression)
        solutions = []
        for mask in self.get_level_masks(category):
            noise = rng.standard_normal((len(START_SPREADS), len(constants)))
            starts = np.array([*constants.values()]) * np.exp(START_SPREADS[:, None] * noise)
            if mask.sum() > len(constants):
                minimize_from_starts(tape, starts, linear, self._observe_rows(weights, mask))
            solutions.append(starts[0].tolist())
        columns = zip(constants, zip(*solutions, strict=True), strict=True)
        return {name: _Values(values, category) for name, values in columns}

    def _iter_neighbors(self, assignment: _Assignment) -> Iterator[_Assignment]:
        """Yield the assignment with one constant shared, or selected by another category."""
        for name, (values, current) in assignment.items():
            for category in (None, *self.categories):
                if category != current:
                    level_count = len(category.levels) if category else 1
                    start = [float(np.median(values))] * level_count
                    yield {**assignment, name: _Values(start, category)}

    def _refit(
        self, shared: Expression, assignment: _Assignment, weights: Array
    ) -> tuple[_Assignment, CategoryFit]:
        expression, _ = _build_expression(shared, assignment)
        constants, row_count = collect_constants([expression]), len(weights)
        values, sse = np.array([*constants.values()]), math.inf
        if 2 * len(values) <= row_count:
            observations = self._observe_rows(weights, np.ones(row_count, bool))
            tape, free = compile_tape([expression], self.names), np.arange(len(values))
            sse = minimize_sse(tape, values, free, free[:0], observations, 60, 1e-3 / row_count)
        fitted = dict(zip(constants, values.tolist(), strict=True))
        assignment = {
            name: each._replace(values=[fitted[f"{name}_{k}"] for k in range(len(each.values))])
            for name, each in assignment.items()
        }
        expression, selectors = _build_expression(shared, assignment)
        length = sum(SELECTOR_LENGTH + LEVEL_LENGTH * (len(names) - 1) for _, names in selectors)
        log_rmse = 0.5 * math.log(sse / row_count + RELATIVE_ERROR_FLOOR**2)
        return assignment, CategoryFit(expression, selectors, length, length + row_count * log_rmse)

    def _observe_rows(self, weights: Array, mask: Array) -> Observations:
        weights = weights / (compute_rms(self.sample.observed * weights) or 1.0)
        target, columns = self.sample.observed * weights, self.sample.columns
        return Observations(columns.compress(mask, axis=1), target[mask], weights[mask])


def _find_linear_indices(expression: Expression) -> Array:
    names = collect_constants([expression])
    linear = find_linear_constants([expression], names)
    return np.flatnonzero([name in linear for name in names])


def _build_expression(
    shared: Expression, assignment: _Assignment
) -> tuple[Expression, tuple[Selector, ...]]:
    """Replace each constant by the sum of its levels' constants times their indicators."""
    replacements, selectors = dict[str, Expression](), []
    for name, (values, category) in assignment.items():
        constants = [Constant(f"{name}_{index}", value) for index, value in enumerate(values)]
        replacements[name] = constants[0]
        if category:
            indicators: list[Expression] = [*map(Variable, category.indicator_names)]
            indicators.insert(0, reduce(operator.sub, [Number(1.0), *indicators]))
            replacements[name] = reduce(operator.add, map(operator.mul, constants, indicators))
            selectors.append(Selector(category, tuple(each.name for each in constants)))
    expression = map_leaves(
        shared, lambda leaf: replacements[leaf.name] if isinstance(leaf, Constant) else leaf
    )
    return expression, tuple(selectors)
