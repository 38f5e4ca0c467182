"""A deterministic global search of the unit cube, in few and large batches of predictions."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, minimize

from kan_engine.arrays import Array, FloatArray, IndexArray
from kan_engine.models.optimization.space import SearchSpace
from kan_engine.models.optimization.surrogate import Surrogate


@dataclass(frozen=True)
class SearchConfig:
    sample_count: int = 1024
    start_count: int = 24
    """The best samples, which descend together by resilient propagation (Rprop)."""
    descent_steps: int = 25
    initial_step: float = 0.05
    step_increase: float = 1.3
    step_decrease: float = 0.5
    sweep_levels: int = 25
    max_sweep_rounds: int = 3
    max_swept_inputs: int = 50
    """Of the continuous inputs in one round."""
    max_polish_evaluations: int = 60


DEFAULT_SEARCH_CONFIG = SearchConfig()


@dataclass(frozen=True)
class Objective:
    """The cost of points: one output divided by its signed scale, or the squared mismatch."""

    model: Surrogate
    space: SearchSpace
    outputs: IndexArray
    scales: Array
    targets: Array | None = None

    def compute_costs(self, points: Array) -> Array:
        return self._score_values(self.model.evaluate_cells(self.space.to_cells(points)))[0]

    def compute_gradients(self, points: Array) -> tuple[Array, Array]:
        """Return the costs, and their gradients (rows, columns)."""
        cells = self.space.to_cells(points)
        values, jacobian = self.model.linearize_cells(cells)
        costs, slopes = self._score_values(values)
        gradients = np.einsum("cor,ro->rc", jacobian[:, self.outputs], slopes)
        gradients *= self.space.compute_slopes(cells)
        return costs, np.where(np.isfinite(gradients), gradients, 0.0)

    def _score_values(self, values: FloatArray) -> tuple[Array, Array]:
        """Return the costs, infinite where undefined, and their derivatives by the outputs."""
        values = values[:, self.outputs]
        if self.targets is None:
            costs, slopes = values[:, 0] / self.scales, np.ones_like(values) / self.scales
        else:
            errors = (values - self.targets) / self.scales
            costs, slopes = np.sum(errors**2, axis=1), 2 * errors / self.scales
        return np.where(np.isfinite(costs), costs, np.inf), slopes


def find_minimum(objective: Objective, config: SearchConfig = DEFAULT_SEARCH_CONFIG) -> Array:
    """Sample the cube, descend from the best samples, then sweep and polish the best point."""
    space = objective.space
    points = np.random.default_rng(0).random((config.sample_count, len(space.columns)))
    # Optima often lie on a face, which uniform samples never reach.
    points[::2, space.continuous] = (1.5 * points[::2, space.continuous] - 0.25).clip(0, 1)
    order = np.argsort(objective.compute_costs(points), kind="stable")
    point = _descend_points(objective, points[order[: config.start_count]], config)
    for round_index in range(config.max_sweep_rounds):
        swept = _sweep_inputs(objective, point, config)
        if round_index and (swept == point).all():
            break
        point = polish_point(objective, swept, config)
    return point


def polish_point(
    objective: Objective, point: Array, config: SearchConfig = DEFAULT_SEARCH_CONFIG
) -> Array:
    """Refine the continuous inputs by L-BFGS-B."""
    indices, best_point, best_cost = objective.space.continuous, point, np.inf

    def evaluate_coordinates(coordinates: Array) -> tuple[float, Array]:
        nonlocal best_point, best_cost
        trial = point.copy()
        trial[indices] = coordinates
        [cost], [gradient] = objective.compute_gradients(trial[None])
        if cost < best_cost:
            best_point, best_cost = trial, cost
        return (cost if np.isfinite(cost) else best_cost + 1), gradient[indices]

    if len(indices):
        options = {"maxfun": config.max_polish_evaluations, "ftol": 1e-15, "gtol": 1e-9}
        start, bounds = point[indices], Bounds(0, 1)
        minimize(
            evaluate_coordinates, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
    return best_point


def _descend_points(objective: Objective, points: Array, config: SearchConfig) -> Array:
    """Return the best point that Rprop visits. It needs no line search and no scaling."""
    steps, previous_signs = np.full(points.shape, config.initial_step), np.zeros(points.shape)
    best_point, best_cost = points[0], np.inf
    for _ in range(config.descent_steps if len(objective.space.continuous) else 0):
        costs, gradients = objective.compute_gradients(points)
        if costs.min() < best_cost:
            best_point, best_cost = points[costs.argmin()], costs.min()
        signs = np.sign(gradients)
        agreement = signs * previous_signs
        steps[agreement > 0] *= config.step_increase
        steps[agreement < 0] *= config.step_decrease
        previous_signs = np.where(agreement < 0, 0.0, signs)
        points = (points - np.minimum(steps, 0.25) * previous_signs).clip(0, 1)
    return best_point


def _sweep_inputs(objective: Objective, point: Array, config: SearchConfig) -> Array:
    """Move each input in turn to its best level, which leaves local optima of additive terms."""
    space = objective.space
    for index in (*space.discrete, *space.continuous[: config.max_swept_inputs].tolist()):
        levels = space.list_levels(index, config.sweep_levels)
        trials = np.tile(point, (len(levels) + 1, 1))
        trials[1:, index] = levels
        point = trials[objective.compute_costs(trials).argmin()]
    return point
