"""A loss that is a mean over independent rows, taken in chunks so that memory stays flat."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Self

from torch import Tensor

from kan_engine.networks.function import Function
from kan_engine.optim.objective import Objective


class Rows(NamedTuple):
    """In a batch, each tensor has the members as one more, first axis."""

    x: Tensor
    """(rows, inputs)"""
    y: Tensor
    """(rows, outputs)"""
    residual_weights: Tensor | None = None
    """Multiplies each residual, (rows, 1) or (rows, outputs): the root of a row's weight."""
    loss_scales: Tensor | None = None
    """(1, outputs): the standard deviation of the weighted residuals, for a robust loss."""

    def take(self, index: Tensor | slice) -> Self:
        weights = None if self.residual_weights is None else self.residual_weights[..., index, :]
        return type(self)(self.x[..., index, :], self.y[..., index, :], weights, self.loss_scales)

    def iter_chunks(self, size: int) -> Iterator[Self]:
        if self.x.shape[-2] <= size:
            yield self
            return
        for start in range(0, self.x.shape[-2], size):
            yield self.take(slice(start, start + size))

    def compute_residuals(self, values: Tensor) -> Tensor:
        return (
            values - self.y
            if self.residual_weights is None
            else (values - self.y) * self.residual_weights
        )


class RowObjective(Objective):
    """`use_float32_jacobian` halves the cost of a step, and is precise enough for noisy data."""

    def __init__(
        self,
        function: Function,
        train: Rows,
        validation: Rows | None = None,
        *,
        loss_scale: float = 1.0,
        use_float32_jacobian: bool = False,
    ) -> None:
        self.function = function
        self.train = train
        self.validation = validation
        self.row_count = len(train.x)
        self.loss_scale = loss_scale
        self.use_float32_jacobian = use_float32_jacobian
        self.capturable = function.capturable

    @property
    def signature(self) -> tuple[object, ...]:
        """Everything besides the function and the rows that a captured program depends on."""
        return type(self), self.use_float32_jacobian

    @abstractmethod
    def sum_row_losses(self, rows: Rows, values: Tensor) -> Tensor:
        """Return the sum of the rows' losses for each member, given the function's values."""

    @abstractmethod
    def compute_value_gradient(self, rows: Rows, values: Tensor) -> Tensor:
        """Return the gradient of `sum_row_losses` with respect to `values`."""

    @abstractmethod
    def to_least_squares(self, rows: Rows, values: Tensor) -> Rows:
        """Return rows whose squared error has this loss's gradient and curvature at `values`."""

    def compute_loss(self, weights: Tensor) -> float:
        return self._compute_mean_loss(self.train, weights)

    def compute_validation_loss(self, weights: Tensor) -> float | None:
        return (
            None if self.validation is None else self._compute_mean_loss(self.validation, weights)
        )

    def compute_gradient(
        self, weights: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows = self.train if batch is None else self.train.take(batch)

        def differentiate_chunk(chunk: Rows) -> tuple[Tensor, Tensor]:
            values, pullback = self.function.differentiate_weights(chunk.x, weights)
            value_gradient = self.compute_value_gradient(chunk, values) / len(rows.x)
            return self.sum_row_losses(chunk, values), pullback(value_gradient)

        parts = map(differentiate_chunk, rows.iter_chunks(self.function.chunk_rows))
        loss, gradient = next(parts)
        for chunk_loss, chunk_gradient in parts:
            loss += chunk_loss
            gradient += chunk_gradient
        return loss / len(rows.x), gradient

    def _compute_mean_loss(self, rows: Rows, weights: Tensor) -> float:
        chunks = rows.iter_chunks(self.function.chunk_rows)
        total = sum(
            self.sum_row_losses(chunk, self.function.evaluate(chunk.x, weights)) for chunk in chunks
        )
        return float(total) / len(rows.x)
