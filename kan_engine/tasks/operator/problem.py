"""The branch's regression problem, once the encoding and the trunk are fixed.

A sample's error at its own points is a quadratic in its coefficients c. With the trunk's values
there factored as QR, it is |R c - Q'u|^2 plus a constant, so training needs no array over points.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.operator.encoding import OperatorEncoding
from kan_engine.networks.deep_operator import CHUNK_ROWS, DeepOperator, evaluate_rows
from kan_engine.networks.network import Network
from kan_engine.spec.network import DenseSpec, NetworkSpec
from kan_engine.tasks.operator.dataset import OperatorDataset
from kan_engine.tasks.operator.spline_trunk import assemble_network

RIDGE_STRENGTHS = np.logspace(-18, 2, 21)
"""Relative to the largest eigenvalue of the features' Gram matrix."""


class Examples(NamedTuple):
    """Samples in the branch's coordinates."""

    features: FloatArray
    """(samples, features)"""
    projections: FloatArray
    """(samples, components): Q'u."""
    factor_indices: IndexArray
    """(samples,): the index of each sample's R."""
    weights: FloatArray
    """(samples,)"""

    def take(self, index: IndexArray | slice) -> Self:
        return type(self)(
            self.features[index],
            self.projections[index],
            self.factor_indices[index],
            self.weights[index],
        )


@dataclass(frozen=True)
class BranchProblem:
    dataset: OperatorDataset
    encoding: OperatorEncoding
    trunk: Network
    examples: Examples
    factors: FloatArray
    """(patterns, components, components): R."""
    projector: FloatArray | None
    """(values, components): the map from a sample's values to Q'u, if there is one pattern."""
    trunk_errors: FloatArray
    """(samples,): the mean squared error that no coefficients remove."""

    @classmethod
    def build(cls, dataset: OperatorDataset, encoding: OperatorEncoding, trunk: Network) -> Self:
        sample_count, target_count = dataset.table.sample_count, len(dataset.task.targets)
        count = trunk.output_count // target_count
        factors = np.zeros((len(dataset.patterns), count, count))
        projections, trunk_errors = np.zeros((sample_count, count)), np.zeros(sample_count)
        factor_indices = np.zeros(sample_count, np.intp)
        for index, (samples, keys, values) in enumerate(dataset.patterns):
            points, point_indices = np.unique(keys // target_count, return_inverse=True)
            design = evaluate_rows(trunk, dataset.points[points]).reshape(-1, target_count, count)
            q, r = np.linalg.qr(design[point_indices, keys % target_count] / np.sqrt(len(keys)))
            projector = np.pad(q, ((0, 0), (0, count - len(r)))) / np.sqrt(len(keys))
            factors[index, : len(r)], factor_indices[samples] = r, index
            projections[samples] = values @ projector
            trunk_errors[samples] = np.square(values - values @ q @ q.T).mean(axis=1)
        features, weights = (
            encoding.encode_readings(dataset.readings),
            dataset.compute_sample_weights(),
        )
        examples = Examples(features, projections, factor_indices, weights)
        shared_projector = projector if len(factors) == 1 else None
        return cls(dataset, encoding, trunk, examples, factors, shared_projector, trunk_errors)

    def compute_residuals(self, operator: DeepOperator, examples: Examples) -> FloatArray:
        """Return Q'u - R c, (samples, components)."""
        residuals = examples.projections.copy()
        for start in range(0, len(residuals), CHUNK_ROWS):
            chunk = examples.take(slice(start, start + CHUNK_ROWS))
            coefficients = operator.compute_coefficients(chunk.features)[..., None]
            factors = self.factors if len(self.factors) == 1 else self.factors[chunk.factor_indices]
            residuals[start : start + CHUNK_ROWS] -= (factors @ coefficients)[..., 0]
        return residuals

    def measure_loss(self, operator: DeepOperator, samples: IndexArray) -> float:
        """Return the weighted mean squared error of the scaled targets."""
        examples = self.examples.take(samples)
        errors = np.square(self.compute_residuals(operator, examples)).sum(axis=1)
        loss = float(np.mean(examples.weights * (errors + self.trunk_errors[samples])))
        return loss if np.isfinite(loss) else np.inf

    def fit_linear_operator(self, samples: IndexArray) -> DeepOperator:
        """Regress these samples' coefficients on their features."""
        examples = self.examples.take(samples)
        weights = _solve_ridge(
            examples.features, self._estimate_coefficients(examples), examples.weights
        )
        spec = NetworkSpec(layers=(DenseSpec(width=weights.shape[1]),))
        return DeepOperator(self.trunk, assemble_network(spec, len(weights) - 1, [weights]))

    def _estimate_coefficients(self, examples: Examples) -> FloatArray:
        """Return posterior means, since a sample's points may not determine every coefficient."""
        indices, projections = examples.factor_indices, examples.projections
        if len(self.factors) == 1:
            return projections @ np.linalg.pinv(self.factors[0], rtol=1e-6).T
        factors = self.factors[indices]
        moments = (factors.mT @ projections[..., None])[..., 0]
        prior_variances = np.square(moments).mean(axis=0) + 1e-12
        noise_variance = max(float(np.median(self.trunk_errors)), 1e-12)
        if self.dataset.is_sparse:
            noise_variance = float(prior_variances.mean())
        precisions = factors.mT @ factors + np.diag(noise_variance / prior_variances)
        return np.linalg.solve(precisions, moments[..., None])[..., 0]


def _solve_ridge(x: FloatArray, y: FloatArray, weights: FloatArray) -> FloatArray:
    """Return (inputs + 1, outputs), biases last, with each output's best leave-one-out penalty."""
    x_mean, y_mean = (np.average(part, axis=0, weights=weights) for part in (x, y))
    roots = np.sqrt(weights)[:, None]
    u, s, vt = np.linalg.svd((x - x_mean) * roots, full_matrices=False)
    y = (y - y_mean) * roots
    projected, squares = u.T @ y, u**2
    strengths = RIDGE_STRENGTHS * (s[0] ** 2 or 1.0)
    errors = np.full((len(strengths), y.shape[1]), np.inf)
    for index, strength in enumerate(strengths):
        shrinkage = s**2 / (s**2 + strength)
        complements = 1 - squares @ shrinkage - weights / weights.sum()
        if complements.min() > 1e-9:  # Below this, rounding dominates the residuals.
            residuals = y - (u * shrinkage) @ projected
            errors[index] = np.square(residuals / complements[:, None]).sum(axis=0)
    gains = s[:, None] / (s[:, None] ** 2 + strengths[errors.argmin(axis=0)])
    matrix = vt.T @ (gains * projected)
    return np.vstack([matrix, y_mean - x_mean @ matrix])
