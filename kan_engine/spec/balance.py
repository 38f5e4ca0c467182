"""Check that typed rates keep the conserved quantities, and derive the rates that balance them."""

import cmath
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

from kan_engine.spec.base import InputError
from kan_engine.spec.bounds import Interval
from kan_engine.spec.expression import (
    Call,
    Constant,
    Expression,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    collect_variables,
)

type Row = Sequence[float]
"""A coefficient for each state."""

CANCELLATION_TOLERANCE = 1e-12
"""A sum is zero if it is below this fraction of its terms."""
_SAMPLE_RANGES = ((0.1, 0.9), (1.1, 3.0), (-2.0, 2.0), (1e-4, 1e-3), (1e2, 1e3), (1e5, 1e6))
"""An identity is tested at one random point from each, since a term can underflow in another."""
_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
}


class Elimination(NamedTuple):
    """The conservation laws `row @ rates = 0`, in reduced row echelon form."""

    dependent_rows: dict[int, Row]
    """By the index of the state that it determines, whose own coefficient is 1."""
    constraints: list[Row]
    """The laws that contain no adjustable state."""


def eliminate_states(matrix: Iterable[Row], adjustable_indices: Iterable[int]) -> Elimination:
    """Apply Gauss-Jordan elimination, with pivots in the order of `adjustable_indices`."""
    rows: list[Row] = [row for row in matrix if any(row)]
    dependent: dict[int, Row] = {}
    for index in adjustable_indices:
        if pivot_row := next((row for row in rows if row[index]), None):
            pivot_row = [each / pivot_row[index] for each in pivot_row]
            reduced = (subtract_rows(row, pivot_row, row[index]) for row in rows)
            rows = [row for row in reduced if any(row)]
            dependent = {k: subtract_rows(r, pivot_row, r[index]) for k, r in dependent.items()}
            dependent[index] = pivot_row
    return Elimination(dependent, rows)


def subtract_rows(row: Row, other: Row, factor: float) -> Row:
    """Return `row - factor * other`, with an exact zero wherever the two cancel."""
    if not factor:
        return row
    differences = ((a, a - factor * b) for a, b in zip(row, other, strict=True))
    return [each * (abs(each) > CANCELLATION_TOLERANCE * abs(a)) + 0.0 for a, each in differences]


def balance_rates(
    matrix: Iterable[Row], rates: Sequence[Expression], adjustable_indices: Iterable[int]
) -> list[Expression]:
    """Return `rates`, with terms added to the first adjustable ones so that the laws hold."""
    balanced = list(rates)
    for index, row in eliminate_states(matrix, adjustable_indices).dependent_rows.items():
        terms = [_scale_term(-weight, term) for _, weight, term in _list_net_terms(row, rates, {})]
        if terms:
            balanced[index] = reduce(
                operator.add, [rates[index], *terms][rates[index] == Number(0) :]
            )
    return balanced


def check_balance(
    matrix: Iterable[Row],
    states: Sequence[str],
    rates: Mapping[str, Expression],
    bounds: Mapping[str, Interval],
    error_code: str,
) -> None:
    """Raise `InputError` unless some rates of the states not in `rates` satisfy every law."""
    adjustable = (index for index, name in enumerate(states) if name not in rates)
    ordered = [rates.get(name, Number(0.0)) for name in states]
    fixed = {name: low for name, (low, high) in bounds.items() if low is not None and low == high}
    for row in eliminate_states(matrix, adjustable).constraints:
        if terms := _list_net_terms(row, ordered, fixed):
            index, _, term = terms[0]
            names = ", ".join([*collect_constants([term]), *collect_variables([term])][:8])
            quantity = " + ".join(
                name if weight == 1 else f"{weight:g}*{name}"
                for name, weight in zip(states, row, strict=True)
                if weight
            ).replace("+ -", "- ")
            raise InputError(
                error_code,
                f'The equations do not keep {quantity[:200]} constant, as "conserved" requires: '
                f"no other rate cancels the term {f'with {names}' if names else 'without names'} "
                f"in the rate of {states[index]!r}. Give a term the same constants in every rate "
                'that has it, or remove the quantity from "conserved".',
            )


def _list_net_terms(
    row: Row, rates: Sequence[Expression], fixed: Mapping[str, float]
) -> list[tuple[int, float, Expression]]:
    """Return the state index, weight and expression of each uncancelled term of `row @ rates`."""
    terms = [
        (index, weight * sign, term)
        for index, weight in enumerate(row)
        if weight
        for sign, term in _iter_terms(rates[index])
    ]
    samples = []
    for seed, limits in enumerate(_SAMPLE_RANGES):
        point = _RandomPoint(fixed, random.Random(seed), limits)
        with suppress(ArithmeticError, ValueError):
            values = [weight * _evaluate_node(term, point) for _, weight, term in terms]
            if all(map(cmath.isfinite, values)):
                samples.append(values)
    unpaired: dict[tuple[complex, ...], list[int]] = {}
    for position in range(len(terms)):
        key = tuple(complex(f"{values[position]:.13g}") for values in samples)
        if samples and (opposites := unpaired.get(tuple(-each for each in key))):
            opposites.pop()
        else:
            unpaired.setdefault(key, []).append(position)
    # The other terms may still cancel as a whole, as those of k*(a - b) and k*b - k*a do.
    positions = sorted(position for each in unpaired.values() for position in each)
    remainders = [[values[position] for position in positions] for values in samples]
    is_zero = all(abs(sum(r)) <= CANCELLATION_TOLERANCE * sum(map(abs, r)) for r in remainders)
    return [] if samples and is_zero else [terms[position] for position in positions]


def _iter_terms(node: Expression, sign: float = 1.0) -> Iterator[tuple[float, Expression]]:
    match node:
        case Operation("+" | "-" as symbol, left, right):
            yield from _iter_terms(left, sign)
            yield from _iter_terms(right, sign if symbol == "+" else -sign)
        case Negation(argument):
            yield from _iter_terms(argument, -sign)
        case Operation("*" | "/" as symbol, left, right):
            for left_sign, term in _iter_terms(left, sign):
                yield left_sign, Operation(symbol, term, right)
        case _ if node != Number(0.0):
            yield sign, node


def _scale_term(weight: float, term: Expression) -> Expression:
    scaled = term if abs(weight) == 1 else abs(weight) * term
    return scaled if weight > 0 else -scaled


class _RandomPoint(dict[str, float]):
    """Draws a value for each name on first use."""

    def __init__(
        self, fixed: Mapping[str, float], rng: random.Random, limits: tuple[float, float]
    ) -> None:
        super().__init__(fixed)
        self._rng, self._limits = rng, limits

    def __missing__(self, name: str) -> float:
        return self.setdefault(name, self._rng.uniform(*self._limits))


def _evaluate_node(node: Expression, point: _RandomPoint) -> complex:
    """Complex arithmetic keeps logarithms and roots defined at any point."""
    match node:
        case Variable(name) | Constant(name, _):
            return complex(point[name])
        case Number(value):
            return complex(value)
        case Negation(argument):
            return 0 - _evaluate_node(argument, point)
        case Call("abs", argument):
            return complex(abs(_evaluate_node(argument, point)))
        case Call("sign", argument):
            real = _evaluate_node(argument, point).real
            return complex((real > 0) - (real < 0))
        case Call(function, argument):
            return getattr(cmath, function)(_evaluate_node(argument, point) + 0j)
        case Operation(symbol, left, right):
            return (
                _OPERATORS[symbol](_evaluate_node(left, point), _evaluate_node(right, point)) + 0j
            )
    raise TypeError(f"{node!r} is not an expression.")
