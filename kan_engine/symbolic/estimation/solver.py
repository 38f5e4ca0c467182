"""Levenberg-Marquardt with variable projection and bounds, for a batch of starts.

Constants that enter linearly are solved exactly at every trial point (Golub and Pereyra, 1973).
Leaving their columns undamped gives Kaufman's (1975) step in the others. Arrays have the batch on
their first axis, and `weights` (batch, cells) multiply the residuals.
"""

from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.symbolic.estimation.problem import ConstantProblem

MIN_DAMPING = 1e-26
"""Relative to the square of a column's largest entry. It only keeps the system nonsingular."""
MIN_PIVOT = 1e-12
MAX_DAMPING = 1e8
GAUSS_NEWTON_DAMPING = 1e-9
"""At or below this damping, a step that does not change the cost shows convergence."""
INITIAL_DAMPING = 1e-3
DAMPING_DECREASE, DAMPING_INCREASE = 10.0, 7.0
MAX_LOG_STEP = 2.0
STALL_TOLERANCE, MAX_STALLED_STEPS = 1e-10, 10
"""Cancellation inside a formula can leave more rounding error in the cost than `tolerance`."""
_ROUNDING_ERROR = 4e-15
_MIN_COLUMN_SCALE = 1e-290


class Candidates(NamedTuple):
    constants: Array
    """(batch, constants)."""
    costs: Array
    """The weighted sums of squares. Infinite where a prediction is not finite."""
    is_converged: Array


def project_starts(problem: ConstantProblem, constants: Array, weights: Array) -> Candidates:
    """Solve each start's linear constants, and return it with its cost."""
    constants, residuals = _solve_linear_constants(problem, constants, weights)
    return Candidates(constants, _sum_squares(residuals), np.zeros(len(constants), dtype=bool))


def minimize_costs(
    problem: ConstantProblem,
    starts: Array,
    weights: Array,
    max_steps: int,
    tolerance: float,
    *,
    initial_damping: float = INITIAL_DAMPING,
    use_projection: bool = True,
) -> Candidates:
    """Refine each start until a step changes its cost by less than the fraction `tolerance`.

    A member steps on a log scale, which crosses decades, or on a linear one, which can change a
    sign. It switches between the two after every rejected step.
    """
    is_projected = problem.is_linear & use_projection

    def evaluate_trials(trials: Array, weights: Array) -> tuple[Array, Array, Array]:
        if is_projected.any():
            trials = _solve_linear_constants(problem, trials, weights)[0]
        predicted, jacobian = problem.linearize(trials)
        return trials, (predicted - problem.observed) * weights, jacobian * weights[:, None]

    constants, residuals, jacobian = evaluate_trials(problem.clip_constants(starts), weights)
    costs, is_converged = _sum_squares(residuals), np.full(len(starts), is_projected.all())
    dampings = np.full(len(starts), initial_damping)
    stalled_steps = np.zeros(len(starts), dtype=int)
    is_log_scale = np.arange(len(starts)) % 2 == 1
    rounding = _ROUNDING_ERROR * np.sqrt(_sum_squares(problem.observed * weights))
    for _ in range(max_steps):
        if not len(active := np.flatnonzero(~is_converged & np.isfinite(costs))):
            break
        current, cost, damping = constants[active], costs[active], dampings[active]
        steps = _solve_damped(
            _freeze_at_bounds(problem, current, jacobian[active], residuals[active]),
            residuals[active],
            np.where(is_projected, MIN_DAMPING, damping[:, None]),
        )
        scaled = current * np.exp((steps / current).clip(-MAX_LOG_STEP, MAX_LOG_STEP))
        trials = np.where(is_log_scale[active, None] & (current != 0), scaled, current + steps)
        trial_state = evaluate_trials(problem.clip_constants(trials), weights[active])
        trial_costs = _sum_squares(trial_state[1])
        noise = rounding[active] * (np.sqrt(cost) + rounding[active])
        is_accepted = trial_costs <= cost + noise
        is_stationary = np.abs(cost - trial_costs) <= tolerance * cost + noise
        is_converged[active] = is_stationary & (damping <= GAUSS_NEWTON_DAMPING)
        stalled_steps[active] += np.abs(cost - trial_costs) <= STALL_TOLERANCE * cost
        stalled_steps[active] *= trial_costs >= (1 - STALL_TOLERANCE) * cost
        is_converged[active] |= (damping > MAX_DAMPING) | (
            stalled_steps[active] > MAX_STALLED_STEPS
        )
        dampings[active] = np.where(
            is_accepted,
            np.maximum(damping / DAMPING_DECREASE, MIN_DAMPING),
            np.maximum(damping, GAUSS_NEWTON_DAMPING) * DAMPING_INCREASE,
        )
        is_log_scale[active] ^= ~is_accepted
        state = (constants, residuals, jacobian, costs)
        for array, trial_array in zip(state, (*trial_state, trial_costs), strict=True):
            array[active[is_accepted]] = trial_array[is_accepted]
    return Candidates(constants, costs, is_converged)


