"""Gaussian process regression with a Laplace kernel, in time and memory that suit large tables.

The kernel exp(-sum(scales * |x - x'|)) is the limit of a forest of random axis-aligned trees (the
Mondrian kernel). Rows are partitioned into compact blocks by a k-d tree. The hyperparameters
maximise the product of the blocks' marginal likelihoods, and the blocks precondition the solve.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from kan_engine.arrays import Array, FloatArray, IndexArray
from kan_engine.kernels.laplace import MIN_EXPONENT, sum_kernels
from kan_engine.networks.local_correction import LaplaceKernel
from kan_engine.optim.quadratic import factor_cholesky


@dataclass(frozen=True)
class KernelRegressionConfig:
    """The settings of hyperparameter tuning and of the solver."""

    tuning_block_rows: int = 256
    max_tuning_blocks: int = 12
    max_tuning_entries: int = 12_000_000
    """Pairs of rows times inputs."""
    max_evaluations: int = 20
    log_scale_bounds: tuple[float, float] = (-8.0, 10.0)
    log_noise_bounds: tuple[float, float] = (-7.0, 4.0)
    scale_prior_precision: float = 0.5
    """Of each logarithmic scale about their mean."""
    solver_block_rows: int = 1024
    max_iterations: int = 40
    tolerance: float = 3e-3
    """The norm of the equations' residual, relative to that of the targets."""
    max_distance: float = 20.0
    """Distances are clamped here in float32 matrices, since subnormal products are slow."""


CONFIG = KernelRegressionConfig()


class WeightedRows(NamedTuple):
    """A weighted least-squares problem. `factors` multiply the residuals."""

    x: FloatArray
    """(rows, inputs)"""
    y: FloatArray
    """(rows, outputs)"""
    factors: FloatArray
    """(rows, 1) or (rows, outputs)"""

    def take(self, index: IndexArray) -> Self:
        return type(self)(*(each[index] for each in self))


def tune_kernel(rows: WeightedRows, initial: LaplaceKernel) -> tuple[LaplaceKernel, float]:
    """Return the kernel, and its leave-one-out squared error over the targets' mean square."""
    input_count, likelihood = rows.x.shape[1], _BlockLikelihood(rows)
    start = np.log([*initial.scales, initial.noise_ratio])
    bounds = [CONFIG.log_scale_bounds] * input_count + [CONFIG.log_noise_bounds]
    options = {"maxfun": CONFIG.max_evaluations, "ftol": 1e-4}
    minimize(likelihood.compute_cost, start, jac=True, bounds=bounds, options=options)
    _, logs, error_ratio = likelihood.best
    *scales, noise_ratio = np.exp(logs).tolist()
    return initial._replace(scales=tuple(scales), noise_ratio=noise_ratio), error_ratio


class _BlockLikelihood:
    """The composite likelihood of a sample of blocks, with the signal variance eliminated."""

    def __init__(self, rows: WeightedRows) -> None:
        # All outputs share one covariance matrix, with each row's mean weight.
        factors = np.sqrt(np.square(rows.factors).mean(axis=1, keepdims=True))
        used_rows = np.flatnonzero(factors)
        blocks = partition_rows(rows.x[used_rows], CONFIG.tuning_block_rows)
        size = min(map(len, blocks))
        max_count = min(
            CONFIG.max_tuning_blocks, CONFIG.max_tuning_entries / (size**2 * rows.x.shape[1])
        )
        sampled_blocks = blocks[:: math.ceil(len(blocks) / max_count)]
        index = used_rows[np.stack([block[:size] for block in sampled_blocks])]
        targets = (rows.y * rows.factors)[index]
        targets = targets / (np.sqrt(np.square(targets).mean()) or 1.0)
        x, self._targets, self._factors = (
            torch.from_numpy(each).float()
            for each in (np.moveaxis(rows.x[index], -1, 0).copy(), targets, factors[index])
        )
        self._differences = (x[..., None] - x[..., None, :]).abs_().flatten(1)
        self._factor_products = self._factors * self._factors.mT
        self.best: tuple[float, FloatArray, float] = math.inf, np.zeros(len(x) + 1), 1.0
        """The lowest cost so far, its argument and its leave-one-out error ratio."""

    def compute_cost(self, logs: FloatArray) -> tuple[float, FloatArray]:
        """Return the cost per row and its gradient, for the logarithms of the scales and noise."""
        scales, noise_ratio = torch.from_numpy(np.exp(logs[:-1])).float(), math.exp(logs[-1])
        exponents = (-scales @ self._differences).view_as(self._factor_products)
        covariance = exponents.clamp_(min=-CONFIG.max_distance).exp_().mul_(self._factor_products)
        matrix = covariance.clone()
        matrix.diagonal(dim1=1, dim2=2).add_(noise_ratio)
        factor, errors = torch.linalg.cholesky_ex(matrix.mT)
        if errors.any():
            return 1e3, np.zeros_like(logs)
        precision = torch.cholesky_inverse(factor).mT
        solution, row_count = precision @ self._targets, self._factors.numel()
        sum_of_squares = max(float((solution * self._targets).sum()), 1e-20)
        variance = sum_of_squares / self._targets.numel()
        loo_residuals = solution / precision.diagonal(dim1=1, dim2=2)[..., None]
        adjoint = precision.baddbmm_(solution, solution.mT, alpha=-row_count / sum_of_squares)
        by_noise = noise_ratio * float(adjoint.diagonal(dim1=1, dim2=2).sum())
        by_scales = -scales * (self._differences @ covariance.mul_(adjoint).flatten())
        deviations = logs[:-1] - logs[:-1].mean()
        prior_gradient = 2 * CONFIG.scale_prior_precision * deviations
        log_determinant = 2 * float(factor.diagonal(dim1=1, dim2=2).log().sum())
        prior_cost = float(prior_gradient @ deviations) / 2
        cost = row_count * math.log(variance) + log_determinant + prior_cost
        if cost < self.best[0]:
            self.best = cost, logs.copy(), float(loo_residuals.square().mean())
        gradient = np.append(by_scales.numpy() + prior_gradient, by_noise)
        return 10 * cost / row_count, 10 * gradient / row_count


