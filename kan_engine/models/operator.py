"""A trained operator: from the rows of whole samples to the targets at each row's point."""

from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kan_engine.archive import State
from kan_engine.arrays import FloatArray
from kan_engine.data.cells import Columns
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.operator.encoding import (
    OperatorEncoding,
    read_branch_inputs,
    scale_coordinates,
)
from kan_engine.data.operator.samples import SampleTable, index_points, read_samples
from kan_engine.models.base import Model, Prediction
from kan_engine.models.operator_format import read_operator_state, write_operator_state
from kan_engine.models.structure import ModelStructure, Port
from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.networks.function import Function
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard

RANGE_TOLERANCE = 1e-3
"""A value is reported if it exceeds the training range by this fraction of it."""


class OperatorModel(Model):
    """A DeepOKAN. `function` is its branch network."""

    kind = "operator"
    description = "an operator model"

    def __init__(self, card: ModelCard, encoding: OperatorEncoding, operator: DeepOperator) -> None:
        super().__init__(card, operator.branch)
        self.encoding = encoding
        self.operator = operator
        self.task = encoding.task
        self.sample_column = encoding.task.sample

    @property
    def output_count(self) -> int:
        return len(self.task.targets)

    def predict(
        self, columns: Columns, *, interval: float | None = None, derivatives: bool = False
    ) -> Prediction:
        """Predict for rows in any order. All rows of a sample must be in one call."""
        if interval is not None:
            raise InputError("no_intervals", 'An operator has no intervals. Leave "interval" out.')
        if derivatives:
            detail = 'An operator gives no derivatives. Leave "derivatives" out.'
            raise InputError("no_derivatives", detail)
        table, diagnostics = self._read_table(columns), list[Diagnostic]()
        outputs = np.full((table.total_row_count, len(self.task.targets)), np.nan)
        if table.sample_count:
            diagnostics += self._check_ranges(table)
            features = self._encode_samples(table, diagnostics)
            outputs[table.rows] = predict_targets(self.encoding, self.operator, table, features)
        if blank_count := table.total_row_count - len(table.rows):
            message = f"{blank_count:,} row(s) lack the sample or a coordinate, and have no value."
            diagnostics.append(Diagnostic("missing_point", None, message))
        return Prediction(dict(zip(self.task.targets, outputs.T.copy(), strict=True)), diagnostics)

    def describe_structure(self) -> ModelStructure:
        """Describe the branch network, which maps principal components to trunk coefficients."""

        def make_ports(stem: str, count: int) -> list[Port]:
            labels = (f"{stem} {number}" for number in range(1, count + 1))
            return [Port(label, label, label, 0.0, 1.0) for label in labels]

        encoding, branch = self.encoding, self.operator.branch
        inputs = make_ports("component", encoding.components.shape[1])
        inputs += [Port.from_scaling(n, n, encoding.scalings[n]) for n in self.task.inputs]
        return ModelStructure([branch], inputs, make_ports("coefficient", branch.output_count))

    def compute_network_inputs(self, frame: pd.DataFrame) -> Tensor:
        table = self._read_table(frame)
        has_target = frame[list(self.task.targets)].notna().any(axis=1).to_numpy()[table.rows]
        table = table.select_samples(np.unique(table.sample_indices[has_target]))
        return torch.from_numpy(self._encode_samples(table, []))

    def to_state(self) -> State:
        return write_operator_state(self.encoding, self.operator)

    @classmethod
    def from_state(cls, card: ModelCard, function: Function, state: State) -> Self:
        return cls(card, *read_operator_state(card, function, state))

    def _read_table(self, columns: Columns) -> SampleTable:
        return read_samples(columns, self.task, self.input_columns[1:])

    def _encode_samples(self, table: SampleTable, diagnostics: list[Diagnostic]) -> FloatArray:
        encoding = self.encoding
        readings = read_branch_inputs(
            table, self.task, encoding.scalings, encoding.sensors, diagnostics
        )
        return encoding.encode_readings(readings, diagnostics)

    def _check_ranges(self, table: SampleTable) -> list[Diagnostic]:
        values = dict(zip(self.task.coordinates, table.coordinates.T, strict=True))
        values |= {name: table.values[name] for name in self.task.inputs}
        diagnostics = []
        for column in (each for each in self.input_columns if each.name in values):
            low, high = column.minimum or 0.0, column.maximum or 0.0
            margin, cells = RANGE_TOLERANCE * (high - low), values[column.name]
            if count := int(((cells < low - margin) | (cells > high + margin)).sum()):
                message = (
                    f"{column.name!r} is outside its training range, {low:g} to {high:g}, in "
                    f"{count:,} row(s). Their predictions are extrapolations."
                )
                diagnostics.append(Diagnostic("out_of_range", column.name, message))
        return diagnostics


def predict_targets(
    encoding: OperatorEncoding, operator: DeepOperator, table: SampleTable, features: FloatArray
) -> FloatArray:
    """Return (rows, targets) in the user's units, given each sample's `features`."""
    task, scalings = encoding.task, encoding.scalings
    points, keys = index_points(scale_coordinates(table.coordinates, task, scalings))
    outputs = operator.evaluate_pairs(features, points, table.sample_indices, keys)
    for index, name in enumerate(task.targets):
        outputs[:, index] = scalings[name].invert_values(outputs[:, index])
    return outputs
