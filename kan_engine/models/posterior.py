"""The Laplace approximation to the posterior of a table function's weights."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.networks.ensemble import Ensemble, get_base_function
from kan_engine.networks.function import Function
from kan_engine.nn.derivatives import MAX_JACOBIAN_ELEMENTS

SAMPLE_COUNT = 32
"""The rank of the stored covariance factor of a network with more weights than this."""
MAX_FACTOR_ENTRIES = 200_000
MIN_SAMPLE_COUNT = 4
MAX_SIGNAL_TO_NOISE = 1e6
"""Limits a sampled posterior's precision, so that its equations stay positive definite."""


@dataclass(frozen=True)
class Posterior:
    """A Gaussian over the weights of `select_member(function)`. Arrays have an entry per output."""

    factor: Tensor
    """(weights, rank). The covariance is `factor @ factor.T`."""
    reference_stds: Array
    """The function's uncertainty among the data, in multiples of the error band's shape. The band
    already includes that much."""
    degrees_of_freedom: float

    def check_shapes(self, function: Function) -> None:
        weight_count = len(select_member(function).weights)
        if (
            self.factor.ndim != 2
            or len(self.factor) != weight_count
            or self.reference_stds.shape != (function.output_count,)
        ):
            raise ValueError(
                f"its posterior has shapes {tuple(self.factor.shape)} and "
                f"{self.reference_stds.shape}, but its function has {weight_count} weights and "
                f"{function.output_count} outputs."
            )


def select_member(function: Function) -> Function:
    """Return the function itself, or the member of an ensemble that has the largest weight."""
    function = get_base_function(function)
    if isinstance(function, Ensemble):
        return function.members[int(np.argmax(function.member_weights))]
    return function


def compute_function_stds(function: Function, factor: Tensor, x: Tensor) -> Array:
    """Return the posterior standard deviation of the outputs, (rows, outputs).

    An ensemble adds the variance between its members to that of its leading member.
    """
    function = get_base_function(function)
    member, stds = select_member(function), np.empty((len(x), function.output_count))
    weights, factor = member.weights.detach(), factor.to(x.dtype)
    chunk_rows = 1 + MAX_JACOBIAN_ELEMENTS // (max(len(weights), 1) * function.output_count)
    for start in range(0, len(x), chunk_rows):
        chunk = x[start : start + chunk_rows]
        jacobian = member.linearize(chunk, weights).weight_jacobian
        deviations = [as_array(torch.tensordot(factor.T, jacobian, dims=1).transpose(1, 2))]
        if isinstance(function, Ensemble):
            outputs = np.array([as_array(each.evaluate(chunk)) for each in function.members])
            shares = np.array(function.member_weights)[:, None, None]
            deviations.append(np.sqrt(shares) * (outputs - (shares * outputs).sum(axis=0)))
        stds[start : start + chunk_rows] = _compute_norms(np.concatenate(deviations))
    return stds


def compute_exact_factor(jacobian: Array, prior_stds: Array) -> Array:
    """Return a square covariance factor from the Jacobian (weights, standardised residuals)."""
    # QR of the stacked system does not square the condition number.
    system = np.vstack([jacobian.T * prior_stds, np.eye(len(prior_stds))])
    return prior_stds[:, None] * np.linalg.inv(np.linalg.qr(system, mode="r"))


def sample_factor(jacobian: Array, prior_stds: Array) -> Array:
    """Return a low-rank covariance factor: posterior samples, by randomised least squares.

    The equations are solved in the smaller of the spaces of weights and of residuals.
    """
    design = jacobian * prior_stds[:, None]
    design /= max(np.linalg.norm(design) / MAX_SIGNAL_TO_NOISE, 1.0)
    (weight_count, residual_count), rng = design.shape, np.random.default_rng(0)
    sample_count = min(SAMPLE_COUNT, MAX_FACTOR_ENTRIES // weight_count)
    priors = rng.standard_normal((weight_count, sample_count))
    noises = rng.standard_normal((residual_count, sample_count))
    if weight_count <= residual_count:
        samples = _solve_regularized(design @ design.T, priors + design @ noises)
    else:
        samples = priors + design @ _solve_regularized(
            design.T @ design, noises - design.T @ priors
        )
    return prior_stds[:, None] * samples / np.sqrt(sample_count)


def _solve_regularized(gram: Array, right_side: Array) -> Array:
    gram[np.diag_indices_from(gram)] += 1
    return cho_solve(cho_factor(gram, overwrite_a=True, check_finite=False), right_side)


def _compute_norms(deviations: Array) -> Array:
    """Reduce the first axis without overflow, since a formula's outputs have the user's units."""
    scales = np.abs(deviations).max(axis=0, initial=np.finfo(float).tiny)
    return scales * np.linalg.norm(deviations / scales, axis=0)
