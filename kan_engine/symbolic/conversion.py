"""Conversion between forms and the expression trees that users read."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from kan_engine.spec.expression import (
    PI,
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    map_leaves,
)
from kan_engine.spec.parsing import assign_symbols
from kan_engine.symbolic.forms import Factor, Form, Input, Term, normalize_form, scale_form
from kan_engine.symbolic.simple_numbers import recognize_number


def to_form(expression: Expression, inputs: Mapping[str, Input]) -> Form:
    """Convert to normal form. Each occurrence of a constant becomes an independent parameter."""

    def make_product(*factors: Factor) -> Form:
        return (Term(factors, 1.0, free=False),)

    def convert(node: Expression) -> Form:
        match node:
            case Variable(name):
                shifted, origin = make_product(Factor(input=inputs[name])), inputs[name].origin
                return (*shifted, Term((), origin, free=False)) if origin else shifted
            case Number(value) | Constant(_, value):
                return (Term((), value, isinstance(node, Constant)),)
            case Negation(argument):
                return scale_form(convert(argument), -1)
            case Call("sqrt", argument):
                return convert(argument**0.5)
            case Call(function, argument):
                return make_product(Factor(function, convert(argument)))
            case Operation("+" | "-" as sign, left, right):
                return convert(left) + scale_form(convert(right), 1 if sign == "+" else -1)
            case Operation("*" | "/" as sign, left, right):
                power = 1.0 if sign == "*" else -1.0
                return make_product(
                    Factor(terms=convert(left)), Factor(terms=convert(right), power=power)
                )
            case Operation(_, base, Number(power) | Constant(_, power) as exponent):
                free = isinstance(exponent, Constant)
                return make_product(Factor(terms=convert(base), power=power, free=free))
            case Operation(_, base, exponent):
                return convert(Call("exp", exponent * Call("log", base)))
        raise TypeError(f"{node!r} is not an expression.")

    # The second pass moves each bracket's scale into the free coefficient that the first made.
    return normalize_form(normalize_form(convert(expression)))


def to_expression(form: Form, names: Sequence[str]) -> Expression:
    """Convert to a tree over the columns `names`, with one division a term and no factor of 1."""
    return _ExpressionBuilder(names, generate_constant_names(names)).build_sum(form)


def generate_constant_names(reserved_names: Iterable[str]) -> Iterator[str]:
    """Yield c1, c2 and so on, skipping the symbols of `reserved_names`."""
    symbols = set(assign_symbols(reserved_names).values())
    return (name for number in itertools.count(1) if (name := f"c{number}") not in symbols)


def rename_constants(expression: Expression, names: Iterator[str]) -> Expression:
    """Rename the constants in reading order. The expressions of one model share `names`."""
    new_names = dict(zip(collect_constants([expression]), names, strict=False))
    return map_leaves(
        expression,
        lambda leaf: (
            Constant(new_names[leaf.name], leaf.value) if isinstance(leaf, Constant) else leaf
        ),
    )


@dataclass
class _ExpressionBuilder:
    names: Sequence[str]
    constant_names: Iterator[str]

    def build_sum(self, form: Form, is_denominator: bool = False) -> Expression:
        """A constant term comes last, unless it is 1 or, as in `K + S`, in a denominator."""
        terms = sorted(
            map(_prefer_positive_coefficient, form),
            key=lambda term: not (term.factors or term.coefficient == 1 or is_denominator),
        )
        first = next((term for term in terms if term.coefficient > 0), None)
        if first:
            terms.insert(0, terms.pop(terms.index(first)))
        return reduce(operator.add, map(self._build_term, terms)) if terms else Number(0.0)

    def _build_term(self, term: Term) -> Expression:
        numerator_factors, denominator_factors = self._build_coefficient(term)
        for factor in sorted(term.factors, key=lambda f: (bool(f.terms), f.input, f.function)):
            is_denominator = factor.power < 0 and not factor.free
            power = -factor.power if is_denominator else factor.power
            (denominator_factors if is_denominator else numerator_factors).append(
                self._build_factor(factor.with_power(power, factor.free), is_denominator)
            )
        numerator_factors = numerator_factors or [Number(1.0)]
        if term.coefficient < 0 and not term.free:
            lead = numerator_factors[0]
            numerator_factors[0] = (
                Number(-lead.value) if isinstance(lead, Number) else Negation(lead)
            )
        numerator = reduce(operator.mul, numerator_factors)
        return (
            numerator / reduce(operator.mul, denominator_factors)
            if denominator_factors
            else numerator
        )

    def _build_coefficient(self, term: Term) -> tuple[list[Expression], list[Expression]]:
        """Return a coefficient's numerator and denominator factors, without a fixed one's sign."""
        if term.free:
            return [Constant(next(self.constant_names), term.coefficient)], []
        magnitude = abs(term.coefficient)
        simple = recognize_number(magnitude)
        if not simple or (
            magnitude != 1 and magnitude == round(magnitude, 2) and not simple.is_square_root
        ):
            return [Number(magnitude)], []
        numerator_factors = _build_pi_multiple(
            simple.numerator, simple.pi_power, simple.is_square_root
        )
        return numerator_factors, _build_pi_multiple(
            simple.denominator, -simple.pi_power, simple.is_square_root
        )

    def _build_input(self, column: Input) -> Expression:
        variable = Variable(self.names[column.column_index])
        return variable - column.origin if column.origin else variable

    def _build_factor(self, factor: Factor, is_denominator: bool) -> Expression:
        base = (
            self.build_sum(factor.terms, is_denominator)
            if factor.terms
            else self._build_input(factor.input)
        )
        base = Call(factor.function, base) if factor.function else base
        if factor.free:
            return base ** Constant(next(self.constant_names), factor.power)
        if factor.power == 0.5:
            return Call("sqrt", base)
        if factor.power == 1:
            return base
        return base ** self._build_term(Term((), factor.power, free=False))


def _build_pi_multiple(integer: int, pi_power: float, is_square_root: bool) -> list[Expression]:
    """Return the factors of a simple number's numerator or denominator."""
    factors: list[Expression] = [Number(float(integer))] if integer != 1 else []
    if pi_power > 0:
        factors.append(PI if pi_power == 1 else PI**pi_power)
    return [Call("sqrt", reduce(operator.mul, factors))] if is_square_root and factors else factors


def _prefer_positive_coefficient(term: Term) -> Term:
    """Rewrite `-a/(1 - x)` as `a/(x - 1)`."""
    for index, factor in enumerate(term.factors):
        can_flip = factor.is_bracket and factor.power % 2 == 1 and not factor.free
        if term.coefficient < 0 and can_flip and any(t.coefficient < 0 for t in factor.terms):
            return term.drop_factor(index).multiply_by(
                (factor.with_terms(scale_form(factor.terms, -1)),), -1
            )
    return term
