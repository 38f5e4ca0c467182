"""Best-first search for the subset of regression columns with the shortest description.

From a subset's inverse Gram matrix, the error after every addition, removal and exchange of one
column follows in closed form. The search also takes uphill moves, since the columns of one
trajectory are strongly correlated and forward selection stops at the wrong ones.
"""

import heapq
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array

type Subset = tuple[int, ...]

MIN_RELATIVE_SSE = 1e-12
"""A Gram matrix does not resolve a smaller fraction of the target's sum of squares."""
MIN_NEW_VARIANCE = 1e-9
"""A column is redundant if a smaller fraction of it is orthogonal to the subset."""
CHILD_COUNT = 5


class SubsetProblem(NamedTuple):
    """Columns and target have unit norm. A score is `sample_size * log(RMSE)` plus the lengths."""

    gram: Array
    correlations: Array
    """Of each column with the target."""
    lengths: Array
    sample_size: float
    min_sse: float
    max_size: int

    def solve_coefficients(self, subset: Subset) -> Array:
        return self.invert_gram(subset) @ self.correlations[list(subset)]

    def invert_gram(self, subset: Subset) -> Array:
        block = self.gram[np.ix_(subset, subset)]
        return np.linalg.inv(block + 1e-14 * np.eye(len(subset)))

    def compute_error_length(self, sse: Array) -> Array:
        floor = max(self.min_sse, MIN_RELATIVE_SSE)
        return self.sample_size / 2 * np.log(np.maximum(sse, floor))


def search_subsets(problem: SubsetProblem, start: Subset, expansions: int) -> dict[Subset, float]:
    """Return the scores of the subsets seen, once `expansions` in a row have not improved them."""
    scores: dict[Subset, float] = {}
    queue, best_score, stall_count = [(0.0, start)], np.inf, 0
    while queue and stall_count < expansions:
        subset = heapq.heappop(queue)[1]
        move_scores = _score_moves(problem, subset)
        scores[subset] = score = float(move_scores[-1, -1])
        stall_count = 0 if score < best_score else stall_count + 1
        best_score, child_count = min(best_score, score), 0
        flat = move_scores.ravel()
        positions = np.argpartition(flat, min(4 * CHILD_COUNT, len(flat) - 1))[: 4 * CHILD_COUNT]
        for position in positions[np.argsort(flat[positions], kind="stable")].tolist():
            removed, added = divmod(position, move_scores.shape[1])
            additions = (added,) * (added < len(problem.lengths))
            child = tuple(sorted(subset[:removed] + subset[removed + 1 :] + additions))
            if child not in scores and flat[position] < np.inf:
                scores[child] = float(flat[position])
                heapq.heappush(queue, (scores[child], child))
                if (child_count := child_count + 1) == CHILD_COUNT:
                    break
    return scores


def eliminate_columns(problem: SubsetProblem, subset: Subset) -> Subset:
    """Return the best subset on the path of backward elimination from `subset`."""
    kept, scored = list(subset), []
    while kept:
        inverse = problem.invert_gram(tuple(kept))
        coefficients = inverse @ problem.correlations[kept]
        sse = 1 - coefficients @ problem.correlations[kept]
        scores = problem.compute_error_length(sse + coefficients**2 / np.abs(inverse.diagonal()))
        scores += problem.lengths[kept].sum() - problem.lengths[kept]
        del kept[int(scores.argmin())]
        scored.append((len(kept) > problem.max_size, scores.min(), tuple(kept)))
    return min(scored)[2] if scored else ()


def _score_moves(problem: SubsetProblem, subset: Subset) -> Array:
    """Return scores (removed position, added column). The last index of each axis means none."""
    indices, size = list(subset), len(subset)
    inverse, rows = problem.invert_gram(subset), problem.gram[indices]
    coefficients, projections = inverse @ problem.correlations[indices], inverse @ rows
    # Removing a column returns one direction, with these components, to the residual space.
    norms = np.sqrt(np.abs(inverse.diagonal()))
    returned = np.zeros((size + 1, len(problem.lengths)))
    returned[:size] = projections / norms[:, None]
    released = np.append(coefficients / norms, 0.0)[:, None]
    variances = 1 - np.einsum("sk,sk->k", rows, projections) + returned**2
    covariances = problem.correlations - coefficients @ rows + released * returned
    gains = np.zeros((size + 1, len(problem.lengths) + 1))
    gains[:, :-1] = np.where(variances > MIN_NEW_VARIANCE, covariances**2 / variances, -np.inf)
    sse = 1 - coefficients @ problem.correlations[indices] + released**2 - gains
    removed_lengths = np.append(problem.lengths[indices], 0.0)
    scores = problem.compute_error_length(sse) + np.append(problem.lengths, 0.0)
    scores += removed_lengths.sum() - removed_lengths[:, None]
    scores[:, indices] = np.inf
    if size >= problem.max_size:
        scores[-1, :-1] = np.inf
    return scores
