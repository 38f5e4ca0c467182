"""The map from the user's units to those in which an ODE's variables and rates are about 1."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kan_engine.arrays import Array
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import Expression, Variable


@dataclass(frozen=True)
class OdeScaling:
    """scaled = (g(value) - center) / scale for each variable, and scaled time = time / time_scale.

    g is the variable's entry in `transforms`, or else the identity. By the chain rule, a state's
    rate in the user's units is its scaled rate * `rate_scale` / g'(value).
    """

    variables: tuple[str, ...]
    """The states, then the exogenous inputs: controls, constants and, if used, the time."""
    state_count: int
    """Includes the hidden states."""
    center: Array
    scale: Array
    time_scale: float
    transforms: Mapping[str, ColumnScaling] = field(default_factory=dict)
    """g by variable name. It must be invertible, and its own shift and scale must be 0 and 1."""

    def __post_init__(self) -> None:
        for name, transform in self.transforms.items():
            if name not in self.variables or (transform.shift, transform.scale) != (0, 1):
                raise ValueError(
                    f"transforms[{name!r}] must belong to one of the variables {self.variables}, "
                    f"with shift 0 and scale 1; got {transform!r}."
                )
            transform.invert_expression(Variable(name))  # Raises if there is no inverse.

    @cached_property
    def column_scalings(self) -> dict[str, ColumnScaling]:
        """Each variable's whole scaling, with g, the center and the scale."""
        entries = zip(self.variables, self.center.tolist(), self.scale.tolist(), strict=True)
        return {
            name: self.transforms.get(name, ColumnScaling()).model_copy(
                update={"shift": center, "scale": scale}
            )
            for name, center, scale in entries
        }

    @property
    def rate_scale(self) -> Array:
        """The factor from each state's scaled rate to d g(state) / dt."""
        return self.scale[: self.state_count] / self.time_scale

    def transform_values(self, values: Array, first_column: int = 0) -> Array:
        """Scale (..., columns), whose columns are the variables from `first_column` on."""
        columns = slice(first_column, first_column + values.shape[-1])
        transformed = self._map_columns(ColumnScaling.transform_values, values, first_column)
        return (transformed - self.center[columns]) / self.scale[columns]

    def invert_values(self, scaled: Array) -> Array:
        """Convert (..., columns), whose columns are the first variables, to the user's units."""
        count = scaled.shape[-1]
        transformed = scaled * self.scale[:count] + self.center[:count]
        return self._map_columns(ColumnScaling.invert_values, transformed)

    def compute_state_scales(self, values: Array) -> Array:
        """Return d state / d scaled state, (..., states), at `values` in the user's units."""
        scales = np.tile(self.scale[: self.state_count], (*values.shape[:-1], 1))
        for index, transform in self._indexed_transforms:
            if index < self.state_count:
                scales[..., index] /= transform.compute_derivatives(values[..., index])
        return scales

    def invert_rates(self, scaled_rates: Array, values: Array) -> Array:
        """Convert rates (..., states) to the user's units, at `values` in the user's units."""
        return scaled_rates * (self.compute_state_scales(values) / self.time_scale)

    def check_domain(self, values: Array, first_column: int = 0) -> None:
        """Raise `InputError` for a value that g would clip. NaN counts as missing, and passes."""
        for index, transform in self._indexed_transforms:
            if 0 <= index - first_column < values.shape[-1]:
                column = np.atleast_1d(values[..., index - first_column])
                outside = column[transform.slope * column + transform.offset <= 0]
                if transform.transform.requires_positive_argument and len(outside):
                    raise InputError(
                        "outside_domain",
                        f"{self.variables[index]!r} is {outside[0]:.6g}, but the model applies "
                        f"{transform.nonlinearity} to it. Give a value "
                        f"{'above' if transform.slope > 0 else 'below'} "
                        f"{-transform.offset / transform.slope + 0:.6g}.",
                    )

    def build_expression(self, name: str) -> Expression:
        """Return a scaled variable in terms of the unscaled one."""
        return self.column_scalings[name].transform_expression(Variable(name))

    def transform_rate_expression(self, state_index: int, rate: Expression) -> Expression:
        """Convert a state's rate to scaled units. Variables stay in the user's units."""
        if derivative := self._build_derivative(state_index):
            rate *= derivative
        return rate * (1 / float(self.rate_scale[state_index]))

    def invert_rate_expression(self, state_index: int, scaled_rate: Expression) -> Expression:
        """Convert a state's scaled rate to the user's units. Variables are in the user's units."""
        rate = scaled_rate * float(self.rate_scale[state_index])
        derivative = self._build_derivative(state_index)
        return rate / derivative if derivative else rate

    def _build_derivative(self, index: int) -> Expression | None:
        transform = self.transforms.get(name := self.variables[index])
        return transform.build_derivative(Variable(name)) if transform else None

    @cached_property
    def _indexed_transforms(self) -> list[tuple[int, ColumnScaling]]:
        return [(self.variables.index(name), each) for name, each in self.transforms.items()]

    def _map_columns(
        self, method: Callable[[ColumnScaling, Array], Array], values: Array, first_column: int = 0
    ) -> Array:
        """Apply `method` to the columns that have a transform, leaving `values` unchanged."""
        result = np.array(values, float) if self.transforms else values
        for index, transform in self._indexed_transforms:
            if 0 <= (column := index - first_column) < values.shape[-1]:
                result[..., column] = method(transform, result[..., column])
        return result
