"""Bounded Levenberg-Marquardt for the constants and initial states, by single shooting.

Each step is taken in asinh coordinates, which are logarithmic for a value that the data determine
and linear for one that may change its sign. The initial states of different trajectories are
independent, so they are eliminated by a Schur complement.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters
from kan_engine.dynamics.equations.system import Integration
from kan_engine.losses.base import Loss
from kan_engine.losses.registry import LOSSES

type StepCallback = Callable[[float], bool]
"""Receives each step's MSE in the user's units, and returns whether to stop."""

SEARCH_SCALE = 0.25
"""The Cauchy scale of the search residuals, in standard deviations of the transformed data."""
FAILURE_RESIDUAL = 1e3
"""The search residual of a measurement that the integration did not reach."""
MAX_STEP = 3.0
"""In asinh coordinates: a factor of 20."""
INITIAL_DAMPING, MIN_DAMPING, MAX_REJECTIONS = 1e-2, 1e-9, 6
"""The damping is relative to the loss, so it vanishes as the fit becomes exact."""
_RIDGE = 1e-13


@dataclass(frozen=True)
class SolverSettings:
    """The accuracy and the effort of one minimization."""

    tolerance: float
    """The integrator's relative tolerance."""
    loss_tolerance: float
    """Stop when a step would reduce the loss by less than this fraction."""
    max_iterations: int
    steps_per_sample: int
    """The integrator's step limit, in addition to `base_steps`."""
    base_steps: int

    def count_max_steps(self, problem: EstimationProblem) -> int:
        return self.base_steps + self.steps_per_sample * len(problem.data)


class StatePrior(NamedTuple):
    """A normal prior on each trajectory's initial state. A precision of 0 is flat."""

    means: Array
    precisions: Array


class ResidualModel(NamedTuple):
    """Residuals `weights * (g(predicted) - g(observed))`, where g is the identity or an asinh."""

    weights: Array
    crossovers: Array | None = None
    loss: Loss = LOSSES["squared"]
    failure_residual: float = np.inf
    prior: StatePrior | None = None
    """It adds to the sum of the losses, so the residuals must have unit variance."""

    @classmethod
    def for_search(cls, problem: EstimationProblem) -> Self:
        """Return robust, scale-free residuals, for use while the noise is unknown."""
        observations, scales = problem.observations, problem.scales
        states = observations.state_indices
        weights = np.sqrt(observations.weights) / (SEARCH_SCALE * scales.spreads[states])
        return cls(weights, scales.crossovers[states], LOSSES["cauchy"], FAILURE_RESIDUAL)

    def compute_residuals(self, predicted: Array, observed: Array) -> tuple[Array, Array]:
        """Return the residuals, and their derivatives by `predicted`."""
        derivatives = self.weights
        if self.crossovers is not None:
            derivatives = derivatives / np.hypot(predicted, self.crossovers)
            predicted = np.arcsinh(predicted / self.crossovers)
            observed = np.arcsinh(observed / self.crossovers)
        residuals = self.weights * (predicted - observed)
        is_finite = np.isfinite(residuals)
        return (
            np.where(is_finite, residuals, self.failure_residual),
            np.where(is_finite, derivatives, 0.0),
        )


class Evaluation(NamedTuple):
    """The objective at some parameters."""

    parameters: Parameters
    integration: Integration
    residuals: Array
    derivatives: Array
    loss: float
    """The mean over the observations."""
    mse: float
    is_converged: bool = False


def evaluate_parameters(
    problem: EstimationProblem,
    parameters: Parameters,
    model: ResidualModel,
    settings: SolverSettings,
    *,
    with_sensitivities: bool = True,
) -> Evaluation:
    integration = problem.integrate(
        parameters,
        settings.tolerance,
        settings.count_max_steps(problem),
        with_sensitivities=with_sensitivities,
    )
    return _score_integration(problem, parameters, model, integration)


