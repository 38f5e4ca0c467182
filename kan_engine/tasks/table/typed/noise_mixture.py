"""The uncertainty about the noise model of a typed formula that is fitted to few rows."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.stats.likelihood import Likelihood
from kan_engine.stats.noise_averaging import NoiseMixture
from kan_engine.symbolic.estimation.problem import ConstantProblem
from kan_engine.symbolic.weighting import TargetSample

MAX_ROWS = 100
"""With more rows, a noise model that matters is clear from the residuals."""


def fit_noise_mixture(
    problem: ConstantProblem, constants: Array, sample: TargetSample, likelihood: Likelihood
) -> NoiseMixture | None:
    """Return the mixture over the constants inside their bounds, if the noise model is open."""
    measurements = sample.measurements
    is_open = measurements.noise == "auto" and measurements.sigma is None
    if not is_open or len(problem.expressions) > 1 or len(problem.observed) > MAX_ROWS:
        return None
    predicted, jacobian = (array[0] for array in problem.linearize(constants[None]))
    if sample.is_fitted_exactly(predicted):
        return None
    is_inlier = ~likelihood.outlier_mask
    return NoiseMixture.from_fit(
        predicted[is_inlier],
        (predicted - problem.observed)[is_inlier],
        jacobian[np.ix_(problem.find_interior(constants), is_inlier)],
        sample.row_weights[is_inlier],
    )
