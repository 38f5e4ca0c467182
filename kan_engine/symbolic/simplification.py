"""Simplify an expression against data: merge constants, prune terms and snap constants."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from kan_engine.spec.expression import Expression, count_nodes
from kan_engine.symbolic.conversion import to_expression, to_form
from kan_engine.symbolic.forms import map_terms, normalize_form, unfreeze_coefficients
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, RegressionProblem
from kan_engine.symbolic.pruning import simplify_candidate, snap_constants
from kan_engine.symbolic.tidy import tidy_form

MAX_NODES = 300
"""A larger expression is returned unchanged, which bounds the work."""


def simplify_expression(
    expression: Expression, names: Sequence[str], problem: RegressionProblem
) -> Expression:
    """Return the simplified expression. `names` are the column names of `problem.inputs`."""
    if count_nodes(expression) <= MAX_NODES:
        with suppress(*UNDEFINED_ERRORS), np.errstate(all="ignore"):
            form = to_form(expression, dict(zip(names, problem.inputs, strict=True)))
            # Fixed shifts and scales are freed too, so that they merge. Simple ones snap back.
            form = normalize_form(map_terms(form, lambda term: term._replace(free=True)))
            if fit := problem.fit_form(unfreeze_coefficients(form), max_steps=100):
                simpler = [fit, *simplify_candidate(problem, fit, problem.residual_count)]
                best = min(
                    simpler, key=lambda candidate: candidate.compute_score(problem.residual_count)
                )
                return to_expression(
                    tidy_form(snap_constants(problem, best).form, problem.columns), names
                )
    return expression