def _score_integration(
    problem: EstimationProblem,
    parameters: Parameters,
    model: ResidualModel,
    integration: Integration,
) -> Evaluation:
    predicted = problem.gather_observed(integration.path)
    residuals, derivatives = model.compute_residuals(predicted, problem.observations.values)
    loss = float(model.loss.compute_values(residuals).sum()) / len(residuals)
    if prior := model.prior:
        squares = (parameters.initial_states - prior.means) ** 2
        loss += float(np.sum(prior.precisions * squares)) / len(residuals)
    errors = predicted - problem.observations.values
    mse = float(errors @ errors) / len(errors)
    return Evaluation(parameters, integration, residuals, derivatives, loss, mse)


def compute_normal_equations(
    problem: EstimationProblem, evaluation: Evaluation, model: ResidualModel
) -> tuple[Array, Array]:
    """Return each trajectory's J'J and J'r, over the constants and then its initial state."""
    roots = np.sqrt(model.loss.compute_weights(evaluation.residuals))
    jacobian = problem.gather_observed(evaluation.integration.sensitivities)
    jacobian *= (roots * evaluation.derivatives)[:, None]
    jacobian[~(np.abs(jacobian) < 1e140)] = 0.0
    residuals = roots * evaluation.residuals
    spans = [slice(*ends) for ends in pairwise(problem.observation_offsets.tolist())]
    hessians = np.array([jacobian[span].T @ jacobian[span] for span in spans])
    gradients = np.array([residuals[span] @ jacobian[span] for span in spans])
    if prior := model.prior:
        constants, states = evaluation.parameters
        hessians[:, len(constants) :, len(constants) :] += np.diag(prior.precisions)
        gradients[:, len(constants) :] += prior.precisions * (states - prior.means)
    return hessians, gradients


def regularize_state_blocks(hessians: Array, count: int, damping: float) -> Array:
    """Return each trajectory's block after the `count` constants, made invertible."""
    blocks, indices = hessians[:, count:, count:].copy(), np.arange(hessians.shape[1] - count)
    diagonals = blocks[:, indices, indices] * (1 + _RIDGE) + damping
    blocks[:, indices, indices] = np.where(diagonals > 0, diagonals, 1.0)
    return blocks


def eliminate_initial_states(
    hessians: Array, gradients: Array, constant_count: int, damping: float
) -> tuple[Array, Array, Array]:
    """Return the constants' reduced Hessian and gradient, and the initial states' solutions.

    The last is (trajectories, states, constants + 1): H_ss^-1 [H_sc, g_s].
    """
    count = constant_count
    columns = np.concatenate([hessians[:, count:, :count], gradients[:, count:, None]], axis=2)
    solutions = np.linalg.solve(regularize_state_blocks(hessians, count, damping), columns)
    corrections = (hessians[:, :count, count:] @ solutions).sum(axis=0)
    hessian = hessians[:, :count, :count].sum(axis=0) - corrections[:, :count]
    return hessian, gradients[:, :count].sum(axis=0) - corrections[:, count], solutions


@np.errstate(all="ignore")
def minimize_loss(
    problem: EstimationProblem,
    parameters: Parameters,
    model: ResidualModel,
    settings: SolverSettings,
    on_step: StepCallback | None = None,
    integration: Integration | None = None,
) -> Evaluation:
    """Run Levenberg-Marquardt from `parameters`, and return the last accepted point.

    Args:
        integration: That of `parameters`, with sensitivities, if the caller has it.
    """
    count, damping = len(parameters.constants), INITIAL_DAMPING
    if integration:
        current = _score_integration(problem, parameters, model, integration)
    else:
        current = evaluate_parameters(problem, parameters, model, settings)
    for _ in range(settings.max_iterations if current.loss < np.inf else 0):
        total = current.loss * len(current.residuals)
        hessians, gradients = compute_normal_equations(problem, current, model)
        coordinates = _Coordinates(problem, current.parameters, hessians, gradients, total)
        hessians *= coordinates.units[:, :, None] * coordinates.units[:, None, :]
        gradients *= coordinates.units
        for rejection_count in range(MAX_REJECTIONS + 1):
            step, damping = _solve_step(hessians, gradients, count, damping, total)
            curvature = np.einsum("ti,tij,tj->", step, hessians, step)
            predicted_reduction = -2 * np.sum(step * gradients) - curvature
            is_small = not predicted_reduction > settings.loss_tolerance * total
            if rejection_count == MAX_REJECTIONS or (is_small and rejection_count):
                return current._replace(is_converged=True)
            if is_small and damping <= INITIAL_DAMPING:
                return current._replace(is_converged=True)
            trial = evaluate_parameters(problem, coordinates.apply_step(step), model, settings)
            if trial.loss < current.loss:
                gain_ratio = (1 - trial.loss / current.loss) * total / predicted_reduction
                factor = max(0.1, 1 - (2 * min(gain_ratio, 1.0) - 1) ** 3)
                current, damping = trial, max(damping * factor, MIN_DAMPING)
                break
            damping = max(damping, 0.1 * INITIAL_DAMPING) * 4 * 3**rejection_count
        if on_step and on_step(current.mse):
            break
    return current


