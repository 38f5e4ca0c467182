"""Open-loop simulations at the resolution of a plot, between and beyond the measured samples."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kan_engine.arrays import Array
from kan_engine.models.ode import OdeModel, Replay
from kan_engine.spec.base import InputError

MAX_SERIES = 6
MIN_CURVE_POINTS = 400


class Curve(NamedTuple):
    """One trajectory's simulation, truncated where the solver stopped."""

    times: Array
    states: Array
    """Shape (times, measured states)."""
    controls: Array
    """Shape (times, controls)."""
    is_forecast: NDArray[np.bool_]
    """Whether each time is held out or lies beyond the data."""
    bounds: Array | None = None
    """The lower and upper limits of the true path, with shape (2, times, measured states)."""


def simulate_curve(
    model: OdeModel, replay: Replay, *, extrapolate: bool = False, interval: float | None = None
) -> Curve:
    """Integrate from the replay's initial state. With `extrapolate`, double the time span.

    `interval` is the coverage of the bounds, which a model without a posterior does not have.
    """
    task, times = model.task, _subdivide_intervals(replay.times)
    is_forecast = np.interp(times, replay.times, replay.held_out) == 1
    if extrapolate:
        future_times = np.linspace(times[-1], 2 * times[-1] - times[0], MIN_CURVE_POINTS)[1:]
        times = np.concatenate([times, future_times])
        is_forecast = np.concatenate([is_forecast, np.ones(len(future_times), bool)])
    controls = _interpolate_controls(model, replay, times)
    changes = {
        "times": times.tolist(),
        "controls": dict(zip(task.controls, controls.T.tolist(), strict=True)),
    }
    request = replay.request.model_copy(update=changes)
    simulation = model.simulate(request)
    if interval and model.posterior and simulation.status == "completed":
        with suppress(InputError):  # The band's samples can exceed a request's limits.
            simulation = model.simulate(request.model_copy(update={"interval": interval}))
    count = len(simulation.times)
    is_finite = np.isfinite(replay.simulated).all(axis=1)
    if times[count - 1] < replay.times[is_finite].max(initial=-np.inf):
        # A long recording can exceed a request's step budget. Its samples are dense enough.
        columns = replay.times, replay.simulated, replay.inputs[:, : len(task.controls)]
        sample_times, states, controls = (column[is_finite] for column in columns)
        return Curve(sample_times, states, controls, replay.held_out[is_finite])
    states = np.transpose([simulation.states[name] for name in task.states])
    bounds = None
    if simulation.lower and simulation.upper:
        sides = (simulation.lower, simulation.upper)
        bounds = np.array([[side[name] for name in task.states] for side in sides], float).mT
    return Curve(times[:count], states, controls[:count], is_forecast[:count], bounds)


def _subdivide_intervals(times: Array) -> Array:
    """Split each interval evenly, finely enough for both a linear and a logarithmic time axis."""
    fractions = np.maximum(np.diff(times) / np.ptp(times), 1 / (len(times) - 1))
    step_counts = np.ceil(MIN_CURVE_POINTS * fractions).astype(int)
    sample_indices = np.concatenate([[0], np.cumsum(step_counts)])
    return np.unique(np.interp(np.arange(sample_indices[-1] + 1), sample_indices, times))


def _interpolate_controls(model: OdeModel, replay: Replay, times: Array) -> Array:
    samples = replay.inputs[:, : len(model.task.controls)]
    if model.task.interpolation == "hold" or not model.task.controls:
        return samples[np.searchsorted(replay.times, times, side="right") - 1]
    return np.transpose([np.interp(times, replay.times, column) for column in samples.T])
