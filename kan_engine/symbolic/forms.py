"""The search's normal form: a sum of products of powers, whose bases may hold further sums.

A product of one-variable factors is a LeanKAN node, and a function of a sum is an edge of the next
layer, so a form is a small KAN whose edges are already symbolic.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kan_engine.spec.expression import PRIMITIVES


class Input(NamedTuple):
    """An input column, with the properties of its values that the algebra depends on."""

    column_index: int
    scale: float = 1.0
    """The median magnitude. Fits divide by it, so that they do not depend on units."""
    is_positive: bool = False
    origin: float = 0.0
    """The input is the column minus this. The other fields describe that difference."""


class Factor(NamedTuple):
    """A power of an input, of a bracketed sum, or of a function of a sum."""

    function: str = ""
    terms: "Form" = ()
    input: Input = Input(-1)
    power: float = 1.0
    free: bool = False
    """Whether the power is fitted."""

    @property
    def is_bracket(self) -> bool:
        return bool(self.terms) and not self.function

    def with_power(self, power: float, free: bool = False) -> "Factor":
        return Factor(self.function, self.terms, self.input, power, free)

    def with_terms(self, terms: "Form") -> "Factor":
        return Factor(self.function, terms, self.input, self.power, self.free)


class Term(NamedTuple):
    factors: "Product" = ()
    coefficient: float = 1.0
    free: bool = True
    """Whether the coefficient is fitted."""

    @property
    def has_free_powers(self) -> bool:
        return any(factor.free and not factor.terms for factor in self.factors)

    def drop_factor(self, index: int) -> "Term":
        return Term(self.factors[:index] + self.factors[index + 1 :], self.coefficient, self.free)

    def multiply_by(self, factors: "Product", number: float = 1.0) -> "Term":
        return Term(self.factors + factors, self.coefficient * number, self.free)


type Product = tuple[Factor, ...]
type Form = tuple[Term, ...]
type Path = tuple[int, ...]
"""Indices of a term, a factor of it, a term of that, and so on. The root sum's path is empty."""