def _solve_step(
    hessians: Array, gradients: Array, count: int, damping: float, total: float
) -> tuple[Array, float]:
    """Return a step (trajectories, constants + states) within `MAX_STEP`, and its damping."""
    ridge = _RIDGE * hessians[:, :count, :count].sum(axis=0).diagonal()
    # A step's length is at most 1 / (2 sqrt(damping)), so this loop ends below a damping of 1.
    while True:
        shift = damping * total + 1e-300
        hessian, gradient, solutions = eliminate_initial_states(hessians, gradients, count, shift)
        constant_step = -np.linalg.solve(hessian + np.diag(ridge + shift), gradient)
        state_step = -solutions[..., count] - solutions[..., :count] @ constant_step
        step = _join_unknowns(constant_step, state_step)
        if np.abs(step).max() <= MAX_STEP or damping > 1:
            return step, damping
        damping *= 4


def _join_unknowns(constants: Array, states: Array) -> Array:
    """Return (trajectories, constants + states)."""
    joined = np.empty((len(states), len(constants) + states.shape[1]))
    joined[:, : len(constants)], joined[:, len(constants) :] = constants, states
    return joined


class _Coordinates:
    """Local coordinates z with value = width * sinh(z). Arrays are (trajectories, unknowns)."""

    def __init__(
        self,
        problem: EstimationProblem,
        parameters: Parameters,
        hessians: Array,
        gradients: Array,
        total: float,
    ) -> None:
        self._system = system = problem.system
        constants, states = parameters
        self._constant_count = count = len(constants)
        self._values = _join_unknowns(constants, states)
        curvatures = hessians.diagonal(0, 1, 2).copy()
        curvatures[:, :count] = curvatures[:, :count].sum(axis=0)
        # The change of each value that would account for a tenth of the loss.
        resolutions = np.sqrt(0.1 * total / curvatures)
        limits = np.abs(self._values)
        limits[:, count:] = np.fmax(limits[:, count:], problem.scales.crossovers)
        widths = np.fmin(resolutions, np.where(limits > 0, limits, np.inf))
        self._widths = np.where((widths > 0) & (widths < np.inf), widths, 1.0)
        gradient = gradients[:, :count].sum(axis=0)
        is_active = (constants <= system.lower_bounds) & (gradient >= 0)
        is_active |= (constants >= system.upper_bounds) & (gradient <= 0)
        self.units = np.hypot(self._values, self._widths)
        """d value / d z, and zero for a value that is known or held at a bound."""
        self.units[:, :count][:, is_active] = 0.0
        self.units[:, count:][np.isfinite(problem.known_initial_states)] = 0.0

    def apply_step(self, step: Array) -> Parameters:
        moved = self._widths * np.sinh(np.arcsinh(self._values / self._widths) + step)
        values, count = np.where(self.units > 0, moved, self._values), self._constant_count
        return Parameters(self._system.clip_constants(values[0, :count]), values[:, count:])
