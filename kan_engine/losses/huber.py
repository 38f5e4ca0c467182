"""Huber loss: quadratic up to a threshold and linear beyond it, so it is convex."""

from kan_engine.losses.base import Loss, Values

THRESHOLD = 1.345
"""In standard deviations. Gives 95% efficiency under Gaussian noise."""


class HuberLoss(Loss):
    name = "huber"

    def compute_values(self, residuals: Values, scale: Values = 1.0) -> Values:
        magnitudes = abs(residuals)
        clipped = magnitudes.clip(max=THRESHOLD * scale)
        return clipped * (2 * magnitudes - clipped)

    def compute_weights(self, residuals: Values, scale: Values = 1.0) -> Values:
        return 1 / (abs(residuals) / (THRESHOLD * scale)).clip(min=1)
