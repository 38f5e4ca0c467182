"""Errors of predictions, in the user's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kan_engine.spec.metrics import Errors, Scores, finite_or_none


def compute_scores(
    actual: NDArray[Any],
    predicted: NDArray[Any],
    names: Sequence[str],
    weights: NDArray[Any] | None = None,
) -> Scores:
    """Compare (rows, columns) arrays, skipping cells that are missing from `actual`.

    Over all columns, RMSE is the root of their mean squared error; MAE and R2 are their means.
    """
    observed_mask = np.isfinite(actual)
    fractions = observed_mask * (1.0 if weights is None else weights[:, None])
    with np.errstate(all="ignore"):
        fractions = fractions / fractions.sum(axis=0)

        def compute_mean(values: NDArray[Any]) -> NDArray[Any]:
            return (fractions * np.where(observed_mask, values, 0.0)).sum(axis=0)

        mse, mae = compute_mean((predicted - actual) ** 2), compute_mean(np.abs(predicted - actual))
        r2 = 1 - mse / compute_mean((actual - compute_mean(actual)) ** 2)

    def summarize_columns(columns: NDArray[Any]) -> dict[str, Any]:
        if not columns.size:
            return {}
        return {
            "rmse": finite_or_none(float(np.sqrt(mse[columns].mean()))),
            "mae": finite_or_none(float(mae[columns].mean())),
            "r2": finite_or_none(float(r2[columns].mean())),
        }

    column_errors = {
        name: Errors(**summarize_columns(np.array([index]))) for index, name in enumerate(names)
    }
    return Scores(
        rows=len(actual),
        columns=column_errors,
        **summarize_columns(np.flatnonzero(observed_mask.any(axis=0))),
    )
