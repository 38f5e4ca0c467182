"""The networks of a DeepOKAN: output(y) = sum over k of branch_k(input) * trunk_k(y)."""

from typing import NamedTuple

import numpy as np
import torch

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.networks.network import Network

CHUNK_ROWS = 1_024


class DeepOperator(NamedTuple):
    """The branch is `linear` plus a scaled `correction`. All are float64, on the CPU."""

    trunk: Network
    """From the coordinates to (targets, components), flattened."""
    linear: Network
    correction: Network | None = None
    correction_scale: float = 1.0

    @property
    def branch(self) -> Network:
        """The branch's network that a model's card describes."""
        return self.correction or self.linear

    @property
    def networks(self) -> list[Network]:
        return [each for each in (self.trunk, self.linear, self.correction) if each]

    @property
    def target_count(self) -> int:
        return self.trunk.output_count // self.linear.output_count

    def compute_coefficients(self, features: FloatArray) -> FloatArray:
        """Return the branch's outputs, (samples, components)."""
        coefficients = evaluate_rows(self.linear, features)
        if self.correction:
            coefficients += self.correction_scale * evaluate_rows(self.correction, features)
        return coefficients

    def evaluate_pairs(
        self, features: FloatArray, points: FloatArray, samples: IndexArray, keys: IndexArray
    ) -> FloatArray:
        """Return (rows, targets), where a row pairs `features[samples]` with `points[keys]`.

        The branch runs once for each sample, and the trunk once for each point.
        """
        coefficients, order = self.compute_coefficients(features), np.argsort(keys, kind="stable")
        outputs, sorted_keys = np.empty((len(keys), self.target_count)), keys[order]
        for start in range(0, len(points), CHUNK_ROWS):
            basis = evaluate_rows(self.trunk, points[start : start + CHUNK_ROWS])
            basis = basis.reshape(len(basis), self.target_count, -1)
            first, last = np.searchsorted(sorted_keys, (start, start + CHUNK_ROWS))
            for offset in range(first, last, CHUNK_ROWS):
                rows = order[offset : min(offset + CHUNK_ROWS, last)]
                outputs[rows] = np.einsum(
                    "rtk,rk->rt", basis[keys[rows] - start], coefficients[samples[rows]]
                )
        return outputs


def evaluate_rows(network: Network, x: FloatArray) -> FloatArray:
    """Evaluate a CPU network in chunks, since a wide layer's edges take rows * edges of memory."""
    outputs = np.empty((len(x), network.output_count))
    for start in range(0, len(x), CHUNK_ROWS):
        chunk = torch.tensor(x[start : start + CHUNK_ROWS]).contiguous()
        outputs[start : start + CHUNK_ROWS] = network.evaluate(chunk).numpy(force=True)
    return outputs
