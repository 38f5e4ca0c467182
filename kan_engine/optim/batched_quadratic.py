"""Gauss-Newton models of a batch of members. No method reads from the device.

They are those of `quadratic`, with the members as a first axis. A failed factorisation gives a
step of NaNs, which the caller rejects like any other bad step.
"""

import torch
from torch import Tensor

from kan_engine.backends.base import MemberBatch
from kan_engine.optim.quadratic import add_geodesic_correction
from kan_engine.optim.rows import RowObjective, Rows

MAX_JACOBIAN_SIZE = 2**26
"""One member's Jacobian is accumulated over chunks of rows above this many entries."""
GRAM_SLICE_LENGTH = 2048
MAX_SLICED_SIZE = 1024


class BatchedModel:
    """The model of each member's mean loss plus its penalty w'Aw, at `weights` (members, weights).

    `penalty` is A, (members, weights, weights), or None.
    """

    def __init__(
        self,
        batch: MemberBatch,
        objective: RowObjective,
        rows: Rows,
        weights: Tensor,
        penalty: Tensor | None,
    ) -> None:
        self._batch, self._weights = batch, weights
        weight_count, self._residual_count = weights.shape[1], rows.y[0].numel()
        self._is_dual = penalty is None and self._residual_count < weight_count
        chunks = list(rows.iter_chunks(get_chunk_rows(weight_count, *rows.y.shape[1:])))
        self._is_whole = len(chunks) == 1
        projections: list[Tensor] = []
        grams: list[Tensor] = []
        for chunk in chunks:
            self._linearize_chunk(objective, chunk)
            projections.append(self._multiply_transpose(self._residuals))
            gram = _compute_gram(self._jacobian.mT if self._is_dual else self._jacobian, weights)
            grams = [grams[0].add_(gram) if grams else gram]
        self._hessian = grams[0].div_(self._residual_count)
        self.half_gradient = sum(projections[1:], projections[0])
        if penalty is not None:
            self._hessian += penalty
            self.half_gradient = self.half_gradient + multiply_vectors(penalty, weights)

    def solve_damped(self, damping: Tensor) -> Tensor:
        """Return each member's step for its damping (members, 1). It may be called once."""
        self._hessian.diagonal(dim1=1, dim2=2).add_(damping)
        self._factor, status = torch.linalg.cholesky_ex(self._hessian.mT)
        if self._is_dual:
            step = self._fit_residuals(self._residuals)
        else:
            step = -self._solve_factored(self.half_gradient)
        return step.masked_fill_(status[:, None].bool(), torch.nan)

    def apply_geodesic_acceleration(self, step: Tensor) -> Tensor:
        """Return the corrected step. It needs the whole Jacobian, so chunked problems skip it."""
        if not self._is_whole:
            return step
        trial_residuals = self._flatten_residuals(
            self._batch.evaluate(self._rows.x, self._weights + step)
        )
        linear = multiply_vectors(self._jacobian.mT, step.to(self._jacobian.dtype))
        correction = self._fit_residuals(trial_residuals - self._residuals - linear)
        return add_geodesic_correction(step, correction)

    def _linearize_chunk(self, objective: RowObjective, rows: Rows) -> None:
        dtype = torch.float32 if objective.use_float32_jacobian else self._weights.dtype
        jacobian = self._weights.new_empty(*self._weights.shape, *rows.y.mT.shape[1:], dtype=dtype)
        values = self._batch.compute_jacobian(rows.x, self._weights, jacobian)
        self._rows = objective.to_least_squares(rows, values)
        if self._rows.residual_weights is not None:
            jacobian *= self._rows.residual_weights.mT[:, None].to(dtype)
        self._jacobian, self._residuals = jacobian.flatten(2), self._flatten_residuals(values)

    def _flatten_residuals(self, values: Tensor) -> Tensor:
        return self._rows.compute_residuals(values).mT.flatten(1)

    def _fit_residuals(self, residuals: Tensor) -> Tensor:
        """Return the damped least-squares step that cancels these residuals."""
        if self._is_dual:
            return -self._multiply_transpose(self._solve_factored(residuals))
        return -self._solve_factored(self._multiply_transpose(residuals))

    def _multiply_transpose(self, residuals: Tensor) -> Tensor:
        projection = multiply_vectors(self._jacobian, residuals.to(self._jacobian.dtype))
        return projection.to(residuals.dtype) / self._residual_count

    def _solve_factored(self, vectors: Tensor) -> Tensor:
        intermediate = torch.linalg.solve_triangular(self._factor, vectors[:, :, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.mT, intermediate, upper=True)[:, :, 0]


def get_chunk_rows(weight_count: int, row_count: int, output_count: int) -> int:
    """Return how many rows are linearised at once. The number of members has no influence."""
    if row_count * output_count <= weight_count:
        return row_count
    limit = max(MAX_JACOBIAN_SIZE // weight_count, weight_count, output_count) // output_count
    return min(row_count, limit - limit % GRAM_SLICE_LENGTH or limit)


def multiply_vectors(matrices: Tensor, vectors: Tensor) -> Tensor:
    return torch.bmm(matrices, vectors[:, :, None])[:, :, 0]


def _compute_gram(matrices: Tensor, template: Tensor) -> Tensor:
    """Return each matrix times its transpose, with the dtype of `template`."""
    size, length = matrices.shape[1:]
    slice_count = length // GRAM_SLICE_LENGTH
    if len(matrices) > 1 or slice_count < 4 or size > MAX_SLICED_SIZE:
        return torch.bmm(matrices, matrices.mT).to(template.dtype)
    # One small, long product has too few output tiles to occupy a GPU, so its sum is split.
    head, tail = matrices.tensor_split([slice_count * GRAM_SLICE_LENGTH], dim=2)
    slices = head[0].unflatten(1, (slice_count, -1)).transpose(0, 1)
    gram = torch.bmm(slices, slices.mT).sum(dim=0, keepdim=True, dtype=template.dtype)
    return gram + torch.bmm(tail, tail.mT) if tail.numel() else gram