def solve_coefficients(
    kernel: LaplaceKernel, rows: WeightedRows, should_stop: Callable[[], object]
) -> FloatArray:
    """Return the posterior mean's coefficients (rows, outputs), by conjugate gradients.

    With the factors F, it solves (F K F + noise_ratio I) u = F y, and returns F u.
    """
    if rows.factors.shape[1] > 1:
        columns = zip(rows.y.T[..., None], rows.factors.T[..., None], strict=True)
        problems = (WeightedRows(rows.x, *pair) for pair in columns)
        return np.hstack([solve_coefficients(kernel, each, should_stop) for each in problems])
    points, factors = rows.x * kernel.scales, rows.factors
    blocks = partition_rows(points, CONFIG.solver_block_rows)
    cholesky_factors = [_factor_block(points[b], factors[b], kernel.noise_ratio) for b in blocks]
    scales, centers = np.array(kernel.scales), np.ascontiguousarray(rows.x.T)

    def apply_preconditioner(values: Array) -> Array:
        result = np.empty_like(values)
        for block, factor in zip(blocks, cholesky_factors, strict=True):
            half = torch.linalg.solve_triangular(
                factor, torch.from_numpy(values[block]), upper=False
            )
            result[block] = torch.linalg.solve_triangular(factor.T, half, upper=True)
        return result

    residual = rows.y * factors
    solution, direction = np.zeros_like(residual), apply_preconditioner(residual)
    product, max_norm = (
        (residual * direction).sum(axis=0),
        CONFIG.tolerance * np.linalg.norm(residual),
    )
    for _ in range(CONFIG.max_iterations):
        image = factors * sum_kernels(rows.x, scales, centers, (factors * direction).T)
        image += kernel.noise_ratio * direction
        step_size = product / (direction * image).sum(axis=0).clip(min=1e-300)
        solution += step_size * direction
        residual -= step_size * image
        if np.linalg.norm(residual) <= max_norm or should_stop():
            break
        preconditioned = apply_preconditioner(residual)
        previous_product, product = product, (residual * preconditioned).sum(axis=0)
        direction = preconditioned + product / previous_product.clip(min=1e-300) * direction
    return factors * solution


def _factor_block(points: FloatArray, factors: FloatArray, noise_ratio: float) -> Tensor:
    block, block_factors = torch.from_numpy(points), torch.from_numpy(factors)
    matrix = torch.cdist(block, block, p=1).clamp_(max=-MIN_EXPONENT).neg_().exp_()
    matrix.mul_(block_factors).mul_(block_factors.T).diagonal().add_(noise_ratio)
    factor = factor_cholesky(matrix)
    assert factor is not None, f"noise_ratio {noise_ratio} makes the matrix positive definite."
    return factor


def partition_rows(x: FloatArray, max_rows: int) -> list[IndexArray]:
    """Return the leaves of a k-d tree, whose sizes differ by at most 1."""
    blocks = [np.arange(len(x))]
    while len(blocks[0]) > max_rows:
        orders = (b[x[b, x[b].std(axis=0).argmax()].argsort(kind="stable")] for b in blocks)
        blocks = [half for order in orders for half in np.array_split(order, 2)]
    return blocks
