"""Candidate formulas for the rates of an ODE, from regressions along a fitted path."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array, as_array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.dynamics.trainer import FitState
from kan_engine.spec.expression import Constant, Expression, count_nodes
from kan_engine.symbolic.conversion import to_expression, to_form
from kan_engine.symbolic.forms import (
    normalize_form,
    scale_form,
    unfreeze_coefficients,
)
from kan_engine.symbolic.problem import (
    UNDEFINED_ERRORS,
    Candidate,
    RegressionProblem,
    describe_inputs,
)
from kan_engine.symbolic.search import FormSearch
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.integral_matching import build_integral_systems
from kan_engine.tasks.ode.formulas.rate_forms import make_rate_description_length
from kan_engine.tasks.ode.formulas.saturation import propose_saturating_forms


def supports_integral_matching(fit: FitState) -> bool:
    """Return False if the regressions must use the rates of `fit.field` instead."""
    is_measured = fit.data.observed.any(axis=0).all()
    return len(fit.data) <= CONFIG.max_integral_samples and bool(is_measured)


def build_rate_problems(
    fit: FitState, scaling: OdeScaling, states: Sequence[int]
) -> list[RegressionProblem]:
    """Return a regression for the whole rate of each of `states`, in the user's units."""
    fit = replace(fit, path=fit.data.values) if fit.is_noise_free else fit
    columns = scaling.invert_values(as_array(fit.points)).T.copy()
    if not states or not supports_integral_matching(fit):
        rates = scaling.invert_rates(as_array(fit.field.evaluate(fit.points)), columns.T)
        return [_build_pointwise_problem(columns, rates[:, state]) for state in states]
    inputs, description_length, systems = (
        describe_inputs(columns),
        make_rate_description_length(len(columns)),
        build_integral_systems(fit),
    )
    rate_scales = scaling.compute_state_scales(columns.T) / scaling.time_scale
    return [
        RegressionProblem(
            inputs,
            columns,
            systems[state].target,
            description_length,
            operator=systems[state].operator / rate_scales[:, [state]],
            error_floor=CONFIG.whitened_error_floor,
        )
        for state in states
    ]


def build_source_problem(fit: FitState, scaling: OdeScaling) -> RegressionProblem:
    """Return the regression for a field's network, which is the same at every grid point."""
    field = fit.field
    assert field.network
    x, input_indices = field.layout.gather_inputs(fit.points), field.layout.input_indices[0]
    columns = (as_array(x) * scaling.scale[input_indices] + scaling.center[input_indices]).T
    return _build_pointwise_problem(
        columns, as_array(field.network.evaluate(x))[:, 0] * scaling.rate_scale[0]
    )


def _build_pointwise_problem(columns: Array, rates: Array) -> RegressionProblem:
    """Return the regression on a model's `rates` at `columns` (variables, samples)."""
    rows = np.random.default_rng(0).permutation(len(rates))[: CONFIG.max_rate_rows]
    inputs, description_length, rates = (
        describe_inputs(columns),
        make_rate_description_length(len(columns)),
        np.nan_to_num(rates),
    )
    floor = CONFIG.network_relative_error * float(rates.std())
    return RegressionProblem(
        inputs, columns[:, rows], rates[rows], description_length, error_floor=floor
    )


class RateOptions(NamedTuple):
    """Formulas for one rate that are worth simulating, best first."""

    general: list[Expression]
    polynomial: list[Expression]
    """These are simulated however much better the general ones fit the regression."""


def search_rate(
    names: Sequence[str],
    search_space: SearchSpace,
    problem: RegressionProblem,
    known: Sequence[Expression],
) -> RateOptions:
    """Search one rate. The `known` expressions, from an earlier pass, are further starts."""
    search_space = _limit_search_space(search_space)
    polynomials = _search_polynomials(search_space, problem)
    search = FormSearch(problem, search_space)
    search.refit_candidates(polynomials.select_best(2))
    inputs = dict(zip(names, problem.inputs, strict=True))
    for expression in known:
        with suppress(*UNDEFINED_ERRORS):
            search.add_forms([to_form(expression, inputs)])
    search.try_initial_forms()
    if not search.is_solved and search.best.log_rmse < CONFIG.max_saturation_log_rmse:
        search.add_forms(filter(search_space.allows_form, propose_saturating_forms(problem)))
    search.run_expansions(CONFIG.max_expansions)
    is_correlated = problem.is_pointwise or search.best.log_rmse < CONFIG.noise_free_log_rmse
    sample_size = CONFIG.correlated_sample_size if is_correlated else problem.residual_count
    general = _select_diverse_candidates(search, sample_size, CONFIG.max_options)
    sparse = _select_diverse_candidates(
        polynomials, min(sample_size, CONFIG.max_polynomial_sample_size), CONFIG.max_options // 2
    )
    return RateOptions(*(_to_expressions(each, names, search_space) for each in (general, sparse)))


