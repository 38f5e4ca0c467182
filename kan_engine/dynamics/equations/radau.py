"""Adaptive Radau IIA of order 5 on an expression tape, with forward sensitivities.

The method is L-stable (Hairer and Wanner, Solving ODEs II, section IV.8). The sensitivities are the
exact derivatives of the discrete steps. Every output time ends a step, because the collocation
polynomial is inaccurate within the long steps of a stiff problem.
"""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.kernels import jit, jit_no_alloc, tape
from kan_engine.kernels.tape import Tape

COMPLETED, DIVERGED, STEP_LIMIT = range(3)

_ROOT_6 = 6**0.5
_NODES = np.array([(4 - _ROOT_6) / 10, (4 + _ROOT_6) / 10, 1.0])
_POWERS = np.arange(1, 4)
_COEFFICIENTS = (_NODES[:, None] ** _POWERS / _POWERS) @ np.linalg.inv(
    _NODES[:, None] ** (_POWERS - 1)
)
_ERROR_WEIGHTS = np.array([-13 - 7 * _ROOT_6, -13 + 7 * _ROOT_6, -1]) / 3
_REAL_EIGENVALUE = 3 + 3 ** (2 / 3) - 3 ** (1 / 3)
"""Of the inverse of `_COEFFICIENTS`."""
_MAX_NEWTON_ITERATIONS = 7
_MAX_MAGNITUDE = 1e150
_MIN_ERROR_SCALE = 1e-40
_PEAK_FRACTION = 1e-4
"""A state without a floor uses this fraction of its largest magnitude so far."""
_START = 3
"""The tape row of a step's start. Rows 0 to 2 are the stages."""


class ErrorControl(NamedTuple):
    """A step's error in a state y stays below `tolerance * (floor + min(|y|, range))`."""

    tolerance: float
    floors: Array
    ranges: Array
    max_steps: int
    """Over all trajectories of one call."""


class _Workspace(NamedTuple):
    values: Array
    """(tape slots, 4)"""
    adjoints: Array
    jacobians: Array
    """(4, states, inputs + constants): of the rates, at each tape row."""
    increments: Array
    """(3, states): each stage minus the step's start."""
    matrix: Array
    """(3 states, 3 states)"""
    pivots: Array
    vector: Array
    """(3 states, 1)"""
    columns: Array
    """(3 states, constants + states)"""
    error_scales: Array
    state: Array
    slope: Array
    """Over the end of the last step. It predicts the next step's stages."""
    peaks: Array
    """Each state's largest magnitude so far."""
    derivatives: Array
    """(states, constants + states): of `state`."""


@jit
def integrate_trajectories(
    program: Tape,
    constants: Array,
    offsets: Array,
    durations: Array,
    interval_inputs: Array,
    events: Array,
    control: ErrorControl,
    path: Array,
    sensitivities: Array,
) -> tuple[int, int]:
    """Fill `path` from its rows at `offsets[:-1]`, and return the status and the step count.

    Args:
        interval_inputs: (intervals, 2, inputs), linear between each interval's ends.
        events: (intervals, 2, states), or empty: the resets and the boluses at each interval's
            start. If `program` has two outputs for each state, the second is its bolus factor.
        path: (samples, states). A trajectory's rows stay unchanged from where it fails.
        sensitivities: Zeros of shape (samples, states, constants + states), or empty. The last
            columns are the derivatives by the trajectory's initial state.
    """
    size, count = path.shape[1], len(constants)
    work = _Workspace(
        np.zeros((program.slot_count, 4)),
        np.zeros((program.slot_count, 4)),
        np.zeros((4, size, program.input_count + count)),
        np.zeros((3, size)),
        np.zeros((3 * size, 3 * size)),
        np.zeros(3 * size, np.int64),
        np.zeros((3 * size, 1)),
        np.zeros((3 * size, count + size)),
        np.zeros(size),
        np.zeros(size),
        np.zeros(size),
        np.zeros(size),
        np.zeros((size, count + size)),
    )
    tape.load_constants(program, constants, work.values)
    return _take_steps(
        program, work, offsets, durations, interval_inputs, events, control, path, sensitivities
    )


