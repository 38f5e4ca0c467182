"""The maps from a PDE's coordinates to a network's inputs, and from its outputs to the fields."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.spec.expression import Call, Expression, Variable
from kan_engine.spec.pde import PdeTask


@dataclass(frozen=True)
class PdeScaling:
    """A coordinate is mapped to [-1, 1], or to a cosine and a sine if it is periodic."""

    limits: tuple[tuple[float, float], ...]
    periodic_axes: tuple[int, ...]
    field_shifts: tuple[float, ...]
    field_scales: tuple[float, ...]
    """A field is its shift plus its scale times the network's output."""

    @classmethod
    def from_task(cls, task: PdeTask, shifts: Sequence[float], scales: Sequence[float]) -> Self:
        names = task.coordinates
        periodic_axes = tuple(axis for axis, name in enumerate(names) if name in task.periodic)
        limits = tuple(task.domain[name] for name in names)
        return cls(limits, periodic_axes, tuple(shifts), tuple(scales))

    @property
    def input_axes(self) -> list[int]:
        """The coordinate that each input depends on."""
        axes = range(len(self.limits))
        return [axis for axis in axes for _ in range(1 + (axis in self.periodic_axes))]

    def build_inputs(self, coordinates: tuple[str, ...]) -> list[Expression]:
        """Return each of the network's inputs as an expression of its coordinate."""
        inputs: list[Expression] = []
        for axis, (lower, upper) in enumerate(self.limits):
            unit = (Variable(coordinates[axis]) - (lower + upper) / 2) / ((upper - lower) / 2)
            is_periodic = axis in self.periodic_axes
            inputs += [Call(f, math.pi * unit) for f in ("cos", "sin")] if is_periodic else [unit]
        return inputs

    def encode_cells(self, cells: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the inputs for `cells` (rows, coordinates), and each one's derivative."""
        lower, upper = np.transpose(self.limits)[:, self.input_axes]
        inputs = (cells.take(self.input_axes, axis=1) - (lower + upper) / 2) / ((upper - lower) / 2)
        slopes = np.ones_like(inputs) * 2 / (upper - lower)
        for axis in self.periodic_axes:
            index = self.input_axes.index(axis)
            cosine, sine = np.cos(np.pi * inputs[:, index]), np.sin(np.pi * inputs[:, index])
            inputs[:, index : index + 2] = np.column_stack([cosine, sine])
            slopes[:, index : index + 2] *= np.pi * np.column_stack([-sine, cosine])
        return inputs, slopes

    def with_limits(self, axis: int, lower: float, upper: float) -> Self:
        limits = (*self.limits[:axis], (lower, upper), *self.limits[axis + 1 :])
        return replace(self, limits=limits)
