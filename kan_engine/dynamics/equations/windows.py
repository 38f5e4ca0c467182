"""Multiple shooting over independent windows, for paths that single shooting cannot follow."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.least_squares import (
    Evaluation,
    ResidualModel,
    SolverSettings,
    minimize_loss,
)
from kan_engine.dynamics.equations.problem import EstimationProblem, Parameters

INITIAL_WINDOW_SAMPLES = 10
WINDOW_GROWTH = 2.5
MAX_LOSS_RATIO = 2.0
"""Longer windows are rejected if they multiply the loss by more than this."""
MIN_CHAOTIC_GROWTH = 1e3
"""Chaos multiplies a perturbation by at least this much over a trajectory."""


class WindowFit(NamedTuple):
    problem: EstimationProblem
    """Its trajectories are the windows."""
    fit: Evaluation


def split_into_windows(data: Trajectories, max_duration: float) -> Trajectories:
    """Cut each trajectory into windows of equal sample counts and about `max_duration`."""
    spans = []
    for span in data.slices:
        duration = data.times[span.stop - 1] - data.times[span.start]
        count = int(np.clip(duration / max_duration, 1, max((span.stop - span.start) // 4, 1)))
        edges = np.linspace(span.start, span.stop, count + 1).astype(int).tolist()
        spans += [slice(*ends) for ends in pairwise(edges)]
    return data.take_slices(spans)


def transfer_parameters(
    source: EstimationProblem, fit: Evaluation, target: EstimationProblem
) -> Parameters:
    """Start `target` on the fitted path of `source`, or on the data where that has no sample."""
    ids = target.data.sample_ids[target.data.offsets[:-1]]
    indices = np.searchsorted(source.data.sample_ids, ids).clip(max=len(source.data) - 1)
    fitted = fit.integration.path[indices]
    is_fitted = (source.data.sample_ids[indices] == ids)[:, None] & np.isfinite(fitted)
    guessed = target.guess_initial_states(np.median(fit.parameters.initial_states, axis=0))
    is_fitted &= np.isnan(target.known_initial_states)
    return Parameters(fit.parameters.constants, np.where(is_fitted, fitted, guessed))


def fit_growing_windows(
    problem: EstimationProblem, constants: Array, settings: SolverSettings, exact_loss: float
) -> WindowFit | None:
    """Return the fit with the longest windows that fit about as well as the shortest ones.

    None if a state is hidden, or the trajectories are too short to split.
    """
    data, best = problem.data, None
    duration = INITIAL_WINDOW_SAMPLES * float(data.durations.mean())
    windows = problem.with_data(split_into_windows(data, duration))
    if np.isnan(windows.interpolated_path).any() or len(windows.data.offsets) < 2 * len(
        data.offsets
    ):
        return None
    start = Parameters(constants, windows.guess_initial_states(np.zeros(1)))
    while True:
        fit = minimize_loss(windows, start, ResidualModel.for_search(windows), settings)
        if best and not fit.loss < MAX_LOSS_RATIO * best.fit.loss + exact_loss:
            return best
        best, duration = WindowFit(windows, fit), duration * WINDOW_GROWTH
        if len(windows.data.offsets) == len(data.offsets):
            return best
        windows = problem.with_data(split_into_windows(data, duration))
        start = transfer_parameters(*best, windows)


def measure_perturbation_growth(problem: EstimationProblem, windows: WindowFit) -> float:
    """Return the largest factor by which a trajectory of `problem` amplifies a perturbation.

    The factor is the norm of the product of the windows' state transition matrices, in units of the
    states' ranges. Its logarithm over the duration is the finite-time Lyapunov exponent.
    """
    data, ranges = windows.problem.data, problem.scales.ranges
    transitions = windows.fit.integration.sensitivities[data.offsets[1:] - 1, :, -len(ranges) :]
    transitions = np.nan_to_num(transitions * ranges / ranges[:, None])
    boundaries = np.searchsorted(data.offsets, problem.data.offsets)
    largest = 0.0
    for first, stop in pairwise(boundaries.tolist()):
        product = np.eye(len(ranges))
        for transition in transitions[first:stop]:
            product = (transition @ product).clip(-1e100, 1e100)
        largest = max(largest, float(np.linalg.norm(product)))
    return largest
