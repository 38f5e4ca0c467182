"""A new loss: Geman-McClure, which is bounded."""

from kan_engine.losses.base import Loss

WIDTH = 4.0


class GemanMcClureLoss(Loss):
    name = "geman_mcclure"

    def compute_values(self, residuals, scale=1.0):
        return residuals**2 / (1 + (residuals / (WIDTH * scale)) ** 2)

    def compute_weights(self, residuals, scale=1.0):
        return 1 / (1 + (residuals / (WIDTH * scale)) ** 2) ** 2
