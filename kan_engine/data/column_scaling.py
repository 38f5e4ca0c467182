"""The map between a column's own units and a network's, for one column or many at once."""

from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np

from kan_engine.arrays import FloatArray
from kan_engine.data.transforms.base import Transform
from kan_engine.data.transforms.registry import TRANSFORMS
from kan_engine.spec.base import Spec, make_name_validator
from kan_engine.spec.expression import Expression

MIN_RELATIVE_SCALE = 1e-13
"""A column whose scale is below this fraction of its shift is constant up to rounding."""


class ColumnScaling(Spec):
    """scaled = (f(slope * value + offset) - shift) / scale, where f is a `Transform`."""

    nonlinearity: Annotated[str, make_name_validator(TRANSFORMS, "transforms")] = "linear"
    """The name of f."""
    slope: float = 1.0
    offset: float = 0.0
    floor: float = 1e-300
    """The minimum of f's argument, if f requires a positive one."""
    shift: float = 0.0
    scale: float = 1.0

    @property
    def transform(self) -> Transform:
        return TRANSFORMS[self.nonlinearity]

    @property
    def is_linear(self) -> bool:
        return self.nonlinearity == "linear"

    def transform_values(self, values: FloatArray) -> FloatArray:
        transformed = self.transform.compute_values(self._compute_arguments(values))
        return (transformed - self.shift) / self.scale

    def invert_values(self, scaled: FloatArray) -> FloatArray:
        values = scaled * self.scale + self.shift
        if not self.is_linear:
            values = self.transform.compute_inverse(values)
        is_identity = self.slope == 1 and self.offset == 0
        return values if is_identity else (values - self.offset) / self.slope

    def compute_derivatives(self, values: FloatArray) -> FloatArray:
        """Return d scaled / d value at `values`."""
        derivatives = self.transform.compute_derivatives(self._compute_arguments(values))
        return derivatives * (self.slope / self.scale)

    def clip_to_domain(self, values: FloatArray) -> FloatArray:
        """Move values that `invert_values` cannot return to the boundary of the domain."""
        if not self.transform.requires_positive_argument:
            return values
        boundary = -self.offset / self.slope + 0  # Adding 0 turns -0.0 into 0.0.
        return np.where(self.slope * values + self.offset > 0, values, boundary)

    def transform_expression(self, value: Expression) -> Expression:
        """Return `transform_values` as an expression, without the floor."""
        return self.standardize_expression(
            self.transform.build_expression(self.build_argument(value))
        )

    def invert_expression(self, scaled: Expression) -> Expression:
        """Return `invert_values` as an expression."""
        value = scaled * self.scale + self.shift if (self.shift, self.scale) != (0, 1) else scaled
        value = self.transform.build_inverse(value)
        return (value - self.offset) / self.slope if (self.slope, self.offset) != (1, 0) else value

    def build_derivative(self, value: Expression) -> Expression:
        """Return `compute_derivatives` as an expression, without the floor."""
        derivative = self.transform.build_derivative(self.build_argument(value))
        return derivative * (self.slope / self.scale) if self.slope != self.scale else derivative

    def build_argument(self, value: Expression) -> Expression:
        """Return the step before f: slope * value + offset."""
        return self.slope * value + self.offset if (self.slope, self.offset) != (1, 0) else value

    def standardize_expression(self, transformed: Expression) -> Expression:
        """Return the step after f: (transformed - shift) / scale."""
        is_identity = (self.shift, self.scale) == (0, 1)
        return transformed if is_identity else (transformed - self.shift) / self.scale

    def with_shift_and_scale(self, shift: float, scale: float) -> Self:
        """Return a copy with this shift and scale. A constant column is scaled by its magnitude."""
        scale = scale if scale > MIN_RELATIVE_SCALE * abs(shift) else abs(shift) or 1.0
        return self.model_copy(update={"shift": float(shift), "scale": float(scale)})

    def _compute_arguments(self, values: FloatArray) -> FloatArray:
        arguments = self.slope * values + self.offset
        is_clipped = self.transform.requires_positive_argument
        return np.maximum(arguments, self.floor) if is_clipped else arguments


class MatrixScaling:
    """Applies one scaling to each column of a matrix, in a few array operations for all of them."""

    def __init__(self, scalings: Sequence[ColumnScaling]) -> None:
        slopes, offsets, floors, self._shifts, self._scales = np.array(
            [(s.slope, s.offset, s.floor, s.shift, s.scale) for s in scalings]
        ).T.copy()
        self._argument_map = (slopes, offsets) if (slopes != 1).any() or offsets.any() else None
        self._groups: list[tuple[Transform, np.ndarray, FloatArray | None]] = []
        names = np.array([scaling.nonlinearity for scaling in scalings])
        for name in {scaling.nonlinearity for scaling in scalings if not scaling.is_linear}:
            transform, indices = TRANSFORMS[name], np.flatnonzero(names == name)
            group_floors = floors[indices] if transform.requires_positive_argument else None
            self._groups.append((transform, indices, group_floors))

    def transform_in_place(self, values: FloatArray) -> FloatArray:
        """Overwrite `values`, of shape (rows, columns), with the scaled values, and return it."""
        if self._argument_map:
            values *= self._argument_map[0]
            values += self._argument_map[1]
        for transform, indices, floors in self._groups:
            arguments = values.take(indices, axis=1)
            if floors is not None:
                np.maximum(arguments, floors, out=arguments)
            values[:, indices] = transform.compute_values(arguments)
        values -= self._shifts
        values /= self._scales
        return values
