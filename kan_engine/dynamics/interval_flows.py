"""The flow of rate expressions over every interval at once, with forward sensitivities.

The intervals are independent, so a block of them advances side by side, each with its own adaptive
Dormand-Prince step. The sensitivities are the exact derivatives of the accepted steps.
"""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit, jit_no_alloc, tape
from kan_engine.kernels.tableau import DORMAND_PRINCE_EMBEDDED
from kan_engine.kernels.tape import Tape

MAX_BLOCK_ROWS = 32
_A, _NODES = DORMAND_PRINCE_EMBEDDED.tableau[:2]
_ERROR_WEIGHTS = DORMAND_PRINCE_EMBEDDED.error_weights
_STAGE_COUNT = len(_NODES) - 1
_MAX_BLOCK_ELEMENTS = 100_000


class Intervals(NamedTuple):
    """All arrays are C-contiguous, in the units of the expressions."""

    initial_states: Array
    """(intervals, states)"""
    durations: Array
    inputs: Array
    """(intervals, 2, inputs): linear between each interval's ends."""
    tolerances: Array
    """(intervals, states): the absolute error of one step."""
    step_sizes: Array
    """The first trial steps. The integrator replaces each by a size that it accepted."""


@jit
def integrate_intervals(
    rates: Tape, constants: Array, terms: Tape, intervals: Intervals, max_steps: int, out: Array
) -> int:
    """Fill `out`, and return the step count, or -1 if an interval needs more than `max_steps`.

    Args:
        terms: Further expressions without constants, as if added to each rate with coefficient 0.
        out: (intervals, states, 1 + states + constants + states x terms): the end states, then
            their derivatives by the initial states, the constants and those coefficients.
    """
    total, size, width = out.shape
    block = max(1, min(MAX_BLOCK_ROWS, _MAX_BLOCK_ELEMENTS // (size * width)))
    values, adjoints = np.zeros((rates.slot_count, block)), np.zeros((rates.slot_count, block))
    term_values = np.zeros((terms.slot_count, block))
    tape.load_constants(rates, constants, values)
    tape.load_constants(terms, constants, term_values)
    current, point = np.zeros((size, width, block)), np.zeros((size, width, block))
    slopes = np.zeros((_STAGE_COUNT + 1, size, width, block))
    elapsed, steps, step_count = np.zeros(block), np.zeros(block), 0
    for first in range(0, total, block):
        rows = min(block, total - first)
        current.fill(0.0)
        for r in range(rows):
            elapsed[r] = 0.0
            steps[r] = _divide_evenly(
                intervals.durations[first + r], intervals.step_sizes[first + r]
            )
            for i in range(size):
                current[i, 0, r], current[i, 1 + i, r] = intervals.initial_states[first + r, i], 1.0
        is_active, attempt_count = True, 0
        while is_active:
            attempt_count += 1
            if attempt_count > max_steps:
                return -1
            for stage in range(_STAGE_COUNT + 1):
                _combine_stages(current, slopes, stage, steps, rows, point)
                for r in range(rows):
                    k = first + r
                    fraction = (elapsed[r] + _NODES[stage] * steps[r]) / intervals.durations[k]
                    for i in range(size):
                        values[i, r] = point[i, 0, r]
                    for j in range(intervals.inputs.shape[2]):
                        left, right = intervals.inputs[k, 0, j], intervals.inputs[k, 1, j]
                        values[size + j, r] = left + fraction * (right - left)
                tape.forward(rates, values, rows)
                for i in range(size):
                    for r in range(rows):
                        slopes[stage, i, 0, r] = values[rates.output_slots[i], r]
                if stage < _STAGE_COUNT:  # The last stage only estimates the error.
                    _differentiate_rates(rates, values, adjoints, point, rows, slopes[stage])
                    _add_terms(terms, values, term_values, rows, slopes[stage])
            is_active = False
            for r in range(rows):
                if steps[r]:
                    k, error = first + r, _estimate_error(slopes, intervals, first, r) * steps[r]
                    factor = min(5.0, max(0.2, 0.9 * error**-0.2)) if error >= 0 else 0.2
                    if error <= 1:
                        if not elapsed[r]:
                            intervals.step_sizes[k] = steps[r] * max(factor, 1.0)
                        elapsed[r] += steps[r]
                        for i in range(size):
                            for c in range(width):
                                current[i, c, r] = point[i, c, r]
                    remaining = intervals.durations[k] - elapsed[r]
                    if remaining < 1e-13 * intervals.durations[k]:
                        steps[r] = 0.0
                    elif steps[r] * factor < 1e-9 * remaining:
                        return -1
                    else:
                        steps[r], is_active = _divide_evenly(remaining, steps[r] * factor), True
        step_count += rows * attempt_count
        for r in range(rows):
            for i in range(size):
                for c in range(width):
                    out[first + r, i, c] = current[i, c, r]
    return step_count


@jit_no_alloc
def _divide_evenly(duration: float, max_step: float) -> float:
    return duration / max(np.ceil(duration / max_step), 1.0)


@jit_no_alloc
def _combine_stages(
    current: Array, slopes: Array, stage: int, steps: Array, rows: int, point: Array
) -> None:
    for i in range(current.shape[0]):
        for c in range(current.shape[1]):
            for r in range(rows):
                point[i, c, r] = current[i, c, r]
            for earlier in range(stage):
                weight = _A[stage, earlier]
                for r in range(rows):
                    point[i, c, r] += weight * steps[r] * slopes[earlier, i, c, r]


@jit
def _differentiate_rates(
    rates: Tape, values: Array, adjoints: Array, point: Array, rows: int, slopes: Array
) -> None:
    """Fill `slopes[:, 1:]` with the right side of the variational equations."""
    size, width, _ = point.shape
    for i in range(size):
        tape.backward(rates, values, i, adjoints, rows)
        for c in range(1, width):
            is_constant = 0 <= c - 1 - size < rates.constant_count
            slot = rates.input_count + c - 1 - size if is_constant else 0
            for r in range(rows):
                slopes[i, c, r] = adjoints[slot, r] if is_constant else 0.0
        for j in range(size):
            is_coupled = False
            for r in range(rows):
                # A root has an infinite derivative at 0, where its state often starts.
                adjoints[j, r] = adjoints[j, r] if np.isfinite(adjoints[j, r]) else 0.0
                is_coupled |= adjoints[j, r] != 0
            for c in range(1, width if is_coupled else 0):
                for r in range(rows):
                    slopes[i, c, r] += adjoints[j, r] * point[j, c, r]


@jit
def _add_terms(terms: Tape, values: Array, term_values: Array, rows: int, slopes: Array) -> None:
    size, count = len(slopes), len(terms.output_slots)
    for j in range(terms.input_count):
        for r in range(rows):
            term_values[j, r] = values[j, r]
    tape.forward(terms, term_values, rows)
    for i in range(size):
        for m in range(count):
            c, slot = slopes.shape[1] - (size - i) * count + m, terms.output_slots[m]
            for r in range(rows):
                slopes[i, c, r] += term_values[slot, r]


@jit_no_alloc
def _estimate_error(slopes: Array, intervals: Intervals, first: int, r: int) -> float:
    """Return the RMS error of row `r` for a step of 1, relative to its tolerances."""
    total, size = 0.0, slopes.shape[1]
    for i in range(size):
        error = 0.0
        for stage in range(_STAGE_COUNT + 1):
            error += _ERROR_WEIGHTS[stage] * slopes[stage, i, 0, r]
        total += (error / intervals.tolerances[first + r, i]) ** 2
    return np.sqrt(total / size)
