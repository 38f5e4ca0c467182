"""Algebraic rewrites that preserve a form's function, and a greedy search for the shortest."""

import math
from collections.abc import Iterator
from contextlib import suppress

from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Product,
    Term,
    invert_product,
    iter_sums,
    iter_terms,
    normalize_form,
    replace_at_path,
    scale_form,
)

_MAX_TERMS = 12
"""Longer sums are not rewritten, which bounds the work."""


def shorten_form(
    form: Form, description_length: DescriptionLength, tolerance: float = 1e-7
) -> Form:
    """Rewrite while that shortens the form. Numbers within `tolerance` count as equal."""
    length = description_length.measure_formula(form)
    while True:
        options = [normalize_form(option) for option in _iter_rewrites(form, tolerance)]
        best = min(filter(None, options), key=description_length.measure_formula, default=form)
        if description_length.measure_formula(best) > length - 1e-6:
            return form
        form, length = best, description_length.measure_formula(best)


def _iter_rewrites(form: Form, tolerance: float) -> Iterator[Form]:
    for path, terms in iter_sums(form):
        if 1 < len(terms) <= _MAX_TERMS:
            yield from (
                replace_at_path(form, path, option)
                for option in _factor_common_terms(terms, tolerance)
            )
            yield from (
                replace_at_path(form, path, option)
                for option in _factor_perfect_square(terms, tolerance)
            )
    for path, term in iter_terms(form):
        for index, factor in enumerate(term.factors):
            rest = term.drop_factor(index)
            if factor.is_bracket and len(factor.terms) <= _MAX_TERMS and not factor.free:
                yield from (
                    replace_at_path(form, path, option) for option in _regroup_bracket(rest, factor)
                )
            if factor.function in ("exp", "log") and factor.power == 1 and not factor.free:
                expanded = (
                    _rewrite_exp_as_power if factor.function == "exp" else _expand_logarithm
                )(factor.terms)
                yield from (
                    replace_at_path(form, path, _distribute_term(rest, option))
                    for option in expanded
                )
            if factor.function == "sin":
                double_angle_forms = _apply_double_angle(rest, factor, tolerance)
                yield from (replace_at_path(form, path, option) for option in double_angle_forms)
            for other, match in enumerate(rest.factors[index:], start=index):
                if factor.terms and _have_same_base(factor, match, tolerance):
                    factors = (
                        *rest.factors[:other],
                        factor.with_power(match.power),
                        *rest.factors[other + 1 :],
                    )
                    yield replace_at_path(form, path, (rest._replace(factors=(factor, *factors)),))


def iter_expansions(form: Form) -> Iterator[Form]:
    """Yield the form with one bracket expanded, or with a term's inputs moved into its bracket."""
    for path, term in iter_terms(form):
        for index, factor in enumerate(term.factors):
            rest = term.drop_factor(index)
            if not factor.is_bracket or factor.free:
                continue
            if factor.power in (1, 2):
                rest = rest.multiply_by((factor.with_power(factor.power - 1),))
                yield replace_at_path(form, path, _distribute_term(rest, factor.terms))
            if rest.factors and all(f.input.is_positive and not f.free for f in rest.factors):
                moved = Term(tuple(f.with_power(f.power / factor.power) for f in rest.factors))
                inner = factor.with_terms(_distribute_term(moved, factor.terms))
                yield replace_at_path(form, path, (rest._replace(factors=(inner,)),))


def _distribute_term(rest: Term, terms: Form) -> Form:
    return tuple(
        Term(rest.factors + factors, rest.coefficient * value, rest.free or free)
        for factors, value, free in terms
    )


def _regroup_bracket(rest: Term, bracket: Factor) -> Iterator[Form]:
    """Yield the bracket expanded, and with a product moved into or out of it."""
    power, terms = bracket.power, bracket.terms
    if power == 1:
        yield _distribute_term(rest, terms)
    outside = [
        (factor.with_power(-factor.power / power),) for factor in rest.factors if not factor.free
    ]
    inside = [*(term.factors for term in terms), *((f,) for t in terms for f in t.factors)]
    for extracted in dict.fromkeys([*inside, *outside]):
        is_integer = power == int(power) and all(f.power == int(f.power) for f in extracted)
        is_movable = all(not f.free and (is_integer or f.input.is_positive) for f in extracted)
        if extracted and is_movable and not _may_divide_by_zero(terms, extracted):
            inner = tuple(term.multiply_by(invert_product(extracted)) for term in terms)
            raised = tuple(factor.with_power(factor.power * power) for factor in extracted)
            yield (rest.multiply_by((*raised, bracket.with_terms(inner))),)
    for term in terms:
        scale = term.coefficient if power == int(power) else abs(term.coefficient)
        if not any(term.free for term in terms) and scale != 1:
            yield (
                rest.multiply_by(
                    (bracket.with_terms(scale_form(terms, 1 / scale)),), math.pow(scale, power)
                ),
            )


def _may_divide_by_zero(terms: Form, divisor: Product) -> bool:
    """Return whether dividing `terms` gives a negative power of an input that may be zero."""
    for factor in divisor:
        if not (factor.terms or factor.input.is_positive):
            powers = (sum(f.power for f in t.factors if f.input == factor.input) for t in terms)
            if min(powers) < factor.power > 0:
                return True
    return False


