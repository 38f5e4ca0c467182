"""The Gauss-Newton model of multiple shooting, with the segments' starts eliminated.

Each start is coupled only to its neighbors, so their block is tridiagonal. Factoring that band
leaves a system in the weights alone, at a cost that is linear in the number of segments.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.linalg import lapack
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.optim.quadratic import Quadratic, add_geodesic_correction


class _ReducedSystem(NamedTuple):
    band_factor: Array
    """The Cholesky factor L of the starts' block."""
    coupling: Array
    """L^-1 times the block (starts, weights)."""
    hessian: Array
    """The Schur complement, for the weights."""


class SchurQuadratic(Quadratic):
    """For a sum of squared residuals whose unknowns are the weights and then the starts."""

    def __init__(
        self,
        weight_jacobian: Array,
        start_jacobian: sparse.csr_array,
        residuals: Tensor,
        state_count: int,
        compute_residuals: Callable[[Tensor], Tensor],
    ) -> None:
        """`weight_jacobian` covers the first residuals. The others depend only on the starts."""
        self._weight_jacobian, self._start_jacobian, self._weight_count = (
            weight_jacobian,
            start_jacobian,
            weight_jacobian.shape[1],
        )
        self._residuals, self._compute_residuals = as_array(residuals), compute_residuals
        self._start_jacobian_transpose = start_jacobian.T.tocsr()
        self._weight_hessian = weight_jacobian.T @ weight_jacobian
        self._mixed_hessian = start_jacobian[: len(weight_jacobian)].T @ weight_jacobian
        block = (self._start_jacobian_transpose @ start_jacobian).tocoo()
        lower = block.row >= block.col
        self._start_hessian_band = np.zeros((2 * state_count, block.shape[0]))
        self._start_hessian_band[(block.row - block.col)[lower], block.col[lower]] = block.data[
            lower
        ]
        self.half_gradient = torch.from_numpy(self._multiply_transpose(self._residuals)).to(
            residuals
        )
        self._factors: tuple[_ReducedSystem, Array]

    def eliminate_starts(self, damping: float) -> _ReducedSystem | None:
        band = self._start_hessian_band.copy()
        band[0] += damping
        band, failed = lapack.dpbtrf(band, lower=1)
        if failed:
            return None
        coupling = (
            lapack.dtbtrs(band, self._mixed_hessian, uplo="L")[0]
            if self._weight_count
            else self._mixed_hessian
        )
        return _ReducedSystem(band, coupling, self._weight_hessian - coupling.T @ coupling)

    def compute_reduced_hessian(self, damping: float) -> Tensor | None:
        reduced = self.eliminate_starts(damping)
        return None if reduced is None else torch.from_numpy(reduced.hessian)

    def solve(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        """The last entry of `shift` is for every start, as in `LeadingWeightsPenalty`."""
        shift_array = as_array(shift)
        reduced = self.eliminate_starts(shift_array.flat[-1])
        if reduced is None:
            return None
        if shift_array.ndim < 2:
            shift_array = np.diag(np.broadcast_to(shift_array, self._weight_count + 1))
        factor, failed = lapack.dpotrf(
            (reduced.hessian + shift_array[:-1, :-1]).T, lower=1, clean=0
        )
        if failed:
            return None
        self._factors = reduced, factor
        return self._solve_factored(as_array(self.half_gradient + penalty_half_gradient))

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        weights, initial_states = np.split(as_array(step), [self._weight_count])
        remainder = (
            as_array(self._compute_residuals(step))
            - self._residuals
            - self._start_jacobian @ initial_states
        )
        remainder[: len(self._weight_jacobian)] -= self._weight_jacobian @ weights
        correction = self._solve_factored(self._multiply_transpose(remainder))
        return add_geodesic_correction(step, correction)

    def _multiply_transpose(self, residuals: Array) -> Array:
        weight_jacobian = residuals[: len(self._weight_jacobian)] @ self._weight_jacobian
        return np.concatenate([weight_jacobian, self._start_jacobian_transpose @ residuals])

    def _solve_factored(self, half_gradient: Array) -> Tensor:
        (band, coupling, _), factor = self._factors
        forward_solution = lapack.dtbtrs(band, half_gradient[self._weight_count :], uplo="L")[
            0
        ].ravel()
        weights = half_gradient[: self._weight_count] - forward_solution @ coupling
        if self._weight_count:
            weights = lapack.dpotrs(factor, weights, lower=1)[0]
        initial_states = lapack.dtbtrs(
            band, forward_solution - coupling @ weights, uplo="L", trans="T"
        )[0].ravel()
        return torch.from_numpy(-np.concatenate([weights, initial_states])).to(self.half_gradient)
