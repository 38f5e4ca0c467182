"""Fixed-step Runge-Kutta over many segments at once, with forward sensitivities."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.dynamics import device_sensitivities
from kan_engine.kernels import ode
from kan_engine.kernels.ode import Mesh
from kan_engine.kernels.tableau import Tableau
from kan_engine.networks.vector_field import VectorField

CHUNK_ELEMENTS = 150_000
"""The rates' derivatives are taken about this many at a time, so that they stay in cache."""
CHUNK_STEPS = 16
DEVICE_CHUNK_ELEMENTS = 50_000_000
"""The same on a GPU, where only its memory limits a chunk."""


class RolloutResult(NamedTuple):
    end_states: Tensor
    """(intervals, states): where each interval ends."""
    stage_points: Tensor
    """(steps, stages, variables): where the rates were evaluated. Empty unless they were kept."""


class BatchStep(NamedTuple):
    """One step of all the segments that have it."""

    segment_indices: Tensor
    interval_indices: Tensor
    step_indices: Tensor
    step_sizes: Tensor
    """(rows, 1)"""
    exogenous_inputs: Tensor
    """(2, rows, inputs): at the step's start and end."""

    def build_point(self, states: Tensor, fraction: float) -> Tensor:
        if not self.exogenous_inputs.shape[2]:
            return states
        return torch.cat(
            [states, torch.lerp(self.exogenous_inputs[0], self.exogenous_inputs[1], fraction)],
            dim=1,
        )


class MeshTensors(NamedTuple):
    """A mesh's index arrays on the device, so that using them needs no copy."""

    segment_offsets: Tensor
    """(segments + 1): the first interval of each."""
    preceding_intervals: Tensor
    """(segments): the interval before each one's first. It wraps around for the first segment."""
    interval_segments: Tensor
    """(intervals): the segment that holds each."""
    last_steps: Tensor
    """(intervals)"""
    step_sizes: Tensor
    """(steps)"""
    is_first_step: Tensor
    """(steps): whether each is the first of its segment."""

    def sum_segments(self, values: Tensor) -> Tensor:
        """From (intervals, ...) to (segments, ...). Unlike `index_add`, it is deterministic."""
        return torch.segment_reduce(values, "sum", offsets=self.segment_offsets, unsafe=True)


def take_runge_kutta_step(
    tableau: Tableau, compute_rates: Callable[[Tensor, int], Tensor], state: Tensor, sizes: Tensor
) -> Tensor:
    """Take one explicit step, as `kernels.ode.integrate_segments` does in compiled code."""
    stage_rates: list[Tensor] = []
    for stage, row in enumerate(tableau.a.tolist()):
        point = state
        for fraction, earlier_rates in zip(row, stage_rates, strict=False):
            point = point.addcmul(sizes, earlier_rates, value=fraction) if fraction else point
        if stage < len(row):
            stage_rates.append(compute_rates(point, stage))
    return point


