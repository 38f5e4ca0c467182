"""Simulate measured trajectories in open loop, for scores and plots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectory_reader import ParsedTrajectories
from kan_engine.data.trajectory_splits import SampleSplit
from kan_engine.dynamics.forecasts import (
    SOLVER_TOLERANCE,
    estimate_initial_states,
    simulate_trajectories,
)
from kan_engine.models.ode_requests import RequestParser
from kan_engine.models.ode_subject import Subject
from kan_engine.spec.simulation import SimulationSpec
from kan_engine.stats.noise import NoiseModel


class Replay(NamedTuple):
    """One measured trajectory with its open-loop simulation, in the user's units."""

    label: str | None
    times: Array
    observed: Array
    """(times, measured states), NaN where missing."""
    simulated: Array
    """The same shape, NaN from where the simulation stopped."""
    held_out: Array
    initial_state: Array
    """The estimated value of every state, hidden ones included, at the first time."""
    inputs: Array
    """(times, controls + constants)."""
    trajectory_count: int
    """The number of trajectories in the whole table."""
    history_mask: Array
    """Marks the times from which `initial_state` was estimated, which therefore score nothing."""
    request: SimulationSpec
    """Simulates this trajectory again, with its controls, events and subject."""


@dataclass(frozen=True)
class Replayer:
    parser: RequestParser
    scaling: OdeScaling
    noise: NoiseModel
    mean_initial_state: Array

    def replay_trajectories(
        self,
        parsed: ParsedTrajectories,
        split: SampleSplit,
        trajectories: Sequence[tuple[str | None, slice]],
        subject: Subject,
        series: str | None,
    ) -> list[Replay]:
        """Simulate each label's span of `parsed`, from a state that its first samples give.

        Args:
            series: The label of `subject`, if that is a fitted one.
        """
        task, measured = self.parser.task, parsed.data.take_slices([s for _, s in trajectories])
        data = subject.apply_bolus_factors(measured).apply_scaling(self.scaling)
        unknown = np.full((len(trajectories), self.scaling.state_count), np.nan)
        initial_states, history_mask = estimate_initial_states(
            subject.field, data, self.noise, self.mean_initial_state, unknown
        )
        path = self.scaling.invert_values(
            simulate_trajectories(subject.field, data, initial_states, SOLVER_TOLERANCE)
        )
        state_count, input_count = len(task.states), len(task.controls) + len(task.constants)
        return [
            Replay(
                label=label,
                times=measured.times[span],
                observed=measured.values[span, :state_count],
                simulated=path[span, :state_count],
                held_out=~split.train[table_span],
                initial_state=path[span.start],
                inputs=measured.exogenous_inputs[span, :input_count],
                trajectory_count=len(parsed.labels),
                history_mask=history_mask[span],
                request=self.parser.build_request(
                    measured.take_slices([span]), path[span.start], series
                ),
            )
            for (label, table_span), span in zip(trajectories, measured.slices, strict=True)
        ]
