"""Simulation of a model's typed equations by the implicit solver that fitted them."""

import numpy as np

from kan_engine.arrays import Array
from kan_engine.dynamics.equations.radau import ErrorControl
from kan_engine.dynamics.equations.system import EquationSystem, SampleMesh
from kan_engine.networks.known_rates import KnownRates

STEP_COST, STEP_COST_PER_SLOT = 1000, 10
"""A step's cost in `Solver.cost_budget` units: a fixed part, and a part for each slot and state."""
_ROUNDING_ERROR = 4 * np.finfo(float).eps


class ImplicitSolver:
    """Takes and returns scaled values, but integrates in the user's units.

    There the tolerance is relative to each state, so it resolves values far below their range.
    """

    def __init__(self, rates: KnownRates, tolerance: float) -> None:
        assert rates.error_floors is not None
        self._scaling, self._floors, self._tolerance = rates.scaling, rates.error_floors, tolerance
        self._system = EquationSystem(rates.expressions, rates.scaling.variables)
        state_count = rates.scaling.state_count
        self._step_cost = STEP_COST + state_count * (
            STEP_COST_PER_SLOT * self._system.tape.slot_count + state_count**2
        )

    def solve(
        self, initial_state: Array, times: Array, interval_inputs: Array, cost_budget: float
    ) -> tuple[Array, int, float]:
        """Return the path as far as it was computed, the status, and the cost."""
        scaling, size = self._scaling, len(initial_state)
        points = np.concatenate([np.zeros((len(times) - 1, 2, size)), interval_inputs], axis=2)
        inputs = self._invert_scaling(points)[..., size:]
        mesh = SampleMesh(np.array([0, len(times)]), np.diff(times) * scaling.time_scale, inputs)
        ranges = np.where(self._floors > 0, 2 * scaling.scale[:size], np.inf)
        max_steps = int(cost_budget / self._step_cost)
        path, _, status, step_count = self._system.integrate(
            self._system.initial_constants,
            self._invert_scaling(initial_state)[None],
            mesh,
            ErrorControl(self._tolerance, self._floors, ranges, max_steps),
        )
        path = scaling.transform_values(path[np.isfinite(path).all(axis=1)])
        return path, status, step_count * self._step_cost

    def _invert_scaling(self, values: Array) -> Array:
        """A zero must not come back as a small negative number, whose root is undefined."""
        unscaled = self._scaling.invert_values(values)
        centers = self._scaling.invert_values(np.zeros(values.shape[-1]))
        return np.where(np.abs(unscaled) < _ROUNDING_ERROR * np.abs(centers), 0.0, unscaled)
