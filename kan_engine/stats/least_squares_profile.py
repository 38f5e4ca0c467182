"""The covariance and the profile likelihood of any weighted least-squares fit."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kan_engine.arrays import Array, IndexArray

type ResidualFunction = Callable[[Array], tuple[Array, Array]]
"""Maps parameters (batch, parameters) to residuals (batch, residuals) and their Jacobian (batch,
parameters, residuals). The residuals are divided by their standard deviations."""

MIN_RELATIVE_SINGULAR_VALUE = 1e-10
MIN_NULL_COMPONENT = 1e-4
"""A parameter with a larger entry in the null space's projector is not identifiable."""
MAX_PROFILE_STEPS = 30
DEVIANCE_TOLERANCE = 1e-3
"""A constrained fit ends when a Gauss-Newton step would gain less than this."""
MIN_DAMPING, RESTART_DAMPING, MAX_DAMPING, DAMPING_FACTOR = 1e-13, 1e-5, 1e6, 10.0


def compute_identifiable_covariance(jacobian: Array, is_free: Array) -> Array:
    """Invert `J J'` by SVD, for the Jacobian (parameters, residuals) of standardised residuals.

    The rows and columns of parameters that are not free or not identifiable are NaN.
    """
    covariance = np.full((len(jacobian),) * 2, np.nan)
    scales = np.abs(jacobian).max(axis=1)
    indices = np.flatnonzero(is_free & (scales > 0) & np.isfinite(scales))
    scales = scales[indices, None]
    vectors, singular_values, _ = np.linalg.svd(jacobian[indices] / scales, full_matrices=False)
    is_spanned = singular_values > MIN_RELATIVE_SINGULAR_VALUE * singular_values.max(initial=0)
    factor = vectors[:, is_spanned] / singular_values[is_spanned] / scales
    factor[1 - np.sum(vectors[:, is_spanned] ** 2, axis=1) > MIN_NULL_COMPONENT] = np.nan
    covariance[np.ix_(indices, indices)] = factor @ factor.T
    return covariance


@dataclass(frozen=True)
class LeastSquaresProfile:
    """A `ProfileFunction`: batched Levenberg-Marquardt with one parameter held in each member."""

    linearize: ResidualFunction
    min_cost: float
    """The sum of squared residuals at the optimum."""
    bounds: tuple[Array, Array]

    @np.errstate(all="ignore")
    def __call__(self, indices: IndexArray, starts: Array) -> tuple[Array, Array]:
        parameters, is_held = starts.copy(), np.arange(starts.shape[1]) == indices[:, None]
        residuals, jacobian = self.linearize(parameters)
        costs, dampings = _sum_squares(residuals), np.full(len(starts), MIN_DAMPING)
        active = np.flatnonzero(np.isfinite(costs))
        for _ in range(MAX_PROFILE_STEPS):
            state = (parameters, residuals, jacobian, is_held, dampings)
            steps, gains = self._solve_steps(*(array[active] for array in state))
            is_damped = dampings[active] > RESTART_DAMPING
            is_open = (gains > DEVIANCE_TOLERANCE) | (is_damped & (gains > DEVIANCE_TOLERANCE**2))
            is_open &= dampings[active] < MAX_DAMPING
            if not len(active := active[is_open]):
                break
            trials = np.clip(parameters[active] + steps[is_open], *self.bounds)
            trial_residuals, trial_jacobian = self.linearize(trials)
            trial_costs = _sum_squares(trial_residuals)
            is_better = trial_costs < costs[active]
            accepted, rejected = active[is_better], active[~is_better]
            parameters[accepted], costs[accepted] = trials[is_better], trial_costs[is_better]
            residuals[accepted] = trial_residuals[is_better]
            jacobian[accepted] = trial_jacobian[is_better]
            dampings[accepted] = np.maximum(dampings[accepted] / DAMPING_FACTOR, MIN_DAMPING)
            dampings[rejected] = np.maximum(dampings[rejected], RESTART_DAMPING) * DAMPING_FACTOR
        return costs - self.min_cost, parameters

    def _solve_steps(
        self, parameters: Array, residuals: Array, jacobian: Array, is_held: Array, dampings: Array
    ) -> tuple[Array, Array]:
        """Return the damped steps, and the reductions in cost that they predict."""
        gradients = (jacobian @ residuals[:, :, None])[:, :, 0]
        lower, upper = self.bounds
        is_held = is_held | np.where(gradients > 0, parameters <= lower, parameters >= upper)
        scales = np.abs(jacobian).max(axis=2)
        scales[is_held | ~(scales > 0)] = np.inf
        scaled = np.nan_to_num(jacobian / scales[:, :, None])
        gradients = scaled @ residuals[:, :, None]
        information = scaled @ scaled.transpose(0, 2, 1)
        diagonal = np.arange(parameters.shape[1])
        information[:, diagonal, diagonal] += dampings[:, None] * residuals.shape[1]
        steps = -np.linalg.solve(information, gradients)
        return steps[:, :, 0] / scales, -np.sum(steps * gradients, axis=(1, 2))


def _sum_squares(residuals: Array) -> Array:
    sums = np.einsum("bc,bc->b", residuals, residuals)
    return np.where(np.isnan(sums), np.inf, sums)
