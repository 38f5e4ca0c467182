"""`SchurQuadratic` in batched tensor operations, so that it stays on a GPU.

The CPU keeps LAPACK's banded routines, which do less arithmetic but have no CUDA counterpart.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.dynamics.block_cholesky import BlockCholesky
from kan_engine.dynamics.rollout import MeshTensors
from kan_engine.optim.quadratic import Quadratic, add_geodesic_correction, add_shift, solve_cholesky


class StartJacobian(NamedTuple):
    """The sparse Jacobian of the residuals with respect to the segments' starts.

    The residuals are (intervals, states) at the ends, then (segments, states) at the starts.
    """

    mesh: MeshTensors
    end_states: Tensor
    """(intervals, states, states): each end state's residual by the start of its own segment."""
    gaps: Tensor
    """(segments, states): diagonals, for the residual of the interval before each segment."""
    starts: Tensor
    """(segments, states): diagonals, for each start's own residual."""

    def multiply_vector(self, step: Tensor) -> Tensor:
        """J d for a step d of shape (segments, states), flattened."""
        end_states = (self.end_states @ step[self.mesh.interval_segments, :, None])[..., 0]
        end_states.index_add_(0, self.mesh.preceding_intervals, self.gaps * step)
        return torch.cat([end_states, self.starts * step]).flatten()

    def project_end_states(self, columns: Tensor) -> Tensor:
        """J' C over the end states' rows, from (intervals, states, k) to (segments, states, k)."""
        segment_sums = self.mesh.sum_segments(self.end_states.mT @ columns)
        return segment_sums.addcmul_(self.gaps[..., None], columns[self.mesh.preceding_intervals])

    def compute_gram(self) -> tuple[Tensor, Tensor]:
        """The diagonal and subdiagonal blocks of J'J."""
        diagonal = self.mesh.sum_segments(self.end_states.mT @ self.end_states)
        diagonal += torch.diag_embed(self.gaps.square() + self.starts.square())
        return diagonal, self.gaps[..., None] * self.end_states[self.mesh.preceding_intervals]


class _ReducedSystem(NamedTuple):
    factor: BlockCholesky
    """F, of the starts' block."""
    coupling: Tensor
    """F^-1 times the block (starts, weights)."""
    hessian: Tensor
    """The Schur complement, for the weights."""


class DeviceSchurQuadratic(Quadratic):
    """It computes in float64. Its only host read is whether a factorization failed."""

    def __init__(
        self,
        weight_jacobian: Tensor,
        start_jacobian: StartJacobian,
        residuals: Tensor,
        compute_residuals: Callable[[Tensor], Tensor],
    ) -> None:
        """`weight_jacobian` is (intervals, states, weights), for the end states' residuals."""
        self._weight_jacobian, self._start_jacobian = weight_jacobian.flatten(0, 1), start_jacobian
        self._weight_count, self._state_count = weight_jacobian.shape[2], weight_jacobian.shape[1]
        self._residuals, self._compute_residuals = residuals.double(), compute_residuals
        self._weight_hessian = self._weight_jacobian.T @ self._weight_jacobian
        self._mixed_hessian = start_jacobian.project_end_states(weight_jacobian)
        self._diagonal, self._subdiagonal = start_jacobian.compute_gram()
        self.half_gradient = self._multiply_transpose(self._residuals).to(residuals.dtype)
        self._factors: tuple[_ReducedSystem, Tensor]

    def compute_reduced_hessian(self, damping: float) -> Tensor | None:
        reduced = self._eliminate_starts(damping)
        return None if reduced.factor.failed else reduced.hessian

    def solve(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        """The last entry of `shift` is for every start, as in `LeadingWeightsPenalty`."""
        reduced = self._eliminate_starts(shift.flatten()[-1])
        weight_shift = shift[(slice(-1),) * shift.dim()]
        factor, info = torch.linalg.cholesky_ex(add_shift(reduced.hessian, weight_shift))
        if reduced.factor.failed | (info != 0):
            return None
        self._factors = reduced, factor
        return self._solve_factored((self.half_gradient + penalty_half_gradient).double())

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        weights, initial_states = step.double().tensor_split([self._weight_count])
        predicted = self._start_jacobian.multiply_vector(initial_states.view(-1, self._state_count))
        predicted[: len(self._weight_jacobian)] += self._weight_jacobian @ weights
        remainder = self._compute_residuals(step) - self._residuals - predicted
        correction = self._solve_factored(self._multiply_transpose(remainder))
        return add_geodesic_correction(step, correction)

    def _eliminate_starts(self, damping: Tensor | float) -> _ReducedSystem:
        diagonal = self._diagonal.clone()
        diagonal.diagonal(0, 1, 2).add_(damping)
        factor = BlockCholesky(diagonal, self._subdiagonal)
        coupling = factor.solve_lower(self._mixed_hessian).flatten(0, 1)
        return _ReducedSystem(factor, coupling, self._weight_hessian - coupling.T @ coupling)

    def _multiply_transpose(self, residuals: Tensor) -> Tensor:
        end_states, initial_states = residuals.tensor_split([len(self._weight_jacobian)])
        start_jacobian = self._start_jacobian.project_end_states(
            end_states.view(-1, self._state_count, 1)
        )
        start_jacobian = start_jacobian.flatten().addcmul(
            self._start_jacobian.starts.flatten(), initial_states
        )
        return torch.cat([end_states @ self._weight_jacobian, start_jacobian])

    def _solve_factored(self, half_gradient: Tensor) -> Tensor:
        (start_factor, coupling, _), weight_factor = self._factors
        weight_jacobian, start_jacobian = half_gradient.tensor_split([self._weight_count])
        forward_solution = start_factor.solve_lower(
            start_jacobian.view(-1, self._state_count, 1)
        ).flatten()
        weights = solve_cholesky(weight_factor, weight_jacobian - forward_solution @ coupling)
        forward_solution = (forward_solution - coupling @ weights).view(-1, self._state_count, 1)
        initial_states = start_factor.solve_upper(forward_solution).flatten()
        return -torch.cat([weights, initial_states]).to(self.half_gradient.dtype)
