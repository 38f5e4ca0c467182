"""Prediction intervals from held-out errors (split conformal prediction)."""

from typing import Self

import numpy as np
from pydantic import Field, model_validator

from kan_engine.arrays import FloatArray
from kan_engine.spec.base import Spec

MAX_QUANTILES = 200
MIN_LOG_LIKELIHOOD_GAIN = 2.0
"""The gain in log likelihood at which errors are taken to grow with the prediction."""


class ErrorBand(Spec):
    """How far a target lies from its predictions, in the user's units.

    Noise is often proportional to the value, so an error's size is `1 + growth * |prediction|`.
    """

    growth: float
    coverages: tuple[float, ...] = Field(min_length=1)
    quantiles: tuple[float, ...]
    """Of the size, to reach each of `coverages`."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.coverages) != len(self.quantiles):
            raise ValueError("Its error band is incomplete.")
        return self

    @classmethod
    def from_predictions(cls, predicted: FloatArray, actual: FloatArray) -> Self:
        errors, magnitudes = np.abs(predicted - actual), np.abs(predicted)
        growth = _estimate_error_growth(errors, magnitudes)
        scores = np.sort(errors / (1 + growth * magnitudes))
        # Of n errors, the k-th smallest exceeds a new one with probability k / (n + 1).
        ranks = np.unique(len(errors) + 1 - np.geomspace(1, len(errors), MAX_QUANTILES).round())
        return cls(
            growth=growth,
            coverages=(0.0, *(ranks / (len(errors) + 1))),
            quantiles=(0.0, *scores[ranks.astype(int) - 1]),
        )

    def compute_half_width(self, predicted: FloatArray, coverage: float) -> FloatArray:
        quantile = np.interp(coverage, self.coverages, self.quantiles)
        return quantile * (1 + self.growth * np.abs(predicted))


def _estimate_error_growth(errors: FloatArray, magnitudes: FloatArray) -> float:
    """Fit `growth` under Laplace noise, which outliers affect less than Gaussian noise."""
    if not (errors.any() and magnitudes.any()):
        return 0.0

    def compute_cost(growth: float) -> float:
        scales = 1 + growth * magnitudes
        negative_log_likelihood = np.log(scales).sum() + len(errors) * np.log(
            np.mean(errors / scales)
        )
        return negative_log_likelihood + MIN_LOG_LIKELIHOOD_GAIN * (growth > 0)

    return float(min([0.0, *np.geomspace(0.1, 1000, 13) / magnitudes.mean()], key=compute_cost))
