"""Conversion between a system's fluxes and the expressions of all its rates."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from kan_engine.arrays import Array
from kan_engine.spec.balance import balance_rates
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Number,
    Operation,
    Variable,
    collect_constants,
    map_leaves,
    substitute_variables,
    with_constants,
)
from kan_engine.symbolic.conversion import generate_constant_names, to_expression, to_form
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import Form, Product, Term
from kan_engine.symbolic.problem import describe_inputs
from kan_engine.symbolic.rewrites import shorten_form
from kan_engine.symbolic.tidy import tidy_form
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.fluxes import Flux, Fluxes, FluxSpace, normalize_fluxes
from kan_engine.tasks.ode.problem import OdeProblem

_ZERO = Number(0.0)


def make_rate_description_length(variable_count: int) -> DescriptionLength:
    """Favor polynomials: a trajectory determines a rate along a curve only."""
    return replace(
        DescriptionLength.for_inputs(variable_count),
        division_length=1.5,
        nonlinearity_length=1.0,
        factoring_length=3.0,
    )


class NamedSystem(NamedTuple):
    """A system whose constants have names, numbered in reading order."""

    rates: tuple[Expression, ...]
    """Of every state, the given ones included."""
    searched_rates: tuple[Expression, ...]
    """The sum of the fluxes in each searched rate."""
    flux_expressions: tuple[tuple[Expression, Flux], ...]
    """Each flux's term with a positive coefficient, and the flux with that coefficient's sign."""


class RateForms:
    """For systems of `given_rates` (by state index) and one searched rate for each other state.

    With `has_source_term`, one searched expression is added to each grid point's given rate.

    Args:
        columns: The values of the task's variables along the path, (variables, samples).
    """

    def __init__(
        self,
        problem: OdeProblem,
        columns: Array,
        given_rates: Mapping[int, Expression],
        *,
        has_source_term: bool = False,
    ) -> None:
        task, self.has_source_term = problem.task, has_source_term
        self.given_rates, self.variables, self.columns = dict(given_rates), task.variables, columns
        self._states, self._laws = task.all_states, task.build_conservation_matrix()
        self._grid_indices = problem.field_layout.output_indices.ravel().tolist()
        indices = [index for index in range(len(self._states)) if index not in given_rates]
        self.state_indices = [0] if has_source_term else indices
        """The state of each searched rate."""
        self.input_names = task.network_inputs if has_source_term else task.variables
        self.inputs = dict(zip(self.variables, describe_inputs(columns), strict=True))
        self.space = FluxSpace(
            len(self.state_indices),
            [[law[index] for index in self.state_indices] for law in self._laws],
            make_rate_description_length(len(self.input_names)),
            {
                position: index
                for position, index in enumerate(self.state_indices)
                if columns[index].min() > -CONFIG.max_negative_fraction * columns[index].max()
            },
        )
        self.given_names = tuple(collect_constants(given_rates.values()))
        self._reserved_names = (*self.variables, *self.given_names, *problem.trainer.bounds)

    def to_form(self, expression: Expression) -> Form:
        return to_form(expression, self.inputs)

    def split_rates(self, expressions: Sequence[Expression]) -> Fluxes:
        """Return the fluxes of one expression for each searched rate."""
        return self.space.split_forms([self.to_form(each) for each in expressions])

    def name_fitted_system(self, fluxes: Fluxes, values: Mapping[str, float]) -> NamedSystem:
        """Write the system for a reader. The given rates take their constants from `values`."""
        tidied = (
            Flux(term, flux.stoichiometry)
            for flux in fluxes
            for term in tidy_form((flux.term,), self.columns)
        )
        system, given_values = (
            self.name_system(tuple(tidied)),
            {n: values[n] for n in self.given_names},
        )
        return system._replace(rates=tuple(with_constants(r, given_values) for r in system.rates))

    def name_system(self, fluxes: Fluxes) -> NamedSystem:
        names = generate_constant_names(self._reserved_names)
        named: dict[Flux, tuple[Expression, Flux]] = {}
        nested_names: dict[Product, list[str]] = {}
        searched = []
        for index in range(self.space.rate_count):
            terms = []
            for flux in _order_terms(fluxes, index):
                if flux not in named:
                    named[flux] = self._name_flux(flux, names, nested_names)
                expression, signed = named[flux]
                terms.append(self._scale_term(expression, signed, index))
            searched.append(reduce(operator.add, terms) if terms else _ZERO)
        rates = self._assemble_rates(searched)
        return NamedSystem(rates, tuple(searched), tuple(named.values()))

    def read_fluxes(self, system: NamedSystem, values: Mapping[str, float]) -> Fluxes:
        """Return the fluxes of `system` with these values of its constants."""
        fluxes = []
        for expression, (term, stoichiometry) in system.flux_expressions:
            names = list(collect_constants([expression]))
            terms: Form = (term,)
            if len(names) > term.free:
                terms = self.to_form(with_constants(expression, values))
            elif names:
                terms = (Term(term.factors, values[names[0]]),)
            fluxes += [Flux(each, stoichiometry) for each in terms]
        return normalize_fluxes(fluxes)

    def fix_constant(
        self, system: NamedSystem, values: Mapping[str, float], name: str, value: float
    ) -> Fluxes:
        """Like `read_fluxes`, with the constant `name` replaced by the number `value`."""

        def replace_leaf(leaf: Expression) -> Expression:
            return Number(value) if isinstance(leaf, Constant) and leaf.name == name else leaf

        fluxes = []
        for expression, flux in system.flux_expressions:
            form = self.to_form(map_leaves(with_constants(expression, values), replace_leaf))
            if name in collect_constants([expression]):
                form = shorten_form(form, self.space.description_length)
            fluxes += [Flux(term, flux.stoichiometry) for term in form]
        return normalize_fluxes(fluxes)

    def measure_rate_lengths(self, fluxes: Fluxes) -> list[float]:
        """Return the description length of each searched rate on its own."""
        return [
            self.space.description_length.measure_form(
                tuple(f.term for f in _order_terms(fluxes, k))
            )
            for k in range(self.space.rate_count)
        ]

    def _name_flux(
        self, flux: Flux, names: Iterator[str], nested_names: dict[Product, list[str]]
    ) -> tuple[Expression, Flux]:
        """A fitted coefficient in one rate keeps its sign. Otherwise the stoichiometry has it."""
        term, stoichiometry = flux
        if term.coefficient < 0 and not (term.free and sum(map(bool, stoichiometry)) == 1):
            term = term._replace(coefficient=-term.coefficient)
            stoichiometry = tuple(0.0 - each for each in stoichiometry)
        expression = to_expression(
            (term._replace(coefficient=abs(term.coefficient)),), self.variables
        )
        old_names = list(collect_constants([expression]))
        new_names = [next(names)] if term.free else []
        if term.factors not in nested_names:
            nested_names[term.factors] = [next(names) for _ in old_names[term.free :]]
        renaming = dict(zip(old_names, new_names + nested_names[term.factors], strict=True))

        def rename_leaf(leaf: Expression) -> Expression:
            if not isinstance(leaf, Constant):
                return leaf
            is_coefficient = term.free and leaf.name == old_names[0]
            return Constant(renaming[leaf.name], term.coefficient if is_coefficient else leaf.value)

        return map_leaves(expression, rename_leaf), Flux(term, stoichiometry)

    def _scale_term(self, expression: Expression, flux: Flux, index: int) -> Expression:
        factor = flux.stoichiometry[index]
        scaled = (
            expression if abs(factor) == 1 else _multiply_leading_factor(expression, abs(factor))
        )
        return scaled if factor > 0 else -scaled

    def _assemble_rates(self, searched: Sequence[Expression]) -> tuple[Expression, ...]:
        rates = [self.given_rates.get(index, _ZERO) for index in range(len(self._states))]
        if self.has_source_term:
            for index in self._grid_indices:
                substitution = {self._states[0]: Variable(self._states[index])}
                rates[index] += substitute_variables(searched[0], substitution)
            return tuple(rates)
        if self._laws and self.given_rates:
            rates = balance_rates(self._laws, rates, self.state_indices)
        for index, rate in zip(self.state_indices, searched, strict=True):
            rates[index] = reduce(
                operator.add, [r for r in (rates[index], rate) if r != _ZERO] or [_ZERO]
            )
        return tuple(rates)


def _order_terms(fluxes: Fluxes, index: int) -> list[Flux]:
    """Return the fluxes of one rate: a positive one first, and a constant last."""
    terms = [flux for flux in fluxes if flux.stoichiometry[index]]
    terms.sort(key=lambda flux: not flux.term.factors)
    positive = [flux for flux in terms if flux.term.coefficient * flux.stoichiometry[index] > 0][:1]
    return positive + [flux for flux in terms if flux not in positive]


def _multiply_leading_factor(expression: Expression, factor: float) -> Expression:
    """Return `2*k*x`, not `2*(k*x)`."""
    if isinstance(expression, Operation) and expression.operator in ("*", "/"):
        return replace(expression, left=_multiply_leading_factor(expression.left, factor))
    return (
        Number(factor * expression.value) if isinstance(expression, Number) else factor * expression
    )
