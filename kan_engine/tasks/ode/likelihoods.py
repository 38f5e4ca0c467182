"""Each state's likelihood, as a model's card reports it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.trajectories import Observations
from kan_engine.data.trajectory_reader import ParsedTrajectories
from kan_engine.dynamics.trainer import FitState
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.noise import LikelihoodSummary
from kan_engine.stats.likelihood import (
    DEFAULT_ROBUST_LOSS,
    Likelihood,
    Measurements,
    select_likelihood,
)
from kan_engine.stats.noise import NoiseModel
from kan_engine.tasks.ode.problem import OdeProblem

MAX_SPIKE_WEIGHT = 0.7
"""Of the replicates at a spike, those with a larger robust weight are not listed."""


class StateLikelihoods(NamedTuple):
    summaries: dict[str, LikelihoodSummary]
    outlier_mask: Array
    """(samples, states) over all parsed samples: those that have a down-weighted measurement."""


def summarize_likelihoods(
    parsed: ParsedTrajectories,
    task: OdeTask,
    observations: Observations,
    likelihoods: Mapping[int, Likelihood],
) -> StateLikelihoods:
    """`likelihoods` has, by state index, the likelihood of that state's `observations`."""
    summaries, outlier_mask = {}, np.zeros(parsed.data.values.shape, bool)
    for state, likelihood in likelihoods.items():
        mask = observations.state_indices == state
        # Row weights rescale the values that a likelihood holds.
        measurements = replace(likelihood.measurements, observed=observations.values[mask])
        summary = likelihood._replace(measurements=measurements).build_summary
        summaries[task.states[state]] = summary(observations.row_indices[mask])
        outlier_mask[observations.sample_ids[mask][likelihood.outlier_mask], state] = True
    return StateLikelihoods(summaries, outlier_mask)


def summarize_shooting_fit(problem: OdeProblem, fit: FitState) -> StateLikelihoods:
    """Report the spikes that were interpolated, and the outliers of a requested robust loss."""
    task, requested_loss, data = problem.task, problem.job.spec.training.loss, problem.parsed.data
    # The fit may have seen only a subset, and a spike's prediction is its interpolated value.
    path = np.where(problem.spike_mask, problem.data.values, np.nan)
    path[fit.data.sample_ids] = np.where(fit.data.observed, fit.path, path[fit.data.sample_ids])
    path = problem.scaling.invert_values(path)
    observations = problem.parsed.observations.select_trajectories(replace(data, values=path))
    is_robust, likelihoods = requested_loss not in ("auto", "squared"), {}
    for state in np.flatnonzero(
        problem.spike_mask.any(axis=0) | is_robust & fit.data.observed.any(axis=0)
    ).tolist():
        mask = observations.state_indices == state
        samples, loss = (
            observations.sample_ids[mask],
            requested_loss if is_robust else DEFAULT_ROBUST_LOSS,
        )
        measurements = Measurements(observations.values[mask], task.noise, loss)
        likelihood = select_likelihood(measurements, path[samples, state])
        is_spike = problem.spike_mask[samples, state] & (
            likelihood.robust_weights < MAX_SPIKE_WEIGHT
        )
        likelihoods[state] = likelihood._replace(
            outlier_mask=is_spike | likelihood.outlier_mask & is_robust
        )
    robust = summarize_likelihoods(problem.parsed, task, observations, likelihoods)
    summaries = {}
    for name, parameters in zip(task.states, np.array(fit.noise).T, strict=False):
        kind = "sigma" if name in task.sigma else NoiseModel(*parameters).kind
        summary = robust.summaries.get(name, LikelihoodSummary(noise=kind, loss="squared"))
        summaries[name] = summary.model_copy(update={"noise": kind})
    return StateLikelihoods(summaries, robust.outlier_mask | problem.spike_mask)
