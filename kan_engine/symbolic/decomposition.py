"""Separability and symmetries, read from a fitted form that serves as a smooth surrogate."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.candidate_library import CandidateLibrary
from kan_engine.symbolic.forms import (
    Factor,
    Form,
    Input,
    Term,
    collect_inputs,
    map_terms,
    normalize_form,
)
from kan_engine.symbolic.layout import compute_magnitude, make_unit_term
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, RegressionProblem
from kan_engine.symbolic.single_index import (
    compute_log_derivatives,
    detect_single_index,
    regress_single_index,
)
from kan_engine.symbolic.sites import reduce_powers
from kan_engine.symbolic.skeleton_fit import Decomposition

MIN_POWER = 0.25
"""With exponents near 0, a sum of powers is the logarithm of a product."""


def iter_decompositions(library: CandidateLibrary, form: Form) -> Iterator[Decomposition]:
    """Yield the ways in which `form` has, within its error, a part with a single argument."""
    problem = library.problem
    if len(problem.inputs) == 1:
        yield Decomposition((make_unit_term((Factor(input=problem.inputs[0]),)),))
        return
    index_models = detect_single_index(problem, form), regress_single_index(library)
    for index_product, outer in dict.fromkeys(filter(None, index_models)):
        for product in dict.fromkeys([reduce_powers(index_product), index_product]):
            yield Decomposition((make_unit_term(product),), (make_unit_term(outer),))
    observations, used = problem.observations, collect_inputs(form)
    values = problem.evaluate_form(form)
    tolerance = problem.config.separability_tolerance * np.linalg.norm(
        observations.target - observations.apply_operator(values)
    )
    for column in sorted(used) if len(used) > 1 else ():
        own = [f for f in form[0].factors if collect_inputs((Term((f,)),)) == {column}]
        if len(form) == 1 and sum(bool(factor.terms) for factor in own) > 1:
            # Several factors of one input may approximate a single shorter one.
            others = Term(tuple(f for f in form[0].factors if f not in own), form[0].coefficient)
            yield Decomposition((make_unit_term((Factor(input=column),)),), multiplier=(others,))
            continue
        with suppress(*UNDEFINED_ERRORS):
            rest = _fix_inputs(form, {column})
            part = problem.evaluate_form(_fix_inputs(form, used - {column}))
            center = problem.evaluate_form(_fix_inputs(form, used))
            if _is_power_law(problem, column, part):
                continue
            argument, rest_values = (
                (make_unit_term((Factor(input=column),)),),
                problem.evaluate_form(rest),
            )
            for approximation, parts in (
                (rest_values * part / center, Decomposition(argument, multiplier=rest)),
                (rest_values + part - center, Decomposition(argument, addend=rest)),
            ):
                if np.linalg.norm(observations.apply_operator(approximation - values)) < tolerance:
                    yield parts
                    break
    if len(used) > 1 and (terms := _detect_additive_argument(problem, form, sorted(used))):
        yield Decomposition(terms)


def _detect_additive_argument(problem: RegressionProblem, form: Form, inputs: list[Input]) -> Form:
    """Return the sum of powers of `inputs` of which `form` is a function, or the empty form.

    For g(a x**p + b y**q), the ratio of the derivatives by log(y) and log(x) is the power law
    (b q / a p) y**q / x**p, whatever g is.
    """
    if not all(column.is_positive for column in inputs):
        return ()
    indices = [column.column_index for column in inputs]
    derivatives = compute_log_derivatives(problem, form)[1][indices]
    logs, count = np.log(problem.observations.inputs[indices]), len(inputs)
    ratios = derivatives[1:] / derivatives[0]
    signs = np.sign(np.median(ratios, axis=1))
    # A ratio is only as precise as its smaller derivative.
    weights = np.minimum(np.abs(derivatives[1:]), np.abs(derivatives[0])) * (
        ratios * signs[:, None] > 0
    )
    design = np.zeros((count - 1, len(logs[0]), 2 * count - 1))
    for k in range(1, count):
        design[k - 1, :, 0], design[k - 1, :, k], design[k - 1, :, count + k - 1] = (
            -logs[0],
            logs[k],
            1,
        )
    target = np.nan_to_num(np.log(np.abs(ratios)) * weights, posinf=0, neginf=0).ravel()
    design = np.nan_to_num(design * weights[..., None]).reshape(len(target), -1)
    solution = np.linalg.lstsq(design, target)[0]
    powers, error = (
        solution[:count],
        np.linalg.norm(design @ solution - target) / np.linalg.norm(weights),
    )
    if not (error < problem.config.max_additive_error and np.abs(powers).min() > MIN_POWER):
        return ()
    coefficients = np.r_[1, signs * np.exp(solution[count:]) * powers[0] / powers[1:]]
    return tuple(
        make_unit_term((Factor(input=column, power=power, free=True),)).multiply_by((), value)
        for column, power, value in zip(inputs, powers.tolist(), coefficients.tolist(), strict=True)
    )


def _is_power_law(problem: RegressionProblem, column: Input, values: Array) -> bool:
    logs = np.log(np.abs([problem.columns[column.column_index], values]))
    return bool(abs(np.corrcoef(logs)[0, 1]) > 1 - 1e-9)


def _fix_inputs(form: Form, fixed: set[Input]) -> Form:
    """Return the form with each of the inputs `fixed` at its typical magnitude."""

    def fix_term(term: Term) -> Term:
        kept = tuple(factor for factor in term.factors if factor.input not in fixed)
        removed = tuple(factor for factor in term.factors if factor.input in fixed)
        return Term(kept, term.coefficient * compute_magnitude(removed), term.free or bool(removed))

    if not (result := normalize_form(map_terms(form, fix_term))):
        raise ValueError("The form is 0 at the fixed inputs.")
    return result
