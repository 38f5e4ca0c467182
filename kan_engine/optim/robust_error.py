"""The mean of a robust loss over rows, minimised by iteratively reweighted least squares."""

from typing import Any

from torch import Tensor

from kan_engine.losses.base import Loss
from kan_engine.networks.function import Function
from kan_engine.optim.quadratic import Quadratic
from kan_engine.optim.rows import RowObjective, Rows
from kan_engine.optim.squared_error import compute_squared_error_gradient, linearize_reweighted


class RobustError(RowObjective):
    """Applies `loss` to each weighted residual, at the scale of the rows' `loss_scales`."""

    def __init__(
        self, loss: Loss, function: Function, train: Rows, validation: Rows | None, **options: Any
    ) -> None:
        super().__init__(function, train, validation, **options)
        self.loss = loss

    @property
    def signature(self) -> tuple[object, ...]:
        return (*super().signature, self.loss)

    def sum_row_losses(self, rows: Rows, values: Tensor) -> Tensor:
        losses = self.loss.compute_values(rows.compute_residuals(values), rows.loss_scales)
        return losses.sum(dim=(-2, -1)) / values.shape[-1]

    def compute_value_gradient(self, rows: Rows, values: Tensor) -> Tensor:
        return compute_squared_error_gradient(self.to_least_squares(rows, values), values)

    def to_least_squares(self, rows: Rows, values: Tensor) -> Rows:
        factors = self.loss.compute_weights(rows.compute_residuals(values), rows.loss_scales).sqrt()
        if rows.residual_weights is not None:
            factors = factors * rows.residual_weights
        return Rows(rows.x, rows.y, factors)

    def linearize(self, weights: Tensor) -> Quadratic:
        return linearize_reweighted(self, weights)
