"""Choosing a scaling from the data, so that a law is learned alike in any units."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.coordinates import StateCoordinates, list_wide_range_states
from kan_engine.dynamics.smoothing import estimate_noise, smooth_trajectories
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.expression import collect_variables
from kan_engine.spec.network import NetworkSpec

RBF_INPUT_RANGE = 0.6
"""Within this, the tanh in front of the RBFs is nearly straight."""
TIME_SCALE_SAMPLES = 2000
MAX_TRANSFORM_TRAJECTORIES = 20


def choose_transforms(task: OdeTask, data: Trajectories) -> dict[str, ColumnScaling]:
    """Return asinh transforms for the positive states that are resolved over decades.

    The network then learns such a state's relative rate. The transform is logarithmic over the
    measured values but defined at zero.
    """
    # A known term, a field or a requested noise model is stated in the user's units.
    if task.known or task.field or task.hidden_states or task.sigma or task.noise != "auto":
        return {}
    if task.events or task.conserved:  # So are a bolus and a conserved quantity.
        return {}
    spans = list(data.slices)[:MAX_TRANSFORM_TRAJECTORIES]
    minima = np.fmin.reduce(data.values)
    stride = -(-sum(span.stop - span.start for span in spans) // TIME_SCALE_SAMPLES)
    runs = [np.arange(span.start, span.stop, stride) for span in spans]
    runs = [run for run in runs if len(run) > 1]
    if not runs or not (minima > 0).any():
        return {}
    sample = data.take_samples(np.concatenate(runs), np.cumsum([0, *map(len, runs)]))
    if not sample.observed.any(axis=0).all():
        return {}
    coordinates = StateCoordinates.from_trajectories(sample)
    crossovers = np.maximum(coordinates.crossovers, minima / 3)
    return {
        task.states[index]: ColumnScaling(nonlinearity="asinh", slope=float(1 / crossovers[index]))
        for index in list_wide_range_states(sample, coordinates)
        if minima[index] > 0
    }


def choose_scaling(
    task: OdeTask,
    data: Trajectories,
    network: NetworkSpec | None,
    transforms: Mapping[str, ColumnScaling],
) -> OdeScaling:
    """Map each transformed variable's range to [-1, 1], and scale time for rates of about 1."""
    columns, measured_count = np.hstack([data.values, data.exogenous_inputs]), len(task.states)
    for name, transform in transforms.items():
        index = task.variables.index(name)
        columns[:, index] = transform.transform_values(columns[:, index])
    if data.boluses is not None and not task.build_bolus_factors():
        after = data.apply_events(data.values, slice(None))
        columns = np.vstack([columns, np.hstack([after, data.exogenous_inputs])])
    low, high = np.fmin.reduce(columns), np.fmax.reduce(columns)
    if task.field:
        low[:measured_count], high[:measured_count] = (
            low[:measured_count].min(),
            high[:measured_count].max(),
        )
    half_width = RBF_INPUT_RANGE if network and network.basis == "rbf" else 1.0
    center, scale = low / 2 + high / 2, (high / 2 - low / 2) / half_width
    # A constant column has no range, and is scaled by its magnitude.
    scale = np.where(scale > 1e-12 * np.abs(center), scale, np.where(center, np.abs(center), 1.0))
    known_names = {*task.known, *collect_variables(task.build_known_rates() or ())}
    dependent_rows = task.find_conserved_hidden_states()
    for state, name in enumerate(task.hidden_names, start=measured_count):
        center[state] = task.guesses.get(name, 0.0)
        scale[state] = abs(center[state]) or (scale[0] if name in known_names else 1.0)
        if row := dependent_rows.get(state):
            scale[state] = np.abs(row[:measured_count] * scale[:measured_count]).max() or 1.0
        if amount := np.abs(data.get_jumps(slice(None))[1][:, state]).max():
            center[state], scale[state] = amount / 2, amount / 2 / half_width
    max_duration = float((data.times[data.offsets[1:] - 1] - data.times[data.offsets[:-1]]).max())
    spacing = float(np.median(data.durations))
    scaling = OdeScaling(task.variables, len(task.all_states), center, scale, spacing, transforms)
    # A long recording is timed on windows, which widen as its samples prove to be dense.
    for _ in range(1 if len(data) <= TIME_SCALE_SAMPLES else 3):
        subsample = data.apply_scaling(scaling).subsample(TIME_SCALE_SAMPLES)
        rms_rate = np.sqrt(
            np.mean(
                smooth_trajectories(subsample, estimate_noise(subsample)).derivatives[
                    :, :measured_count
                ]
                ** 2
            )
        )
        scaling = replace(
            scaling, time_scale=min(scaling.time_scale / max(float(rms_rate), 1e-100), max_duration)
        )
    return scaling
