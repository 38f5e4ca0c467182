"""A trained model of a table: an encoding, a function and a decoding."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kan_engine.archive import State
from kan_engine.arrays import Array, FloatArray
from kan_engine.data.decoding import Decoding, RegressionDecoding
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.encoding import Encoding
from kan_engine.models.attribution import MAX_ROWS
from kan_engine.models.base import Prediction
from kan_engine.models.chain_rule import chain_decoding, chain_encoding
from kan_engine.models.file_format import read_table_state, write_table_state
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.models.posterior import Posterior
from kan_engine.models.posterior_format import read_posterior, write_posterior
from kan_engine.models.structure import ModelStructure, Port
from kan_engine.models.table_intervals import TableIntervals
from kan_engine.networks.ensemble import get_networks
from kan_engine.networks.function import Function
from kan_engine.networks.input_jacobian import compute_input_jacobian
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.stats.intervals import ErrorBand


class TableModel(PointwiseModel):
    """Predicts `decoding.decode_columns(function(encoding.encode_columns(columns)))`."""

    kind = "table"
    description = "a table model"

    def __init__(
        self,
        card: ModelCard,
        encoding: Encoding,
        function: Function,
        decoding: Decoding,
        error_bands: Sequence[ErrorBand] = (),
        posterior: Posterior | None = None,
    ) -> None:
        super().__init__(card, function)
        self.encoding = encoding
        self.decoding = decoding
        self.error_bands = tuple(error_bands)
        """One for each number target, if the run held rows out."""
        self.posterior = posterior
        """It widens the intervals away from the training rows. Format 1 has none."""
        if posterior:
            posterior.check_shapes(function)
        shape = (len(encoding.features), len(decoding.output_names))
        if (
            (function.input_count, function.output_count) != shape
            or len(decoding.scalings) != shape[1]
            or len(error_bands) not in (0, shape[1])
        ):
            raise ValueError(
                f"its encoding and decoding have shape {shape}, but its function has shape "
                f"{function.input_count, function.output_count}, with {len(decoding.scalings)} "
                f"output scalings and {len(error_bands)} error bands."
            )

    @property
    def input_columns(self) -> Sequence[ModelColumn]:
        return self.encoding.columns

    @property
    def output_names(self) -> Sequence[str]:
        if isinstance(self.decoding, RegressionDecoding):
            return self.decoding.targets
        return self.decoding.probability_columns

    @property
    def has_intervals(self) -> bool:
        return bool(self.error_bands)

    def encode_cells(self, cells: FloatArray) -> Tensor:
        return torch.from_numpy(self.encoding.encode_cells(cells)).to(self.function.weights)

    def evaluate_cells(self, cells: FloatArray) -> FloatArray:
        return self.decoding.decode_values(evaluate_cells(self.encoding, self.function, cells))

    def linearize_cells(self, cells: FloatArray) -> tuple[FloatArray, Array]:
        return self._linearize_outputs(cells)[1:]

    def predict_cells(self, cells: FloatArray, interval: float | None = None) -> Prediction:
        outputs = evaluate_cells(self.encoding, self.function, cells)
        return self._build_prediction(cells, outputs, interval)

    def predict_with_derivatives(self, cells: FloatArray, interval: float | None) -> Prediction:
        outputs, _, jacobian = self._linearize_outputs(cells)
        prediction = self._build_prediction(cells, outputs, interval)
        return prediction._replace(derivatives=self.label_jacobian(jacobian))

    def compute_bounds(self, cells: FloatArray, coverage: float) -> tuple[FloatArray, FloatArray]:
        outputs = evaluate_cells(self.encoding, self.function, cells)
        return self.get_intervals().compute_bounds(cells, outputs, coverage)

    def compute_confidence_bounds(
        self, cells: FloatArray, coverage: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the band of the fitted function itself, without noise, as (rows, targets)."""
        outputs = evaluate_cells(self.encoding, self.function, cells)
        return self.get_intervals().compute_confidence_bounds(cells, outputs, coverage)

    @np.errstate(all="ignore")
    def _linearize_outputs(self, cells: FloatArray) -> tuple[FloatArray, FloatArray, Array]:
        """Return the function's outputs, their decoded values, and the Jacobian of those."""
        chunk_rows, output_chunks, jacobian_chunks = self.function.chunk_rows, [], []
        for start in range(0, max(len(cells), 1), chunk_rows):
            chunk = cells[start : start + chunk_rows]
            outputs, jacobian = compute_input_jacobian(self.function, self.encode_cells(chunk))
            output_chunks.append(outputs)
            jacobian_chunks.append(chain_encoding(self.encoding, chunk, jacobian))
        outputs, jacobian = np.concatenate(output_chunks), np.concatenate(jacobian_chunks, axis=2)
        values = self.decoding.decode_values(outputs)
        return outputs, values, chain_decoding(self.decoding, values, jacobian)

    def _build_prediction(
        self, cells: FloatArray, outputs: FloatArray, interval: float | None
    ) -> Prediction:
        prediction = Prediction(
            self.decoding.decode_columns(outputs), self.encoding.collect_warnings(cells)
        )
        if not np.isfinite(outputs).all():
            nonfinite_rows = np.flatnonzero(~np.isfinite(outputs).all(axis=1))
            message = (
                f"The model has no finite value for {len(nonfinite_rows):,} row(s), such as row "
                f"{nonfinite_rows[0] + 1}."
            )
            prediction.diagnostics.append(Diagnostic("nonfinite_output", None, message))
        if interval is not None:
            self.get_intervals().add_bounds(prediction, cells, outputs, interval)
        return prediction

    def get_intervals(self) -> TableIntervals:
        """Raises `InputError` if the model has none."""
        if not isinstance(self.decoding, RegressionDecoding):
            raise InputError(
                "no_intervals", 'A classifier gives probabilities. Leave "interval" out.'
            )
        if not self.error_bands:
            raise InputError(
                "no_intervals",
                "Intervals come from errors on held-out rows, and this model's run had none. "
                'Train on more rows, with "split.validation" above 0.',
            )
        return TableIntervals(
            self.encoding, self.function, self.decoding, self.error_bands, self.posterior
        )

    def describe_structure(self) -> ModelStructure:
        inputs = [Port.from_scaling(f.name, f.column, f.scaling) for f in self.encoding.features]
        names = self.decoding.output_names
        outputs = list(map(Port.from_scaling, names, names, self.decoding.scalings))
        return ModelStructure(get_networks(self.function), inputs, outputs)

    def compute_network_inputs(self, frame: pd.DataFrame) -> Tensor:
        row_indices = _sample_row_indices(frame[[column.name for column in self.input_columns]])
        return torch.from_numpy(self.encoding.encode_columns(frame.iloc[row_indices]))

    def to_state(self) -> State:
        state = write_table_state(self.encoding.features, self.decoding, self.error_bands)
        return state | write_posterior(self.posterior)

    @classmethod
    def from_state(cls, card: ModelCard, function: Function, state: State) -> Self:
        features, decoding, bands = read_table_state(state)
        encoding = Encoding(card.columns, features)
        return cls(card, encoding, function, decoding, bands, read_posterior(state))


def evaluate_cells(encoding: Encoding, function: Function, cells: FloatArray) -> FloatArray:
    """Return the function's outputs for the cells of the encoding's columns, computed in chunks."""
    outputs, weights = np.empty((len(cells), function.output_count)), function.weights
    chunk_rows = function.chunk_rows
    for start in range(0, len(cells), chunk_rows):
        x = torch.from_numpy(encoding.encode_cells(cells[start : start + chunk_rows])).to(weights)
        outputs[start : start + chunk_rows] = function.evaluate(x).numpy(force=True)
    return outputs


def _sample_row_indices(frame: pd.DataFrame) -> list[int] | slice:
    """Return evenly spaced rows, and the rows that hold each number column's extremes."""
    if len(frame) <= MAX_ROWS:
        return slice(None)
    numbers = frame.select_dtypes("number").iloc[:, : MAX_ROWS // 4].items()
    extremes = [index for _, column in numbers for index in (column.argmin(), column.argmax())]
    return [*range(0, len(frame), len(frame) // MAX_ROWS), *extremes]
