"""Detection of forms with a structure that the data cannot support."""

from collections.abc import Iterator

import numpy as np

from kan_engine.symbolic.forms import Factor, Form, Term, iter_factors, iter_terms
from kan_engine.symbolic.layout import compute_magnitude
from kan_engine.symbolic.problem import RegressionProblem

PERIODIC_FUNCTIONS = frozenset({"sin", "cos", "tan"})


def compute_penalty(problem: RegressionProblem, form: Form) -> float:
    """Return the nats to add for what real laws seldom have. The constants must be snapped."""
    config = problem.config
    return (
        config.pole_penalty * problem.linearize(form).has_pole
        + config.partial_cycle_penalty * has_partial_cycle(problem, form)
        + config.fitted_argument_penalty * sum(1 for _ in _iter_fitted_functions(form))
    )


def has_partial_cycle(problem: RegressionProblem, form: Form) -> bool:
    """Return whether a periodic function with a fitted frequency covers less than its period.

    Such an arc approximates any smooth curve, and its repetition outside the data is unsupported.
    """
    for factor in _iter_fitted_functions(form):
        if factor.function in PERIODIC_FUNCTIONS:
            period = np.pi if factor.function == "tan" or factor.power % 2 == 0 else 2 * np.pi
            if np.ptp(problem.evaluate_form(factor.terms)) < period:
                return True
    return False


def is_degenerate(problem: RegressionProblem, form: Form) -> bool:
    """Return whether `form` has a kink outside the data, or a negligible term in a bracket."""
    for factor in iter_factors(form):
        for values in map(problem.evaluate_form, _iter_unsigned_arguments(factor)):
            if not np.quantile(values, 0.02) < 0 < np.quantile(values, 0.98):
                return True
        if factor.is_bracket and _has_negligible_term(problem, factor.terms):
            return True
    return False


def _iter_unsigned_arguments(factor: Factor) -> Iterator[Form]:
    """Yield the arguments of an absolute value, including squares under a root."""
    if factor.function == "abs":
        yield factor.terms
    elif factor.is_bracket and len(factor.terms) == 1 and factor.power % 1:
        squares = (part for part in factor.terms[0].factors if part.power % 2 == 0)
        yield from (
            (Term((part.with_power(1.0),)),) for part in squares if not part.input.is_positive
        )


def _has_negligible_term(problem: RegressionProblem, terms: Form) -> bool:
    magnitudes = [abs(term.coefficient) * compute_magnitude(term.factors) for term in terms]
    if max(magnitudes) < problem.config.max_term_ratio * min(magnitudes):
        return False
    smallest_term = problem.evaluate_form((terms[magnitudes.index(min(magnitudes))],))
    return bool(
        np.all(
            problem.config.max_term_ratio * np.abs(smallest_term)
            < np.abs(problem.evaluate_form(terms)).max()
        )
    )


def _iter_fitted_functions(form: Form) -> Iterator[Factor]:
    """Yield the functions in whose argument an input has a fitted coefficient."""
    for factor in iter_factors(form):
        if factor.function and any(t.free and t.factors for _, t in iter_terms(factor.terms)):
            yield factor
