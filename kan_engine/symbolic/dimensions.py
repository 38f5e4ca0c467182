"""Dimensional analysis of forms: the constants that need a unit, and dimensionless groups."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.spec.units import Unit, convert_to_base
from kan_engine.symbolic.forms import Factor, Form, Input, Path, Product, Term, map_terms

MAX_PIVOT_SETS = 500
TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class Dimensions:
    """Exponents of the base dimensions. Those of a column without a unit are NaN."""

    inputs: Array
    """(inputs, base dimensions)"""
    target: Array

    @classmethod
    def from_units(cls, inputs: Sequence[Unit | None], target: Unit | None) -> Self | None:
        """Return None if no column has a dimension. None stands for a column without a unit."""
        bases = [None if unit is None else convert_to_base(unit) for unit in (*inputs, target)]
        names = sorted({name for base in bases if base for name in base.dimensions})
        matrix = np.array(
            [[base.dimensions.get(n, 0.0) if base else np.nan for n in names] for base in bases]
        )
        return cls(matrix[:-1], matrix[-1]) if names else None

    def find_dimensional_terms(self, form: Form) -> list[Path]:
        """Return the paths of the terms whose coefficient must have a unit."""
        paths: list[Path] = []
        self._visit_sum(form, (), self.target, paths)
        return paths

    def unfreeze_dimensional_terms(self, form: Form) -> Form:
        """Make each coefficient that has a unit a fitted one, since no such number is special."""
        paths = self.find_dimensional_terms(form)

        def unfreeze_sum(terms: Form, path: Path) -> Form:
            return tuple(
                Term(
                    tuple(
                        factor.with_terms(unfreeze_sum(factor.terms, (*path, t, f)))
                        for f, factor in enumerate(term.factors)
                    ),
                    term.coefficient,
                    term.free or (*path, t) in paths,
                )
                for t, term in enumerate(terms)
            )

        return unfreeze_sum(form, ())

    def _visit_sum(
        self, terms: Form, path: Path, expected: Array | None, paths: list[Path]
    ) -> Array:
        """Return the sum's dimension: `expected`, or for a bracket that of its first fixed term."""
        dimensions = []
        for t, term in enumerate(terms):
            total = np.zeros_like(self.target)
            for f, factor in enumerate(term.factors):
                if not factor.terms:
                    total += factor.power * self.inputs[factor.input.column_index]
                    continue
                is_transparent = factor.function in ("", "abs")
                inner = None if is_transparent else np.zeros_like(total)
                total += factor.power * self._visit_sum(factor.terms, (*path, t, f), inner, paths)
            dimensions.append(total)
        if expected is None:
            expected = dimensions[min(range(len(terms)), key=lambda t: terms[t].free)]
        paths += [
            (*path, t) for t, d in enumerate(dimensions) if any(abs(d - expected) > TOLERANCE)
        ]
        return expected


class Groups(NamedTuple):
    """Buckingham's form `target = scale * g(groups)`. All are products of powers of the inputs."""

    scale: Product
    groups: list[Product]

    def substitute_into(self, form: Form) -> Form:
        """Return `scale * form` in the inputs, for a form of the groups. It is for output only."""

        def substitute(term: Term) -> Term:
            factors: list[Factor] = []
            for factor in term.factors:
                if factor.terms:
                    factors.append(factor)
                    continue
                group = self.groups[factor.input.column_index] if self.groups else ()
                if factor.free or factor.power % 1:
                    base = (Term(group, 1.0, free=False),)
                    factors.append(Factor(terms=base, power=factor.power, free=factor.free))
                else:
                    factors += [part.with_power(part.power * factor.power) for part in group]
            return term._replace(factors=_merge_inputs(factors))

        terms = map_terms(form, substitute)
        term = terms[0] if len(terms) == 1 else Term((Factor(terms=terms),), 1.0, free=False)
        scaled = term._replace(factors=_merge_inputs([*self.scale, *term.factors]))
        return (scaled,) if self.scale else terms


def find_groups(dimensions: Dimensions, inputs: tuple[Input, ...], columns: Array) -> Groups | None:
    """Return the groups with the smallest exponents, or None if the inputs cannot give the target.

    The repeating variables are positive inputs, so that every power of them is defined.
    """
    matrix = np.vstack([dimensions.inputs, dimensions.target])
    if np.isnan(matrix).any() or not (rank := int(np.linalg.matrix_rank(matrix))):
        return None
    positive = [index for index, column in enumerate(columns) if column.min() > 0]
    best, min_cost = None, np.inf
    for pivots in itertools.islice(itertools.combinations(positive, rank), MAX_PIVOT_SETS):
        powers, _, pivot_rank, _ = np.linalg.lstsq(matrix[list(pivots)].T, matrix.T)
        powers = powers.T.round(12)
        cost = np.abs(powers).sum() + 2 * np.count_nonzero(powers % 1)
        if pivot_rank == rank and cost < min_cost:
            best, min_cost = (pivots, powers), cost
    if best is None:
        return None
    pivots, powers = best

    def build_product(exponents: Array) -> Product:
        pairs = zip(pivots, exponents.tolist(), strict=True)
        return tuple(Factor(input=inputs[index], power=power) for index, power in pairs if power)

    others = (index for index in range(len(inputs)) if index not in pivots)
    groups = [(Factor(input=inputs[index]), *build_product(-powers[index])) for index in others]
    return Groups(build_product(powers[-1]), groups)


def _merge_inputs(factors: list[Factor]) -> Product:
    powers: dict[Input, float] = {}
    for factor in factors:
        if not factor.terms:
            powers[factor.input] = powers.get(factor.input, 0.0) + factor.power
    merged = (Factor(input=column, power=power) for column, power in powers.items() if power)
    return (*merged, *(factor for factor in factors if factor.terms))