@dataclass(frozen=True)
class Rollout:
    """A field, a method and a mesh. Its methods take the weights and the segments' starts."""

    field: VectorField
    tableau: Tableau
    mesh: Mesh

    @property
    def stage_count(self) -> int:
        return len(self.tableau.a) - 1

    @cached_property
    def mesh_tensors(self) -> MeshTensors:
        mesh, (_, sizes, is_first_step) = self.mesh, self._describe_steps()
        arrays = (
            mesh.segment_offsets,
            (mesh.segment_offsets[:-1] - 1) % len(mesh.durations),
            np.repeat(np.arange(len(mesh.segment_offsets) - 1), np.diff(mesh.segment_offsets)),
            mesh.step_offsets[1:] - 1,
            sizes,
            is_first_step,
        )
        return MeshTensors(*(torch.tensor(a, device=self.field.weights.device) for a in arrays))

    def integrate(
        self, weights: Tensor, initial_states: Tensor, keep_stage_points: bool = False
    ) -> RolloutResult:
        mesh, compiled = self.mesh, self.field.compile_field(weights)
        states, input_count = (
            self.field.output_count,
            self.field.input_count - self.field.output_count,
        )
        if (
            initial_states.shape != (len(mesh.segment_offsets) - 1, states)
            or mesh.exogenous_inputs.shape[2] != input_count
        ):
            raise ValueError(
                f"initial_states must have shape {(len(mesh.segment_offsets) - 1, states)} and the "
                f"mesh {input_count} exogenous inputs, got {tuple(initial_states.shape)} and "
                f"{mesh.exogenous_inputs.shape[2]}."
            )
        shapes = (
            (len(mesh.durations), states),
            (mesh.step_offsets[-1] * keep_stage_points, self.stage_count, states + input_count),
        )
        if compiled is None:
            return self._integrate_in_torch(
                weights, initial_states, RolloutResult(*map(initial_states.new_empty, shapes))
            )
        rows, (end_states, points) = min(len(initial_states), ode.BLOCK_ROWS), map(np.empty, shapes)
        workspace = ode.make_workspace(compiled, states, input_count, self.stage_count, rows)
        buffers = workspace, np.empty((3, rows), np.int64), np.empty(rows)
        ode.integrate_segments(
            compiled, self.tableau, mesh, *buffers, as_array(initial_states), end_states, points
        )
        return RolloutResult(
            torch.from_numpy(end_states).to(initial_states),
            torch.from_numpy(points).to(initial_states),
        )

    def compute_sensitivities(
        self, weights: Tensor, points: Tensor, include_weights: bool = True
    ) -> Tensor:
        """(intervals, states, weights + states): end states by weights and initial state.

        The result is float64, on the device of `weights`.
        """
        stages, states, count = (
            self.stage_count,
            self.field.output_count,
            len(weights) * include_weights,
        )
        if not weights.is_cpu:
            return self._compute_device_sensitivities(weights, points, count)
        intervals, sizes, is_first_step = self._describe_steps()
        out = np.empty((len(self.mesh.durations), states, count + states))
        previous = np.empty(out.shape[1:])
        elements_per_step = (len(weights) + states) * states * stages
        size = max(
            CHUNK_ELEMENTS // elements_per_step,
            min(CHUNK_STEPS, 100 * CHUNK_ELEMENTS // elements_per_step),
            1,
        )
        for first in range(0, len(sizes), size):
            chunk = slice(first, first + size)
            steps = len(sizes[chunk])
            linearization = self.field.linearize(
                points[chunk].transpose(0, 1).flatten(0, 1), weights
            )
            parts = (
                as_array(part).reshape(len(part), states, stages, steps)
                for part in linearization[1:]
            )
            weight_jacobian, input_jacobian = parts
            jacobian_sparsity = input_jacobian.any(axis=(2, 3))
            stage_jacobians = np.zeros((stages + 1, states, states, steps))
            step_jacobians = np.zeros((count + states, states, steps))
            ode.differentiate_steps(
                self.tableau.a,
                sizes[chunk],
                weight_jacobian[:count],
                input_jacobian,
                jacobian_sparsity,
                stage_jacobians,
                step_jacobians,
            )
            ode.propagate_sensitivities(
                step_jacobians, is_first_step[chunk], intervals[chunk], previous, out
            )
        return torch.from_numpy(out)

    def take_segments(self, segments: Array) -> tuple["Rollout", Array]:
        """Return a rollout of only `segments`, and the indices of their intervals."""
        mesh = self.mesh
        lengths = np.diff(mesh.segment_offsets)[segments]
        segment_offsets = compute_offsets(lengths)
        intervals = np.arange(segment_offsets[-1]) + np.repeat(
            mesh.segment_offsets[segments] - segment_offsets[:-1], lengths
        )
        steps = compute_offsets(np.diff(mesh.step_offsets)[intervals])
        step_index = Mesh(
            segment_offsets, steps, mesh.durations[intervals], mesh.exogenous_inputs[intervals]
        )
        return Rollout(self.field, self.tableau, step_index), intervals

    @cached_property
    def forward_steps(self) -> list[tuple[BatchStep, bool]]:
        """Every step in order, and whether it is the first of its interval."""
        return list(self._generate_steps(backward=False))

    @cached_property
    def backward_steps(self) -> list[tuple[BatchStep, bool]]:
        """Every step in reverse, and whether it is the last of its interval."""
        return list(self._generate_steps(backward=True))

    def _generate_steps(self, backward: bool) -> Iterator[tuple[BatchStep, bool]]:
        prototype = self.field.weights
        mesh, order = self.mesh, slice(None, None, -1 if backward else 1)
        lengths, all_counts = np.diff(mesh.segment_offsets), np.diff(mesh.step_offsets)
        for position in range(lengths.max())[order]:
            segments = np.flatnonzero(lengths > position)
            intervals = mesh.segment_offsets[segments] + position
            for step_index in range(all_counts[intervals].max()):
                is_active = all_counts[intervals] > step_index
                active_intervals, counts = intervals[is_active], all_counts[intervals[is_active]]
                completed_steps = (
                    counts - 1 - step_index
                    if backward
                    else np.full(len(active_intervals), step_index)
                )
                fractions = (np.stack([completed_steps, completed_steps + 1]) / counts)[:, :, None]
                exogenous_inputs = mesh.exogenous_inputs[active_intervals, 0] + fractions * (
                    mesh.exogenous_inputs[active_intervals, 1]
                    - mesh.exogenous_inputs[active_intervals, 0]
                )
                arrays = (mesh.durations[active_intervals] / counts)[:, None], exogenous_inputs
                tensors = (torch.from_numpy(array).to(prototype) for array in arrays)
                indices = torch.from_numpy(
                    np.stack(
                        [
                            segments[is_active],
                            active_intervals,
                            mesh.step_offsets[active_intervals] + completed_steps,
                        ]
                    )
                )
                yield BatchStep(*indices.to(prototype.device), *tensors), step_index == 0

    def _describe_steps(self) -> tuple[Array, Array, Array]:
        """Each step's interval, its size, and whether it is the first of its segment."""
        mesh, counts = self.mesh, np.diff(self.mesh.step_offsets)
        intervals = np.repeat(np.arange(len(counts)), counts)
        is_first_step = np.zeros(len(intervals), bool)
        is_first_step[mesh.step_offsets[mesh.segment_offsets[:-1]]] = True
        return intervals, (mesh.durations / counts)[intervals], is_first_step

    def _compute_device_sensitivities(self, weights: Tensor, points: Tensor, count: int) -> Tensor:
        mesh, tensors, states = self.mesh, self.mesh_tensors, self.field.output_count
        length = int(np.diff(mesh.step_offsets[mesh.segment_offsets]).max())
        size = max(
            DEVICE_CHUNK_ELEMENTS // ((len(weights) + states) * states * self.stage_count), 1
        )
        parts, previous = [], None
        for first in range(0, len(points), size):
            chunk = slice(first, first + size)
            linearization = self.field.linearize(points[chunk].flatten(0, 1), weights)
            rate_jacobians = (
                part.double().unflatten(2, points[chunk].shape[:2]).permute(2, 3, 1, 0)
                for part in (
                    linearization.weight_jacobian[:count],
                    linearization.input_jacobian[:states],
                )
            )
            step_jacobians = device_sensitivities.differentiate_steps(
                self.tableau, tensors.step_sizes[chunk], *rate_jacobians
            )
            sensitivities = device_sensitivities.propagate_sensitivities(
                *step_jacobians, tensors.is_first_step[chunk], previous, length
            )
            ending_intervals = slice(
                *np.searchsorted(mesh.step_offsets[1:], [first, first + size], "right")
            )
            parts.append(sensitivities[tensors.last_steps[ending_intervals] - first])
            previous = sensitivities[-1]
        return torch.cat(parts)

    def _integrate_in_torch(
        self, weights: Tensor, initial_states: Tensor, out: RolloutResult
    ) -> RolloutResult:
        states, points = initial_states.clone(), [initial_states] * self.stage_count
        for batch_step, _ in self.forward_steps:

            def compute_rates(
                state: Tensor, stage: int, batch_step: BatchStep = batch_step
            ) -> Tensor:
                points[stage] = batch_step.build_point(state, self.tableau.c[stage])
                return self.field.evaluate(points[stage], weights)

            ends = take_runge_kutta_step(
                self.tableau,
                compute_rates,
                states[batch_step.segment_indices],
                batch_step.step_sizes,
            )
            states[batch_step.segment_indices] = out.end_states[batch_step.interval_indices] = ends
            if len(out.stage_points):
                out.stage_points[batch_step.step_indices] = torch.stack(points, dim=1)
        return out


def compute_offsets(counts: Array) -> Array:
    """Return the cumulative sum of `counts`, with a leading zero."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(counts)])
