"""A table in a network's units, on which functions are trained and compared."""

import math
from functools import cached_property, partial

import numpy as np
import torch

from kan_engine.arrays import FloatArray, IndexArray
from kan_engine.data.decoding import Decoding, RegressionDecoding
from kan_engine.data.encoding import Encoding
from kan_engine.networks.ensemble import get_networks
from kan_engine.networks.function import Function
from kan_engine.optim.factory import choose_optimizer
from kan_engine.optim.log_loss import LogLoss
from kan_engine.optim.loop import train
from kan_engine.optim.objective import Objective, Penalty
from kan_engine.optim.optimizer import Optimizer
from kan_engine.optim.robust_error import RobustError
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.metrics import StopReason
from kan_engine.tasks.table.dataset import TableDataset

ENCODING_CHUNK_ROWS = 50_000
ROUNDING_LOSS = 1e-24
MAX_LOSS = 1e99
"""Stands for an infinite or unknown loss, and can still be averaged and compared."""


class TableProblem:
    """The rows of a table's split, through one encoding and decoding."""

    def __init__(self, dataset: TableDataset, encoding: Encoding, decoding: Decoding) -> None:
        self.dataset = dataset
        self.encoding = encoding
        self.decoding = decoding
        self.job = dataset.job
        self.training = self.job.spec.training
        self.stop_reason: StopReason = "converged"
        """Why the latest stage ended."""
        self._samples: dict[int, TableProblem] = {}

    @cached_property
    def dtype(self) -> torch.dtype:
        """By default float32 under Adam, which reaches the same error up to ten times faster."""
        if self.training.dtype:
            return getattr(torch, self.training.dtype)
        spec, parent = self.job.spec, self.job.parent
        networks = get_networks(parent.function) if parent else []
        parent_parameters = sum(len(each.weights) for each in networks) // max(len(networks), 1)
        weights = spec.count_given_parameters(self.job.profile, parent_parameters)
        residuals = len(self.dataset.split.train) * len(self.decoding.output_names)
        uses_adam = not spec.edits and self.training.select_optimizer(weights, residuals) == "adam"
        return torch.float32 if uses_adam else torch.float64

    @cached_property
    def non_test(self) -> Rows:
        """The training rows, then the validation rows."""
        return self.encode_rows(np.concatenate(self.dataset.split[:2]))

    @cached_property
    def train(self) -> Rows:
        return self.non_test.take(slice(len(self.dataset.split.train)))

    @cached_property
    def validation(self) -> Rows | None:
        rows = self.non_test.take(slice(len(self.dataset.split.train), None))
        return rows if len(rows.x) else None

    def encode_rows(self, index: IndexArray) -> Rows:
        y = self.decoding.encode_targets(self.dataset.get_targets(index))
        residual_weights, noise = self._compute_residual_weights(index), self.dataset.noise_weights
        if (missing_mask := np.isnan(y)).any():
            y = np.nan_to_num(y)
            residual_weights = ~missing_mask * (
                1.0 if residual_weights is None else residual_weights
            )
        x = np.empty((len(index), len(self.encoding.features)))
        for start in range(0, len(index), ENCODING_CHUNK_ROWS):
            cells = self.dataset.get_cells(
                self.encoding.columns, index[start : start + ENCODING_CHUNK_ROWS]
            )
            x[start : start + ENCODING_CHUNK_ROWS] = self.encoding.encode_cells(cells)
        return Rows(
            self._to_tensor(x),
            self._to_tensor(y),
            None if residual_weights is None else self._to_tensor(residual_weights),
            self._to_tensor(noise.loss_scales[None]) if noise else None,
        )

    def _compute_residual_weights(self, index: IndexArray) -> FloatArray | None:
        """Return the factors on the scaled residuals: (rows, 1), (rows, outputs) or None."""
        row_weights, noise = self.dataset.get_row_weights(index), self.dataset.noise_weights
        weights = None if row_weights is None else np.sqrt(row_weights)[:, None]
        if not noise:
            return weights
        assert isinstance(self.decoding, RegressionDecoding)
        pairs = zip(self.decoding.scalings, noise.levels[index].T, strict=True)
        slopes = np.stack([scaling.compute_derivatives(each) for scaling, each in pairs], axis=1)
        return noise.factors[index] / np.abs(slopes) * (1.0 if weights is None else weights)

    def _to_tensor(self, values: FloatArray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=self.dtype, device=self.job.device).contiguous()

    def build_objective(
        self,
        function: Function,
        train: Rows | None = None,
        validation: Rows | None = None,
        use_float32_jacobian: bool = False,
    ) -> Objective:
        """Return the mean loss of `function`, by default on the training rows."""
        rows = self.train if train is None else train
        if not isinstance(self.decoding, RegressionDecoding):
            return LogLoss(function, rows, validation, use_float32_jacobian=use_float32_jacobian)
        loss = self.dataset.loss
        objective_class = partial(RobustError, loss) if loss.is_robust else SquaredError
        return objective_class(
            function,
            rows,
            validation,
            loss_scale=self._loss_scale,
            use_float32_jacobian=use_float32_jacobian,
        )

    def create_optimizer(self, function: Function) -> Optimizer:
        residuals, seed = self.train.y.numel(), self.job.spec.seed
        return choose_optimizer(self.training, len(function.weights), residuals, seed)

    def compute_loss(self, function: Function) -> float:
        """Return the mean loss on the validation rows, or else on the training rows."""
        loss = self.build_objective(function, self.validation).compute_loss(
            function.weights.detach()
        )
        return loss if math.isfinite(loss) else math.inf

    def estimate_validation_loss(
        self, function: Function, effective_parameter_count: float
    ) -> float:
        """Return the mean of `compute_row_losses` on the validation rows.

        Without validation rows, estimate it by generalised cross-validation.
        """
        split, rows = self.dataset.split, self.validation or self.train
        outputs = torch.cat([function.evaluate(x) for x in rows.x.split(function.chunk_rows)])
        index = split.validation if self.validation else split.train
        loss = float(self.compute_row_losses(outputs.double().numpy(force=True), index).mean())
        if self.validation:
            return loss
        residual_fraction = 1 - effective_parameter_count / rows.y.numel()
        # A network that passes through every row must not win by its rounding error.
        return (
            max(loss, ROUNDING_LOSS) / residual_fraction**2 if residual_fraction > 0 else MAX_LOSS
        )

    def subsample(self, max_rows: int) -> "TableProblem":
        """Return the problem on at most `max_rows` training rows and as many validation rows."""
        if len(self.dataset.split.train) <= max_rows:
            return self
        if max_rows not in self._samples:
            self._samples[max_rows] = TableProblem(
                self.dataset.subsample(max_rows), self.encoding, self.decoding
            )
        return self._samples[max_rows]

    def compute_row_losses(self, outputs: FloatArray, rows: IndexArray) -> FloatArray:
        """Return each row's loss for outputs (..., rows, outputs), comparable across decodings.

        It is the log loss, or the dataset's loss of the residual over the target's deviation.
        """
        actual, weights = self.dataset.get_targets(rows), self.dataset.get_row_weights(rows)
        values = self.decoding.decode_values(outputs.reshape(-1, outputs.shape[-1]))
        values = values.reshape(*outputs.shape[:-1], -1)
        with np.errstate(over="ignore", invalid="ignore"):
            if isinstance(self.decoding, RegressionDecoding):
                noise, errors = self.dataset.noise_weights, values - actual
                residuals = (
                    errors * noise.factors[rows] if noise else errors / self.dataset.target_stds
                )
                residuals = np.where(np.isnan(actual), 0.0, residuals)
                scales = noise.loss_scales if noise else 1.0
                losses = self.dataset.loss.compute_values(residuals, scales).mean(axis=-1)
            else:
                losses = -np.log((actual * values).sum(axis=-1).clip(min=1e-15))
        return np.nan_to_num(losses * (1.0 if weights is None else weights), nan=MAX_LOSS).clip(
            max=MAX_LOSS
        )

    @cached_property
    def _loss_scale(self) -> float:
        """From a scaled squared error to the user's units. Under a logarithm, roughly so."""
        assert isinstance(self.decoding, RegressionDecoding)
        if noise := self.dataset.noise_weights:
            return sum(std * std for std in noise.stds.tolist()) / len(noise.stds)
        pairs = zip(self.decoding.scalings, self.dataset.target_stds, strict=True)
        sizes = [
            scaling.scale if scaling.nonlinearity == "linear" else float(std)
            for scaling, std in pairs
        ]
        return sum(size * size for size in sizes) / len(sizes)

    def fit[F: Function](
        self,
        function: F,
        *,
        steps: int,
        stage: str = "train",
        penalty: Penalty | None = None,
        early_stop: bool = True,
    ) -> F:
        """Continue from the function's weights with the run's optimiser."""
        validation = self.validation if early_stop else None
        objective = self.build_objective(function, self.train, validation)
        outcome = train(
            objective,
            function.weights,
            self.create_optimizer(function),
            self.job.progress,
            steps=steps,
            stage=stage,
            penalty=penalty,
            patience=self.training.patience or 0,
        )
        self.stop_reason = outcome.stop_reason
        return function.with_weights(outcome.weights)
