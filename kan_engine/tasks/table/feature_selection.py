"""Rank the inputs of a wide table by their importance for the target."""

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.tasks.table.problem import TableProblem

RANKING_ROWS = 1000
MAX_SPLIT_FEATURES = 300


def compute_forest_importance(x: FloatArray, y: FloatArray, seed: int) -> FloatArray:
    """Return each column's importance in a forest, which is fast and detects interactions."""
    # Here, because it takes most of a second to load and few runs need it.
    from sklearn.ensemble import ExtraTreesRegressor

    max_features = min(x.shape[1], MAX_SPLIT_FEATURES)
    forest = ExtraTreesRegressor(
        60, min_samples_leaf=3, max_features=max_features, random_state=seed
    )
    return forest.fit(x, y).feature_importances_


def rank_columns(problem: TableProblem) -> list[str]:
    """Return the input names by decreasing importance on the training rows."""
    rows, encoding = problem.subsample(RANKING_ROWS).train, problem.encoding
    x, y = rows.x.numpy(force=True), rows.y.squeeze(1).numpy(force=True)
    importance = np.bincount(
        encoding.column_indices, compute_forest_importance(x, y, problem.job.spec.seed)
    )
    return [encoding.columns[index].name for index in np.argsort(-importance, kind="stable")]
