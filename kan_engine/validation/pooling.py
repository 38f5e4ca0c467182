"""Combine the scores of disjoint sets of rows into the scores of their union."""

from collections.abc import Sequence

import numpy as np

from kan_engine.spec.metrics import Errors, Scores, finite_or_none
from kan_engine.spec.validation import PartialScores


@np.errstate(all="ignore")
def pool_scores(parts: Sequence[PartialScores]) -> Scores:
    """Return what `compute_scores` gives on all rows. One non-finite error makes a score null."""
    if len(parts) == 1:
        return parts[0].scores
    row_count = sum(part.scores.rows for part in parts)
    names = list(dict.fromkeys(name for part in parts for name in part.moments))
    parts_with_rows = [part for part in parts if part.moments]
    if not names:
        return Scores(rows=row_count)
    if not parts_with_rows[0].scores.columns:
        return _pool_class_scores(parts_with_rows, names[0], row_count)
    errors = np.array([_pool_errors(parts, name) for name in names])
    columns = {name: _build_errors(*row) for name, row in zip(names, errors, strict=True)}
    return Scores(rows=row_count, columns=columns, **dict(_build_errors(*errors.mean(axis=0))))


def _pool_errors(parts: Sequence[PartialScores], name: str) -> tuple[float, float, float]:
    """Return one target's MSE, MAE and R2. Its variance follows the law of total variance."""
    table = [
        (moments.weight, moments.mean, moments.variance, errors.rmse, errors.mae)
        for part in parts
        if (moments := part.moments.get(name)) and (errors := part.scores.columns[name])
    ]
    weights, means, variances, rmses, maes = np.array(table, float).T
    fractions = weights / weights.sum()
    mse = fractions @ rmses**2
    variance = fractions @ (variances + (means - fractions @ means) ** 2)
    return mse, fractions @ maes, 1 - mse / variance


def _build_errors(mse: float, mae: float, r2: float) -> Errors:
    rmse, mae_or_none, r2_or_none = (finite_or_none(float(v)) for v in (np.sqrt(mse), mae, r2))
    return Errors(rmse=rmse, mae=mae_or_none, r2=r2_or_none)


def _pool_class_scores(parts: Sequence[PartialScores], name: str, row_count: int) -> Scores:
    values = np.array([(part.scores.accuracy, part.scores.log_loss) for part in parts], float)
    means = np.average(values, axis=0, weights=[part.moments[name].weight for part in parts])
    accuracy, log_loss = map(finite_or_none, means.tolist())
    return Scores(rows=row_count, accuracy=accuracy, log_loss=log_loss)
