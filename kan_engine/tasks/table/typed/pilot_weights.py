"""Weights for the first search, which runs before there are residuals to estimate noise from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from kan_engine.arrays import Array
from kan_engine.symbolic.weighting import TargetSample

MIN_DYNAMIC_RANGE = 3.0
"""Relative weights are tried where the magnitudes of a target span this factor."""
MAGNITUDE_FLOOR_QUANTILE = 0.05
NEIGHBOR_COUNT = 4
MAX_NEIGHBOR_ROWS = 2000
"""In a larger table, the neighbours are taken from evenly spaced rows."""
NEIGHBOR_SCALE_FACTOR = 3.0
"""A row keeps its weight up to this many median deviations from its neighbours."""


def list_pilot_weights(samples: Sequence[TargetSample]) -> Array:
    """Return (weightings, cells): as given, relative and robust, where the request allows them."""
    by_target = [_list_target_weights(sample) for sample in samples]
    count = max(map(len, by_target))
    return np.hstack([[each[index % len(each)] for index in range(count)] for each in by_target])


def _list_target_weights(sample: TargetSample) -> list[Array]:
    measurements, observed = sample.measurements, sample.observed
    sigma = np.ones(len(observed)) if measurements.sigma is None else measurements.sigma
    weightings = [sample.row_weights / sigma]
    magnitudes = np.abs(observed)
    if measurements.sigma is None and measurements.noise != "constant" and magnitudes.any():
        # Where the noise crosses zero, the small magnitudes are noise themselves.
        opposite = magnitudes[observed * observed[magnitudes.argmax()] < 0]
        floor = np.quantile(magnitudes[magnitudes > 0], MAGNITUDE_FLOOR_QUANTILE)
        floor = max(floor, opposite.max(initial=0))
        if magnitudes.max() > MIN_DYNAMIC_RANGE * floor:
            weightings.append(sample.row_weights / np.hypot(magnitudes, floor))
    if (
        measurements.loss != "squared"
        and len(observed) > 2 * NEIGHBOR_COUNT
        and len(sample.columns)
    ):
        deviations = np.abs(observed - _compute_neighbor_medians(sample)) / sigma
        if scale := NEIGHBOR_SCALE_FACTOR * np.median(deviations):
            weightings.append(weightings[0] / np.hypot(deviations, scale))
    return [each / (np.abs(each * observed).max() or each.max()) for each in weightings]


def _compute_neighbor_medians(sample: TargetSample) -> Array:
    """Return the median target of each row's nearest rows, by the ranks of the inputs."""
    points = pd.DataFrame(sample.columns.T).rank().to_numpy()
    stride = -(-len(points) // MAX_NEIGHBOR_ROWS)
    neighbors = KDTree(points[::stride]).query(points, NEIGHBOR_COUNT + 1, eps=1.0)[1]
    # A row is usually its own first neighbour, and must not vote for itself.
    is_self = neighbors * stride == np.arange(len(points))[:, None]
    order = np.argsort(is_self, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    return np.median(sample.observed[::stride][np.take_along_axis(neighbors, order, 1)], axis=1)
