"""Initial forms for a rate: linear terms plus one saturating function of one variable.

Greedy selection misses these, because along one trajectory a polynomial imitates the saturating
term closely, and no single move replaces that polynomial.
"""

from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.forms import Factor, Form, Input, Term, normalize_form
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, RegressionProblem
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG

_ONE = Term((), 1.0, free=False)


def propose_saturating_forms(problem: RegressionProblem) -> Iterator[Form]:
    """Yield a fitted form for each Hill and logistic function of each variable."""
    linear = (Term(), *(Term((Factor(input=each),)) for each in problem.inputs))
    for variable, column in zip(problem.inputs, problem.columns, strict=True):
        if column.min() == column.max():
            continue
        for starts in (
            *_iter_hill_terms(variable, column),
            *_iter_logistic_terms(variable, column),
        ):
            with suppress(*UNDEFINED_ERRORS):
                fits = (problem.fit_form(normalize_form((*linear, term))) for term in starts)
                if best := min(filter(None, fits), key=attrgetter("log_rmse"), default=None):
                    yield best.form


def _iter_hill_terms(variable: Input, column: Array) -> Iterator[list[Term]]:
    """Yield the starts of x**n / (1 + k*x**n) and of 1 / (1 + k*x**n), for each n."""
    if column.min() < 0:
        return
    midpoints = np.quantile(column[column > 0], [0.1, 0.9]).tolist()
    for exponent in CONFIG.hill_exponents:
        power = Factor(input=variable, power=exponent)
        denominators = [
            (_ONE, Term((power,), float(np.power(each, -exponent)))) for each in midpoints
        ]
        # With the constant term the two are equivalent, but they are pruned to different forms.
        for numerator in ((power,), ()):
            yield [Term((*numerator, Factor(terms=each, power=-1.0))) for each in denominators]


def _iter_logistic_terms(variable: Input, column: Array) -> Iterator[list[Term]]:
    """Yield the starts of 1 / (1 + exp(a*x + b)), for each sign of a."""
    low, high = float(column.min()), float(column.max())
    for slope in (2 / (high - low), -2 / (high - low)):
        arguments = (
            (Term((Factor(input=variable),), slope), Term((), -slope * midpoint))
            for midpoint in (0.9 * low + 0.1 * high, 0.1 * low + 0.9 * high)
        )
        exponentials = (Term((Factor("exp", each),), 1.0, free=False) for each in arguments)
        yield [Term((Factor(terms=(_ONE, each), power=-1.0),)) for each in exponentials]
