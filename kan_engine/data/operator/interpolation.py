"""Interpolate sampled functions of one or two coordinates onto other points."""

import numpy as np
from scipy.interpolate import CubicSpline, NdBSpline, RBFInterpolator, make_interp_spline
from scipy.spatial import KDTree

from kan_engine.arrays import FloatArray
from kan_engine.data.operator.samples import index_points

SAME_POINT_DISTANCE = 1e-9
"""In coordinates that span [-1, 1]."""
MIN_CUBIC_POINTS = 6
MAX_DENSE_RBF_POINTS = 1_500
RBF_NEIGHBORS = 40
MAX_CANDIDATE_POINTS = 20_000


def interpolate_values(points: FloatArray, values: FloatArray, queries: FloatArray) -> FloatArray:
    """Map (samples, points) to (samples, queries). `points` are distinct and sorted."""
    distances, nearest = KDTree(points).query(queries)
    if distances.max() <= SAME_POINT_DISTANCE or len(points) == 1:
        return values[:, nearest]
    if points.shape[1] == 1:
        return _interpolate_curves(points[:, 0], values, queries[:, 0])
    first_axis, second_axis = (np.unique(column) for column in points.T)
    if min(len(first_axis), len(second_axis)) > 1 and (
        len(first_axis) * len(second_axis) == len(points)
    ):
        grids = values.T.reshape(len(first_axis), len(second_axis), -1)
        return _interpolate_grids(first_axis, second_axis, grids, queries)
    if np.linalg.matrix_rank(points - points[0]) < 2:
        return values[:, nearest]
    neighbors = RBF_NEIGHBORS if len(points) > MAX_DENSE_RBF_POINTS else None
    try:
        spline = RBFInterpolator(points, values.T, neighbors, smoothing=1e-12, kernel="cubic")
        return spline(queries).T
    except np.linalg.LinAlgError:  # The neighbours of a query are collinear.
        return values[:, nearest]


def measure_gaps(points: FloatArray, queries: FloatArray) -> FloatArray:
    """Return the distance from each query to the nearest point."""
    return np.asarray(KDTree(points).query(queries)[0])


def measure_spacing(points: FloatArray) -> float:
    """Return the largest distance from a point to its nearest neighbour."""
    return float(KDTree(points).query(points, k=[2])[0].max()) if len(points) > 1 else 0.0


def select_spread_points(points: FloatArray, count: int) -> FloatArray:
    """Return `count` of the distinct `points`, sorted, by farthest-point sampling."""
    if len(points) <= count:
        return points
    if len(points) > MAX_CANDIDATE_POINTS:
        points = points[np.linspace(0, len(points) - 1, MAX_CANDIDATE_POINTS).astype(int)]
    selected, distances = [0], np.full(len(points), np.inf)
    while len(selected) < count:
        distances = np.minimum(distances, np.square(points - points[selected[-1]]).sum(axis=1))
        selected.append(int(distances.argmax()))
    return index_points(points[selected])[0]


def _interpolate_curves(x: FloatArray, values: FloatArray, queries: FloatArray) -> FloatArray:
    """Use a cubic spline where it predicts a sample's odd points from its even ones better.

    A cubic overshoots on noisy or discontinuous values, which get linear interpolation.
    """

    def interpolate_linearly(x: FloatArray, values: FloatArray, queries: FloatArray) -> FloatArray:
        return make_interp_spline(x, values, k=1, axis=1)(queries.clip(x[0], x[-1]))

    linear = interpolate_linearly(x, values, queries)
    if len(x) < MIN_CUBIC_POINTS:
        return linear
    even, odd = slice(0, None, 2), slice(1, -1, 2)
    cubic_error, linear_error = (
        np.abs(estimate - values[:, odd]).sum(axis=1)
        for estimate in (
            CubicSpline(x[even], values[:, even], axis=1)(x[odd]),
            interpolate_linearly(x[even], values[:, even], x[odd]),
        )
    )
    spline, clipped = CubicSpline(x, values, axis=1), queries.clip(x[0], x[-1])
    cubic = spline(clipped) + spline(clipped, 1) * (queries - clipped)
    return np.where((cubic_error < 0.5 * linear_error)[:, None], cubic, linear)


def _interpolate_grids(
    first_axis: FloatArray, second_axis: FloatArray, grids: FloatArray, queries: FloatArray
) -> FloatArray:
    """Evaluate tensor-product splines through `grids` (first axis, second axis, samples)."""
    splines = []
    for axis, knots in enumerate((first_axis, second_axis)):
        splines.append(make_interp_spline(knots, grids, k=min(3, len(knots) - 1), axis=axis))
        grids = np.moveaxis(splines[-1].c, 0, axis)
    surface = NdBSpline(tuple(s.t for s in splines), grids, tuple(s.k for s in splines))
    low, high = (first_axis[0], second_axis[0]), (first_axis[-1], second_axis[-1])
    return np.asarray(surface(queries.clip(low, high))).T
