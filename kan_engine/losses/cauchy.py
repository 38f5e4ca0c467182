"""Cauchy loss: logarithmic in the tails, so the influence of a gross error tends to zero."""

from kan_engine.losses.base import Loss, Values, compute_log1p

WIDTH = 2.385
"""In standard deviations. Gives 95% efficiency under Gaussian noise."""


class CauchyLoss(Loss):
    name = "cauchy"

    def compute_values(self, residuals: Values, scale: Values = 1.0) -> Values:
        width = WIDTH * scale
        return width**2 * compute_log1p((residuals / width) ** 2)

    def compute_weights(self, residuals: Values, scale: Values = 1.0) -> Values:
        return 1 / (1 + (residuals / (WIDTH * scale)) ** 2)
