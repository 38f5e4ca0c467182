"""Principal components of sampled functions."""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import FloatArray

MIN_NOISE_SPECTRUM_LENGTH = 16


class Truncation(NamedTuple):
    """How many principal components to keep."""

    tolerance: float
    """The norm of the discarded part, relative to that of the variation between samples."""
    max_count: int
    exact_count: int | None = None
    """If given, it overrides the other fields."""
    drops_noise: bool = False
    """Whether to drop the components that are at the level of white noise."""


class Components(NamedTuple):
    vectors: FloatArray
    """(points, components), orthonormal. Those beyond the rank of the data are zero."""
    variances: FloatArray
    """(components,): the mean square of each coefficient."""
    discarded_variance: float


def compute_components(values: FloatArray, truncation: Truncation) -> Components:
    """Return the leading right singular vectors of `values` (samples, points), uncentred."""
    _, singular_values, vectors = np.linalg.svd(values, full_matrices=False)
    variances = singular_values**2 / len(values)
    tails = np.append(np.cumsum(variances[::-1])[::-1], 0.0)
    required_count = int((tails > truncation.tolerance**2 * values.var(axis=0).sum()).sum())
    if truncation.drops_noise:
        required_count = min(
            required_count, _count_signal_components(singular_values, values.shape)
        )
    count = truncation.exact_count or max(1, min(required_count, truncation.max_count))
    rank = min(count, int((singular_values > 1e-13 * singular_values[0]).sum()))
    return Components(
        np.pad(vectors[:rank].T, ((0, 0), (0, count - rank))),
        np.pad(variances[:rank], (0, count - rank)),
        float(tails[rank]),
    )


def _count_signal_components(singular_values: FloatArray, shape: tuple[int, ...]) -> int:
    """Apply Gavish and Donoho's hard threshold, if the spectrum is as flat as white noise's."""
    ratio = min(shape) / max(shape)
    lower, median, upper = np.quantile(singular_values, [0.25, 0.5, 0.75])
    if len(singular_values) < MIN_NOISE_SPECTRUM_LENGTH or upper > (1.4 + 2 * ratio) * lower:
        return len(singular_values)
    return int((singular_values > median * np.polyval([0.56, -0.95, 1.82, 1.43], ratio)).sum())
