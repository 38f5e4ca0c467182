"""A system of rate expressions, compiled for implicit integration."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.radau import ErrorControl, integrate_trajectories
from kan_engine.kernels.tape import compile_tape
from kan_engine.spec.bounds import Interval, get_limits
from kan_engine.spec.expression import Expression, Number, collect_constants, with_constants

MAX_STATES, MAX_CONSTANTS = 40, 200
"""Each implicit step factors a dense matrix of order 3 x states, and solves for each constant."""


class SampleMesh(NamedTuple):
    """The fields of `Trajectories` that an integration needs."""

    offsets: Array
    durations: Array
    interval_inputs: Array
    events: Array | None = None
    """(intervals, 2, states): the resets and the boluses at each interval's start."""

    @classmethod
    def from_trajectories(cls, data: Trajectories) -> Self:
        events = None
        if data.resets is not None and data.boluses is not None:
            events = np.stack([data.resets, data.boluses], axis=1)[data.interval_starts]
        return cls(data.offsets, data.durations, data.interval_inputs, events)


class Integration(NamedTuple):
    path: Array
    """(samples, states). NaN from where a trajectory failed."""
    sensitivities: Array
    """(samples, states, constants + states), or empty if they were not requested."""
    status: int
    step_count: int


class EquationSystem:
    """One expression for each state, which are the first of `variables`."""

    def __init__(
        self,
        rates: Sequence[Expression],
        variables: Sequence[str],
        bounds: Mapping[str, Interval] | None = None,
        bolus_factors: Mapping[str, Expression] | None = None,
    ) -> None:
        """`bolus_factors` multiply the boluses into the states that they name."""
        self.rates, self.variables = tuple(rates), tuple(variables)
        self.bounds, self.bolus_factors = dict(bounds or {}), dict(bolus_factors or {})
        factors = [self.bolus_factors.get(name, Number(1.0)) for name in variables[: len(rates)]]
        expressions = [*rates, *factors] if bolus_factors else rates
        self.tape = compile_tape(expressions, variables)
        """Its first outputs are the rates."""
        constants = collect_constants(expressions)
        self.constant_names = tuple(constants)
        limits = np.array([get_limits(self.bounds, name) for name in constants]).reshape(-1, 2)
        self.lower_bounds, self.upper_bounds = limits.T
        self.initial_constants = self.clip_constants(np.array(list(constants.values()), float))
        """The values that the expressions hold, within the bounds."""

    @property
    def is_small(self) -> bool:
        """Whether the dense methods of this package are practical."""
        return len(self.rates) <= MAX_STATES and len(self.constant_names) <= MAX_CONSTANTS

    def clip_constants(self, constants: Array) -> Array:
        return constants.clip(self.lower_bounds, self.upper_bounds)

    def build_expressions(self, constants: Array) -> tuple[Expression, ...]:
        """Return the rates with these values of the constants."""
        values = dict(zip(self.constant_names, constants.tolist(), strict=True))
        return tuple(with_constants(rate, values) for rate in self.rates)

    def integrate(
        self,
        constants: Array,
        initial_states: Array,
        mesh: SampleMesh,
        control: ErrorControl,
        *,
        with_sensitivities: bool = False,
    ) -> Integration:
        """Integrate over the samples of `mesh`, from one initial state a trajectory."""
        state_count, constant_count = len(self.rates), len(self.constant_names)
        events = np.zeros((0, 2, state_count)) if mesh.events is None else mesh.events
        shapes = constants.shape, initial_states.shape, mesh.interval_inputs.shape, events.shape
        expected = (
            (constant_count,),
            (len(mesh.offsets) - 1, state_count),
            (len(mesh.durations), 2, len(self.variables) - state_count),
            (len(mesh.durations) * (mesh.events is not None), 2, state_count),
        )
        if shapes != expected:  # The compiled loops check no bounds.
            raise ValueError(
                f"constants, initial_states, inputs and events must have shapes {expected}, "
                f"got {shapes}."
            )
        path = np.full((mesh.offsets[-1], state_count), np.nan)
        path[mesh.offsets[:-1]] = initial_states
        sensitivities = np.zeros(
            (len(path) * with_sensitivities, state_count, constant_count + state_count)
        )
        arrays = constants, *mesh[1:3], events, control.floors, control.ranges
        constants, durations, inputs, events, floors, ranges = map(_to_kernel_array, arrays)
        control = ErrorControl(float(control.tolerance), floors, ranges, int(control.max_steps))
        offsets = _to_kernel_array(mesh.offsets, np.int64)
        status, step_count = integrate_trajectories(
            self.tape, constants, offsets, durations, inputs, events, control, path, sensitivities
        )
        return Integration(path, sensitivities, status, step_count)


def _to_kernel_array(array: Array, dtype: type = np.float64) -> Array:
    """Return one type and memory layout, so that the kernel is compiled once."""
    is_ready = array.flags.carray and array.dtype == dtype
    return array if is_ready else np.array(array, dtype, order="C")
