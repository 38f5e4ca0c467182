"""A nonlinear regression problem, evaluated for a batch of candidate constants at once."""

import copy
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from kan_engine.arrays import Array, IndexArray
from kan_engine.kernels.tape import compile_tape, differentiate_tape
from kan_engine.spec.bounds import Interval, get_limits
from kan_engine.spec.expression import (
    Constant,
    Expression,
    Variable,
    collect_constants,
    find_linear_constants,
    map_leaves,
)


class ConstantProblem:
    """Expressions with free constants, and the values that they should take.

    A cell is one observed target in one row. Cells are ordered by expression, then by row.

    Args:
        columns: The inputs `variables`, with shape (variables, rows).
        targets: (expressions, rows), with NaN where a target is not observed.
    """

    def __init__(
        self,
        expressions: Sequence[Expression],
        variables: Sequence[str],
        columns: Array,
        targets: Array,
        bounds: Mapping[str, Interval],
    ) -> None:
        self.expressions, self.variables = tuple(expressions), tuple(variables)
        self.names = tuple(collect_constants(expressions))
        limits = np.array([get_limits(bounds, name) for name in self.names]).reshape(-1, 2)
        self.lower_bounds, self.upper_bounds = limits.T
        linear_names = find_linear_constants(expressions, self.names)
        self.is_linear = np.array([name in linear_names for name in self.names], dtype=bool)
        # As inputs of the tape, the constants can differ between the members of a batch.
        trees = [map_leaves(expression, _convert_constant) for expression in expressions]
        self._tape = compile_tape(trees, (*variables, *self.names))
        self._set_data(columns, targets)

    def select_rows(self, rows: IndexArray) -> tuple[Self, Array]:
        """Return the problem on `rows`, which ascend, and the mask of the cells that it keeps."""
        subset = copy.copy(self)
        subset._set_data(self.columns[:, rows], self.targets[:, rows])
        return subset, np.isin(self.cell_rows, rows)

    def linearize(self, constants: Array) -> tuple[Array, Array]:
        """Map (batch, constants) to predictions (batch, cells) and (batch, constants, cells)."""
        predicted, slopes = self._differentiate(constants)
        return predicted, slopes[:, len(self.variables) :]

    def compute_input_slopes(self, constants: Array) -> Array:
        """Map (batch, constants) to the derivatives by the inputs: (batch, variables, cells)."""
        return self._differentiate(constants)[1][:, : len(self.variables)]

    def predict_cells(self, constants: Array) -> Array:
        """Return the prediction in each cell, for one vector of constants."""
        return self.linearize(constants[None])[0][0]

    def clip_constants(self, constants: Array) -> Array:
        return np.minimum(np.maximum(constants, self.lower_bounds), self.upper_bounds)

    def find_interior(self, constants: Array) -> Array:
        """Return the mask of the constants that are strictly inside their bounds."""
        return (constants > self.lower_bounds) & (constants < self.upper_bounds)

    def _set_data(self, columns: Array, targets: Array) -> None:
        self.columns, self.targets = columns, targets
        self._observed_mask = ~np.isnan(targets).ravel()
        self.observed = targets.ravel()[self._observed_mask]
        self.cell_outputs, self.cell_rows = np.nonzero(~np.isnan(targets))

    def _differentiate(self, constants: Array) -> tuple[Array, Array]:
        batch_size, (output_count, row_count) = len(constants), self.targets.shape
        inputs = np.empty((self._tape.input_count, batch_size, row_count))
        inputs[: len(self.variables)] = self.columns[:, None]
        inputs[len(self.variables) :] = constants.T[:, :, None]
        values, slopes, _ = differentiate_tape(
            self._tape, np.empty(0), inputs.reshape(len(inputs), batch_size * row_count)
        )
        values = values.reshape(output_count, batch_size, row_count).transpose(1, 0, 2)
        slopes = slopes.reshape(output_count, *inputs.shape).transpose(2, 1, 0, 3)
        values = values.reshape(batch_size, self.targets.size)
        slopes = slopes.reshape(batch_size, len(inputs), self.targets.size)
        # A saturated term such as 1/(1 + inf) has a finite value, and a derivative of 0*inf.
        slopes[~np.isfinite(slopes)] = 0.0
        if len(self.observed) == self.targets.size:
            return values, slopes
        return values[:, self._observed_mask], slopes[:, :, self._observed_mask]


def _convert_constant(leaf: Expression) -> Expression:
    return Variable(leaf.name) if isinstance(leaf, Constant) else leaf
