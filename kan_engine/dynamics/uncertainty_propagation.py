"""Carry a posterior along a path by linearization (the delta method).

Samples of a network's weights would leave the region in which its Laplace approximation holds,
whereas the linearized path is the model for which that approximation is exact. States are scaled.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch

from kan_engine.arrays import Array, as_array
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.equations.radau import ErrorControl
from kan_engine.dynamics.equations.system import EquationSystem, SampleMesh
from kan_engine.dynamics.meshing import count_steps, make_mesh
from kan_engine.dynamics.rollout import Rollout
from kan_engine.kernels.tableau import DORMAND_PRINCE
from kan_engine.networks.vector_field import VectorField

TOLERANCE = 1e-5
"""Of the integration of sensitivities."""


class IntervalMaps(NamedTuple):
    """error at an interval's end = `transitions` @ error at its start + `responses` @ z."""

    transitions: Array
    """(intervals, states, states), with the events at the interval's start."""
    responses: Array
    """(intervals, states, rank), for the posterior's standard normal variables z."""


class StateError(NamedTuple):
    """The error of a state is `responses @ z`, plus an independent part."""

    responses: Array
    covariance: Array

    def mask_states(self, is_uncertain: Array) -> Self:
        return type(self)(
            self.responses * is_uncertain[:, None],
            self.covariance * is_uncertain * is_uncertain[:, None],
        )


def linearize_field(
    field: VectorField, scaling: OdeScaling, data: Trajectories, path: Array, factor: Array
) -> IntervalMaps:
    """Linearize by explicit steps.

    Args:
        data: With `path`, one trajectory in the user's units.
        factor: A root of the covariance of `field.weights`.
    """
    field = field.with_weights(field.weights).double()
    after = data.apply_events(path, slice(None))
    gains = data.get_jumps(slice(None))[0] * scaling.compute_state_scales(path)
    gains /= scaling.compute_state_scales(after)
    scaled = replace(data, boluses=None, resets=None).apply_scaling(scaling)
    starts, weights = scaling.transform_values(after), field.weights.detach()
    steps = count_steps(field, DORMAND_PRINCE, scaled, starts, TOLERANCE)
    rollout = Rollout(field, DORMAND_PRINCE, make_mesh(scaled, 1, steps))
    points = rollout.integrate(weights, torch.from_numpy(starts[:-1]), True).stage_points
    by_weights, by_states = np.split(
        as_array(rollout.compute_sensitivities(weights, points)), [len(weights)], axis=2
    )
    return IntervalMaps(by_states * gains[:-1, None], by_weights @ factor)


def linearize_system(
    system: EquationSystem,
    control: ErrorControl,
    data: Trajectories,
    path: Array,
    state_scales: Array,
    factor: Array,
) -> IntervalMaps:
    """Linearize by implicit steps.

    Args:
        data: With `path`, one trajectory in the user's units.
        state_scales: (samples, states): d state / d scaled state.
        factor: A root of the covariance of the system's constants.
    """
    mesh = SampleMesh.from_trajectories(data)._replace(offsets=2 * np.arange(len(data)))
    integration = system.integrate(
        system.initial_constants, path[:-1], mesh, control, with_sensitivities=True
    )
    # A failed interval has a NaN path, which voids the rest.
    row_scales = state_scales[1:] + 0 * integration.path[1::2]
    sensitivities = integration.sensitivities[1::2] / row_scales[..., None]
    by_constants, by_states = np.split(sensitivities, [len(factor)], axis=2)
    return IntervalMaps(by_states * state_scales[:-1, None], by_constants @ factor)


def filter_history(maps: IntervalMaps, start: StateError, stds: Array) -> StateError:
    """Return the error of the last state as a Kalman filter estimates it.

    The filter takes the parameters as exact, as the estimate of the state did, and tracks the
    error that this causes (Schmidt's consider analysis).

    Args:
        stds: (samples, states): the noise of each measurement, and NaN where there is none.
    """
    responses, covariance = start
    identity = np.eye(len(covariance))
    for sample, sample_stds in enumerate(stds):
        if sample:
            transition = maps.transitions[sample - 1]
            responses = transition @ responses + maps.responses[sample - 1]
            covariance = transition @ covariance @ transition.T
        if len(indices := np.flatnonzero(np.isfinite(sample_stds))):
            noise = np.diag(sample_stds[indices] ** 2 + 1e-14 * covariance.diagonal()[indices])
            gain = np.linalg.solve(covariance[indices][:, indices] + noise, covariance[indices]).T
            update = identity - gain @ identity[indices]
            responses = update @ responses
            covariance = update @ covariance @ update.T + gain @ noise @ gain.T
    return StateError(responses, covariance)


def propagate_stds(maps: IntervalMaps, start: StateError) -> Array:
    """Return the standard deviations (samples, states) along the path."""
    if not np.isfinite(start.covariance).all():
        return np.full((len(maps.transitions) + 1, len(start.covariance)), np.nan)
    variances, vectors = np.linalg.eigh(start.covariance)
    root = np.hstack([start.responses, vectors * np.sqrt(variances.clip(min=0))])
    roots = np.zeros((len(maps.transitions) + 1, *root.shape))
    roots[0], roots[1:, :, : start.responses.shape[1]] = root, maps.responses
    for transition, previous, current in zip(maps.transitions, roots, roots[1:], strict=False):
        current += transition @ previous
    return np.linalg.norm(roots, axis=2)