@jit_no_alloc
def _take_steps(
    program: Tape,
    work: _Workspace,
    offsets: Array,
    durations: Array,
    interval_inputs: Array,
    events: Array,
    control: ErrorControl,
    path: Array,
    sensitivities: Array,
) -> tuple[int, int]:
    state, slope, peaks, derivatives = work.state, work.slope, work.peaks, work.derivatives
    size, count = len(state), program.constant_count
    # The error estimate has order 3, so it is compared with a looser tolerance, as in RADAU5.
    tolerance = 0.1 * control.tolerance ** (2 / 3)
    newton_tolerance = min(0.03, tolerance**0.5) * tolerance
    status, step_count = COMPLETED, 0
    for trajectory in range(len(offsets) - 1):
        first, proposed_size, has_failed = offsets[trajectory], np.inf, False
        for i in range(size):
            state[i], slope[i], peaks[i] = path[first, i], 0.0, abs(path[first, i])
            for j in range(count + size):
                derivatives[i, j] = 1.0 if j == count + i else 0.0
            if len(sensitivities):
                sensitivities[first, i, count + i] = 1.0
        for sample in range(first + 1, offsets[trajectory + 1]):
            interval = sample - trajectory - 1
            duration, elapsed = durations[interval], 0.0
            if len(events) and _apply_events(program, work, events[interval], state, derivatives):
                proposed_size = np.inf
                for i in range(size):
                    slope[i], peaks[i] = 0.0, max(peaks[i], abs(state[i]))
            while elapsed < duration:
                step_count += 1
                if step_count > control.max_steps:
                    return STEP_LIMIT, step_count
                is_last = 1.05 * proposed_size >= duration - elapsed
                step = duration - elapsed if is_last else proposed_size
                if not (elapsed + step > elapsed and step > 1e-30 * duration):
                    has_failed = True
                    break
                for row in range(4):
                    fraction = (elapsed + (0.0 if row == _START else _NODES[row]) * step) / duration
                    for j in range(interval_inputs.shape[2]):
                        left, right = (
                            interval_inputs[interval, 0, j],
                            interval_inputs[interval, 1, j],
                        )
                        work.values[size + j, row] = left + fraction * (right - left)
                for i in range(size):
                    for stage in range(3):
                        work.increments[stage, i] = _NODES[stage] * step * slope[i]
                error = np.nan
                if _solve_stages(program, work, control, state, peaks, step, newton_tolerance):
                    error = _estimate_error(program, work, step) / tolerance
                factor = min(8.0, max(0.1, 0.9 * error**-0.25)) if error >= 0 else 0.25
                if not error <= 1.0:
                    proposed_size = step * factor
                    for i in range(size):
                        slope[i] = 0.0
                    continue
                if len(sensitivities):
                    _advance_sensitivities(program, work, state, step, derivatives)
                for i in range(size):
                    state[i] += work.increments[2, i]
                    last_change = work.increments[2, i] - work.increments[1, i]
                    slope[i] = last_change / (step * (1 - _NODES[1]))
                    peaks[i] = max(peaks[i], abs(state[i]))
                    has_failed = has_failed or not peaks[i] < _MAX_MAGNITUDE
                if has_failed:
                    break
                elapsed = duration if is_last else elapsed + step
                is_shortened = is_last and factor > (1 if proposed_size < np.inf else 7)
                proposed_size = max(step * factor, proposed_size if is_shortened else 0.0)
            if has_failed:
                status = DIVERGED
                break
            for i in range(size):
                path[sample, i] = state[i]
                for j in range(count + size if len(sensitivities) else 0):
                    sensitivities[sample, i, j] = derivatives[i, j]
    return status, step_count


