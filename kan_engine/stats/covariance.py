"""The covariance of fitted parameters, from the Gauss-Newton approximation."""

import numpy as np

from kan_engine.arrays import Array

_MIN_NORM = 1e-100
_RIDGE = 1e-14
MAX_VARIANCE_INFLATION = 1e12
"""A parameter whose variance inflation factor exceeds this is not identifiable."""


def invert_information(information: Array, variance: float = 1.0) -> Array:
    """Return `variance * inverse(information)`, with very large entries in singular directions.

    The matrix is scaled to a unit diagonal first, so the parameters' units do not matter.
    """
    norms = np.sqrt(np.diag(information)).clip(min=_MIN_NORM)
    scales = np.outer(norms, norms)
    correlations = information / scales + _RIDGE * np.eye(len(information))
    return variance * np.linalg.inv(correlations) / scales


def compute_covariance(jacobian: Array, variance: float = 1.0) -> Array:
    """Return the covariance from a weighted Jacobian of shape (parameters, residuals)."""
    return invert_information(jacobian @ jacobian.T, variance)


def compute_standard_errors(information: Array, variance: float = 1.0) -> Array:
    """Return each parameter's standard error, or infinity where it is not identifiable."""
    variances = np.diag(invert_information(information))
    inflation = variances * np.diag(information).clip(min=_MIN_NORM**2)
    is_identifiable = (inflation > 0) & (inflation < MAX_VARIANCE_INFLATION)
    return np.where(is_identifiable, np.sqrt(np.abs(variances) * variance), np.inf)
