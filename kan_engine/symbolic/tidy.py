"""Select, among equal ways to write a form, the one whose constants a reader can interpret.

The search's normal form scales each bracket so that its first term is 1. Here a constant becomes a
position (`x - 661.7`), a half-saturation point (`1.3 + S`) or a scale (`t/700`). No step changes
the function or the number of constants.
"""

import math
from collections.abc import Sequence

from kan_engine.arrays import Array
from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Input,
    Product,
    Term,
    invert_product,
    map_terms,
    normalize_form,
)
from kan_engine.symbolic.layout import compute_magnitude

MIN_ROOT_RATIO = 0.5
"""`1 - k*x` becomes `x - 1/k` if `k*x` is typically larger than this."""
MIN_DOMINANT_RATIO = 4.0
"""`1 + k*x` becomes `x + 1/k` if `k*x` is typically larger than this."""
MAX_DIVISOR_COEFFICIENT = 0.1
"""A smaller coefficient in a nested sum is written as a division."""
MIN_SCALED_POWER = 0.2
"""`k*x**p` becomes `(x/x0)**p` only above this exponent, since x0 is `k**(-1/p)`."""


def tidy_form(form: Form, columns: Array) -> Form:
    """Return the form for output, which is not in normal form.

    Args:
        columns: The values of the inputs, less their origins, with shape (inputs, rows).
    """
    centered = map_terms(rescale_brackets(form), lambda term: _center_polynomials(term, columns))
    return map_terms(map_terms(centered, _write_nested_scales), _merge_roots)


def rescale_brackets(form: Form) -> Form:
    """Clear the fractions inside denominators, and select each bracket's unit coefficient."""

    def rescale_term(term: Term) -> Term:
        for index, factor in enumerate(term.factors):
            if factor.is_bracket and len(factor.terms) > 1:
                term = _select_unit_coefficient(_clear_fractions(term, index), index)
        return term

    return normalize_form(map_terms(form, rescale_term))


def _clear_fractions(term: Term, index: int) -> Term:
    """Write `a/(1 + k/x)` as `a*x/(x + k)`, for the bracket at `index`."""
    bracket = term.factors[index]
    has_constants = any(abs(inner.coefficient) != 1 for inner in bracket.terms)
    if bracket.free or bracket.power > 0 or bracket.power % 1 or not has_constants:
        return term
    lowest: dict[Input, float] = {}
    for factors, _, _ in bracket.terms:
        if all(f.power < 0 and not (f.free or f.terms) for f in factors):
            lowest |= {f.input: min(f.power, lowest.get(f.input, 0.0)) for f in factors}
    common = tuple(Factor(input=column, power=-power) for column, power in lowest.items())
    cleared = bracket.with_terms(normalize_form(t.multiply_by(common) for t in bracket.terms))
    outside = tuple(factor.with_power(-factor.power * bracket.power) for factor in common)
    factors = (*term.factors[:index], cleared, *term.factors[index + 1 :], *outside)
    return term._replace(factors=factors)


def _select_unit_coefficient(term: Term, index: int) -> Term:
    """Move the scale of the bracket at `index` between it and the term's fitted coefficient."""
    bracket = term.factors[index]
    fixed_count, anchor = sum(not t.free for t in bracket.terms), _find_anchor(term, bracket)
    # The scale is one constant, which is outside the bracket or, as in (a*x + b)**2, inside it.
    has_inner_scale = not term.free and fixed_count == 0 and bool(anchor)
    if anchor is None or not (has_inner_scale or (term.free and fixed_count == 1)):
        return term
    scale = bracket.terms[anchor].coefficient
    scale = abs(scale) if bracket.free or bracket.power % 1 else scale
    terms = tuple(
        Term(factors, value / scale, free=position != anchor)
        for position, (factors, value, _) in enumerate(bracket.terms)
    )
    factors = (*term.factors[:index], bracket.with_terms(terms), *term.factors[index + 1 :])
    return Term(factors, term.coefficient * math.pow(scale, bracket.power))


def _find_anchor(term: Term, bracket: Factor) -> int | None:
    """Return the index of the bracket's term that should have the coefficient 1."""
    products = [inner.factors for inner in bracket.terms]
    is_plain = [all(not (f.free or f.terms or f.input.origin) for f in each) for each in products]
    if not (bracket.free or bracket.power % 1):
        [outer] = normalize_form([Term(tuple(f for f in term.factors if not f.terms))])
        # In a saturation, the numerator's own product is the one that the constants compare with.
        shared = [k for k, each in enumerate(products) if is_plain[k] and _divides(each, outer)]
        if bracket.power < 0 and shared:
            highest = max(shared, key=lambda k: sum(factor.power for factor in products[k]))
            if all(_divides(products[k], bracket.terms[highest]) for k in shared):
                return highest
        if [[f.power for f in each] for each in products] == [[], [1.0]] and is_plain[1]:
            constant, slope = (inner.coefficient for inner in bracket.terms)
            ratio = slope * compute_magnitude(products[1]) / constant
            if not -MIN_ROOT_RATIO < ratio < MIN_DOMINANT_RATIO:
                return 1
    return None if products[0] else 0


def _divides(product: Product, term: Term) -> bool:
    powers = {factor.input: factor.power for factor in term.factors}
    return bool(product) and all(0 < f.power <= powers.get(f.input, 0.0) for f in product)


