"""Local models of a loss, `loss + 2 g'd + d'Hd` for a step d, and how each is minimised."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kan_engine.kernels.lapack import call_in_place


class Quadratic(ABC):
    half_gradient: Tensor
    """g, which is half of the loss's gradient."""

    @abstractmethod
    def solve(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        """Solve (H + shift) d = -(g + penalty_half_gradient). Return None if it is indefinite.

        `shift` is a scalar, a diagonal or a matrix.
        """

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        """Correct the step that `solve` just gave for the curvature that the model leaves out."""
        return step


class NormalEquations(Quadratic):
    """From g and H, which can be accumulated over chunks of rows in constant memory."""

    def __init__(self, half_gradient: Tensor, hessian: Tensor) -> None:
        self.half_gradient = half_gradient
        self.hessian = hessian

    def solve(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        factor = factor_cholesky(add_shift(self.hessian, shift))
        return (
            None
            if factor is None
            else -solve_cholesky(factor, self.half_gradient + penalty_half_gradient)
        )


class LeastSquares(Quadratic):
    """From the Jacobian (weights, residuals) of a mean of squared residuals.

    With fewer residuals than weights it solves the dual equations, whose size is the residuals'.
    Given `compute_residuals`, the residuals as a function of the step, it applies geodesic
    acceleration, which costs one more evaluation and no new factorisation.
    """

    def __init__(
        self,
        jacobian: Tensor,
        residuals: Tensor,
        compute_residuals: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.jacobian = jacobian
        self.residuals = residuals
        self.compute_residuals = compute_residuals
        self.residual_count = len(residuals)
        self.half_gradient = self._multiply_transpose(residuals) / self.residual_count
        self._solve_for_residuals: Callable[[Tensor], Tensor] = self._multiply_transpose

    @cached_property
    def hessian(self) -> Tensor:
        return compute_gram(self.jacobian).to(self.residuals.dtype).div_(self.residual_count)

    def solve(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        if self.residual_count < len(self.half_gradient) and shift.dim() < 2:
            return self._solve_dual(shift, penalty_half_gradient)
        factor = factor_cholesky(add_shift(self.hessian, shift))
        if factor is None:
            return None
        self._solve_for_residuals = lambda r: (
            -solve_cholesky(factor, self._multiply_transpose(r) / self.residual_count)
        )
        return -solve_cholesky(factor, self.half_gradient + penalty_half_gradient)

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        if self.compute_residuals is None:
            return step
        correction = self._solve_for_residuals(
            self.compute_residuals(step) - self.residuals - self._multiply_jacobian(step)
        )
        return add_geodesic_correction(step, correction)

    def _solve_dual(self, shift: Tensor, penalty_half_gradient: Tensor) -> Tensor | None:
        if shift.dim() == 0:
            kernel = self._dual_gram / shift
        else:
            kernel = compute_gram((self.jacobian * shift.rsqrt().to(self.jacobian)[:, None]).T).to(
                shift
            )
        kernel.diagonal().add_(self.residual_count)
        factor = factor_cholesky(kernel)
        if factor is None:
            return None
        self._solve_for_residuals = lambda r: (
            -self._multiply_transpose(solve_cholesky(factor, r)) / shift
        )
        penalty_step = penalty_half_gradient / shift
        return (
            self._solve_for_residuals(self.residuals - self._multiply_jacobian(penalty_step))
            - penalty_step
        )

    @cached_property
    def _dual_gram(self) -> Tensor:
        return compute_gram(self.jacobian.T).to(self.residuals.dtype)

    def _multiply_transpose(self, residuals: Tensor) -> Tensor:
        return (self.jacobian @ residuals.to(self.jacobian.dtype)).to(residuals.dtype)

    def _multiply_jacobian(self, step: Tensor) -> Tensor:
        return (step.to(self.jacobian.dtype) @ self.jacobian).to(step.dtype)


def add_geodesic_correction(step: Tensor, correction: Tensor) -> Tensor:
    """Add the correction to each step (..., weights), with no host read.

    A correction as long as its step is dropped, since the second-order expansion has failed.
    """
    is_small = correction.norm(dim=-1, keepdim=True) < step.norm(dim=-1, keepdim=True)
    return torch.where(is_small, step + correction, step)


def compute_gram(matrix: Tensor) -> Tensor:
    """matrix @ matrix.T. On one thread NumPy is faster, as it computes only one triangle."""
    if not _is_single_threaded(matrix):
        return matrix @ matrix.T
    array = matrix.numpy()
    return torch.from_numpy(array @ array.T)


def add_shift(matrix: Tensor, shift: Tensor) -> Tensor:
    """matrix + shift, where the shift is a matrix, a diagonal or a scalar for the diagonal."""
    if shift.dim() == 2:
        return matrix + shift
    result = matrix.clone()
    result.diagonal().add_(shift)
    return result


def factor_cholesky(matrix: Tensor) -> Tensor | None:
    """Return the factor in the lower triangle, or None if `matrix` is not positive definite.

    The upper triangle is undefined, and `matrix` may be overwritten.
    """
    if _is_single_threaded(matrix):
        factor = matrix.contiguous().T
        array = factor.numpy()
        return factor if call_in_place("potrf", array) and np.isfinite(array[-1:]).all() else None
    # The transpose is the same matrix in LAPACK's own layout, which saves a slow copy.
    factor, failed = torch.linalg.cholesky_ex(matrix.T)
    return None if failed else factor


def invert_cholesky(factor: Tensor) -> Tensor:
    """Return the inverse of a matrix from its `factor_cholesky`, which it may overwrite."""
    if not _is_single_threaded(factor):
        return torch.cholesky_inverse(factor)
    call_in_place("potri", factor.numpy())
    upper = factor.T.triu_()
    inverse = upper + upper.T
    inverse.diagonal().div_(2)
    return inverse


def _is_single_threaded(matrix: Tensor) -> bool:
    return matrix.is_cpu and torch.get_num_threads() == 1


def solve_cholesky(factor: Tensor, vector: Tensor) -> Tensor:
    intermediate = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
    return torch.linalg.solve_triangular(factor.T, intermediate, upper=True)[:, 0]
