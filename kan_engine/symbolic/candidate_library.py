"""The candidate library: short products of the inputs and edge templates, evaluated on rows."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.symbolic.description_length import FITTED_NUMBER_LENGTH
from kan_engine.symbolic.edge_templates import (
    EDGE_TEMPLATES,
    SHIFTED_GRIDS,
    EdgeCandidates,
    EdgeTemplate,
    build_edge_candidates,
)
from kan_engine.symbolic.forms import Factor, Form, Input, Product, Term, scale_form
from kan_engine.symbolic.layout import make_unit_term
from kan_engine.symbolic.problem import RegressionProblem
from kan_engine.symbolic.product_table import ProductTable, enumerate_products, is_in_range
from kan_engine.symbolic.screening import assign_bins
from kan_engine.symbolic.search_space import SearchSpace

BIN_COUNT = 28
MAX_EXHAUSTIVE_INPUTS = 2
"""With at most this many inputs, each input is always tried as an edge's argument."""

_POWERS = (1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5, -3.0, 4.0)
_MAX_UNSCALED_ARGUMENT = 40
"""A column below this magnitude may be a function's argument without a coefficient."""
_MAX_PAIRED_INPUTS = 16


class CandidateLibrary:
    """The shortest products, evaluated on a problem's rows and sorted by length. The first is 1."""

    def __init__(self, problem: RegressionProblem, search_space: SearchSpace) -> None:
        self.problem = problem
        self.templates = [
            template for template in EDGE_TEMPLATES if search_space.allows_form(template.form)
        ]
        template_lengths = np.array(
            [
                problem.description_length.measure_form(template.form)
                + (FITTED_NUMBER_LENGTH if template.grid in SHIFTED_GRIDS else 0)
                - 4
                for template in self.templates
            ]
        )
        atoms = [
            f
            for f in self._iter_atoms()
            if search_space.allows_form((Term((f,)),)) and is_in_range((f,))
        ]
        atoms.sort(key=lambda atom: problem.description_length.measure_product((atom,)))
        self.atom_table = ProductTable.from_entries(
            (p, problem.description_length.measure_product(p), self.evaluate_product(p))
            for p in [(), *((atom,) for atom in atoms)]
        )
        self.product_table = enumerate_products(self.atom_table, search_space.max_products)
        # The cache must not refer to the library, or only a full collection would free the tables.
        self.get_edge_candidates = lru_cache(maxsize=max(8_000 // problem.columns.shape[1], 8))(
            partial(_evaluate_edges, problem, self.templates, template_lengths)
        )

    def evaluate_product(self, product: Product) -> Array:
        return self.problem.evaluate_form((make_unit_term(product),))

    def build_monomial_table(self, inputs: Sequence[Input], max_degree: int = 2) -> ProductTable:
        """Return the table of all monomials of `inputs` up to `max_degree`. The first is 1."""
        products: list[Product] = []
        for degree in range(max_degree + 1):
            counts = map(Counter, itertools.combinations_with_replacement(inputs, degree))
            products += [
                tuple(Factor(input=column, power=float(power)) for column, power in each.items())
                for each in sorted(counts, key=len)
            ]
        usable = filter(is_in_range, products)
        return ProductTable.from_entries(
            (p, self.problem.description_length.measure_product(p), self.evaluate_product(p))
            for p in usable
        )

    @cached_property
    def bin_indices(self) -> NDArray[np.uint8]:
        """(products, rows): the index of each value among `BIN_COUNT` quantile bins."""
        values = self.product_table.values
        ranks = np.arange(1, BIN_COUNT) * values.shape[1] // BIN_COUNT
        return assign_bins(values, np.sort(values, axis=1).take(ranks, axis=1))

    def _iter_atoms(self) -> Iterator[Factor]:
        pairs = list(zip(self.problem.inputs, self.problem.columns, strict=True))
        linear = [Term((Factor(input=column),), 1.0, free=False) for column, _ in pairs]
        is_unscaled = [0.3 < np.abs(values).max() < _MAX_UNSCALED_ARGUMENT for _, values in pairs]
        for (column, values), term in zip(pairs, linear, strict=True):
            for power in _POWERS:
                has_no_pole = power > 0 or self.problem.avoids_zero(column)
                if has_no_pole and (power == int(power) or values.min() >= 0):
                    yield Factor(input=column, power=power)
            if is_unscaled[column.column_index]:
                yield from (Factor(f, (term,), power=p) for f in ("sin", "cos") for p in (1.0, 2.0))
                yield from (Factor("exp", scale_form((term,), sign)) for sign in (1, -1))
                for trig_values, power in ((np.cos(values), 1.0), (np.sin(values), -1.0)):
                    if trig_values.min() > 0 or trig_values.max() < 0:
                        yield Factor("tan", (term,), power=power)
            if column.is_positive:
                yield Factor("log", (term,))
        for i, j in itertools.combinations(range(min(len(pairs), _MAX_PAIRED_INPUTS)), 2):
            if 0.05 < pairs[i][0].scale / pairs[j][0].scale < 20:
                difference = (linear[i], *scale_form((linear[j],), -1))
                yield from (Factor(terms=difference, power=power) for power in (1.0, 2.0))
                yield Factor(terms=(linear[i], linear[j]))
                if is_unscaled[i] and is_unscaled[j]:
                    yield from (Factor(function, difference) for function in ("sin", "cos"))
                if pairs[i][0].is_positive and pairs[j][0].is_positive:
                    yield Factor(terms=(linear[i], linear[j]), power=-1.0)


def _evaluate_edges(
    problem: RegressionProblem, templates: list[EdgeTemplate], lengths: Array, argument: Form
) -> EdgeCandidates:
    is_bare = [(f.terms, f.power) for term in argument for f in term.factors] == [((), 1.0)]
    is_series = is_bare and problem.is_pointwise and len(problem.inputs) <= MAX_EXHAUSTIVE_INPUTS
    lengths = lengths + problem.description_length.measure_form(argument)
    z = problem.evaluate_form(argument)
    return build_edge_candidates(argument, z, templates, lengths, is_series)
