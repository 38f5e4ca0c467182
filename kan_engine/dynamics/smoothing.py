"""Initial estimates of the noise, states and derivatives, from the measurements alone."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.interpolate import BSpline, CubicHermiteSpline, make_interp_spline, splrep

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.state_noise import NOISE_FREE_STD, fit_state_noise
from kan_engine.spec.noise import NoiseName
from kan_engine.stats.noise import NoiseModel

MAX_DIFFERENCE_ORDER = 8
MAX_DIFFERENCES = 10_000
MIN_DENSE_SAMPLES = 20
WINDOW_SAMPLES = 1000
"""Longer trajectories are smoothed a window at a time, which keeps the cost linear."""
OVERLAP_SAMPLES = 20


class SmoothedPath(NamedTuple):
    """Each is (samples, states), and zero for a state that a trajectory never measured."""

    states: Array
    derivatives: Array


def estimate_noise(data: Trajectories, kind: NoiseName = "auto") -> NoiseModel:
    """Estimate the noise from high-order divided differences, which cancel a smooth signal."""
    samples = []
    for column in data.values.T:
        series = [
            (data.times[s][np.isfinite(column[s])], column[s][np.isfinite(column[s])])
            for s in data.continuous_slices
        ]
        order = min(MAX_DIFFERENCE_ORDER, max(len(times) for times, _ in series) // 3)
        # A few snapshots of a whole field are too far apart to tell noise from change.
        order *= len(data) >= min(MIN_DENSE_SAMPLES, data.values.shape[1])
        parts = [
            _compute_divided_differences(*run, order) for run in series if len(run[0]) > order > 0
        ]
        samples.append(np.concatenate([np.zeros((2, 0)), *parts], axis=1))
    return fit_state_noise(samples, data.zero_levels, kind, robust=True)


def smooth_trajectories(data: Trajectories, noise: NoiseModel) -> SmoothedPath:
    """Fit smoothing splines whose residual variance equals that of `noise`."""
    smoothed = SmoothedPath(np.zeros(data.values.shape), np.zeros(data.values.shape))
    stds = noise.compute_std(data.values - data.zero_levels) / data.measurement_weights
    for span in data.continuous_slices:
        for first in range(span.start, span.stop, WINDOW_SAMPLES):
            inner = slice(first, min(first + WINDOW_SAMPLES, span.stop))
            outer = slice(
                max(first - OVERLAP_SAMPLES, span.start),
                min(inner.stop + OVERLAP_SAMPLES, span.stop),
            )
            for state in range(data.values.shape[1]):
                observed_indices = outer.start + np.flatnonzero(data.observed[outer, state])
                if len(observed_indices):
                    times = data.times[observed_indices]
                    spline = _fit_spline(
                        times, data.values[observed_indices, state], stds[observed_indices, state]
                    )
                    clipped_times = data.times[inner].clip(times[0], times[-1])
                    smoothed.states[inner, state] = spline(clipped_times)
                    smoothed.derivatives[inner, state] = spline(clipped_times, nu=1)
    if data.has_events.any():
        _fill_unmeasured_runs(data, smoothed.states)
    return smoothed


def build_decay_path(data: Trajectories, state: int, empty_value: float) -> SmoothedPath:
    """Return one state as the sum of its events, each of which decays at a scaled rate of 1."""
    gains, shifts = (part[:, state] for part in data.get_jumps(slice(None)))
    known = data.get_known_states(slice(None))[:, state]
    values = np.where(np.isnan(known), empty_value, known)
    for sample, decay in zip(data.interval_starts, np.exp(-data.durations), strict=True):
        after = gains[sample] * values[sample] + shifts[sample]
        values[sample + 1] = empty_value + decay * (after - empty_value)
    return SmoothedPath(values[:, None], empty_value - values[:, None])


def sample_derivatives(data: Trajectories, smoothed: SmoothedPath) -> tuple[Array, Array]:
    """Return points (rows, variables) and derivatives. Sparse samples are interpolated."""
    points = np.hstack([smoothed.states, data.exogenous_inputs])
    if data.has_events.any():  # A run of one measurement between events has no slope.
        counts = np.add.reduceat(data.observed.any(axis=1), data.continuous_offsets[:-1], dtype=int)
        has_slope = np.repeat(counts >= min(counts.max(), 2), np.diff(data.continuous_offsets))
        return points[has_slope], smoothed.derivatives[has_slope]
    if len(data) >= MIN_DENSE_SAMPLES:
        return points, smoothed.derivatives
    samples = [(points, smoothed.derivatives)]
    for span in data.slices:
        times = data.times[span]
        intermediate_times = (times[:-1] + np.outer([0.25, 0.5, 0.75], np.diff(times))).ravel()
        spline = CubicHermiteSpline(times, smoothed.states[span], smoothed.derivatives[span])
        exogenous_inputs = make_interp_spline(times, points[span], k=1)(intermediate_times)[
            :, len(smoothed.states.T) :
        ]
        samples.append(
            (
                np.hstack([spline(intermediate_times), exogenous_inputs]),
                spline(intermediate_times, nu=1),
            )
        )
    points, derivatives = map(np.concatenate, zip(*samples, strict=True))
    return points, derivatives


def _fill_unmeasured_runs(data: Trajectories, states: Array) -> None:
    """Set a state that a run between events never measured from the runs around it."""
    offsets = data.continuous_offsets
    is_set = np.repeat(np.logical_or.reduceat(data.observed, offsets[:-1]), np.diff(offsets), 0)
    for span in data.slices:
        times = data.times[span]
        for column, mask in zip(states[span].T, is_set[span].T, strict=True):
            if mask.any():
                column[:] = np.interp(times, times[mask], column[mask])
    known = data.get_known_states(slice(None))
    np.copyto(states, known, where=np.isfinite(known) & ~is_set)


def _compute_divided_differences(times: Array, values: Array, order: int) -> Array:
    """Divided differences, normalized to unit gain for white noise, and the local means."""
    t, y = sliding_window_view(times, order + 1), sliding_window_view(values, order + 1)
    window_slice = slice(None, None, len(t) // MAX_DIFFERENCES + 1)
    t, y = t[window_slice], y[window_slice]
    gaps = (t[:, :, None] - t[:, None, :]) / (t[:, -1] - t[:, 0])[:, None, None]
    weights = 1 / (gaps + np.eye(order + 1)).prod(axis=2)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return np.stack([(weights * y).sum(axis=1), (weights**2 * y).sum(axis=1)])


def _fit_spline(times: Array, values: Array, stds: Array) -> BSpline:
    if len(times) == 1:
        return BSpline([times[0], times[0] + 1], values, 0)
    if len(times) <= 3 or stds.max() < NOISE_FREE_STD:
        return make_interp_spline(times, values, k=5 if len(times) > 8 else min(3, len(times) - 1))
    knots = splrep(times, values, 1 / stds, k=3, s=len(times), full_output=True)[0]
    return BSpline(*knots)