def _center_polynomials(term: Term, columns: Array) -> Term:
    """Write a nested quadratic as `a*(x - c)**2 + d`, and `a*(x - origin) + b` as `a*(x - c)`."""
    for index, factor in enumerate(term.factors):
        if not (polynomial := _match_polynomial(factor)):
            continue
        column, coefficients = polynomial
        if len(coefficients) == 3:
            values, vertex = columns[column.column_index], -coefficients[1] / (2 * coefficients[2])
            is_inside = values.min() < vertex < values.max()
            centered = _complete_square(term, factor, *polynomial) if is_inside else None
        else:
            centered = _move_root(term, factor, *polynomial) if column.origin else None
        if centered:
            factors = (*term.factors[:index], *centered.factors, *term.factors[index + 1 :])
            term = Term(factors, centered.coefficient, term.free)
    return term


def _complete_square(
    term: Term, factor: Factor, column: Input, coefficients: Sequence[float]
) -> Term | None:
    """Return the centered `factor` with the term's new coefficient, or None if there is none."""
    constant, slope, curvature = coefficients
    vertex = -slope / (2 * curvature)
    square, level = _make_difference(column, vertex).with_power(2.0), constant + slope * vertex / 2
    if not constant:
        if not (term.free and all(inner.free for inner in factor.terms) and abs(level) < 700):
            return None
        peak = factor.with_terms((Term((square,), curvature),))
        return Term((peak,), term.coefficient * math.exp(level))
    if all(inner.free for inner in factor.terms):
        terms = Term((), level), Term((square,), curvature)
        return Term((factor.with_terms(terms),), term.coefficient)
    if (
        factor.is_bracket
        and term.free
        and level / curvature > 0
        and (level > 0 or factor.power == -1)
    ):
        terms = Term((), 1.0, free=False), Term((square,), curvature / level)
        return Term((factor.with_terms(terms),), term.coefficient * level**factor.power)
    return None


def _move_root(
    term: Term, factor: Factor, column: Input, coefficients: Sequence[float]
) -> Term | None:
    constant, slope = coefficients
    difference, (first, second) = _make_difference(column, -constant / slope), factor.terms
    if first.free and (second.free or not (factor.is_bracket and term.free)):
        scaled = Term((difference,), slope, second.free)
        return Term((factor.with_terms((scaled,)),), term.coefficient)
    is_integer_power = factor.power == int(factor.power) and not factor.free
    if factor.is_bracket and term.free and (is_integer_power or slope > 0):
        power = difference.with_power(factor.power, factor.free)
        return Term((power,), term.coefficient * slope**factor.power)
    return None


def _match_polynomial(factor: Factor) -> tuple[Input, Sequence[float]] | None:
    """Return the input and the coefficients, if the nested sum has degree 1 or 2 in one input."""
    terms = factor.terms
    if factor.function in ("sin", "cos") or not any(term.free for term in terms):
        return None
    if factor.function == "exp" and len(terms) == 2 and terms[0].factors:
        terms = (Term((), 0.0), *terms)
    products = [term.factors for term in terms]
    if len(products) in (2, 3) and products[1]:
        column, powers = products[1][0].input, range(1, len(products))
        if products == [(), *((Factor(input=column, power=float(power)),) for power in powers)]:
            return column, [term.coefficient for term in terms]
    return None


def _make_difference(column: Input, offset: float) -> Factor:
    """Return the bracket `x - (origin + offset)`, in which the subtrahend is fitted."""
    variable = Term((Factor(input=column._replace(origin=0.0)),), 1.0, free=False)
    return Factor(terms=(variable, Term((), -(column.origin + offset))))


def _write_nested_scales(term: Term) -> Term:
    factors = (f.with_terms(tuple(map(_write_scale, f.terms))) for f in term.factors)
    return term._replace(factors=tuple(factors))


def _write_scale(term: Term) -> Term:
    """Write `k*x**p` as `(x/x0)**p` if p is fitted, and a small `k*x` as `x/x0`."""
    if not (term.free and term.factors):
        return term
    sign, magnitude = math.copysign(1.0, term.coefficient), abs(term.coefficient)
    first, *others = term.factors
    if first.free and not (others or first.terms) and abs(first.power) > MIN_SCALED_POWER:
        ratio = (first.with_power(1.0), _make_divisor(magnitude ** (-1 / first.power)))
        base = Term(ratio if first.power > 0 else invert_product(ratio), 1.0, free=False)
        return Term((Factor(terms=(base,), power=abs(first.power), free=True),), sign, free=False)
    if magnitude < MAX_DIVISOR_COEFFICIENT and all(factor.power > 0 for factor in term.factors):
        return Term((*term.factors, _make_divisor(1 / magnitude)), sign, free=False)
    return term


def _merge_roots(term: Term) -> Term:
    """Write `sqrt(a)/sqrt(b)` as `sqrt(a/b)`."""
    roots = [f for f in term.factors if f.input.is_positive and abs(f.power) == 0.5 and not f.free]
    if len(roots) < 2:
        return term
    power = max(factor.power for factor in roots)
    base = Term(tuple(f.with_power(f.power / power) for f in roots), 1.0, free=False)
    others = (factor for factor in term.factors if factor not in roots)
    return term._replace(factors=(*others, Factor(terms=(base,), power=power)))


def _make_divisor(value: float) -> Factor:
    return Factor(terms=(Term((), value),), power=-1.0)
