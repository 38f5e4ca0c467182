"""A candidate solution on one window: a network with its scaling, and the fitted constants."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kan_engine.backends.jets import JetBackend, create_jet_backend
from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.networks.network import Network
from kan_engine.nn.jets import JetSpace

DIFFERENCE_STEP = 1e-5
"""The largest change of a weight in a central difference."""


@dataclass(frozen=True)
class Solution:
    network: Network
    scaling: PdeScaling
    constants: Tensor
    correction: Tensor | None = None
    """A change of the weights, whose first-order effect `compute_jets` adds."""
    _backends: dict[JetSpace, JetBackend] = field(default_factory=dict)
    """Shared by the solutions that have this network's layers."""

    @cached_property
    def weights(self) -> Tensor:
        return self.network.weights.detach()

    @cached_property
    def field_scales(self) -> Tensor:
        """(fields, 1)"""
        return self.weights.new_tensor(self.scaling.field_scales)[:, None]

    @cached_property
    def field_shifts(self) -> Tensor:
        return self.weights.new_tensor(self.scaling.field_shifts)[:, None]

    def with_unknowns(self, weights: Tensor, constants: Tensor) -> Self:
        return replace(self, network=self.network.with_weights(weights), constants=constants)

    def get_backend(self, space: JetSpace) -> JetBackend:
        if space not in self._backends:
            self._backends[space] = create_jet_backend(self.network.layers, space, self.weights)
        return self._backends[space]

    def compute_jets(self, points: Tensor, space: JetSpace) -> Tensor:
        """Return the fields' jets at `points` (coordinates, rows), in the user's units."""
        inputs = encode_points(self.scaling, points, space)
        jets = self.evaluate_inputs(inputs, space, self.weights)
        if self.correction is None or not (size := float(self.correction.abs().max())):
            return jets
        step = self.correction * (DIFFERENCE_STEP / size)
        backend = self.get_backend(space)
        ahead, behind = (backend.evaluate(inputs, self.weights + each) for each in (step, -step))
        return jets + (ahead - behind) * (self.field_scales * size / (2 * DIFFERENCE_STEP))

    def evaluate_inputs(self, inputs: Tensor, space: JetSpace, weights: Tensor) -> Tensor:
        """Like `compute_jets`, from the jets of the inputs and with other `weights`."""
        jets = self.get_backend(space).evaluate(inputs, weights) * self.field_scales
        jets[0] += self.field_shifts
        return jets


def encode_points(scaling: PdeScaling, points: Tensor, space: JetSpace) -> Tensor:
    """Return the jets (channels, inputs, rows) of `scaling.build_inputs` at `points`."""
    jets = points.new_zeros(len(space.channels), len(scaling.input_axes), points.shape[1])
    for axis, (lower, upper) in enumerate(scaling.limits):
        index, rate = scaling.input_axes.index(axis), 2 / (upper - lower)
        unit = (points[axis] - (lower + upper) / 2) * rate
        for channel, orders in enumerate(space.channels):
            if (order := orders[axis]) < sum(orders):
                continue
            if axis in scaling.periodic_axes:
                angle = math.pi * (unit + order / 2)
                amplitude = (math.pi * rate) ** order / math.factorial(order)
                jets[channel, index : index + 2] = amplitude * torch.stack(
                    [angle.cos(), angle.sin()]
                )
            elif order < 2:
                jets[channel, index] = rate if order else unit
    return jets
