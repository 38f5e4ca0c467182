"""Multiple shooting: the error of paths integrated over segments of the trajectories."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.backends.replay import GraphedFunction
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.device_schur_complement import DeviceSchurQuadratic, StartJacobian
from kan_engine.dynamics.gradients import choose_gradient_method
from kan_engine.dynamics.rollout import Rollout, RolloutResult
from kan_engine.dynamics.schur_complement import SchurQuadratic
from kan_engine.optim.objective import Objective
from kan_engine.optim.quadratic import LeastSquares, Quadratic

KNOWN_STATE_WEIGHT = 1e3
"""The weight of a known initial value, relative to a measurement."""
MAX_CAPTURED_COST = 50_000_000
"""Up to this many segments x weights, a GPU's time for a stage hardly depends on the segments."""


class SampleTerms(NamedTuple):
    """The samples' part of the objective. The arrays are (samples, states)."""

    path: Array
    """The current estimate of the states."""
    residual_weights: Array
    """Multiplies the residuals."""
    anchor_weight: float = 1e-3
    """The weight that holds a start near its guess where it was not measured."""
    robust_weights: Array | float = 1.0
    """Multiplies the residuals of the measurements, but not the defects between segments."""


class ShootingObjective(Objective):
    """Its unknowns are the field's weights, then each segment's start less its guess.

    A residual is the weighted error of a measurement, or `continuity_weight` times the defect
    between a segment's end and the next one's start. With `continuity_weight` None, the starts are
    fixed at their estimates. With `freeze_weights`, only the starts are unknowns. A start is the
    state before its sample's events.
    """

    def __init__(
        self,
        rollout: Rollout,
        data: Trajectories,
        terms: SampleTerms,
        continuity_weight: float | None,
        *,
        freeze_weights: bool = False,
        gradient_method: str = "auto",
    ) -> None:
        self.rollout, self.data = rollout, data
        self.has_free_starts = continuity_weight is not None
        self.weight_count = 0 if freeze_weights else len(rollout.field.weights)
        self.validation_function: Callable[[Tensor, Array], float] | None = None
        """Gives the held-out loss from the weights and the path."""
        self._gradient_method = choose_gradient_method(gradient_method, rollout)
        segments, self._end_samples = rollout.mesh.segment_offsets, data.interval_starts + 1
        self._start_samples = data.interval_starts[segments[:-1]]
        self.row_count = len(self._start_samples)
        is_joined = self.has_free_starts & (
            self._end_samples[segments[1:-1] - 1] == self._start_samples[1:]
        )
        joined_segments = np.flatnonzero(is_joined) + 1
        joint_intervals, field = segments[joined_segments] - 1, rollout.field
        self.capturable = (
            field.capturable and self.row_count * len(field.weights) <= MAX_CAPTURED_COST
        )
        wrap = GraphedFunction if field.capturable else lambda function: function
        self._graphed_rollouts = {
            keep: wrap(partial(rollout.integrate, keep_stage_points=keep)) for keep in (False, True)
        }

        residual_weights = terms.residual_weights / np.sqrt(data.observed.sum())
        measured, values = (
            np.where(
                data.observed,
                residual_weights * data.measurement_weights * terms.robust_weights,
                0.0,
            ),
            np.nan_to_num(data.values),
        )
        end_weights = measured[self._end_samples]
        end_weights[joint_intervals] = (continuity_weight or 0.0) * residual_weights[
            self._start_samples[joined_segments]
        ]
        start = np.where(data.observed, measured, terms.anchor_weight * residual_weights)
        known = data.get_known_states(slice(None))
        is_known = np.isfinite(known)
        start = np.where(is_known, KNOWN_STATE_WEIGHT * residual_weights, start)
        start = start[self._start_samples] * self.has_free_starts
        guesses = np.where(is_known, known, terms.path)
        start_values = np.where(data.observed & ~is_known, values, guesses)[self._start_samples]
        # `DeviceSchurQuadratic` works on whole blocks, so it keeps zero-weight residuals.
        in_blocks = self.has_free_starts and not field.weights.is_cpu
        retained = np.arange(end_weights.size) if in_blocks else np.flatnonzero(end_weights)
        self._residual_indices, self._joined_segments, self._joint_intervals = (
            torch.from_numpy(indices).to(field.weights.device)
            for indices in (retained, joined_segments, joint_intervals)
        )
        self._end_weights, self._start_weights = (
            self._to_tensor(end_weights),
            self._to_tensor(start),
        )
        self._end_values = self._to_tensor(values[self._end_samples])
        self._start_values = self._to_tensor(start_values)
        self._start_guesses = self._to_tensor(guesses[self._start_samples])
        self._jumps = None
        if data.has_events.any():
            self._jumps = tuple(map(self._to_tensor, data.get_jumps(self._start_samples)))
        # At this scale the loss has similar curvature in starts and weights, so one damping fits.
        self._start_scale = self.row_count**0.5

    @property
    def initial_unknowns(self) -> Tensor:
        initial_states = self._start_guesses.new_zeros(
            self._start_guesses.numel() * self.has_free_starts
        )
        return torch.cat([self.rollout.field.weights.detach()[: self.weight_count], initial_states])

    def split_unknowns(self, unknowns: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and the starts."""
        weights = (
            unknowns[: self.weight_count]
            if self.weight_count
            else self.rollout.field.weights.detach()
        )
        if not self.has_free_starts:
            return weights, self._start_guesses
        displacements = unknowns[self.weight_count :].view_as(self._start_guesses)
        return weights, self._start_guesses.add(displacements, alpha=self._start_scale)

    def apply_events(self, starts: Tensor) -> Tensor:
        """Return the states from which the segments are integrated."""
        return self._jumps[1].addcmul(self._jumps[0], starts) if self._jumps else starts

    def compute_path(self, unknowns: Tensor) -> Array:
        """The states at every sample."""
        weights, initial_states = self.split_unknowns(unknowns)
        path = np.empty(self.data.values.shape)
        path[self._end_samples] = as_array(
            self._integrate_segments(weights, initial_states).end_states
        )
        path[self._start_samples] = as_array(initial_states)
        return path

    def compute_residuals(self, unknowns: Tensor) -> Tensor:
        weights, initial_states = self.split_unknowns(unknowns)
        return self._assemble_residuals(
            self._integrate_segments(weights, initial_states), initial_states
        )

    def compute_loss(self, weights: Tensor) -> float:
        return float(self.compute_residuals(weights).square().sum())

    def compute_validation_loss(self, weights: Tensor) -> float | None:
        return self.validation_function and self.validation_function(
            self.split_unknowns(weights)[0], self.compute_path(weights)
        )

    def compute_gradient(
        self, weights: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        (weights, initial_states), rollout = self.split_unknowns(weights), self.rollout
        segments: Array | slice = slice(None)
        intervals, batch_scale = segments, 1.0
        end_factors, start_factors = self._end_weights.square(), self._start_weights.square()
        if batch is not None and self.capturable:
            # A graph has a fixed mesh, so it rolls every segment and masks those outside the batch.
            mask = initial_states.new_zeros(self.row_count, 1).index_fill_(
                0, batch, self.row_count / len(batch)
            )
            end_factors *= mask[rollout.mesh_tensors.interval_segments]
            start_factors *= mask
        elif batch is not None:
            segments = batch.cpu().numpy()
            (rollout, intervals), batch_scale = (
                rollout.take_segments(segments),
                self.row_count / len(batch),
            )
        rollout_result = rollout.integrate(
            weights,
            self.apply_events(initial_states)[segments],
            self._gradient_method.needs_stage_points,
        )
        residuals = torch.zeros_like(self._end_weights)
        residuals[intervals] = (
            rollout_result.end_states - self._get_end_targets(initial_states)[intervals]
        )
        cotangents = batch_scale * end_factors * residuals
        weight_derivatives, own_start_derivatives = self._gradient_method.pull_back(
            rollout, weights, rollout_result, cotangents[intervals]
        )
        loss = (cotangents * residuals).sum()
        if not self.has_free_starts:
            return loss, 2 * weight_derivatives
        start_residuals, start_derivatives = (
            (initial_states - self._start_values)[segments],
            torch.zeros_like(initial_states),
        )
        if self._jumps:
            own_start_derivatives = own_start_derivatives * self._jumps[0][segments]
        start_cotangents = batch_scale * start_factors[segments] * start_residuals
        start_derivatives[segments] = own_start_derivatives + start_cotangents
        start_derivatives[self._joined_segments] -= cotangents[self._joint_intervals]
        gradient = torch.cat(
            [
                weight_derivatives[: self.weight_count],
                self._start_scale * start_derivatives.flatten(),
            ]
        )
        return loss + (start_cotangents * start_residuals).sum(), 2 * gradient

    def linearize(self, weights: Tensor) -> Quadratic:
        unknowns, (weights, initial_states) = weights, self.split_unknowns(weights)
        rollout_result = self._integrate_segments(weights, initial_states, keep_stage_points=True)
        sensitivities = self.rollout.compute_sensitivities(
            weights, rollout_result.stage_points, include_weights=self.weight_count > 0
        )
        if self._jumps:
            gains = self._jumps[0][self.rollout.mesh_tensors.interval_segments]
            sensitivities[..., self.weight_count :] *= gains[:, None]
        sensitivities = sensitivities.flatten(0, 1).index_select(0, self._residual_indices)
        sensitivities *= self._end_weights.flatten()[self._residual_indices, None]
        residuals, weight_derivatives = (
            self._assemble_residuals(rollout_result, initial_states),
            sensitivities[:, : self.weight_count],
        )

        def compute_stepped_residuals(step: Tensor) -> Tensor:
            return self.compute_residuals(unknowns + step)

        if self.has_free_starts and sensitivities.is_cpu:
            start_derivatives = self._build_sparse_start_jacobian(
                sensitivities[:, self.weight_count :].numpy()
            )
            return SchurQuadratic(
                weight_derivatives.numpy(),
                start_derivatives,
                residuals,
                initial_states.shape[1],
                compute_stepped_residuals,
            )
        if self.has_free_starts:
            blocks = sensitivities.unflatten(0, self._end_weights.shape)
            start_jacobian = self._build_start_jacobian(blocks[..., self.weight_count :])
            return DeviceSchurQuadratic(
                blocks[..., : self.weight_count],
                start_jacobian,
                residuals,
                compute_stepped_residuals,
            )
        root = len(residuals) ** 0.5  # It takes the mean of the squares.
        jacobian = (weight_derivatives * root).to(weights).T
        return LeastSquares(
            jacobian, residuals * root, lambda step: compute_stepped_residuals(step) * root
        )

    def _integrate_segments(
        self, weights: Tensor, initial_states: Tensor, keep_stage_points: bool = False
    ) -> RolloutResult:
        rollout = self._graphed_rollouts[keep_stage_points]
        return RolloutResult(*rollout(weights, self.apply_events(initial_states)))

    def _get_end_targets(self, initial_states: Tensor) -> Tensor:
        if not len(self._joint_intervals):
            return self._end_values
        targets = self._end_values.clone()
        targets[self._joint_intervals] = initial_states[self._joined_segments]
        return targets

    def _assemble_residuals(self, rollout_result: RolloutResult, initial_states: Tensor) -> Tensor:
        end_states = (
            (rollout_result.end_states - self._get_end_targets(initial_states)) * self._end_weights
        ).flatten()[self._residual_indices]
        if not self.has_free_starts:
            return end_states
        return torch.cat(
            [end_states, ((initial_states - self._start_values) * self._start_weights).flatten()]
        )

    def _build_sparse_start_jacobian(self, own_start_derivatives: Array) -> sparse.csr_array:
        """Differentiate the end states, the defects and the starts' own residuals by the starts."""
        rows, joined_segments, joint_intervals = (
            self._residual_indices.numpy(),
            self._joined_segments.numpy(),
            self._joint_intervals.numpy(),
        )
        states, retained = own_start_derivatives.shape[1], len(rows)
        state_indices, segments = np.arange(states), self.rollout.mesh.segment_offsets
        own_segments = np.searchsorted(segments, rows // states, "right") - 1
        gaps = (joint_intervals[:, None] * states + state_indices).ravel()
        unknowns = np.arange(self.row_count * states)
        entries = (
            (
                own_start_derivatives,
                np.repeat(np.arange(retained), states),
                own_segments[:, None] * states + state_indices,
            ),
            (
                -as_array(self._end_weights).ravel()[gaps],
                np.searchsorted(rows, gaps),
                joined_segments[:, None] * states + state_indices,
            ),
            (as_array(self._start_weights), retained + unknowns, unknowns),
        )
        values, *coordinates = (
            np.concatenate(part, axis=None) for part in zip(*entries, strict=True)
        )
        shape = retained + len(unknowns), len(unknowns)
        return sparse.csr_array((values * self._start_scale, coordinates), shape=shape)

    def _build_start_jacobian(self, own_start_derivatives: Tensor) -> StartJacobian:
        """Return `_build_sparse_start_jacobian`'s matrix as dense blocks."""
        gaps = torch.zeros_like(self._start_weights)
        gaps[self._joined_segments] = -self._end_weights[self._joint_intervals]
        parts = (
            self._start_scale * part.double()
            for part in (own_start_derivatives, gaps, self._start_weights)
        )
        return StartJacobian(self.rollout.mesh_tensors, *parts)

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.rollout.field.weights)
