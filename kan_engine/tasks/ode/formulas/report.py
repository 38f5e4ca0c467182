"""Add the text of a fitted system, its alternatives and its certainty to a model's card."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.forecasts import SOLVER_TOLERANCE, simulate_trajectories
from kan_engine.dynamics.trainer import FitState
from kan_engine.models.ode import OdeModel
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.vector_field import VectorField
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Number,
    Operation,
    Variable,
    collect_constants,
    substitute_variables,
)
from kan_engine.spec.field import DIFFUSION_CONSTANT
from kan_engine.spec.formula import FormCertainty, FormulaText
from kan_engine.stats.scores import compute_scores
from kan_engine.symbolic.certainty import assess_certainty, build_certainty_notices
from kan_engine.symbolic.display import ErrorFunction
from kan_engine.symbolic.formatting import Alternatives, describe_formulas, select_pareto_front
from kan_engine.symbolic.forms import Form
from kan_engine.symbolic.problem import UNDEFINED_ERRORS
from kan_engine.tasks.ode.diagnostics import find_divergent_samples
from kan_engine.tasks.ode.formulas.config import FORMULA_CONFIG as CONFIG
from kan_engine.tasks.ode.formulas.rate_forms import RateForms
from kan_engine.tasks.ode.problem import OdeProblem


class Candidate(NamedTuple):
    """A system that a search fitted."""

    rates: Sequence[Expression]
    log_rmse: float
    score: float
    to_fit_state: Callable[[], FitState]


def attach_formula(
    problem: OdeProblem,
    forms: RateForms,
    model: OdeModel,
    fit: FitState,
    selected: Candidate,
    others: Sequence[Candidate],
) -> OdeModel:
    """Return `model`, whose delivered fit is `fit`, with the formula on its card.

    Args:
        others: The systems that scored worse than `selected`, best first.
    """
    known = fit.field.known_rates
    assert known
    selected = selected._replace(rates=known.expressions, to_fit_state=lambda: fit)

    def compute_errors(rates: Mapping[str, Expression]) -> Array:
        rounded = KnownRates(list(rates.values()), problem.scaling, error_floors=known.error_floors)
        field = VectorField(problem.field_layout, None, rounded).to(fit.field.weights)
        initial_states = fit.path[fit.data.offsets[:-1]]
        path = simulate_trajectories(field, fit.data, initial_states, SOLVER_TOLERANCE)
        squares = np.sum((path - fit.data.values) ** 2, axis=0, where=fit.data.observed)
        mses = squares / fit.data.observed.sum(axis=0).clip(min=1)
        return np.hypot(np.sqrt(mses), CONFIG.display_error_floor)

    if forms.has_source_term:
        return model.with_card(formula=_describe_field(model))
    # Under chaos the simulated error responds to any rounding, so it cannot select the digits.
    tracks_data = (model.card.metrics.train.r2 or 0.0) > CONFIG.min_display_r2
    candidates = [selected, *others]
    alternatives = _list_alternatives(problem, forms, candidates)
    formula = _describe_rates(model, alternatives, compute_errors if tracks_data else None)
    certainty = {
        problem.task.all_states[index]: _assess_rate(problem, forms, fit, index, candidates)
        for index in forms.state_indices
    }
    formula = formula.model_copy(update={"certainty": certainty})
    return model.with_card(formula=formula).with_notices(*build_certainty_notices(certainty))


def attach_typed_formula(model: OdeModel) -> OdeModel:
    """Return a model of typed equations, with their text on its card."""
    return model.with_card(formula=_describe_rates(model, {}, None))


def _describe_rates(
    model: OdeModel, alternatives: Alternatives, compute_errors: ErrorFunction | None
) -> FormulaText:
    task, known = model.task, model.function.known_rates
    assert known
    rates = dict(zip(task.all_states, known.expressions, strict=True))
    errors = _get_standard_errors(model)
    formula = describe_formulas(rates, task.variables, errors, alternatives, compute_errors)
    assert model.card.dynamics
    estimates = model.card.dynamics.constants  # These also have confidence intervals.
    constants = {name: estimates.get(name, each) for name, each in formula.constants.items()}
    return formula.model_copy(update={"constants": constants})


def _describe_field(model: OdeModel) -> FormulaText:
    """Return every grid point's expression, but one displayed equation, in u and u_xx."""
    task, known = model.task, model.function.known_rates
    assert task.field
    assert known
    rate, inputs = known.expressions[1], task.variables[len(task.states) :]
    assert isinstance(rate, Operation)  # The diffusion term plus the source.
    stems = {re.sub(r"[\W\d_].*", "", state) for state in task.states}
    name = stems.pop() if len(stems) == 1 and "" not in stems else "u"
    while name in inputs or f"{name}_xx" in inputs:
        name += "_field"
    diffusion: Expression = Number(task.field.diffusion or 0.0)
    if task.field.diffusion is None:
        diffusion = Constant(DIFFUSION_CONSTANT, collect_constants([rate])[DIFFUSION_CONSTANT])
    source = substitute_variables(rate.right, {task.states[1]: Variable(name)})
    equation = _append_terms(diffusion * Variable(f"{name}_xx"), source)
    columns = (*inputs, name, f"{name}_xx")
    shown = describe_formulas({name: equation}, columns, _get_standard_errors(model), {})
    formula = _describe_rates(model, {}, None)
    return formula.model_copy(update={"display": shown.display, "latex": shown.latex})


