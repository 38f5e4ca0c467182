"""A KAN layer's feature matrix and its pullback on a CPU, for one member."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels import jit_no_alloc
from kan_engine.kernels.features import compute_input_band
from kan_engine.kernels.network import BLOCK_ROWS
from kan_engine.kernels.plan import SCRATCH_SLOTS, Plan, create_plan
from kan_engine.nn.layers.kan import KanLayer


class CpuFeatureKernels:
    """The grids are the layer's own, and the arithmetic is float64."""

    def __init__(self, layer: KanLayer) -> None:
        self._plan, self._size = create_plan([layer]), layer.features.size

    def compute_features(self, x: Tensor, grids: Tensor) -> Tensor:
        features = np.zeros((x.shape[1], self._size, 1, x.shape[2]))
        self._run_kernel(x, features, np.empty((0, 0, 0)))
        return torch.from_numpy(features[None, :, :, 0]).to(x.dtype)

    def pull_back(self, x: Tensor, grids: Tensor, cotangent: Tensor) -> Tensor:
        gradient = np.zeros((x.shape[1], *cotangent.shape[3:]))
        self._run_kernel(x, as_array(cotangent[0]), gradient)
        return torch.from_numpy(gradient[None]).to(x.dtype)

    def _run_kernel(self, x: Tensor, table: Array, gradient: Array) -> None:
        workspace = np.zeros((1 + 2 * self._size + SCRATCH_SLOTS, BLOCK_ROWS))
        _visit_features(self._plan, as_array(x[0]), workspace, table, gradient)


@jit_no_alloc
def _visit_features(plan: Plan, x: Array, workspace: Array, table: Array, gradient: Array) -> None:
    """Write the features to `table`, or if `gradient` is not empty, pull `table` back to it.

    `table` is (inputs, features, outputs, rows), and `gradient` is (inputs, outputs, rows).
    """
    layer, value_slot = plan.layers[0], np.int64(1)
    derivative_slot, band_size = value_slot + layer.feature_count, layer.nonzero_count
    is_banded = band_size < layer.feature_count - 1
    for j in range(len(x)):
        for start in range(0, x.shape[1], BLOCK_ROWS):
            row_count = min(BLOCK_ROWS, x.shape[1] - start)
            compute_input_band(
                plan,
                layer,
                x,
                j,
                start,
                row_count,
                workspace,
                np.int64(0),
                value_slot,
                derivative_slot,
            )
            for k in range(band_size + 1):
                first = k if k < band_size else layer.feature_count - 1
                is_shifted = is_banded and k < band_size
                for output in range(table.shape[2]):
                    for r in range(row_count):
                        feature = first + int(workspace[-1, r]) if is_shifted else first
                        if len(gradient):
                            gradient[j, output, start + r] += (
                                table[j, feature, output, start + r]
                                * workspace[derivative_slot + k, r]
                            )
                        else:
                            table[j, feature, output, start + r] = workspace[value_slot + k, r]