_ODD_FUNCTIONS = frozenset({"sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "sign"})
_EVEN_FUNCTIONS = frozenset({"cos", "cosh", "abs"})
_MAX_EXPONENT = 200


def iter_sums(form: Form, path: Path = ()) -> Iterator[tuple[Path, Form]]:
    """Yield the root sum and every nested sum, each with its path."""
    yield path, form
    for t, term in enumerate(form):
        for f, factor in enumerate(term.factors):
            if factor.terms:
                yield from iter_sums(factor.terms, (*path, t, f))


def iter_terms(form: Form) -> Iterator[tuple[Path, Term]]:
    for path, terms in iter_sums(form):
        for index, term in enumerate(terms):
            yield (*path, index), term


def iter_factors(form: Form) -> Iterator[Factor]:
    return (factor for _, term in iter_terms(form) for factor in term.factors)


def collect_inputs(form: Form) -> set[Input]:
    return {factor.input for factor in iter_factors(form) if not factor.terms}


def replace_at_path(form: Form, path: Path, terms: Form) -> Form:
    """Replace the sum, or the single term, at `path` by `terms`."""
    if not path:
        return terms
    t = path[0]
    if len(path) > 1:
        f, (factors, coefficient, free) = path[1], form[t]
        inner = factors[f].with_terms(replace_at_path(factors[f].terms, path[2:], terms))
        terms = (Term((*factors[:f], inner, *factors[f + 1 :]), coefficient, free),)
    return (*form[:t], *terms, *form[t + 1 :])


def map_terms(form: Form, transform: Callable[[Term], Term]) -> Form:
    """Apply `transform` to every term, innermost first."""

    def transform_nested(term: Term) -> Term:
        factors = tuple(
            f.with_terms(map_terms(f.terms, transform)) if f.terms else f for f in term.factors
        )
        return Term(factors, term.coefficient, term.free)

    return tuple(transform(transform_nested(term)) for term in form)


def substitute_argument(form: Form, argument: Form) -> Form:
    """Replace the one input of `form` by `argument`. The result is not normalized."""

    def substitute(term: Term) -> Term:
        factors = (
            f if f.terms else Factor("", argument, power=f.power, free=f.free) for f in term.factors
        )
        return term._replace(factors=tuple(factors))

    return map_terms(form, substitute)


def scale_form(form: Form, number: float) -> Form:
    return tuple(Term(factors, value * number, free) for factors, value, free in form)


def invert_product(factors: Product) -> Product:
    return tuple(factor.with_power(-factor.power, factor.free) for factor in factors)


def normalize_form(terms: Iterable[Term]) -> Form:
    """Merge like terms and factors, remove neutral elements, and sort.

    Raises `ArithmeticError` or `ValueError` if a constant subexpression is undefined.
    """
    merged: dict[Product, Term] = {}
    for original in terms:
        for term in _flatten_term(_normalize_term(original)):
            if match := merged.get(term.factors):
                total = term.coefficient + match.coefficient
                term = Term(term.factors, total, term.free or match.free)
            merged[term.factors] = term
    kept = [term for term in merged.values() if term.coefficient]
    return tuple(sorted(kept, key=lambda term: (len(term.factors), term.factors)))


def _flatten_term(term: Term) -> Form:
    """Distribute the coefficient of a term whose only factor is a bracket."""
    if len(term.factors) == 1 and (bracket := term.factors[0]).is_bracket:
        has_tied_coefficients = term.free and sum(not inner.free for inner in bracket.terms) > 1
        if bracket.power == 1 and not bracket.free and not has_tied_coefficients:
            return tuple(
                Term(factors, value * term.coefficient, free or term.free)
                for factors, value, free in bracket.terms
            )
    return (term,)


@lru_cache(maxsize=4096)
def _normalize_term(term: Term) -> Term:
    coefficient, free = term.coefficient, term.free
    merged: dict[tuple[str, Form, Input], Factor] = {}
    exponent: list[Term] = []
    for original in term.factors if coefficient else ():
        if original.power == 0 and not original.free:
            continue
        parts: Product = (original,)
        if original.terms:
            parts, number, is_fitted = _normalize_factor(original, term.free)
            coefficient, free = coefficient * number, free or is_fitted
        for factor in parts:
            if factor.function == "exp":
                exponent += scale_form(factor.terms, factor.power)
            elif match := merged.get(factor[:3]):
                merged[factor[:3]] = factor.with_power(
                    factor.power + match.power, factor.free or match.free
                )
            else:
                merged[factor[:3]] = factor
    factors = [factor for factor in merged.values() if factor.power or factor.free]
    if inner := normalize_form(exponent) if exponent else ():
        shift = inner[0]
        if not shift.factors and (len(inner) == 1 or free) and _is_safe_exponent(shift.coefficient):
            coefficient, free = coefficient * math.exp(shift.coefficient), free or shift.free
            inner = inner[1:]
        factors += [Factor("exp", inner)] if inner else []
    return Term(tuple(sorted(factors)), coefficient, free)


def _is_safe_exponent(exponent: float) -> bool:
    return abs(exponent) < _MAX_EXPONENT


def _normalize_factor(factor: Factor, has_free_coefficient: bool) -> Term:
    """Return a normalized term equal to `factor`.

    `has_free_coefficient` says whether the enclosing term's coefficient is fitted.
    """
    terms, function, power = normalize_form(factor.terms), factor.function, factor.power
    if not any(term.factors for term in terms):
        value = sum(term.coefficient for term in terms)
        if function:
            with np.errstate(all="raise", under="ignore"):
                value = float(getattr(np, PRIMITIVES[function].numpy)(value))
        return Term((), math.pow(value, power), any(term.free for term in terms))
    if not function:
        return _normalize_bracket(factor.with_terms(terms), has_free_coefficient)
    sign = 1.0
    if power == int(power) and not factor.free:
        if terms[-1].coefficient < 0 and (
            function in _ODD_FUNCTIONS or function in _EVEN_FUNCTIONS
        ):
            terms, sign = scale_form(terms, -1), -1.0 if function in _ODD_FUNCTIONS else 1.0
        if function in ("sin", "cos") and not terms[0].factors:
            function, terms, phase_sign = _reduce_phase(function, terms)
            sign *= phase_sign
        if function == "log" and len(terms) == 1:
            terms, sign = _extract_log_power(terms[0])
    return Term((Factor(function, terms, factor.input, power, factor.free),), sign**power, False)


def _extract_log_power(term: Term) -> tuple[Form, float]:
    """Extract the first exponent from the logarithm of a product of positive inputs."""
    first = term.factors[0]
    if term.coefficient <= 0 or any(f.free or not f.input.is_positive for f in term.factors):
        return (term,), 1.0
    factors = tuple(factor.with_power(factor.power / abs(first.power)) for factor in term.factors)
    inner = Term(factors, math.pow(term.coefficient, 1 / abs(first.power)), term.free)
    return (inner,), abs(first.power)


def _reduce_phase(function: str, terms: Form) -> tuple[str, Form, float]:
    """Reduce the phase of a sine or cosine modulo pi/2; return function, argument and sign."""
    phase = terms[0]
    quarter_turns = round(phase.coefficient / (math.pi / 2))
    rest = phase._replace(coefficient=phase.coefficient - quarter_turns * math.pi / 2)
    quadrant = (quarter_turns + (function == "cos")) % 4
    terms = (rest, *terms[1:]) if rest.coefficient else terms[1:]
    return "cos" if quadrant % 2 else "sin", terms, -1.0 if quadrant > 1 else 1.0


def _normalize_bracket(factor: Factor, has_free_coefficient: bool) -> Term:
    terms, power = factor.terms, factor.power
    is_integer = power == int(power) and not factor.free
    if len(terms) == 1:
        inner, coefficient, free = terms[0]
        if is_integer or (coefficient > 0 and all(part.input.is_positive for part in inner)):
            parts = tuple(
                part.with_power(part.power * power, part.free or factor.free) for part in inner
            )
            return Term(parts, math.pow(coefficient, power), free)
    # The bracket's scale is redundant with the outer coefficient: fix an inner term at 1.
    anchors = [index for index, term in enumerate(terms) if not term.has_free_powers]
    if has_free_coefficient and anchors and all(term.free for term in terms):
        anchor = terms[anchors[0]]
        scale = anchor.coefficient if is_integer else abs(anchor.coefficient)
        fixed = Term(anchor.factors, anchor.coefficient / scale, free=False)
        terms = replace_at_path(scale_form(terms, 1 / scale), (anchors[0],), (fixed,))
        return Term((factor.with_terms(terms),), math.pow(scale, power), False)
    return Term((factor,), 1.0, False)


def unfreeze_coefficients(form: Form) -> Form:
    """Unfreeze the root's coefficients and each bracket's fixed one, whose sign may change."""

    def unfreeze(terms: Form) -> Form:
        return tuple(Term(factors, coefficient) for factors, coefficient, _ in terms)

    def unfreeze_brackets(term: Term) -> Term:
        if not term.free:
            return term
        factors = (
            f.with_terms(unfreeze(f.terms))
            if f.is_bracket and sum(not t.free for t in f.terms) == 1
            else f
            for f in term.factors
        )
        return Term(tuple(factors), term.coefficient)

    return map_terms(unfreeze(form), unfreeze_brackets)