@jit_no_alloc
def _apply_events(
    program: Tape, work: _Workspace, events: Array, state: Array, derivatives: Array
) -> bool:
    """Update `state` and its `derivatives`, and return whether there was an event."""
    size, count, has_event = len(state), program.constant_count, False
    for i in range(size):
        reset, bolus = events[0, i], events[1, i]
        has_event = has_event or bolus != 0 or not np.isnan(reset)
        if not np.isnan(reset):
            state[i] = reset
            for j in range(count + size):
                derivatives[i, j] = 0.0
        if bolus and len(program.output_slots) > size:
            _evaluate_stages(program, work, state)
            _differentiate_output(program, work.values, size + i, work.adjoints)
            for j in range(count):
                derivatives[i, j] += bolus * work.adjoints[program.input_count + j, _START]
            for k in range(size):  # A factor reads only the states that hold random effects.
                for j in range(count + size):
                    derivatives[i, j] += bolus * work.adjoints[k, _START] * derivatives[k, j]
            bolus *= work.values[program.output_slots[size + i], _START]
        state[i] += bolus
    return has_event


@jit_no_alloc
def _solve_stages(
    program: Tape,
    work: _Workspace,
    control: ErrorControl,
    state: Array,
    peaks: Array,
    step: float,
    tolerance: float,
) -> bool:
    """Refine `work.increments` by simplified Newton iteration, and return whether it converged."""
    size, previous_norm = len(state), np.inf
    for iteration in range(_MAX_NEWTON_ITERATIONS):
        _evaluate_stages(program, work, state)
        if iteration % 3 == 0:
            _factor_newton_matrix(program, work, step)
        for stage in range(3):
            for i in range(size):
                defect = -work.increments[stage, i]
                for other in range(3):
                    rate = work.values[program.output_slots[i], other]
                    defect += step * _COEFFICIENTS[stage, other] * rate
                work.vector[stage * size + i, 0] = defect
        _solve_lu(work.matrix, work.pivots, 3 * size, work.vector)
        norm = 0.0
        for i in range(size):
            for stage in range(3):
                work.increments[stage, i] += work.vector[stage * size + i, 0]
            magnitude = max(abs(state[i]), abs(state[i] + work.increments[2, i]))
            floor = control.floors[i] or _PEAK_FRACTION * peaks[i] + _MIN_ERROR_SCALE
            work.error_scales[i] = floor + min(magnitude, control.ranges[i] + 1e-3 * magnitude)
            for stage in range(3):
                norm += (work.vector[stage * size + i, 0] / work.error_scales[i]) ** 2
        norm = np.sqrt(norm / (3 * size))
        contraction = norm / previous_norm
        if not contraction < 2:
            return False
        if norm < tolerance or (iteration and norm * contraction < tolerance * (1 - contraction)):
            return True
        previous_norm = norm
    return False


@jit_no_alloc
def _evaluate_stages(program: Tape, work: _Workspace, state: Array) -> None:
    for i in range(len(state)):
        work.values[i, _START] = state[i]
        for stage in range(3):
            work.values[i, stage] = state[i] + work.increments[stage, i]
    tape.forward(program, work.values, np.int64(4))


@jit(_nrt=True)
def _differentiate_output(program: Tape, values: Array, output: int, adjoints: Array) -> None:
    """`tape.backward` allocates, so it must not inherit the flag of a `jit_no_alloc` caller."""
    tape.backward(program, values, output, adjoints, np.int64(4))


