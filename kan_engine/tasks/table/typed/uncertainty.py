"""The standard errors of typed constants, and the constants that the data does not determine."""

from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from kan_engine.arrays import Array
from kan_engine.stats.covariance import compute_standard_errors, invert_information
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.estimation.starts import sample_starts
from kan_engine.tasks.table.typed.estimation import Estimation

MAX_RELATIVE_ERROR = 0.5
MIN_CORRELATION = 0.98
"""Constants above both thresholds are confounded in practice, if not exactly."""
MIN_NULL_CORRELATION = 0.01
"""Between constants that are not identifiable, since exact dependence dominates the covariance."""
PROBE_STDS = 3.0
MIN_PROBE_STEP = 1e-6
"""As a fraction of the constant. It keeps the probe above rounding error on exact data."""
MIN_RELATIVE_SINGULAR_VALUE = 1e-10
MAX_LEVERAGE = 0.99
EFFECT_TEST_STARTS = 64
EFFECT_TEST_ROWS = 200


class Uncertainty(NamedTuple):
    covariance: Array
    """NaN in the rows and columns of the constants that have no standard error."""
    cell_stds: Array
    confounded_groups: list[list[str]]
    undetermined: list[str]
    """Constants that can move far, on their own, without changing the fit."""
    at_bound: list[str]
    leverages: Array
    """Of each cell, at most `MAX_LEVERAGE`."""
    degrees_of_freedom: int


def estimate_uncertainty(problem: ConstantProblem, estimation: Estimation) -> Uncertainty:
    """Linearise the fit. A constant at a bound is treated as fixed."""
    constants, names = estimation.constants, np.array(problem.names, dtype=str)
    predicted, jacobian = (array[0] for array in problem.linearize(constants[None]))
    is_at_bound = ~problem.find_interior(constants)
    is_free = ~is_at_bound & jacobian.any(axis=1)
    weights = estimation.weights / estimation.weights.max()
    scales = np.abs(jacobian[is_free] * weights).max(axis=1).clip(min=np.finfo(float).tiny)
    design = jacobian[is_free] * weights / scales[:, None]
    _, singular_values, vectors = np.linalg.svd(design, full_matrices=False)
    is_spanned = singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values.max(initial=0)
    leverages = np.sum(vectors[is_spanned] ** 2, axis=0)
    stds = _estimate_cell_stds(problem, estimation, predicted, leverages)
    unit_std = stds[weights.argmax()] * weights.max()
    design *= unit_std / (stds * weights)
    information = design @ design.T
    errors = np.full(len(names), np.inf)
    errors[is_free] = compute_standard_errors(information) * unit_std / scales
    steps = np.zeros(len(names))
    steps[is_free] = PROBE_STDS * unit_std / scales / np.sqrt(information.diagonal())
    is_flat = _find_flat_constants(problem, constants, steps, stds) & ~is_at_bound
    is_undetermined = is_flat | (~is_at_bound & ~is_free)
    degrees_of_freedom = len(predicted) - int(is_spanned.sum())
    has_error = np.isfinite(errors) & ~is_undetermined & (degrees_of_freedom > 0)
    groups = _find_confounded_groups(information, errors[is_free] / np.abs(constants[is_free]))
    covariance, units = np.zeros((len(names),) * 2), unit_std / scales
    covariance[np.ix_(is_free, is_free)] = invert_information(information) * np.outer(units, units)
    return Uncertainty(
        np.where(np.outer(has_error, has_error), covariance, np.nan),
        stds,
        [names[is_free][group].tolist() for group in groups],
        names[is_undetermined].tolist(),
        names[is_at_bound].tolist(),
        leverages.clip(max=MAX_LEVERAGE),
        degrees_of_freedom,
    )


def find_inert_constants(problem: ConstantProblem, candidates: list[str]) -> list[str]:
    """Return the `candidates` that change no prediction, whatever the values of the others."""
    rng, row_count = np.random.default_rng(0), problem.targets.shape[1]
    rows = np.sort(rng.permutation(row_count)[:EFFECT_TEST_ROWS])
    starts = sample_starts(problem, {}, EFFECT_TEST_STARTS, rng)
    subset = problem.select_rows(rows)[0]
    reference, inert = subset.linearize(starts)[0], []
    for name in candidates:
        changed = np.where(np.array(problem.names) == name, starts[::-1], starts)
        if not (np.abs(subset.linearize(changed)[0] - reference) > 0).any():
            inert.append(name)
    return inert


def _estimate_cell_stds(
    problem: ConstantProblem, estimation: Estimation, predicted: Array, leverages: Array
) -> Array:
    """Under a squared loss, a target's scale is the classical one: its reduced chi-square is 1."""
    stds = 1 / estimation.weights
    for index, likelihood in enumerate(estimation.likelihoods):
        mask = problem.cell_outputs == index
        chi_square = np.sum(((predicted - problem.observed)[mask] / stds[mask]) ** 2)
        degrees_of_freedom = mask.sum() - leverages[mask].sum()
        if not likelihood.loss.is_robust and chi_square > 0 and degrees_of_freedom > 0.5:
            stds[mask] *= np.sqrt(chi_square / degrees_of_freedom)
    return stds


def _find_flat_constants(
    problem: ConstantProblem, constants: Array, steps: Array, stds: Array
) -> Array:
    """Return the mask of the constants on a plateau, such as the rate of a finished decay.

    There, a step that should move the predictions by `PROBE_STDS` moves them by under one.
    """
    is_flat, reference = np.zeros(len(constants), dtype=bool), problem.predict_cells(constants)
    for index in np.flatnonzero(~problem.is_linear & (steps > MIN_PROBE_STEP * np.abs(constants))):
        for step in (steps[index], -steps[index]):
            moved = constants + step * (np.arange(len(constants)) == index)
            is_flat[index] |= np.linalg.norm((problem.predict_cells(moved) - reference) / stds) < 1
    return is_flat


def _find_confounded_groups(information: Array, relative_errors: Array) -> list[Array]:
    covariance = invert_information(information)
    stds = np.sqrt(np.abs(covariance.diagonal()))
    correlations = np.abs(covariance) / np.outer(stds, stds)
    is_null = np.isinf(compute_standard_errors(information))
    is_imprecise = relative_errors > MAX_RELATIVE_ERROR
    is_linked = np.outer(is_null, is_null) & (correlations > MIN_NULL_CORRELATION)
    is_linked |= np.outer(is_imprecise, is_imprecise) & (correlations > MIN_CORRELATION)
    count, labels = connected_components(is_linked) if len(is_linked) else (0, ())
    groups = (np.flatnonzero(labels == label) for label in range(count))
    return [group for group in groups if len(group) > 1]
