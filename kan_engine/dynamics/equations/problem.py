"""The estimation problem: a system, measured trajectories, and the residuals between them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Observations, Trajectories
from kan_engine.dynamics.equations.radau import ErrorControl
from kan_engine.dynamics.equations.system import EquationSystem, Integration, SampleMesh
from kan_engine.kernels.tape import run_tape

MAX_DYNAMIC_RANGE = 1e9
CROSSOVER_NOISE_RATIO = 20.0
"""Residuals are relative only for values this many times above the noise floor."""
FLOOR_FRACTION = 0.1
"""The solver's error floor, as a fraction of a state's crossover."""


class Parameters(NamedTuple):
    """The unknowns of an estimation problem."""

    constants: Array
    initial_states: Array
    """(trajectories, states)"""


class StateScales(NamedTuple):
    """The magnitudes of each state's measurements. NaN for a hidden state."""

    ranges: Array
    crossovers: Array
    """The magnitude above which relative errors matter, and below which absolute errors do."""
    spreads: Array
    """The standard deviation of asinh(value / crossover)."""

    @classmethod
    def from_trajectories(cls, data: Trajectories) -> Self:
        return cls(*np.array([_measure_state(column) for column in data.values.T]).T)

    @property
    def error_floors(self) -> Array:
        """`ErrorControl.floors`. Zero, for a hidden state, follows its magnitude."""
        return np.fmax(FLOOR_FRACTION * np.fmin(self.crossovers, self.ranges), 0.0)


@dataclass(frozen=True)
class EstimationProblem:
    """Everything is in the user's units."""

    system: EquationSystem
    data: Trajectories
    observations: Observations
    """Those of `data`, whose `sample_indices` index its samples."""
    scales: StateScales

    @classmethod
    def from_trajectories(
        cls, system: EquationSystem, data: Trajectories, observations: Observations | None = None
    ) -> Self:
        """Without `observations`, each finite entry of `data.values` is one measurement."""
        observations = observations or Observations.from_trajectories(data)
        scales = StateScales.from_trajectories(data)
        return cls(system, data, observations, scales).with_data(data)

    def with_data(self, data: Trajectories) -> Self:
        """Return the problem on a subset of the samples, in increasing order."""
        # Residuals of exactly zero at known values would pass for relative noise with no floor.
        observations = self.observations.select_trajectories(data).drop_known_values(data)
        return replace(self, data=data, observations=observations)

    @cached_property
    def known_initial_states(self) -> Array:
        """(trajectories, states). NaN where the initial value is estimated."""
        return self.data.get_known_states(self.data.offsets[:-1])

    @property
    def unknown_count(self) -> int:
        """How many constants and initial values are estimated."""
        is_free = self.system.lower_bounds < self.system.upper_bounds
        return int(is_free.sum() + np.isnan(self.known_initial_states).sum())

    @cached_property
    def observation_offsets(self) -> Array:
        """(trajectories + 1): the first observation of each."""
        return np.searchsorted(self.observations.sample_indices, self.data.offsets)

    @cached_property
    def interpolated_path(self) -> Array:
        """The measurements, interpolated linearly. NaN for a state that a trajectory lacks."""
        data = self.data
        path = data.get_known_states(slice(None))
        path = np.where(np.isnan(path), data.values, path)
        for span in data.slices:
            for state in np.flatnonzero(data.observed[span].any(axis=0)):
                times, column = data.times[span], path[span, state]
                is_given = np.isfinite(column)
                path[span, state] = np.interp(times, times[is_given], column[is_given])
        return path

    def guess_initial_states(self, defaults: Array) -> Array:
        """Return the known or first measured values, and `defaults` where there are none."""
        return np.where(np.isnan(self._first_values), defaults, self._first_values)

    @cached_property
    def _first_values(self) -> Array:
        """Noise can put a small value outside the domain of a logarithm. It is then mirrored."""
        first_indices, system = self.data.offsets[:-1], self.system
        first = self.interpolated_path[first_indices]
        mirrored = np.where(np.isnan(self.known_initial_states), np.abs(first), first)
        if not (first < 0).any():
            return first
        inputs = self.data.exogenous_inputs[first_indices]
        points = (np.hstack([np.nan_to_num(each, nan=1.0), inputs]) for each in (first, mirrored))
        before, after = (
            np.isfinite(run_tape(system.tape, system.initial_constants, each.T)).all(axis=0)
            for each in points
        )
        return np.where((after & ~before)[:, None], mirrored, first)

    def integrate(
        self,
        parameters: Parameters,
        tolerance: float,
        max_steps: int,
        *,
        with_sensitivities: bool = False,
    ) -> Integration:
        control = ErrorControl(tolerance, *self.error_limits, max_steps)
        return self.system.integrate(
            *parameters, self._mesh, control, with_sensitivities=with_sensitivities
        )

    @cached_property
    def error_limits(self) -> tuple[Array, Array]:
        """The floors and the ranges of `ErrorControl`."""
        return self.scales.error_floors, np.nan_to_num(self.scales.ranges, nan=np.inf)

    @cached_property
    def _mesh(self) -> SampleMesh:
        return SampleMesh.from_trajectories(self.data)

    def gather_observed(self, array: Array) -> Array:
        """Map (samples, states, ...) to (observations, ...)."""
        return array[self.observations.sample_indices, self.observations.state_indices]


def _measure_state(column: Array) -> tuple[float, float, float]:
    """Return one state's entry of `StateScales`."""
    values = column[np.isfinite(column)]
    if not len(values):
        return np.nan, np.nan, np.nan
    magnitudes = np.abs(values)
    peak = float(magnitudes.max()) or 1.0
    span = float(np.ptp(values)) or peak
    # Second differences among the smallest values bound the noise floor from above.
    is_small = magnitudes[1:-1] <= np.quantile(magnitudes, 0.25)
    differences = np.abs(np.diff(values, 2))[is_small]
    floor = float(np.median(differences)) / 2 if len(differences) > 2 else peak
    sign_change = min(max(values.max(), 0.0), max(-values.min(), 0.0))
    crossover = CROSSOVER_NOISE_RATIO * max(floor, sign_change)
    crossover = min(max(crossover, peak / MAX_DYNAMIC_RANGE), peak)
    spread = float(np.arcsinh(values / crossover).std())
    return span, crossover, spread if spread > 1e-12 else 1.0
