"""The mean log loss of a classifier, with a Gauss-Newton model so that LM can train it."""

import torch
from torch import Tensor

from kan_engine.optim.quadratic import Quadratic
from kan_engine.optim.rows import RowObjective, Rows
from kan_engine.optim.squared_error import linearize_reweighted

MIN_CURVATURE = 1e-6


class LogLoss(RowObjective):
    """The function gives logits, and `y` is one-hot. One output is the logit of two classes."""

    def sum_row_losses(self, rows: Rows, values: Tensor) -> Tensor:
        return sum_log_loss(rows, values)

    def compute_value_gradient(self, rows: Rows, values: Tensor) -> Tensor:
        return (_compute_probabilities(values) - rows.y) * _get_row_weights(rows)

    def to_least_squares(self, rows: Rows, values: Tensor) -> Rows:
        """Iteratively reweighted least squares.

        With several outputs, twice the diagonal of a row's curvature stands in for the matrix,
        which it bounds from above.
        """
        output_count, probabilities = values.shape[-1], _compute_probabilities(values)
        curvature = (probabilities * (1 - probabilities) * min(output_count, 2)).clamp(
            min=MIN_CURVATURE
        )
        residual_weights = (curvature * _get_row_weights(rows) * output_count / 2).sqrt()
        return Rows(rows.x, values - (probabilities - rows.y) / curvature, residual_weights)

    def linearize(self, weights: Tensor) -> Quadratic:
        return linearize_reweighted(self, weights)


def sum_log_loss(rows: Rows, logits: Tensor) -> Tensor:
    if logits.shape[-1] == 1:
        normalizer = torch.nn.functional.softplus(logits)
    else:
        normalizer = logits.logsumexp(dim=-1, keepdim=True)
    losses = (normalizer - (logits * rows.y).sum(dim=-1, keepdim=True)) * _get_row_weights(rows)
    return losses.sum(dim=(-2, -1))


def _compute_probabilities(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(dim=-1)


def _get_row_weights(rows: Rows) -> Tensor | float:
    return 1.0 if rows.residual_weights is None else rows.residual_weights.square()
