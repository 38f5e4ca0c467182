"""Solve a local correction's coefficients, for given kernels and a given base function."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from kan_engine.arrays import FloatArray, as_array
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import CorrectionWeights, LaplaceKernel, LocalCorrection
from kan_engine.optim.kernel_regression import WeightedRows, solve_coefficients
from kan_engine.optim.rows import RowObjective, Rows
from kan_engine.tasks.table.dataset import subsample_rows
from kan_engine.tasks.table.problem import TableProblem
from kan_engine.threads import iterate_in_threads

MAX_CENTERS = 16_000
MAX_PRODUCT_COST = 5e9
"""Operations in one product with the kernel matrix, which bounds the centres of a wide table."""
EXP_COST = 8
CENTER_STEP_FRACTION = 0.04
"""Centres are rounded to this fraction of each input's shortest length scale."""
MAX_CENTER_STEP = 0.02
"""In the networks' units, in which an input's standard deviation is 0.5."""
MIN_GINI_IMPURITY = 0.05
"""Bounds the working residual of a row that a classifier gets confidently wrong."""


def count_centers(problem: TableProblem, base: Function) -> int:
    """Return the number of centres, or 0 if two kernels on them would pass `max_parameters`."""
    training = problem.training
    weights = problem.non_test.residual_weights
    solve_count = 1 if weights is None else weights.shape[1]
    pair_cost = solve_count * (EXP_COST + base.input_count) + base.output_count
    max_count = min(MAX_CENTERS, int((MAX_PRODUCT_COST / pair_cost) ** 0.5))
    count = min(len(problem.non_test.x), training.max_centers or 0, max_count)
    added_count = count * (base.input_count + 2 * base.output_count) + base.output_count
    return count if len(base.weights) + added_count <= (training.max_parameters or np.inf) else 0


def sample_centers(problem: TableProblem, base: Function, rows: Rows) -> Rows:
    index = subsample_rows(np.arange(len(rows.x)), count_centers(problem, base))
    return rows.take(torch.from_numpy(index))


def solve_correction(
    problem: TableProblem,
    base: Function,
    base_weight: float,
    kernels: Sequence[LaplaceKernel],
    rows: Rows,
) -> LocalCorrection:
    """Return `base` with `kernels` fitted to `rows`.

    The centres are the rows' inputs, rounded and sorted, so that a model stores no row verbatim.
    """
    rows = sample_centers(problem, base, rows)
    scales = np.max([kernel.scales for kernel in kernels], axis=0)
    steps = (CENTER_STEP_FRACTION / scales).clip(max=MAX_CENTER_STEP)
    rounded = np.round(as_array(rows.x) / steps) * steps
    centers, center_indices = np.unique(rounded, axis=0, return_inverse=True)
    bias = np.zeros(base.output_count)
    coefficients = np.zeros((len(kernels), len(centers), base.output_count))

    def solve_kernel(kernel: LaplaceKernel) -> tuple[FloatArray, FloatArray]:
        kernel_rows, offset = build_kernel_rows(problem, base, rows, kernel)
        kernel_rows, progress = kernel_rows._replace(x=rounded), problem.job.progress
        return solve_coefficients(
            kernel, kernel_rows, lambda: progress.stop_reason == "canceled"
        ), offset

    solutions = iterate_in_threads([partial(solve_kernel, kernel) for kernel in kernels])
    for kernel, matrix, (solution, offset) in zip(kernels, coefficients, solutions, strict=True):
        np.add.at(matrix, center_indices, kernel.weight * solution)
        bias += kernel.weight * offset
    parts = map(torch.from_numpy, (bias, centers.T, coefficients.swapaxes(1, 2)))
    return LocalCorrection(base, base_weight, kernels, CorrectionWeights(*parts))


def build_kernel_rows(
    problem: TableProblem, base: Function, rows: Rows, kernel: LaplaceKernel
) -> tuple[WeightedRows, FloatArray]:
    """Return the zero-mean problem that `kernel` solves, and the offset to add to its solution."""
    values = torch.cat([base.evaluate(x) for x in rows.x.split(base.chunk_rows)])
    if not problem.dataset.classes:
        objective = problem.build_objective(base, rows)
        assert isinstance(objective, RowObjective)
        rows = objective.to_least_squares(rows, values)
    x, y, weights = as_array(rows.x), as_array(rows.y), rows.residual_weights
    factors = np.ones((len(x), 1)) if weights is None else as_array(weights)
    factors = factors / np.sqrt(np.square(factors).mean(axis=0)).clip(min=1e-150)
    if not kernel.fits_residuals:
        mean = (y * factors**2).mean(axis=0)
        # Class indicators become logits, and those of two classes are symmetric about 0.
        return WeightedRows(x, y - mean, factors), mean - 0.5 * bool(problem.dataset.classes)
    offset = np.zeros(y.shape[1])
    if not problem.dataset.classes:
        return WeightedRows(x, y - as_array(values), factors), offset
    # One Newton step on the log loss, with one curvature for all of a row's logits.
    probabilities = problem.decoding.decode_values(as_array(values))
    curvature = (1 - np.square(probabilities).sum(axis=1, keepdims=True)).clip(
        MIN_GINI_IMPURITY
    ) / 2
    residuals = (y - probabilities[:, -y.shape[1] :]) / curvature
    return WeightedRows(x, residuals, 2 * factors * np.sqrt(curvature)), offset
