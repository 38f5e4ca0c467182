"""Initialization of a fit, and pretraining by gradient matching."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from kan_engine.arrays import Array, as_array
from kan_engine.dynamics.prior import FieldPrior, SmoothnessFactors
from kan_engine.dynamics.smoothing import (
    SmoothedPath,
    build_decay_path,
    estimate_noise,
    sample_derivatives,
    smooth_trajectories,
)
from kan_engine.dynamics.state_estimation import estimate_states
from kan_engine.dynamics.trainer import FitState, ShootingStage
from kan_engine.networks.network import Network
from kan_engine.spec.base import InputError
from kan_engine.spec.network import NetworkSpec
from kan_engine.stats.noise import NoiseModel
from kan_engine.tasks.ode.known_terms import initialize_known_rates
from kan_engine.tasks.ode.problem import OdeProblem

DERIVATIVE_VARIANCES = (1e-2, 1.0, 100.0)
"""Tried in turn, each with more weight on the prior. Exact samples start from the next."""
NOISE_FREE_DERIVATIVE_VARIANCE = 1e-5
MAX_INITIAL_LOSS = 1.0
"""An MSE over the shortest segments from which shooting would not recover."""


class NetworkConfig(NamedTuple):
    network: NetworkSpec | None
    """None fits only the known terms."""
    smoothness: SmoothnessFactors = (1.0, 1.0)
    seed: int = 0


def estimate_initial_path(problem: OdeProblem, noise: NoiseModel) -> SmoothedPath:
    """Smooth the samples. A hidden state follows its known rate, a law or a derivative."""
    smoothed, task, measured_count = (
        smooth_trajectories(problem.train, noise),
        problem.task,
        len(problem.task.states),
    )
    for state, name in enumerate(task.hidden_names, start=measured_count):
        if name not in task.known and any(event.state == name for event in task.events):
            decay = build_decay_path(problem.train, state, problem.train.zero_levels[state])
            smoothed.states[:, [state]], smoothed.derivatives[:, [state]] = decay
        elif name not in task.known:
            rate = smoothed.derivatives[:, [state - measured_count]]
            values = rate / max(np.abs(rate).max(), 1e-12)
            column = replace(
                problem.train, values=values, zero_levels=np.zeros(1), known_states=None
            )
            smoothed_column = smooth_trajectories(column, estimate_noise(column))
            smoothed.states[:, [state]], smoothed.derivatives[:, [state]] = smoothed_column
    if known_indices := [
        task.all_states.index(name) for name in task.hidden_names if name in task.known
    ]:
        field = problem.build_field(
            None, task.build_known_rates(), problem.build_points(problem.train, smoothed.states)
        )
        path = estimate_states(field, problem.train, noise, np.zeros(field.output_count))
        rates = as_array(field.evaluate(problem.build_points(problem.train, path)))
        smoothed.states[:, known_indices], smoothed.derivatives[:, known_indices] = (
            path[:, known_indices],
            np.nan_to_num(rates[:, known_indices]),
        )
    for state, row in task.find_conserved_hidden_states().items():
        if task.all_states[state] not in task.known and not task.events:
            _apply_conservation_law(problem, smoothed, state, np.array(row))
    return smoothed


def _apply_conservation_law(
    problem: OdeProblem, smoothed: SmoothedPath, state: int, law: Array
) -> None:
    """Give `state` the changes that balance those of the other states, from its initial value."""
    data, scales = problem.train, problem.scaling.rate_scale
    factors, firsts = -law * scales / scales[state], data.offsets[:-1]
    factors[state] = 0.0
    balance = smoothed.states @ factors
    offsets = np.nan_to_num(data.get_known_states(firsts)[:, state]) - balance[firsts]
    smoothed.states[:, state] = balance + data.repeat_per_sample(offsets)
    smoothed.derivatives[:, state] = smoothed.derivatives @ factors


def initialize_fit(
    problem: OdeProblem, config: NetworkConfig, path: Array, noise: NoiseModel
) -> FitState:
    """An untrained network, beside the task's known terms, on a path of the training samples."""
    network, train, non_test = None, problem.train, problem.non_test
    if config.network:
        # Its grids cover the validation samples too, for the polish.
        grid_states = np.nan_to_num(non_test.values)
        grid_states[np.isin(non_test.sample_ids, train.sample_ids)] = np.where(
            train.observed, train.values, path
        )
        x = problem.field_layout.gather_inputs(problem.build_points(non_test, grid_states))
        network = Network.build(config.network, x, problem.task.get_network_shape()[1], config.seed)
    field = problem.build_field(
        network, initialize_known_rates(problem), problem.build_points(train, path)
    )
    fit = FitState.from_noise_model(noise, field, train, path)
    _check_known_rates(problem, fit)
    if (
        fit.is_noise_free
        and config.network == problem.job.spec.network
        and non_test.observed.sum() < field.network_weight_count
    ):
        return fit  # It will pass through every sample, and LM's dual equations need a plain ridge.
    return replace(fit, prior=FieldPrior.from_field(field, config.smoothness))


def pretrain_by_gradient_matching(
    problem: OdeProblem, config: NetworkConfig, noise: NoiseModel
) -> FitState:
    """Fit the smoothed derivatives, with a stronger prior while short rollouts diverge."""
    trainer, smoothed = problem.trainer, estimate_initial_path(problem, noise)
    fit = initialize_fit(problem, config, smoothed.states, noise)
    points, derivatives = (
        torch.from_numpy(a).to(problem.prototype) for a in sample_derivatives(fit.data, smoothed)
    )
    with trainer.progress.limit_fraction(0.25):
        for variance in (
            NOISE_FREE_DERIVATIVE_VARIANCE,
        ) * fit.is_noise_free + DERIVATIVE_VARIANCES:
            matched = trainer.fit_by_gradient_matching(fit, points, derivatives, variance)
            shooting_stage = ShootingStage(1 if fit.is_noise_free else 2, 1.0, max_steps=0)
            objective = trainer.build_objective(replace(matched, variance=1.0), shooting_stage)
            if (
                objective.compute_loss(objective.initial_unknowns) < MAX_INITIAL_LOSS
                or trainer.progress.stop_reason
            ):
                break
    return matched


def _check_known_rates(problem: OdeProblem, fit: FitState) -> None:
    known = fit.field.known_rates
    undefined = (~known.evaluate(fit.points).isfinite()).nonzero().tolist() if known else []
    if undefined:
        sample, state = undefined[0]
        raise InputError(
            "undefined_rate",
            f"The known rate of {problem.task.all_states[state]!r} is not a finite number near row "
            f"{problem.parsed.row_indices[fit.data.sample_ids[sample]] + 1}. Change its "
            '"guesses", or keep its functions within their domains, as sqrt(abs(x)) does.',
        )
