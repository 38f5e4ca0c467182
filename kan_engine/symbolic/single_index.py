"""Detection of a single-index model: a power law times a function of another power law."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels.tape import differentiate_tape
from kan_engine.symbolic.candidate_library import BIN_COUNT, CandidateLibrary
from kan_engine.symbolic.forms import Factor, Form, Product
from kan_engine.symbolic.initial_forms import take_logarithms
from kan_engine.symbolic.problem import RegressionProblem
from kan_engine.symbolic.screening import compute_binned_fit_gains, select_smallest


class SingleIndexModel(NamedTuple):
    """The function `outer * g(argument)`. Both are products of powers of the inputs."""

    argument: Product
    outer: Product


def detect_single_index(problem: RegressionProblem, form: Form) -> SingleIndexModel | None:
    """Return the single-index structure of `form`, or None if it has none.

    In such a model, x df/dx = p f + q g for each input x, where p and q are its exponents in the
    outer product and the argument, and g is common to all inputs.
    """
    if len(problem.inputs) == 1:
        return SingleIndexModel((Factor(input=problem.inputs[0]),), ())
    values, log_derivatives = compute_log_derivatives(problem, form)
    outer = log_derivatives @ values / (values @ values)
    directions, singular_values, _ = np.linalg.svd(
        log_derivatives - np.outer(outer, values), full_matrices=False
    )
    if not singular_values[1] < problem.config.max_singular_value_ratio * singular_values[0]:
        return None
    direction, lead_index = directions[:, 0], int(np.abs(directions[:, 0]).argmax())
    scaled = (direction * max_power / direction[lead_index] for max_power in (1, 2, 3, 4))
    powers = min(scaled, key=lambda p: np.abs(p - p.round()).max() + 0.03 * np.abs(p).max()).round()
    outer = (2 * (outer - direction * outer[lead_index] / direction[lead_index])).round() / 2
    return _build_index_model(problem, powers, outer)


def compute_log_derivatives(problem: RegressionProblem, form: Form) -> tuple[Array, Array]:
    """Return the weighted values, and x df/dx with shape (inputs, rows)."""
    compiled, (inputs, _, weights, _) = problem.compile_form(form), problem.observations
    [values], [derivatives], _ = differentiate_tape(compiled.tape, compiled.values, inputs)
    # The tape reads each input, and after them their logarithms.
    count = len(problem.inputs)
    return values * weights, (derivatives[:count] * inputs[:count] + derivatives[count:]) * weights


def regress_single_index(library: CandidateLibrary) -> SingleIndexModel | None:
    """Regress log|target| on the inputs' logarithms and a step function of each library product.

    This needs no fitted form, and is not dominated by a pole or a narrow peak.
    """
    problem, table, config = library.problem, library.product_table, library.problem.config
    logs, target, kept = take_logarithms(problem)
    if len(target) < 4 * BIN_COUNT:
        return None
    indices = [column.column_index for column in filter(problem.avoids_zero, problem.inputs)]
    design = np.vstack([np.ones(len(target)), logs]).T
    residual = target - design @ np.linalg.lstsq(design, target)[0]
    bins = library.bin_indices.compress(kept, axis=1)
    gains = compute_binned_fit_gains(bins, BIN_COUNT, np.ones(len(target)), residual)
    best, min_sse = None, config.max_index_residual_fraction * (residual @ residual)
    for k in sorted(select_smallest(-gains, config.index_candidate_count)):
        powers, product = np.zeros(len(problem.inputs)), table.get_product(k)
        if not product or any(factor.terms for factor in product):
            continue
        powers[[f.input.column_index for f in product]] = [f.power for f in product]
        # A power of the argument belongs to g, so one of its inputs stays out of the regression.
        others = [row for row, index in enumerate(indices) if index != np.abs(powers).argmax()]
        design = np.vstack([logs[others], bins[k] == np.arange(BIN_COUNT)[:, None]]).T
        weights = np.linalg.lstsq(design, target)[0]
        if (sse := np.sum((target - design @ weights) ** 2)) < min_sse:
            outer = np.zeros(len(powers))
            outer[np.take(indices, others).astype(int)] = weights[: len(others)]
            outer = np.where(_get_signed_mask(problem), outer.round(), (2 * outer).round() / 2)
            best, min_sse = _build_index_model(problem, powers, outer), 0.9 * sse
    return best


def _build_index_model(problem: RegressionProblem, powers: Array, outer: Array) -> SingleIndexModel:
    """Of the equivalent factorizations, return the one with the smallest outer exponents."""
    shifted = (outer + powers * shift for shift in np.arange(-4, 4.5, 0.5))
    outer = min(
        shifted, key=lambda p: np.abs(p).sum() + 9 * np.any(p % 1 * _get_signed_mask(problem))
    )
    return SingleIndexModel(_build_product(problem, powers), _build_product(problem, outer))


def _build_product(problem: RegressionProblem, powers: Array) -> Product:
    pairs = zip(problem.inputs, powers.tolist(), strict=True)
    return tuple(Factor(input=column, power=power) for column, power in pairs if power)


def _get_signed_mask(problem: RegressionProblem) -> Array:
    return np.array([not column.is_positive for column in problem.inputs], float)
