"""Levenberg-Marquardt for a few constants, compiled as a whole: a search runs thousands."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.kernels.tape import Tape, jit_strict, run_blocks

type Indices = NDArray[np.int64]

NO_OPERATOR = np.empty((0, 0))


class Observations(NamedTuple):
    """Residuals are `target - weights * f(inputs)`, or `target - f(inputs) @ operator`."""

    inputs: Array
    """(inputs, rows)"""
    target: Array
    weights: Array
    operator: Array = NO_OPERATOR
    """(rows, residuals), if the data are linear functionals, such as integrals."""

    def apply_operator(self, values: Array) -> Array:
        """Map (..., rows) to (..., residuals)."""
        return values @ self.operator if self.operator.size else values * self.weights


@jit_strict
def minimize_sse(
    tape: Tape,
    constants: Array,
    free: Indices,
    linear: Indices,
    observations: Observations,
    max_steps: int,
    tolerance: float,
) -> float:
    """Fit the constants at the indices `free` in place; return the SSE, or infinity.

    The constants at the indices `linear` are solved for first. Iteration stops when the predicted
    reduction is below the fraction `tolerance` of the SSE.
    """
    outputs = np.empty((1, observations.inputs.shape[1]))
    derivatives = np.empty(
        (1, tape.input_count + tape.constant_count, observations.inputs.shape[1])
    )
    if len(linear):
        gram = _compute_gram(tape, constants, linear, observations, outputs, derivatives)
        if not np.isfinite(gram.sum()):
            return np.inf
        _take_damped_step(gram, 1e-13, linear, constants)
    gram = _compute_gram(tape, constants, free, observations, outputs, derivatives)
    if not np.isfinite(gram.sum()):
        return np.inf
    damping = 1e-6
    for _ in range(max_steps):
        trial = constants.copy()
        predicted_reduction = _take_damped_step(gram, damping, free, trial)
        sse = gram[-1, -1]
        if not predicted_reduction > tolerance * sse * min(1.0, 1e-9 / damping) or damping > 1e6:
            break
        trial_gram = _compute_gram(tape, trial, free, observations, outputs, derivatives)
        if trial_gram[-1, -1] < sse and np.isfinite(trial_gram.sum()):
            gram, actual_reduction = trial_gram, sse - trial_gram[-1, -1]
            for index in free:
                constants[index] = trial[index]
            if actual_reduction < tolerance * sse and damping < 1e-6:
                break
            damping = max(
                damping * (0.05 if actual_reduction > 0.5 * predicted_reduction else 0.7), 1e-14
            )
        elif predicted_reduction < tolerance * sse or sse < 1e-29 * len(observations.target):
            break
        else:
            damping *= 12
    return gram[-1, -1]


@jit_strict
def minimize_from_starts(
    tape: Tape, starts: Array, linear: Indices, observations: Observations
) -> float:
    """Fit all constants from the most promising of `starts`. Return the lowest SSE, or infinity.

    `starts` has shape (starts, constants). Its first row is overwritten with the solution.
    """
    outputs = np.empty((1, observations.inputs.shape[1]))
    derivatives = np.empty((1, tape.input_count + tape.constant_count, outputs.shape[1]))
    errors = np.full(len(starts), np.inf)
    for index in range(len(starts)):
        gram = _compute_gram(tape, starts[index], linear, observations, outputs, derivatives)
        if np.isfinite(gram.sum()):
            errors[index] = gram[-1, -1] - _take_damped_step(gram, 1e-13, linear, starts[index])
    free, min_sse, best = np.arange(starts.shape[1]), np.inf, 0
    for _ in range(min(len(free) - len(linear) + 1, len(starts))):
        index = int(errors.argmin())
        if errors[index] < np.inf:
            sse = minimize_sse(tape, starts[index], free, free[:0], observations, 15, 1e-3)
            if sse < min_sse:
                min_sse, best = sse, index
        errors[index] = np.inf
    for column in free:
        starts[0, column] = starts[best, column]
    return min_sse


@jit_strict
def _compute_gram(
    tape: Tape,
    constants: Array,
    free: Indices,
    observations: Observations,
    outputs: Array,
    derivatives: Array,
) -> Array:
    """Return the Gram matrix of the Jacobian's columns and, last, the residual vector."""
    run_blocks(tape, constants, observations.inputs, outputs, derivatives)
    rows = np.empty((len(free) + 1, outputs.shape[1]))
    for k in range(len(rows)):
        source = derivatives[0, tape.input_count + free[k]] if k < len(free) else outputs[0]
        for r in range(len(source)):
            rows[k, r] = source[r] * observations.weights[r]
    if observations.operator.size:
        rows = rows @ observations.operator
    for r in range(len(observations.target)):
        rows[-1, r] = observations.target[r] - rows[-1, r]
    return rows @ rows.T


@jit_strict
def _take_damped_step(gram: Array, damping: float, free: Indices, constants: Array) -> float:
    """Add a damped Gauss-Newton step to `constants`; return its predicted SSE reduction."""
    n = len(free)
    cholesky_factor = np.zeros((n + 1, n))
    for j in range(n):
        pivot = gram[j, j] * (1 + damping)
        for k in range(j):
            pivot -= cholesky_factor[j, k] ** 2
        cholesky_factor[j, j] = np.sqrt(pivot) if pivot > 0 else np.inf
        for i in range(j + 1, n + 1):
            total = gram[i, j]
            for k in range(j):
                total -= cholesky_factor[i, k] * cholesky_factor[j, k]
            cholesky_factor[i, j] = total / cholesky_factor[j, j]
    step, predicted_reduction = cholesky_factor[n], 0.0
    for j in range(n):
        predicted_reduction += step[j] ** 2
    for j in range(n - 1, -1, -1):
        step[j] /= cholesky_factor[j, j]
        for k in range(j):
            step[k] -= cholesky_factor[j, k] * step[j]
        constants[free[j]] += step[j]
    return predicted_reduction
