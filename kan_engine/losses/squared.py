"""Squared error: the negative log likelihood of Gaussian noise."""

from kan_engine.losses.base import Loss, Values


class SquaredLoss(Loss):
    name = "squared"
    is_robust = False

    def compute_values(self, residuals: Values, scale: Values = 1.0) -> Values:
        return residuals * residuals

    def compute_weights(self, residuals: Values, scale: Values = 1.0) -> Values:
        return residuals**0
