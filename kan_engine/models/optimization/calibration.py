"""Inverse calibration: the values of one input that give a target, and their interval."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kan_engine.arrays import Array, FloatArray
from kan_engine.models.optimization.search import Objective

ROOT_GRID_POINTS = 2049
BAND_GRID_POINTS = 129
REFINEMENT_POINTS = 33
ROOT_REFINEMENTS, LIMIT_REFINEMENTS = 9, 4
MAX_ROOTS = 20


@dataclass(frozen=True)
class InputLine:
    """The points that differ from `point` only in the input `index`, for a match objective."""

    objective: Objective
    point: Array
    index: int

    def to_points(self, coordinates: Array) -> Array:
        points = np.tile(self.point, (len(coordinates), 1))
        points[:, self.index] = coordinates
        return points

    def find_crossings(self) -> Array:
        """Return the points at which the first output's error changes sign, in ascending order.

        A pole changes the sign too, so callers check the cost.
        """
        grid = np.linspace(0, 1, ROOT_GRID_POINTS)
        signs = self._compute_signs(grid)
        is_bracket = (signs[:-1] != signs[1:]) & np.isfinite(signs[:-1] + signs[1:])
        roots = [
            _refine_edge(self._compute_signs, grid[k], grid[k + 1], ROOT_REFINEMENTS)
            for k in np.flatnonzero(is_bracket)[:MAX_ROOTS]
        ]
        return self.to_points(np.array(roots))

    def find_limits(self, coverage: float) -> tuple[float | None, float | None] | None:
        """Return the ends of the range around `point` in which the band holds the targets.

        An end is None if it is not inside the bounds. The result is None if `point` is outside.
        """

        def check_coverage(coordinates: Array) -> Array:
            objective = self.objective
            assert objective.targets is not None
            lower, upper = objective.model.compute_bounds(self._to_cells(coordinates), coverage)
            holds = (lower[:, objective.outputs] <= objective.targets) & (
                objective.targets <= upper[:, objective.outputs]
            )
            return holds.all(axis=1)

        def find_limit(bound: float) -> float | None:
            grid = np.linspace(self.point[self.index], bound, BAND_GRID_POINTS)
            if (is_covered := check_coverage(grid)).all():
                return None
            edge = max(int(is_covered.argmin()), 1)
            return _refine_edge(check_coverage, grid[edge - 1], grid[edge], LIMIT_REFINEMENTS)

        if not check_coverage(self.point[[self.index]])[0]:
            return None
        return find_limit(0.0), find_limit(1.0)

    def _to_cells(self, coordinates: Array) -> FloatArray:
        return self.objective.space.to_cells(self.to_points(coordinates))

    def _compute_signs(self, coordinates: Array) -> Array:
        """Return 1 where the first output reaches its target, 0 below, and NaN if undefined."""
        objective = self.objective
        assert objective.targets is not None
        values = objective.model.evaluate_cells(self._to_cells(coordinates))
        return np.heaviside(values[:, objective.outputs[0]] - objective.targets[0], 1.0)


def _refine_edge(
    classify: Callable[[Array], Array], start: float, end: float, refinement_count: int
) -> float:
    """Return the first coordinate from `start` towards `end` at which `classify` changes."""
    for _ in range(refinement_count):
        grid = np.linspace(start, end, REFINEMENT_POINTS)
        classes = classify(grid)
        if not (edge := int((classes != classes[0]).argmax())):
            break
        start, end = grid[edge - 1], grid[edge]
    return float(end)