@jit_no_alloc
def _factor_newton_matrix(program: Tape, work: _Workspace, step: float) -> None:
    """Differentiate the rates at the evaluated stages, and factor I - step (A x I) diag(J)."""
    size = work.increments.shape[1]
    for i in range(size):
        _differentiate_output(program, work.values, i, work.adjoints)
        for row in range(4):
            for j in range(work.jacobians.shape[2]):
                # A root has an infinite derivative at 0, where its state often starts.
                derivative = work.adjoints[j, row]
                work.jacobians[row, i, j] = derivative if np.isfinite(derivative) else 0.0
        for stage in range(3):
            for other in range(3):
                for j in range(size):
                    entry = -step * _COEFFICIENTS[stage, other] * work.jacobians[other, i, j]
                    work.matrix[stage * size + i, other * size + j] = entry
            work.matrix[stage * size + i, stage * size + i] += 1.0
    _factor_lu(work.matrix, work.pivots, 3 * size)


@jit_no_alloc
def _estimate_error(program: Tape, work: _Workspace, step: float) -> float:
    """Return the scaled norm of the embedded error estimate, filtered for stiff components."""
    size = len(work.error_scales)
    for i in range(size):
        work.vector[i, 0] = work.values[program.output_slots[i], _START]
        for stage in range(3):
            work.vector[i, 0] += _ERROR_WEIGHTS[stage] * work.increments[stage, i] / step
        for j in range(size):
            work.matrix[i, j] = -work.jacobians[_START, i, j]
        work.matrix[i, i] += _REAL_EIGENVALUE / step
    _factor_lu(work.matrix, work.pivots, size)
    _solve_lu(work.matrix, work.pivots, size, work.vector)
    total = 0.0
    for i in range(size):
        total += (work.vector[i, 0] / work.error_scales[i]) ** 2
    return np.sqrt(total / size)


@jit_no_alloc
def _advance_sensitivities(
    program: Tape, work: _Workspace, state: Array, step: float, derivatives: Array
) -> None:
    """Carry `derivatives` (states, constants + states) over the step that starts at `state`."""
    size, column_count = derivatives.shape
    _evaluate_stages(program, work, state)
    _factor_newton_matrix(program, work, step)
    for stage in range(3):
        for i in range(size):
            for j in range(column_count):
                total = derivatives[i, j]
                for other in range(3 if j < program.constant_count else 0):
                    rate_derivative = work.jacobians[other, i, program.input_count + j]
                    total += step * _COEFFICIENTS[stage, other] * rate_derivative
                work.columns[stage * size + i, j] = total
    _solve_lu(work.matrix, work.pivots, 3 * size, work.columns)
    for i in range(size):
        for j in range(column_count):
            derivatives[i, j] = work.columns[2 * size + i, j]


@jit_no_alloc
def _factor_lu(matrix: Array, pivots: Array, order: int) -> None:
    """Factor the leading block in place, with partial pivoting. A LAPACK call would cost more."""
    for k in range(order):
        pivot = k
        for i in range(k + 1, order):
            if abs(matrix[i, k]) > abs(matrix[pivot, k]):
                pivot = i
        pivots[k] = pivot
        for j in range(order if pivot != k else 0):
            matrix[k, j], matrix[pivot, j] = matrix[pivot, j], matrix[k, j]
        for i in range(k + 1, order):
            if matrix[i, k]:
                matrix[i, k] = multiplier = matrix[i, k] / matrix[k, k]
                for j in range(k + 1, order):
                    matrix[i, j] -= multiplier * matrix[k, j]


@jit_no_alloc
def _solve_lu(matrix: Array, pivots: Array, order: int, columns: Array) -> None:
    width = columns.shape[1]
    for i in range(order):
        for j in range(width):
            columns[i, j], columns[pivots[i], j] = columns[pivots[i], j], columns[i, j]
        for k in range(i):
            _subtract_row(columns, i, k, matrix[i, k])
    for i in range(order - 1, -1, -1):
        for k in range(i + 1, order):
            _subtract_row(columns, i, k, matrix[i, k])
        for j in range(width):
            columns[i, j] /= matrix[i, i]


@jit_no_alloc(forceinline=True)
def _subtract_row(columns: Array, target: int, source: int, multiplier: float) -> None:
    if multiplier:
        for j in range(columns.shape[1]):
            columns[target, j] -= multiplier * columns[source, j]