def _solve_linear_constants(
    problem: ConstantProblem, constants: Array, weights: Array
) -> tuple[Array, Array]:
    """Return the constants with the linear ones solved, and the weighted residuals.

    A constant that leaves its bounds is held at that bound, and the others are solved again.
    """
    is_linear = problem.is_linear
    constants = np.where(is_linear, 0.0, constants)
    predicted, jacobian = problem.linearize(constants)
    offsets = (predicted - problem.observed) * weights
    basis = jacobian[:, is_linear] * weights[:, None]
    lower, upper = problem.lower_bounds[is_linear], problem.upper_bounds[is_linear]
    solution, is_held = np.zeros(basis.shape[:2]), np.zeros(basis.shape[:2], dtype=bool)
    residuals, free_basis = offsets, basis
    for _ in range(len(lower)):
        unbounded = solution + _solve_damped(free_basis, residuals, MIN_DAMPING)
        solution = np.minimum(np.maximum(unbounded, lower), upper)
        residuals = offsets + (solution[:, None] @ basis)[:, 0]
        if not (is_violated := (unbounded < lower) | (unbounded > upper)).any():
            break
        is_held |= is_violated
        free_basis = basis * ~is_held[:, :, None]
    constants[:, is_linear] = solution
    return constants, residuals


def _freeze_at_bounds(
    problem: ConstantProblem, constants: Array, jacobian: Array, residuals: Array
) -> Array:
    """Return `jacobian` with zeros for each constant that descent would move out of its bounds."""
    is_at_lower, is_at_upper = constants <= problem.lower_bounds, constants >= problem.upper_bounds
    if not (is_at_lower | is_at_upper).any():
        return jacobian
    gradient = (jacobian @ residuals[:, :, None])[:, :, 0]
    return jacobian * ~((is_at_lower & (gradient > 0)) | (is_at_upper & (gradient < 0)))[:, :, None]


def _solve_damped(jacobian: Array, residuals: Array, dampings: Array | float) -> Array:
    """Return the damped least-squares steps. QR does not square the condition number."""
    batch_size, size, cell_count = jacobian.shape
    scales = np.abs(jacobian).max(axis=2)
    scales[scales < _MIN_COLUMN_SCALE] = np.inf
    system = np.zeros((batch_size, size + 1, cell_count + size))
    system[:, :size, :cell_count] = jacobian / scales[:, :, None]
    system[:, size, :cell_count] = -residuals
    system[~np.isfinite(system)] = 0.0
    diagonal = np.arange(size)
    system[:, diagonal, cell_count + diagonal] = np.sqrt(dampings)
    factor = np.linalg.qr(system.transpose(0, 2, 1), mode="r")
    # A dependent column would amplify rounding error, so its equation becomes `step = 0`.
    members, indices = np.nonzero(np.abs(factor[:, diagonal, diagonal]) < MIN_PIVOT)
    factor[members, indices] = 0.0
    factor[members, indices, indices] = 1.0
    return np.linalg.solve(factor[:, :size, :size], factor[:, :size, size:])[:, :, 0] / scales


def _sum_squares(residuals: Array) -> Array:
    sums = np.einsum("bc,bc->b", residuals, residuals)
    return np.where(np.isnan(sums), np.inf, sums)