def _rewrite_exp_as_power(exponent: Form) -> Iterator[Form]:
    """Write `exp(k log(u) + v)` as `u**k exp(v)`."""
    for index, (factors, power, free) in enumerate(exponent):
        if [(f.function, f.power, f.free) for f in factors] == [("log", 1, False)]:
            base = Factor(terms=factors[0].terms, power=power, free=free)
            others = replace_at_path(exponent, (index,), ())
            yield (Term((base, Factor("exp", others)) if others else (base,), 1.0, free=False),)


def _expand_logarithm(argument: Form) -> Iterator[Form]:
    """Write `log(u exp(v))` as `log(u) + v`, and `log(u**k)` as `k log(u)`."""
    if len(argument) > 1 or (term := argument[0]).coefficient <= 0:
        return
    for index, factor in enumerate(term.factors):
        if factor.function == "exp" and factor.power == 1 and not factor.free:
            rest = (term.drop_factor(index),)
            log_form = (Term((Factor("log", rest),), 1.0, free=False),)
            yield from (
                expanded + factor.terms for expanded in (log_form, *_expand_logarithm(rest))
            )
    # An even power may hide a negative base.
    if len(term.factors) == 1 and (power := term.factors[0].power) % 2 and power != 1:
        with suppress(OverflowError):
            root = Term(
                (term.factors[0].with_power(1.0),), term.coefficient ** (1 / power), term.free
            )
            yield (Term((Factor("log", (root,)),), power, term.factors[0].free),)


def _apply_double_angle(rest: Term, sine: Factor, tolerance: float) -> Iterator[Form]:
    """Write `sin(u) cos(u)` as `sin(2 u) / 2`."""
    cosine = sine._replace(function="cos")
    for index, other in enumerate(rest.factors):
        is_integer = other.power == sine.power == int(sine.power) and not (other.free or sine.free)
        if is_integer and _have_same_base(cosine, other, tolerance):
            yield (
                rest.drop_factor(index).multiply_by(
                    (sine.with_terms(scale_form(sine.terms, 2.0)),), 0.5**sine.power
                ),
            )


def _factor_common_terms(terms: Form, tolerance: float) -> Iterator[Form]:
    """Factor out the common factors of each group of terms that share one."""
    groups = {
        tuple(
            i
            for i, term in enumerate(terms)
            if _find_matching_factor(factor, term.factors, tolerance)
        )
        for term in terms
        for factor in term.factors
    }
    for group in sorted(groups | {tuple(range(len(terms)))}):
        if len(group) < 2:
            continue
        members = [terms[index] for index in group]
        common = []
        for factor in members[0].factors:
            matches = [_find_matching_factor(factor, term.factors, tolerance) for term in members]
            if all(matches):
                common.append(
                    factor.with_power(min((f.power for f in matches if f), key=abs), factor.free)
                )
        inner = tuple(_divide_term(term, tuple(common), tolerance) for term in members)
        others = tuple(term for index, term in enumerate(terms) if index not in group)
        if all(term.free for term in members):
            yield (*others, Term((*common, Factor(terms=inner))))
            continue
        scale = 1.0 if any(term.free for term in members) else abs(members[0].coefficient)
        yield (
            *others,
            Term((*common, Factor(terms=scale_form(inner, 1 / scale))), scale, free=False),
        )


def _factor_perfect_square(terms: Form, tolerance: float) -> Iterator[Form]:
    """Write `a u**2 + b u v + c v**2` as one square, where it is one."""
    term_indices = {term.factors: index for index, term in enumerate(terms)}
    roots = [
        (index, tuple(f.with_power(f.power / 2) for f in term.factors))
        for index, term in enumerate(terms)
        if all(f.power % 2 == 0 and not f.free for f in term.factors)
    ]
    for n, (i, u) in enumerate(roots):
        for j, v in roots[:n]:
            k = term_indices.get(normalize_form([Term(u + v)])[0].factors, i)
            a, b, c = (terms[index].coefficient for index in (i, k, j))
            if k not in (i, j) and math.isclose(b * b, 4 * a * c, rel_tol=tolerance):
                free = terms[i].free or terms[j].free or terms[k].free
                square = Factor(terms=(Term(u, 1.0, free), Term(v, b / a / 2, free)), power=2.0)
                others = (term for index, term in enumerate(terms) if index not in (i, j, k))
                yield (*others, Term((square,), a, free))


def _divide_term(term: Term, common: Product, tolerance: float) -> Term:
    factors = list(term.factors)
    for factor in common:
        if match := _find_matching_factor(factor, tuple(factors), tolerance):
            factors[factors.index(match)] = match.with_power(
                0.0 if match.free else match.power - factor.power
            )
    return term._replace(factors=tuple(factors))


def _find_matching_factor(factor: Factor, factors: Product, tolerance: float) -> Factor | None:
    """Return a member of `factors` with the same base and an exponent that allows factoring."""
    for other in factors:
        if factor.free or other.free:
            is_compatible = math.isclose(factor.power, other.power, rel_tol=tolerance)
        else:
            is_compatible = factor.power * other.power > 0
        if is_compatible and _have_same_base(factor, other, tolerance):
            return other
    return None


def _have_same_base(first: Factor, second: Factor, tolerance: float) -> bool:
    """Return whether two factors have the same base, with coefficients within `tolerance`."""
    if (first.function, first.input, len(first.terms)) != (
        second.function,
        second.input,
        len(second.terms),
    ):
        return False
    return all(
        math.isclose(a.coefficient, b.coefficient, rel_tol=tolerance)
        and len(a.factors) == len(b.factors)
        and all(
            f.power == g.power and _have_same_base(f, g, tolerance)
            for f, g in zip(a.factors, b.factors, strict=True)
        )
        for a, b in zip(first.terms, second.terms, strict=True)
    )
