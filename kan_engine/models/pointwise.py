"""Models that predict each row from that row alone. They inherit derivatives and optimisation."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from kan_engine.arrays import Array, FloatArray
from kan_engine.data.cells import Columns, read_cells
from kan_engine.models.base import Derivatives, Model, Prediction
from kan_engine.models.optimization.optimize import optimize_inputs
from kan_engine.spec.optimization import OptimizationSpec, Optimum

RELATIVE_STEP = 1e-6
"""Of central differences, as a fraction of an input's training range."""


class PointwiseModel(Model):
    """A subclass works on cells: the matrix `read_cells(columns, self.input_columns)`."""

    @property
    @abstractmethod
    def output_names(self) -> Sequence[str]:
        """The predicted columns that are numbers: targets, fields or class probabilities."""

    @abstractmethod
    def evaluate_cells(self, cells: FloatArray) -> FloatArray:
        """Return the outputs, (rows, outputs), in the user's units."""

    @abstractmethod
    def predict_cells(self, cells: FloatArray, interval: float | None = None) -> Prediction:
        """Return the prediction without derivatives."""

    def linearize_cells(self, cells: FloatArray) -> tuple[FloatArray, Array]:
        """Return the outputs and their Jacobian (columns, outputs, rows).

        The default takes central differences. Override it with exact derivatives.
        """
        jacobian = np.zeros((cells.shape[1], len(self.output_names), len(cells)))
        for index, column in enumerate(self.input_columns):
            if column.is_numeric:
                step = np.zeros(cells.shape[1])
                step[index] = RELATIVE_STEP * ((column.maximum or 0) - (column.minimum or 0) or 1)
                change = self.evaluate_cells(cells + step) - self.evaluate_cells(cells - step)
                jacobian[index] = change.T / (2 * step[index])
        return self.evaluate_cells(cells), jacobian

    @property
    def has_intervals(self) -> bool:
        """Whether `compute_bounds` is available."""
        return False

    def compute_bounds(self, cells: FloatArray, coverage: float) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds of the prediction intervals, as (rows, outputs)."""
        raise NotImplementedError(f"{type(self).__name__} has no intervals.")

    def predict(
        self, columns: Columns, *, interval: float | None = None, derivatives: bool = False
    ) -> Prediction:
        cells = read_cells(columns, self.input_columns)
        if derivatives:
            return self.predict_with_derivatives(cells, interval)
        return self.predict_cells(cells, interval)

    def predict_with_derivatives(self, cells: FloatArray, interval: float | None) -> Prediction:
        """Override this to compute the values and the derivatives in one pass."""
        derivatives = self.label_jacobian(self.linearize_cells(cells)[1])
        return self.predict_cells(cells, interval)._replace(derivatives=derivatives)

    def label_jacobian(self, jacobian: Array) -> Derivatives:
        """Key a Jacobian (columns, outputs, rows) by output, then by number or date input."""
        inputs = [(k, each.name) for k, each in enumerate(self.input_columns) if each.is_numeric]
        return {
            output: {name: jacobian[index, output_index] for index, name in inputs}
            for output_index, output in enumerate(self.output_names)
        }

    def optimize(self, request: OptimizationSpec) -> Optimum:
        return optimize_inputs(self, request)