def search_polynomial_rate(
    names: Sequence[str], search_space: SearchSpace, problem: RegressionProblem
) -> list[Expression]:
    """Return sparse polynomials, best first. This is much faster than `search_rate`."""
    search = _search_polynomials(_limit_search_space(search_space), problem)
    best = _select_diverse_candidates(
        search, CONFIG.max_polynomial_sample_size, CONFIG.max_options // 2
    )
    # Noise in terms that nearly cancel biases the regression, so the best of each size is kept.
    by_size = {len(each.form): each for each in reversed(search.select_best(CONFIG.max_options))}
    best += [by_size[size] for size in sorted(by_size)[: CONFIG.max_options // 3]]
    return _to_expressions(list(dict.fromkeys(best)), names, search_space)


def propose_shared_terms(
    names: Sequence[str],
    search_space: SearchSpace,
    problem: RegressionProblem,
    rate: Expression,
    other_rates: Sequence[Expression],
) -> list[Expression]:
    """Return variants of `rate` with the terms of `other_rates`.

    One process, such as a reaction, usually changes several states, and its form may be
    identifiable from only one of them.
    """
    inputs = dict(zip(names, problem.inputs, strict=True))
    own_terms, *others = (
        unfreeze_coefficients(to_form(each, inputs)) for each in (rate, *other_rates)
    )
    remainders = [(), own_terms, *combinations(own_terms, max(len(own_terms) - 1, 0))]
    fits = (
        problem.fit_form(normalize_form((*remainder, term)))
        for terms in others
        for term in terms
        if any(factor.terms or factor.free for factor in term.factors)
        for remainder in dict.fromkeys(remainders)
    )
    ranked = sorted(filter(None, fits), key=methodcaller("compute_score", problem.residual_count))
    forms = [candidate.form for candidate in ranked[: CONFIG.max_options // 2]]
    # If the sum of two states is nearly conserved, each rate is near the other's negative.
    forms += [scale_form(terms, -1) for terms in others if terms]
    expressions = (to_expression(form, names) for form in forms)
    return [each for each in expressions if count_nodes(each) <= search_space.max_nodes]


def _limit_search_space(search_space: SearchSpace) -> SearchSpace:
    max_length = min(search_space.max_length, CONFIG.max_length)
    work = search_space.work
    max_work = work.instruction_count + CONFIG.max_rate_work
    return replace(
        search_space,
        max_products=CONFIG.max_products,
        max_length=max_length,
        is_interrupted=lambda: work.instruction_count > max_work or search_space.is_interrupted(),
    )


def _search_polynomials(search_space: SearchSpace, problem: RegressionProblem) -> FormSearch:
    problem = copy.copy(problem)
    problem.description_length = replace(
        problem.description_length,
        division_length=CONFIG.max_length,
        factoring_length=CONFIG.max_length,
    )
    product_count = CONFIG.monomials_per_variable * len(problem.inputs)
    search = FormSearch(problem, replace(search_space, functions=(), max_products=product_count))
    search.try_initial_forms()
    return search


def _to_expressions(
    candidates: Sequence[Candidate], names: Sequence[str], search_space: SearchSpace
) -> list[Expression]:
    """Drop the expressions above `max_nodes`. A constant rate remains if no other does."""
    expressions = (to_expression(candidate.form, names) for candidate in candidates)
    allowed = [each for each in expressions if count_nodes(each) <= search_space.max_nodes]
    return allowed or [Constant("c", 0.0)]


def _select_diverse_candidates(
    search: FormSearch, sample_size: float, count: int
) -> list[Candidate]:
    """Return the best at `sample_size` and, since not all errors are noise, at multiples of it."""
    candidates = search.select_best(count)
    ranked = sorted(candidates, key=methodcaller("compute_score", sample_size))
    others = [
        min(candidates, key=methodcaller("compute_score", sample_size * factor))
        for factor in CONFIG.sample_size_factors
    ]
    return list(dict.fromkeys([ranked[0], *others, *ranked]))[:count]
