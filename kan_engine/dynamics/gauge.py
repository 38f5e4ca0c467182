"""Gauge fixing: hidden states are defined only up to an affine map of all the states."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array
from kan_engine.networks.function import Function


class Gauge(NamedTuple):
    """New states are `old @ matrix + offset`."""

    matrix: Array
    offset: Array

    @classmethod
    def from_path(cls, path: Array, measured_count: int) -> Self:
        """Scale each hidden state to [-1, 1], and orthogonalize it against the earlier states."""
        matrix, offset = np.eye(path.shape[1]), np.zeros(path.shape[1])
        centered = path - path.mean(axis=0)
        for state in range(measured_count, path.shape[1]):
            matrix[:state, state] = -np.linalg.lstsq(centered[:, :state], centered[:, state])[0]
            low, high = np.percentile(path @ matrix[:, state], [0, 100])
            half_range = (high - low) / 2 if high - low > 1e-6 else 1.0
            matrix[:, state], offset[state] = (
                matrix[:, state] / half_range,
                -(high + low) / 2 / half_range,
            )
        return cls(matrix, offset)

    def transform_path(self, path: Array) -> Array:
        return path @ self.matrix + self.offset

    def transform_rates(self, field: Function, points: Tensor) -> Tensor:
        """The rates of the new states at new points, from a field in the old ones."""
        matrix, offset = (torch.from_numpy(part).to(points) for part in self)
        states = (points[:, : len(offset)] - offset) @ matrix.inverse()
        return field.evaluate(torch.cat([states, points[:, len(offset) :]], dim=1)) @ matrix
