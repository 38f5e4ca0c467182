"""Vector-Jacobian products of a rollout, by the weights and the segments' initial states."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import as_array
from kan_engine.dynamics.device_sensitivities import combine_later_stages
from kan_engine.dynamics.rollout import BatchStep, Rollout, RolloutResult, take_runge_kutta_step

MAX_FORWARD_STAGE_COST = 20_000
"""Above this `VectorField.stage_cost`, backpropagation is faster than forward sensitivities."""
MAX_DEVICE_FORWARD_STAGE_COST = 50_000_000
"""The same on a GPU, for all the segments together: backpropagation is bound by launches there."""
MAX_STORED_ELEMENTS = 100_000_000
"""Backpropagation keeps no more stage points than this."""


def pull_back_by_sensitivities(
    rollout: Rollout, weights: Tensor, rollout_result: RolloutResult, cotangents: Tensor
) -> tuple[Tensor, Tensor]:
    """Multiply `cotangents` (intervals, states) by the forward sensitivities."""
    sensitivities, weight_count = (
        rollout.compute_sensitivities(weights, rollout_result.stage_points),
        len(weights),
    )
    if not sensitivities.is_cpu:
        segment_gradients = rollout.mesh_tensors.sum_segments(
            (cotangents[..., None] * sensitivities).sum(dim=1)
        )
        return segment_gradients[:, :weight_count].sum(dim=0).to(weights), segment_gradients[
            :, weight_count:
        ].to(weights)
    interval_gradients = (as_array(cotangents)[:, None] @ sensitivities.numpy())[:, 0]
    start_gradient = np.add.reduceat(
        interval_gradients[:, weight_count:], rollout.mesh.segment_offsets[:-1]
    )
    weight_gradient = interval_gradients[:, :weight_count].sum(axis=0)
    return torch.from_numpy(weight_gradient).to(weights), torch.from_numpy(start_gradient).to(
        weights
    )


def pull_back_by_backprop(
    rollout: Rollout, weights: Tensor, rollout_result: RolloutResult, cotangents: Tensor
) -> tuple[Tensor, Tensor]:
    """Backpropagate through every Runge-Kutta stage. This is exact, and needs the stage points."""
    a, stages, states = rollout.tableau.a.tolist(), rollout.stage_count, rollout.field.output_count
    weight_gradient = torch.zeros_like(weights)
    state_gradient = cotangents.new_zeros(len(rollout.mesh.segment_offsets) - 1, states)
    for batch_step, is_last_step in rollout.backward_steps:
        if is_last_step:
            state_gradient[batch_step.segment_indices] += cotangents[batch_step.interval_indices]
        point_gradients, points = (
            {stages: state_gradient[batch_step.segment_indices]},
            rollout_result.stage_points[batch_step.step_indices],
        )
        for stage in reversed(range(stages)):
            rate_gradient = batch_step.step_sizes * combine_later_stages(a, stage, point_gradients)
            weight, point = rollout.field.differentiate(points[:, stage], weights)[1](rate_gradient)
            weight_gradient += weight
            point_gradients[stage] = point[:, :states]
        state_gradient[batch_step.segment_indices] = torch.stack(
            list(point_gradients.values())
        ).sum(dim=0)
    return weight_gradient, state_gradient


def pull_back_by_adjoint(
    rollout: Rollout, weights: Tensor, rollout_result: RolloutResult, cotangents: Tensor
) -> tuple[Tensor, Tensor]:
    """Integrate the state and its adjoint backward in time: no step is kept.

    It is exact to the solver's order. The state is reset at each sample, since
    integrating it backward magnifies errors.
    """
    tableau, states = rollout.tableau, rollout.field.output_count
    weight_gradient = torch.zeros_like(weights)
    augmented_states = cotangents.new_zeros(len(rollout.mesh.segment_offsets) - 1, 2 * states)
    for batch_step, is_last_step in rollout.backward_steps:
        if is_last_step:
            augmented_states[batch_step.segment_indices, :states] = rollout_result.end_states[
                batch_step.interval_indices
            ]
            augmented_states[batch_step.segment_indices, states:] += cotangents[
                batch_step.interval_indices
            ]

        def compute_adjoint_rates(
            augmented_state: Tensor, stage: int, batch_step: BatchStep = batch_step
        ) -> Tensor:
            point = batch_step.build_point(augmented_state[:, :states], 1 - tableau.c[stage])
            rates, pullback = rollout.field.differentiate(point, weights)
            # Each row has its own step size, which the sum over the rows must carry.
            weight, point_gradient = pullback(augmented_state[:, states:] * batch_step.step_sizes)
            weight_gradient.add_(weight, alpha=tableau.a[-1, stage])
            return torch.cat([-rates, point_gradient[:, :states] / batch_step.step_sizes], dim=1)

        augmented_states[batch_step.segment_indices] = take_runge_kutta_step(
            tableau,
            compute_adjoint_rates,
            augmented_states[batch_step.segment_indices],
            batch_step.step_sizes,
        )
    return weight_gradient, augmented_states[:, states:]


class GradientMethod(NamedTuple):
    pull_back: Callable[[Rollout, Tensor, RolloutResult, Tensor], tuple[Tensor, Tensor]]
    needs_stage_points: bool


GRADIENT_METHODS = {
    "forward": GradientMethod(pull_back_by_sensitivities, True),
    "backprop": GradientMethod(pull_back_by_backprop, True),
    "adjoint": GradientMethod(pull_back_by_adjoint, False),
}


def choose_gradient_method(name: str, rollout: Rollout) -> GradientMethod:
    """Return the named method, or for "auto" the fastest that fits in memory."""
    field = rollout.field
    if name == "auto":
        segment_count = len(rollout.mesh.segment_offsets) - 1
        limit = (
            MAX_FORWARD_STAGE_COST
            if field.weights.is_cpu
            else MAX_DEVICE_FORWARD_STAGE_COST / segment_count
        )
        is_small = field.stage_cost <= limit
        stored_element_count = (
            rollout.mesh.step_offsets[-1] * rollout.stage_count * field.input_count
        )
        name = (
            "adjoint"
            if stored_element_count > MAX_STORED_ELEMENTS
            else "forward"
            if is_small
            else "backprop"
        )
    return GRADIENT_METHODS[name]
