"""The functions that the trunk should represent: the targets' principal components."""

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.operator.components import Truncation, compute_components
from kan_engine.data.operator.interpolation import interpolate_values, select_spread_points
from kan_engine.data.operator.sensors import select_reference_points
from kan_engine.tasks.operator.dataset import OperatorDataset

POLYNOMIAL_COUNT_PER_AXIS = 10
POLYNOMIAL_POINTS = 400
POLYNOMIAL_DISCARDED_VARIANCE = 1e-2


class OutputBasis(NamedTuple):
    points: FloatArray
    """(points, coordinates)"""
    values: FloatArray
    """(points, targets, components). Each component has a mean square of 1."""
    variances: FloatArray
    """(components,): the mean square of each coefficient."""
    discarded_variance: float


def interpolate_targets(dataset: OperatorDataset) -> tuple[FloatArray, FloatArray]:
    """Return reference points, and the scaled targets there, (samples, points, targets).

    A target that a sample lacks entirely is 0, its mean.
    """
    points = select_reference_points(dataset.points, dataset.typical_point_count)
    target_count = len(dataset.task.targets)
    values = np.zeros((dataset.table.sample_count, len(points), target_count))
    for pattern in dataset.patterns:
        point_indices, targets = np.divmod(pattern.keys, target_count)
        for target in np.unique(targets):
            mask = targets == target
            values[pattern.samples, :, target] = interpolate_values(
                dataset.points[point_indices[mask]], pattern.values[:, mask], points
            )
    return points, values


def compute_output_basis(
    dataset: OperatorDataset, samples: IndexArray, truncation: Truncation
) -> OutputBasis:
    """Return the principal components of these samples' targets, or polynomials if sparse."""
    if dataset.is_sparse:
        return _build_polynomial_basis(dataset, truncation.exact_count)
    points, values = interpolate_targets(dataset)
    norm = np.sqrt(values[0].size)
    components = compute_components(values[samples].reshape(len(samples), -1) / norm, truncation)
    vectors = norm * components.vectors.reshape(*values.shape[1:], -1)
    return OutputBasis(points, vectors, components.variances, components.discarded_variance)


def _build_polynomial_basis(dataset: OperatorDataset, count: int | None) -> OutputBasis:
    """Return the Legendre products of lowest total degree, for one target each."""
    points = select_spread_points(dataset.points, POLYNOMIAL_POINTS)
    axis_count, target_count = points.shape[1], len(dataset.task.targets)
    count = count or POLYNOMIAL_COUNT_PER_AXIS * axis_count * target_count
    degrees = sorted(product(range(count), repeat=axis_count), key=sum)
    polynomials = [legvander(x, count - 1) * np.sqrt(2 * np.arange(count) + 1) for x in points.T]
    values, variances = np.zeros((len(points), target_count, count)), np.empty(count)
    for component in range(count):
        index, target = divmod(component, target_count)
        factors = [
            each[:, degree] for each, degree in zip(polynomials, degrees[index], strict=True)
        ]
        values[:, target, component] = np.sqrt(target_count) * np.prod(factors, axis=0)
        variances[component] = 1 / (target_count * (1 + sum(degrees[index])) ** 3)
    return OutputBasis(points, values, variances, POLYNOMIAL_DISCARDED_VARIANCE)
