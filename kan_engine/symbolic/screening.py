"""Screening: the linearized error after adding each of thousands of candidate terms."""

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.kernels import jit
from kan_engine.kernels.tape import jit_strict
from kan_engine.symbolic.least_squares import Observations

type CandidateValues = NDArray[np.floating]
"""(candidates, rows). Large tables are float32: a screen only ranks them, and sums in float64."""


class Screen:
    """A residual, projected off the directions (Jacobian rows) that a refit can already move in."""

    def __init__(self, observations: Observations, residual: Array, directions: Array) -> None:
        self.observations = observations
        norms = np.linalg.norm(directions, axis=1)
        usable = (norms > 0) & (norms < np.inf)
        _, singular_values, basis = np.linalg.svd(directions[usable] / norms[usable, None], False)
        self.basis = np.ascontiguousarray(basis[singular_values > 1e-9])
        self.residual = residual - (self.basis @ residual) @ self.basis
        self.sse = float(self.residual @ self.residual)

    def __call__(self, multiplier: Array, candidates: CandidateValues) -> tuple[Array, Array]:
        """Return the log RMSE and the best coefficient for each `multiplier * candidates[k]`."""
        if self.observations.operator.size:
            candidates = candidates @ (multiplier[:, None] * self.observations.operator)
            multiplier = np.ones(len(self.residual))
        else:
            multiplier = multiplier * self.observations.weights
        gains, weights = _project_candidates(candidates, multiplier, self.residual, self.basis)
        remaining_sse = np.fmax(self.sse - gains, 1e-8 * self.sse)
        return 0.5 * np.log(remaining_sse / len(self.residual) + 1e-300), weights


@jit(fastmath={"contract", "reassoc"})
def _project_candidates(
    candidates: CandidateValues, multiplier: Array, residual: Array, basis: Array
) -> tuple[Array, Array]:
    """Return each candidate's SSE reduction and coefficient, once projected off `basis`."""
    gains, weights = np.zeros(len(candidates)), np.zeros(len(candidates))
    column = np.empty(len(residual))
    for k in range(len(candidates)):
        norm = product = projected_norm = 0.0
        for r in range(len(residual)):
            column[r] = candidates[k, r] * multiplier[r]
            norm += column[r] * column[r]
            product += column[r] * residual[r]
        for b in range(len(basis)):
            projection = 0.0
            for r in range(len(residual)):
                projection += column[r] * basis[b, r]
            projected_norm += projection * projection
        if norm - projected_norm > 1e-11 * norm:
            weights[k] = product / (norm - projected_norm)
            gains[k] = weights[k] * product
    return gains, weights


@jit_strict
def assign_bins(values: CandidateValues, thresholds: CandidateValues) -> NDArray[np.uint8]:
    """Return the number of `thresholds[k]` that are at most each of `values[k]`."""
    bins = np.empty(values.shape, np.uint8)
    counts = np.empty(values.shape[1], np.int32)
    for k in range(len(values)):
        counts[:] = 0
        for threshold in thresholds[k]:
            for r in range(len(counts)):
                counts[r] += values[k, r] >= threshold
        for r in range(len(counts)):
            bins[k, r] = counts[r]
    return bins


@jit_strict
def compute_binned_fit_gains(
    bins: NDArray[np.uint8], count: int, multiplier: Array, residual: Array
) -> Array:
    """Return the SSE reduction by `multiplier * g(candidate)` for a free step function g.

    `bins` has shape (candidates, rows). This finds an edge's argument before its template is known,
    even if the edge oscillates.
    """
    explained = np.zeros(len(bins))
    products, squares = multiplier * residual, multiplier * multiplier
    sums = np.empty((2, count))
    for candidate in range(len(bins)):
        sums[:] = 0.0
        for row in range(bins.shape[1]):
            sums[0, bins[candidate, row]] += products[row]
            sums[1, bins[candidate, row]] += squares[row]
        for bin_index in range(count):
            if sums[1, bin_index] > 0:
                explained[candidate] += sums[0, bin_index] ** 2 / sums[1, bin_index]
    return explained


def select_smallest(scores: Array, count: int) -> list[int]:
    """Return the indices of the `count` lowest scores, in increasing order of score."""
    if len(scores) > count:
        best = np.argpartition(scores, count)[:count]
        return best[np.argsort(scores[best])].tolist()
    return np.argsort(scores).tolist()
