"""Measured trajectories as flat arrays, one after another."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.spec.base import InputError

DENSE_SPACING = 0.15
"""Samples that are closer than this, in scaled time and inputs, are redundant."""
SUBSAMPLE_WINDOW_COUNT = 5
_SAMPLE_FIELDS = (
    "times", "values", "exogenous_inputs", "sample_ids", "precisions", "known_states", "boluses",
    "resets",
)  # fmt: skip


@dataclass(frozen=True)
class Trajectories:
    """A sample is one time of one trajectory. An interval joins it to the next."""

    times: Array
    values: Array
    """(samples, states). NaN where nothing was measured, as for all of a hidden state."""
    exogenous_inputs: Array
    """(samples, inputs): controls, constants and perhaps the time."""
    offsets: Array
    """(trajectories + 1): the first sample of each."""
    held_input_count: int
    """How many of the first exogenous inputs keep their value until the next sample."""
    sample_ids: Array
    """Each sample's index among those that were read. Subsets preserve it."""
    zero_levels: Array
    """Each state's value where the user's column is 0, from which relative noise grows."""
    precisions: Array | None = None
    """(samples, states): each value's relative weight, from replicates, `weight` and `sigma`."""
    known_states: Array | None = None
    """(samples, states): the task's `initial` values at each trajectory's start, else NaN."""
    boluses: Array | None = None
    """(samples, states): added just after each sample. None, like `resets`, without events."""
    resets: Array | None = None
    """(samples, states): replaces the state just after each sample, before a bolus. Else NaN."""

    def __len__(self) -> int:
        return len(self.times)

    @property
    def slices(self) -> Iterator[slice]:
        return (slice(first, stop) for first, stop in pairwise(self.offsets.tolist()))

    @cached_property
    def has_events(self) -> Array:
        """Marks the samples that an event follows."""
        if self.boluses is None or self.resets is None:
            return np.zeros(len(self), bool)
        return ((self.boluses != 0) | np.isfinite(self.resets)).any(axis=1)

    @cached_property
    def continuous_offsets(self) -> Array:
        """Like `offsets`, for the runs of samples between events. A run can have one sample."""
        return np.union1d(self.offsets, np.flatnonzero(self.has_events) + 1)

    @property
    def continuous_slices(self) -> Iterator[slice]:
        return (slice(first, stop) for first, stop in pairwise(self.continuous_offsets.tolist()))

    @cached_property
    def observed(self) -> Array:
        return np.isfinite(self.values)

    @cached_property
    def measurement_weights(self) -> Array | float:
        """The factor on each value's residual."""
        return 1.0 if self.precisions is None else np.sqrt(self.precisions)

    @cached_property
    def interval_starts(self) -> Array:
        """The sample at which each interval starts."""
        return np.delete(np.arange(len(self)), self.offsets[1:] - 1)

    @cached_property
    def durations(self) -> Array:
        return self.times[self.interval_starts + 1] - self.times[self.interval_starts]

    @cached_property
    def interval_inputs(self) -> Array:
        """(intervals, 2, inputs): at each interval's start and end."""
        ends = np.stack(
            [
                self.exogenous_inputs[self.interval_starts],
                self.exogenous_inputs[self.interval_starts + 1],
            ],
            axis=1,
        )
        ends[:, 1, : self.held_input_count] = ends[:, 0, : self.held_input_count]
        return ends

    def get_known_states(self, samples: Array | slice) -> Array:
        """Return `known_states` at these samples, which is all NaN if there are none."""
        if self.known_states is None:
            return np.full(self.values[samples].shape, np.nan)
        return self.known_states[samples]

    def get_jumps(self, samples: Array | slice) -> tuple[Array, Array]:
        """Return the `gains` and `shifts` of the events: after = gains * before + shifts."""
        if self.boluses is None or self.resets is None:
            return np.ones(self.values[samples].shape), np.zeros(self.values[samples].shape)
        resets = self.resets[samples]
        return np.isnan(resets).astype(float), np.nan_to_num(resets) + self.boluses[samples]

    def apply_events(self, states: Array, samples: Array | slice) -> Array:
        """Return `states`, which hold at these samples, as they are just after them."""
        if self.boluses is None:
            return states
        gains, shifts = self.get_jumps(samples)
        return np.where(gains, states, 0.0) + shifts

    def repeat_per_sample(self, values: Array) -> Array:
        """Repeat each trajectory's value for its samples."""
        return np.repeat(values, np.diff(self.offsets), axis=0)

    def select_samples(self, selected: Array) -> "Trajectories":
        """Keep the selected measurements. Other samples stay only where they lie between them."""
        is_measured = selected & self.observed.any(axis=1)
        if is_measured.all() and (np.diff(self.offsets) > 1).all():
            return replace(self, values=self.values.copy())
        measured_indices = np.flatnonzero(is_measured)
        is_start = self.has_events | np.isfinite(self.get_known_states(slice(None))).any(axis=1)
        start_indices = np.union1d(measured_indices, np.flatnonzero(is_start))
        firsts = np.append(start_indices, len(self))[start_indices.searchsorted(self.offsets[:-1])]
        lasts = np.append(-1, measured_indices)[measured_indices.searchsorted(self.offsets[1:])]
        ranges = zip(firsts.tolist(), lasts.tolist(), strict=True)
        spans = [slice(first, last + 1) for first, last in ranges if last > first]
        return replace(self, values=np.where(selected[:, None], self.values, np.nan)).take_slices(
            spans
        )

    def take_slices(self, spans: list[slice]) -> "Trajectories":
        """Each of these runs of samples as a trajectory."""
        runs = [np.zeros(0, np.int64), *(np.arange(span.start, span.stop) for span in spans)]
        return self.take_samples(np.concatenate(runs), np.cumsum([len(run) for run in runs]))

    def take_samples(self, indices: Array, offsets: Array) -> "Trajectories":
        """Return the samples at `indices`, divided into trajectories by `offsets`."""
        taken = {
            name: array[indices]
            for name in _SAMPLE_FIELDS
            if (array := getattr(self, name)) is not None
        }
        return replace(self, offsets=offsets, **taken)

    def subsample(self, limit: int) -> "Trajectories":
        """About `limit` scaled samples: fewer where they are dense, then evenly spread windows."""
        if len(self) <= limit:
            return self
        input_changes = np.abs(np.diff(self.exogenous_inputs, axis=0)).mean(axis=0)
        spacing = max(np.median(self.durations), *input_changes, 1e-300)
        fraction = max(limit / len(self), spacing / DENSE_SPACING)
        # At random, since a stride could skip every sample of one sensor.
        is_retained = np.random.default_rng(0).random(len(self)) < fraction
        is_retained[self.offsets[:-1]] = is_retained[self.offsets[1:] - 1] = True
        indices = np.flatnonzero(is_retained | self.has_events)
        sparse, windows = self.take_samples(indices, np.searchsorted(indices, self.offsets)), []
        for span in sparse.slices:
            count = -(-(span.stop - span.start) * SUBSAMPLE_WINDOW_COUNT // limit)
            edges = np.linspace(span.start, span.stop, count + 1).astype(int).tolist()
            windows += [slice(*ends) for ends in pairwise(edges)]
        count = min(max(round(len(windows) * limit / len(sparse)), 1), len(windows))
        selected = np.linspace(0, len(windows) - 1, count).round().astype(int)
        if count < len(windows):
            sparse = sparse.take_slices([windows[window_index] for window_index in selected])
        return sparse.select_samples(np.ones(len(sparse), bool))

    def apply_scaling(self, scaling: OdeScaling) -> "Trajectories":
        """Times then count from each trajectory's start."""
        known, boluses, resets = self.known_states, self.boluses, self.resets
        if boluses is not None and resets is not None:
            _check_linear_scaling(scaling, boluses)
            boluses = boluses / scaling.scale[: scaling.state_count]
            resets = scaling.transform_values(resets)
        return replace(
            self,
            times=(self.times - self.repeat_per_sample(self.times[self.offsets[:-1]]))
            / scaling.time_scale,
            values=scaling.transform_values(self.values),
            exogenous_inputs=scaling.transform_values(
                self.exogenous_inputs, first_column=scaling.state_count
            ),
            zero_levels=scaling.transform_values(self.zero_levels),
            known_states=None if known is None else scaling.transform_values(known),
            boluses=boluses,
            resets=resets,
        )


def _check_linear_scaling(scaling: OdeScaling, boluses: Array) -> None:
    for name, has_bolus in zip(scaling.variables, boluses.any(axis=0), strict=False):
        if has_bolus and name in scaling.transforms:
            raise InputError(
                "unsupported_event",
                f"The model holds {name!r} on a logarithmic scale, so it cannot be fitted to "
                'measurements across a bolus into it. Train a new model with "events".',
            )


class Observations(NamedTuple):
    """Single measurements, ordered by sample. Unlike `Trajectories`, they keep replicates."""

    sample_ids: Array
    sample_indices: Array
    """Into the samples of the trajectories that these were last selected for."""
    state_indices: Array
    values: Array
    weights: Array
    """The rows' weights, with a mean of 1."""
    sigma: Array
    """The given standard deviations. NaN for a state that has none."""
    row_indices: Array

    @classmethod
    def from_trajectories(cls, data: Trajectories) -> Self:
        """Return one observation of weight 1 for each finite value."""
        samples, states = np.nonzero(data.observed)
        ids, ones = data.sample_ids[samples], np.ones(len(samples))
        return cls(ids, samples, states, data.values[samples, states], ones, np.nan * ones, ids)

    def select_trajectories(self, data: Trajectories) -> Self:
        """Return the observations behind the finite values of `data`, whose ids must increase."""
        indices = np.searchsorted(data.sample_ids, self.sample_ids).clip(max=len(data) - 1)
        is_selected = data.sample_ids[indices] == self.sample_ids
        is_selected &= data.observed[indices, self.state_indices]
        return type(self)(*(part[is_selected] for part in self._replace(sample_indices=indices)))

    def drop_known_values(self, data: Trajectories) -> Self:
        """Return those of `data` that are not at a known initial value, which no fit can move."""
        if data.known_states is None:
            return self
        is_free = np.isnan(data.known_states[self.sample_indices, self.state_indices])
        return type(self)(*(part[is_free] for part in self))
