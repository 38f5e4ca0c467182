"""Conserved quantities: linear combinations of the states whose rate is zero."""

import math
from collections.abc import Sequence

from kan_engine.spec.base import InputError
from kan_engine.spec.expression import Expression, Negation, Number, Operation, Variable
from kan_engine.spec.parsing import parse_expression

MAX_CONSERVED_QUANTITIES = 64

type _Terms = dict[str | None, float]
"""The coefficient of each state. The key None holds the offset."""


def parse_conserved_quantity(text: str, states: Sequence[str]) -> tuple[float, ...]:
    """Return the coefficient of each of `states` in `text`, or raise `InputError`."""
    terms = _collect_terms(parse_expression(text, states)) or {}
    coefficients = tuple(terms.get(name, 0.0) for name in states)
    if not (any(coefficients) and all(map(math.isfinite, coefficients))):
        raise InputError(
            "invalid_task",
            f'"conserved" has {text[:80]!r}, which is not a sum of states with numbers as '
            'coefficients, such as "A + 2*B".',
        )
    return coefficients


def _collect_terms(node: Expression) -> _Terms | None:
    """Return None unless `node` is affine in the variables and has no constant to fit."""
    match node:
        case Variable(name):
            return {name: 1.0}
        case Number(value):
            return {None: value}
        case Negation(argument):
            return _collect_terms(-1 * argument)
        case Operation(operator, left, right):
            first, second = _collect_terms(left), _collect_terms(right)
            if first is None or second is None:
                return None
            if operator in ("+", "-"):
                sign = 1 if operator == "+" else -1
                return {k: first.get(k, 0.0) + sign * second.get(k, 0.0) for k in first | second}
            if operator == "*" and first.keys() == {None}:
                first, second = second, first
            if operator != "**" and second.keys() == {None} and (operator == "*" or second[None]):
                factor = second[None] if operator == "*" else 1 / second[None]
                return {key: factor * value for key, value in first.items()}
    return None
