"""The Gauss-Newton model of a PDE's loss."""

import math
from functools import cached_property

import torch
from torch import Tensor

from kan_engine.kernels import gram
from kan_engine.optim.quadratic import LeastSquares, compute_gram

MAX_CORRECTIONS = 6
MIN_CORRECTION_GAIN = 0.1
"""Corrections end when one lowers the loss by less than this fraction."""


class IteratedLeastSquares(LeastSquares):
    """Repeats the geodesic correction, which follows the narrow curved valleys of a PDE's loss."""

    @cached_property
    def hessian(self) -> Tensor:
        jacobian = self.jacobian
        if jacobian.is_cpu and gram.has_gram_kernel() and torch.get_num_threads() == 1:
            return torch.from_numpy(gram.compute_gram(jacobian.numpy())).div_(self.residual_count)
        return compute_gram(jacobian).div_(self.residual_count)

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        assert self.compute_residuals
        trial, best, best_loss = step, step, math.inf
        for corrections_left in range(MAX_CORRECTIONS, -1, -1):
            residuals = self.compute_residuals(trial)
            previous_loss, loss = best_loss, float(residuals.square().mean())
            if loss < best_loss:
                best, best_loss = trial, loss
            if not (corrections_left and loss < (1 - MIN_CORRECTION_GAIN) * previous_loss):
                break
            curvature = residuals - self.residuals - self._multiply_jacobian(trial)
            trial = step + self._solve_for_residuals(curvature)
        return best