def _append_terms(first: Expression, terms: Expression) -> Expression:
    """Return `first + terms` without brackets around the terms."""
    if isinstance(terms, Operation) and terms.operator == "+":
        return _append_terms(first, terms.left) + terms.right
    return first if terms == Number(0.0) else first + terms


def _get_standard_errors(model: OdeModel) -> dict[str, float | None]:
    assert model.card.dynamics
    return {name: each.standard_error for name, each in model.card.dynamics.constants.items()}


def _list_alternatives(
    problem: OdeProblem, forms: RateForms, candidates: Sequence[Candidate]
) -> Alternatives:
    """Return the Pareto front of each measured state's rate, with that state's simulated RMSE."""
    split = problem.split
    mask = next(each for each in (split.test, split.validation, split.train) if each.any())

    @cache
    def simulate_candidate(position: int) -> Array | None:
        fit = candidates[position].to_fit_state()
        path = problem.simulate_fit(fit, problem.data, fit.solver_tolerance).path
        if position and find_divergent_samples(problem.data, path).any():
            return None
        return problem.scaling.invert_values(path)

    alternatives: dict[str, list[tuple[Expression, float]]] = {}
    for index in (each for each in forms.state_indices if each < len(problem.task.states)):
        positions = _index_distinct_rates(forms, candidates, index)
        errors = [(r, float(np.exp(candidates[k].log_rmse))) for r, k in positions.items()]
        measured = problem.parsed.data.values[mask][:, [index]]
        options = alternatives[problem.task.states[index]] = []
        for rate, _ in select_pareto_front(errors, candidates[0].rates[index]):
            if (path := simulate_candidate(positions[rate])) is not None:
                rmse = compute_scores(measured, path[mask][:, [index]], [""]).rmse
                options.append((rate, np.inf if rmse is None else rmse))
    return alternatives


def _assess_rate(
    problem: OdeProblem,
    forms: RateForms,
    fit: FitState,
    index: int,
    candidates: Sequence[Candidate],
) -> FormCertainty:
    """A rate's noise is that of its state, over the time in which the states change appreciably."""
    positions = _index_distinct_rates(forms, candidates, index)
    max_score = candidates[0].score + CONFIG.max_rival_score_gap
    scores = {
        r: candidates[k].score for r, k in positions.items() if candidates[k].score < max_score
    }
    std = max(fit.noise_stds[index], CONFIG.display_error_floor) * problem.scaling.rate_scale[index]
    rate = candidates[0].rates[index]
    return assess_certainty(
        scores, rate, forms.variables, forms.columns, lambda rates: np.full(rates.shape, std)
    )


def _index_distinct_rates(
    forms: RateForms, candidates: Sequence[Candidate], index: int
) -> dict[Expression, int]:
    """Return the first candidate's position for each structure of one state's rate."""
    firsts: dict[Hashable, tuple[Expression, int]] = {}
    for position, candidate in enumerate(candidates):
        rate = candidate.rates[index]
        structure: Hashable = rate
        with suppress(*UNDEFINED_ERRORS):
            structure = _strip_coefficients(forms.to_form(rate))
        firsts.setdefault(structure, (rate, position))
    return dict(firsts.values())


def _strip_coefficients(form: Form) -> Hashable:
    """Return a key that ignores the coefficients, and whether they are fitted, fixed or shared."""
    return frozenset(
        frozenset(
            (f.function, f.input, None if f.free else f.power, _strip_coefficients(f.terms))
            for f in term.factors
        )
        for term in form
    )
