"""Select the Laplace kernels that improve a table's networks.

The residual kernel captures short-range structure, such as batches, repeated settings and steps.
The target kernel is a second model of the targets, which is averaged with the corrected networks.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import FloatArray, as_array
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LaplaceKernel, LocalCorrection
from kan_engine.optim.kernel_regression import tune_kernel
from kan_engine.tasks.table.architectures import MAX_NONLINEAR_INPUTS
from kan_engine.tasks.table.correction import (
    build_kernel_rows,
    count_centers,
    sample_centers,
    solve_correction,
)
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.threads import iterate_in_threads


@dataclass(frozen=True)
class CorrectionSearchConfig:
    """The search's thresholds. Gains and ratios are relative to the loss without the kernel."""

    min_rows: int = 100
    max_validation_rows: int = 4000
    min_gain: float = 0.02
    max_validation_ratio: float = 1.05
    max_target_rows: int = 10_000
    """On more rows the networks have little variance to average out, and the solve is slow."""
    max_target_ratio: float = 6.0
    """A target kernel whose leave-one-out error is above this ratio is not solved."""
    share_mean: float = 0.4
    share_std: float = 0.2
    """Of the prior on the target kernel's share of the average."""
    logit_scales: tuple[float, ...] = (4.0, 6.0, 8.0)
    """The factors that are tried from class indicators to logits."""


CONFIG = CorrectionSearchConfig()


class _Candidate(NamedTuple):
    kernel: LaplaceKernel
    loo_ratio: float
    """The leave-one-out squared error over that of no kernel."""
    validation_values: FloatArray
    """Its sum on the validation rows, when fitted to the training rows."""


def add_correction(
    problem: TableProblem, function: Function, polished: Function | None
) -> tuple[Function, Function | None]:
    """Return both functions with the kernels that lower the loss, or else with their parent's.

    Args:
        function: Trained on the training rows.
        polished: The same function after further training on the validation rows.
    """
    job, center_count = problem.job, count_centers(problem, function)
    base_weight, kernels = 1.0, list[LaplaceKernel]()
    if job.parent:
        # The validation rows cannot select kernels, since the parent may have fitted them.
        if isinstance(parent := job.parent.function, LocalCorrection) and center_count:
            base_weight, kernels = parent.base_weight, list(parent.kernels)
        elif isinstance(parent, LocalCorrection):
            problem.dataset.notices.append(
                'The parent\'s local correction was dropped. "training.max_centers" keeps it.'
            )
    elif center_count >= CONFIG.min_rows and function.input_count <= MAX_NONLINEAR_INPUTS:
        search = _CorrectionSearch(problem, function, polished or function)
        base_weight, kernels = search.select_kernels()
    if not kernels:
        return function, polished
    return (
        solve_correction(problem, function, base_weight, kernels, problem.train),
        polished and solve_correction(problem, polished, base_weight, kernels, problem.non_test),
    )


class _CorrectionSearch:
    def __init__(self, problem: TableProblem, function: Function, polished: Function) -> None:
        self.problem, self.function, self.polished = problem, function, polished
        self.tuning_rows = sample_centers(problem, function, problem.non_test)
        self.validation_index = problem.dataset.split.validation[: CONFIG.max_validation_rows]
        start = len(problem.train.x)
        self.validation_x = problem.non_test.x[start : start + len(self.validation_index)]
        self.base_values = as_array(function.evaluate(self.validation_x))

    def select_kernels(self) -> tuple[float, list[LaplaceKernel]]:
        """Return the weight of the networks, and the kernels."""
        input_count, row_count = self.function.input_count, len(self.problem.non_test.x)
        starts = [LaplaceKernel((40 / input_count,) * input_count, noise_ratio=1.0)]
        # One edge already represents any function of one input.
        if self.problem.validation and input_count > 1 and row_count <= CONFIG.max_target_rows:
            starts += [LaplaceKernel((4 / input_count,) * input_count, 0.4, fits_residuals=False)]
        residual, *targets = iterate_in_threads([partial(self._fit_candidate, k) for k in starts])
        kernels, values = [], self.base_values
        if residual and self._is_residual_kernel_useful(residual):
            kernels, values = [residual.kernel], values + residual.validation_values
        if not (targets and (target := targets[0])):
            return 1.0, kernels
        share, scale = self._select_share(values, target.validation_values)
        kernels = [kernel._replace(weight=1 - share) for kernel in kernels]
        if share:
            kernels.append(target.kernel._replace(weight=share * scale))
        return 1 - share, kernels

    def _fit_candidate(self, initial: LaplaceKernel) -> _Candidate | None:
        """Return None if the leave-one-out error already rules the kernel out."""
        problem = self.problem
        rows, _ = build_kernel_rows(problem, self.polished, self.tuning_rows, initial)
        kernel, loo_ratio = tune_kernel(rows, initial)
        if initial.fits_residuals:
            max_ratio = 1 - CONFIG.min_gain / 2
        elif problem.dataset.classes:
            max_ratio = 1.0
        else:
            max_ratio = CONFIG.max_target_ratio * self._compute_loss(self.base_values)
        if loo_ratio > max_ratio or problem.job.progress.stop_reason:
            return None
        corrected = solve_correction(problem, self.function, 0.0, [kernel], problem.train)
        return _Candidate(kernel, loo_ratio, corrected.compute_corrections(self.validation_x))

    def _is_residual_kernel_useful(self, candidate: _Candidate) -> bool:
        """Leave-one-out errors count too, since a split keeps duplicate rows on one side."""
        split, ratios = self.problem.job.spec.split, [candidate.loo_ratio]
        if self.problem.validation:
            loss = self._compute_loss(self.base_values + candidate.validation_values)
            ratio = loss / self._compute_loss(self.base_values)
            # New groups or times have no close neighbours, as a row that is left out has.
            ratios = [ratio] if split.group or split.time else [*ratios, ratio]
        is_harmless = max(ratios) < CONFIG.max_validation_ratio
        return is_harmless and sum(ratios) / len(ratios) < 1 - CONFIG.min_gain

    def _select_share(self, values: FloatArray, target_values: FloatArray) -> tuple[float, float]:
        """Return the target kernel's share of highest posterior density, and its logit scale."""
        shares, is_classifier = np.linspace(0, 0.9, 19), bool(self.problem.dataset.classes)
        scales = CONFIG.logit_scales if is_classifier else (1.0,)
        losses = np.array(
            [
                [self._compute_loss((1 - b) * values + b * scale * target_values) for b in shares]
                for scale in scales
            ]
        )
        costs = len(values) * (losses if is_classifier else np.log(losses) / 2)
        costs += ((shares - CONFIG.share_mean) / CONFIG.share_std) ** 2 / 2
        scale_index, index = np.unravel_index(costs.argmin(), costs.shape)
        is_useful = losses[scale_index, index] < (1 - CONFIG.min_gain) * losses[0, 0]
        return float(shares[index]) if is_useful else 0.0, scales[scale_index]

    def _compute_loss(self, outputs: FloatArray) -> float:
        loss = float(self.problem.compute_row_losses(outputs, self.validation_index).mean())
        return max(loss, math.ulp(0))
