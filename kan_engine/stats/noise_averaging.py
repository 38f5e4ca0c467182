"""Average a fit over the noise models that its rows cannot tell apart.

A few rows rarely reveal how the noise depends on the value, and the standard errors under the wrong
model are too small. Each candidate is a weighted linear regression at the fitted Jacobian, and its
probability comes from the restricted likelihood (REML).
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax, stdtr

from kan_engine.arrays import Array
from kan_engine.spec.noise import NoiseKind

CROSSOVER_COUNT = 6
KIND_PRIORS: dict[NoiseKind, float] = {"constant": 0.5, "relative": 0.4, "poisson": 0.1}
PURE_SHAPE_PRIOR = 0.5
"""Within a kind, the prior probability that the noise has no constant floor."""
MAX_DYNAMIC_RANGE = 1e12
MIN_RELATIVE_SINGULAR_VALUE = 1e-10
MATCHED_COVERAGE = 0.925
"""The coverage at which a scaled standard error reproduces the mixture's interval."""
_BISECTION_STEPS = 14
_MAX_LOG_FACTOR = 16.0


class NoiseMixture(NamedTuple):
    """Arrays have the candidate noise models on their first axis."""

    kinds: Array
    probabilities: Array
    shifts: Array
    """(candidates, parameters): each one's estimate, minus the fitted one."""
    standard_errors: Array
    degrees_of_freedom: int

    @classmethod
    def from_fit(
        cls, predicted: Array, residuals: Array, jacobian: Array, weights: Array
    ) -> Self | None:
        """Return None if the fit is exact or singular.

        Args:
            residuals: Predicted minus observed.
            jacobian: (parameters, rows), of the predictions.
            weights: Factors on the residuals besides the noise model, such as robust ones.
        """
        freedom = len(residuals) - len(jacobian)
        if freedom < 1 or not (len(jacobian) and predicted.any() and residuals.any()):
            return None
        kinds, priors, stds = _list_candidates(np.abs(predicted))
        designs, targets = jacobian.T * (weights / stds)[:, :, None], residuals * weights / stds
        scales = np.abs(designs).max(axis=1).clip(min=np.finfo(float).tiny)
        left, singular_values, right = np.linalg.svd(designs / scales[:, None], full_matrices=False)
        if not singular_values[0, -1] > MIN_RELATIVE_SINGULAR_VALUE * singular_values[0, 0]:
            return None
        projections = np.einsum("crp,cr->cp", left, targets)
        norms = np.hypot.reduce(targets - np.einsum("crp,cp->cr", left, projections), axis=1)
        factors = right / singular_values[:, :, None] / scales[:, None]
        log_determinants = np.log(singular_values * scales).sum(axis=1) + np.log(stds).sum(axis=1)
        log_posteriors = np.log(priors) - log_determinants - freedom * np.log(norms)
        if not np.isfinite(log_posteriors).all():
            return None
        return cls(
            kinds,
            softmax(log_posteriors),
            -np.einsum("ck,ckp->cp", projections, factors),
            np.hypot.reduce(np.abs(factors), axis=1) * norms[:, None] / np.sqrt(freedom),
            freedom,
        )

    def compute_kind_probabilities(self) -> dict[NoiseKind, float]:
        return {kind: float(self.probabilities[self.kinds == kind].sum()) for kind in KIND_PRIORS}

    def compute_half_widths(self, coverage: float) -> Array:
        """Return each parameter's half-width around its fitted value that has `coverage`."""
        center = np.log(self.standard_errors[self.probabilities.argmax()])
        low, high = center - _MAX_LOG_FACTOR, center + _MAX_LOG_FACTOR
        for _ in range(_BISECTION_STEPS):
            middle = (low + high) / 2
            ends = np.multiply.outer([-1, 1], np.exp(middle))[:, None] - self.shifts
            lower, upper = stdtr(self.degrees_of_freedom, ends / self.standard_errors)
            is_short = self.probabilities @ (upper - lower) < coverage
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        return np.exp((low + high) / 2)


def _list_candidates(magnitudes: Array) -> tuple[Array, Array, Array]:
    """Return the kinds, priors and standard deviations (candidates, rows), constant noise first."""
    largest = magnitudes.max()
    smallest = max(magnitudes.min(), largest / MAX_DYNAMIC_RANGE)
    crossovers = np.array([smallest / 10, *np.geomspace(smallest, largest, CROSSOVER_COUNT)])
    ratios = magnitudes / crossovers[:, None]
    shares = np.array(
        [PURE_SHAPE_PRIOR, *[(1 - PURE_SHAPE_PRIOR) / CROSSOVER_COUNT] * CROSSOVER_COUNT]
    )
    kinds = np.repeat([*KIND_PRIORS], [1, len(shares), len(shares)])
    priors = [
        KIND_PRIORS["constant"],
        KIND_PRIORS["relative"] * shares,
        KIND_PRIORS["poisson"] * shares,
    ]
    stds = np.vstack([np.ones(len(magnitudes)), np.hypot(1, ratios), np.sqrt(1 + ratios)])
    return kinds, np.hstack(priors), stds
