"""The mean squared error of a function on rows: regression, and slope matching for ODEs."""

import torch
from torch import Tensor

from kan_engine.losses.registry import LOSSES
from kan_engine.nn.derivatives import MAX_JACOBIAN_ELEMENTS
from kan_engine.optim.batched_quadratic import MAX_JACOBIAN_SIZE
from kan_engine.optim.quadratic import LeastSquares, NormalEquations, Quadratic, compute_gram
from kan_engine.optim.rows import RowObjective, Rows


class SquaredError(RowObjective):
    def sum_row_losses(self, rows: Rows, values: Tensor) -> Tensor:
        losses = LOSSES["squared"].compute_values(rows.compute_residuals(values))
        return losses.sum(dim=(-2, -1)) / values.shape[-1]

    def compute_value_gradient(self, rows: Rows, values: Tensor) -> Tensor:
        return compute_squared_error_gradient(rows, values)

    def to_least_squares(self, rows: Rows, values: Tensor) -> Rows:
        return rows

    def linearize(self, weights: Tensor) -> Quadratic:
        rows, residual_count = self.train, self.train.y.numel()
        if residual_count <= len(weights) or residual_count * len(weights) <= MAX_JACOBIAN_ELEMENTS:

            def compute_trial_residuals(step: Tensor) -> Tensor:
                return rows.compute_residuals(
                    self.function.evaluate(rows.x, weights + step)
                ).T.flatten()

            return LeastSquares(*self._compute_jacobian(rows, weights), compute_trial_residuals)
        half_gradient, hessian = (
            torch.zeros_like(weights),
            weights.new_zeros(len(weights), len(weights)),
        )
        max_size = MAX_JACOBIAN_ELEMENTS if weights.is_cpu else MAX_JACOBIAN_SIZE
        chunk_rows = max(max_size // len(weights), len(weights)) // rows.y.shape[1]
        for chunk in rows.iter_chunks(max(1, chunk_rows)):
            jacobian, residuals = self._compute_jacobian(chunk, weights)
            half_gradient += jacobian @ residuals.to(jacobian.dtype)
            hessian += compute_gram(jacobian)
        return NormalEquations(half_gradient / residual_count, hessian.div_(residual_count))

    def _compute_jacobian(self, rows: Rows, weights: Tensor) -> tuple[Tensor, Tensor]:
        """(weights, residuals) and the residuals, ordered by output and then by row."""
        values, jacobian, _ = self.function.linearize(
            rows.x.float() if self.use_float32_jacobian else rows.x, weights
        )
        if self.use_float32_jacobian:
            values = self.function.evaluate(rows.x, weights)
        if rows.residual_weights is not None:
            jacobian *= rows.residual_weights.T.to(jacobian.dtype)
        return jacobian.flatten(1), rows.compute_residuals(values).T.flatten()


def compute_squared_error_gradient(rows: Rows, values: Tensor) -> Tensor:
    """Return the gradient of the rows' summed mean squared error with respect to `values`."""
    residuals = rows.compute_residuals(values) * (2 / values.shape[1])
    return residuals if rows.residual_weights is None else residuals * rows.residual_weights


def linearize_reweighted(objective: RowObjective, weights: Tensor) -> Quadratic:
    """Return the Gauss-Newton model of any row loss, from its least-squares form at `weights`."""
    function, rows = objective.function, objective.train
    values = torch.cat([function.evaluate(x, weights) for x in rows.x.split(function.chunk_rows)])
    return SquaredError(
        function,
        objective.to_least_squares(rows, values),
        use_float32_jacobian=objective.use_float32_jacobian,
    ).linearize(weights)
