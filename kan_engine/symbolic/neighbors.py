"""Neighbors of a form that need no screening: free exponents, and one element removed."""

from collections.abc import Iterator

import numpy as np

from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Path,
    Term,
    iter_sums,
    iter_terms,
    replace_at_path,
)
from kan_engine.symbolic.problem import RegressionProblem

_LINEAR_NEAR_ZERO = frozenset({"sin", "tan", "asin", "atan", "sinh", "tanh"})
_MIN_FRACTION_MAXIMUM = 0.3


def unfreeze_powers(problem: RegressionProblem, form: Form) -> Form:
    """Unfreeze every exponent that can be fitted, and add the missing inputs at exponent 0."""
    linearization = problem.linearize(form)
    positive_inputs = [column for column in problem.inputs if column.is_positive]
    power_count = len(positive_inputs) * len(linearization.compiled.coefficient_indices)
    can_add_inputs = power_count <= min(problem.config.max_free_powers, problem.residual_count / 6)

    complements = list(_iter_complements(problem))

    def can_vary(factor: Factor) -> bool:
        return factor.input.is_positive or problem.columns[factor.input.column_index].min() == 0

    def unfreeze_factor(factor: Factor, path: Path) -> Factor:
        # A bracket's first term keeps its exponents, or the outer ones are not identifiable.
        terms = tuple(
            unfreeze_term(term, (*path, index), is_anchor=factor.is_bracket and not index)
            for index, term in enumerate(factor.terms)
        )
        is_positive = factor.function != "exp" and linearization.get_value(path).min() > 0
        return factor.with_terms(terms).with_power(factor.power, free=bool(is_positive))

    def unfreeze_term(term: Term, path: Path, is_anchor: bool = False) -> Term:
        factors = [
            unfreeze_factor(f, (*path, index))
            if f.terms
            else f.with_power(f.power, can_vary(f) and not is_anchor)
            for index, f in enumerate(term.factors)
        ]
        at_root = len(path) == 1
        if (
            not is_anchor
            and (factors or at_root)
            and (can_add_inputs or (at_root and len(form) == 1))
        ):
            missing_inputs = (
                x for x in positive_inputs if all(x != factor.input for factor in term.factors)
            )
            factors += [Factor(input=column, power=0.0, free=True) for column in missing_inputs]
            factors += [c for c in complements if all(c.terms != f.terms for f in term.factors)]
        return Term(tuple(factors), term.coefficient)

    return tuple(unfreeze_term(term, (index,)) for index, term in enumerate(form))


def _iter_complements(problem: RegressionProblem) -> Iterator[Factor]:
    """Yield `(1 - x)**0` for each input that may be a fraction, such as a porosity."""
    for column, values in zip(problem.inputs, problem.columns, strict=True):
        is_fraction = values.min() >= 0 and _MIN_FRACTION_MAXIMUM < values.max() < 1
        if is_fraction and problem.is_pointwise and not column.origin:
            terms = Term((), 1.0, free=False), Term((Factor(input=column),), -1.0, free=False)
            yield Factor(terms=terms, power=0.0, free=True)


def iter_term_removals(form: Form) -> Iterator[Form]:
    for path, terms in iter_sums(form):
        if len(terms) > 1:
            yield from (replace_at_path(form, (*path, index), ()) for index in range(len(terms)))


def propose_smaller_forms(problem: RegressionProblem, form: Form) -> Iterator[Form]:
    """Yield the form with one term removed, one factor made constant, or one function linear."""
    yield from iter_term_removals(form)
    for path, term in iter_terms(form):
        for index, factor in enumerate(term.factors):
            median = float(np.median(problem.evaluate_form((Term((factor,)),)))) or 1.0
            yield replace_at_path(
                form, path, (Term(term.drop_factor(index).factors, term.coefficient * median),)
            )
            if factor.function in _LINEAR_NEAR_ZERO:
                linearized = Factor(terms=factor.terms, power=factor.power)
                yield replace_at_path(
                    form, path, (term.drop_factor(index).multiply_by((linearized,)),)
                )
