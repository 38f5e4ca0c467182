"""Fit every skeleton to one function of one argument, from many starting values.

Many forms approximate one smooth curve, so greedy expansion seldom reaches the true one.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.spec.expression import with_constants
from kan_engine.symbolic.conversion import to_form
from kan_engine.symbolic.forms import Factor, Form, Input, Term, scale_form, substitute_argument
from kan_engine.symbolic.least_squares import Observations, minimize_from_starts, minimize_sse
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, RegressionProblem
from kan_engine.symbolic.screening import Screen
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.symbolic.skeletons import Skeleton, list_skeletons, sample_starts

MAX_POWER = 14


class Decomposition(NamedTuple):
    """The function `addend + multiplier * g(argument)`, for an unknown g."""

    argument: Form
    multiplier: Form = (Term((), 1.0, free=False),)
    addend: Form = ()


class _SkeletonFit(NamedTuple):
    log_rmse: float
    skeleton: Skeleton
    constants: Array


def propose_skeleton_forms(
    problem: RegressionProblem, search_space: SearchSpace, parts: Decomposition
) -> Iterator[Form]:
    """Yield the best forms whose g is a skeleton."""
    config, z = problem.config, problem.evaluate_form(parts.argument)
    if not 0 < np.ptp(z) < math.inf:
        return
    scale = float(np.median(np.abs(z[z != 0])))
    u, order = z / scale, np.argsort(z)
    row_count = min(len(z), config.skeleton_row_count)
    rows = order[np.linspace(0, len(z) - 1, row_count).round().astype(int)]
    full = _transform_observations(problem, parts, u)
    sampled = {name: _select_rows(each, rows) for name, each in full.items()}
    rng, fits = np.random.default_rng(0), []
    for skeleton in list_skeletons():
        if search_space.is_interrupted():
            break
        is_identifiable = 2 * len(skeleton.constant_names) <= row_count
        if not (
            is_identifiable
            and skeleton.transform in full
            and search_space.allows_form(skeleton.form)
        ):
            continue
        starts = sample_starts(skeleton, u[rows], rng)
        if skeleton.is_periodic:
            sse = _fit_by_continuation(skeleton, starts, full[""], row_count) * row_count / len(u)
        else:
            observations = sampled[skeleton.transform]
            sse = minimize_from_starts(skeleton.tape, starts, skeleton.linear_indices, observations)
        fits.append(_SkeletonFit(_to_log_rmse(problem, sse, row_count), skeleton, starts[0]))
    refitted = []
    for _, skeleton, constants in _select_best(fits, row_count, config.refitted_skeleton_count):
        free, observations = np.arange(len(constants)), full[skeleton.transform]
        sse = minimize_sse(skeleton.tape, constants, free, free[:0], observations, 30, 1e-4)
        refitted.append(_SkeletonFit(_to_log_rmse(problem, sse, len(u)), skeleton, constants))
    argument = scale_form(parts.argument, 1 / scale)
    placeholder = Input(0, is_positive=bool(u.min() > 0))
    forms = [_select_two_powers(placeholder, full[""])] if placeholder.is_positive else []
    for _, skeleton, constants in _select_best(refitted, len(u), config.proposed_skeleton_count):
        values = dict(zip(skeleton.constant_names, constants.tolist(), strict=True))
        with suppress(*UNDEFINED_ERRORS):
            forms.append(to_form(with_constants(skeleton.expression, values), {"u": placeholder}))
    for form in filter(None, forms):
        factors = Factor(terms=parts.multiplier), Factor(terms=substitute_argument(form, argument))
        yield (*parts.addend, Term(factors))


def _select_two_powers(placeholder: Input, observations: Observations) -> Form:
    """Return the best sum of two integer powers, with both exponents free, or the empty form.

    Two powers that nearly cancel have too narrow a basin of attraction for random starts.
    """
    powers = np.arange(-MAX_POWER, MAX_POWER + 1.0)
    values, ones = observations.inputs ** powers[:, None], np.ones(len(observations.target))
    columns = observations.apply_operator(values)
    if not np.isfinite(columns**2).all():
        return ()
    log_rmses = [
        Screen(observations, observations.target, c[None])(ones, values)[0] for c in columns
    ]
    pair = list(np.unravel_index(np.argmin(log_rmses), (len(powers), len(powers))))
    weights = np.linalg.lstsq(columns[pair].T, observations.target)[0]
    return tuple(
        Term((Factor(input=placeholder, power=power, free=True),), weight)
        for power, weight in zip(powers[pair].tolist(), weights.tolist(), strict=True)
    )


def _fit_by_continuation(
    skeleton: Skeleton, starts: Array, observations: Observations, row_count: int
) -> float:
    """Fit the smallest arguments, then widen their range in steps, so that no cycle is skipped.

    A frequency grid cannot resolve an argument that spans decades. Return the SSE, or infinity if
    the data covers less than half a cycle. `starts[0]` receives the solution.
    """
    magnitudes = np.abs(observations.inputs[0])
    rows = magnitudes.argsort()[: len(magnitudes) // 2 : max(len(magnitudes) // row_count // 2, 1)]
    tape, free, limit = skeleton.tape, np.arange(starts.shape[1]), magnitudes[rows[-1]]
    sse = minimize_from_starts(
        tape, starts, skeleton.linear_indices, _select_rows(observations, rows)
    )
    while 0 < limit < magnitudes.max():
        limit = max(3 * limit, magnitudes[magnitudes > limit].min())
        included = _select_rows(observations, np.flatnonzero(magnitudes <= limit))
        sse = minimize_sse(tape, starts[0], free, free[:0], included, 15, 1e-3)
    return sse if abs(starts[0, 1]) * limit > math.pi else math.inf


def _to_log_rmse(problem: RegressionProblem, sse: float, row_count: int) -> float:
    return 0.5 * math.log(sse / row_count + problem.error_floor**2)


def _select_best(fits: list[_SkeletonFit], sample_size: int, count: int) -> list[_SkeletonFit]:
    finite = (fit for fit in fits if fit.log_rmse < math.inf)
    return sorted(finite, key=lambda fit: sample_size * fit.log_rmse + fit.skeleton.length)[:count]


def _transform_observations(
    problem: RegressionProblem, parts: Decomposition, u: Array
) -> dict[str, Observations]:
    """Return the observations of g and of its transforms, with residuals in the target's units."""
    target, weights = problem.observations.target, problem.observations.weights
    if parts.addend:
        target = target - weights * problem.evaluate_form(parts.addend)
    weights = weights * problem.evaluate_form(parts.multiplier)
    observations = {"": Observations(u[None], target, weights)}
    values = np.where(weights != 0, target / weights, 1.0)
    # Each transform's value, and the reciprocal of its derivative.
    transforms = {
        "log": (np.log(values), values),
        "reciprocal": (1 / values, values**2),
        "square": (values**2, 0.5 / values),
    }
    for name, (transformed, slopes) in transforms.items():
        if values.min() > 0 or (name == "reciprocal" and values.all()):
            observations[name] = Observations(
                u[None], transformed * slopes * weights, slopes * weights
            )
    return observations


def _select_rows(observations: Observations, rows: IndexArray) -> Observations:
    inputs, target, weights, _ = observations
    return Observations(inputs.take(rows, axis=1), target[rows], weights[rows])
