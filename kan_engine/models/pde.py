"""The solution of a PDE: its fields as functions of its coordinates."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from kan_engine.archive import State
from kan_engine.arrays import Array, FloatArray, IndexArray
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.expressions.printing import to_text
from kan_engine.models.base import Prediction
from kan_engine.models.file_format import read_function, write_function
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.models.structure import ModelStructure, Port
from kan_engine.networks.function import Function
from kan_engine.networks.input_jacobian import compute_input_jacobian
from kan_engine.networks.network import Network
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard
from kan_engine.spec.number_text import format_distinct
from kan_engine.spec.pde import FACE_TOLERANCE, PdeTask

STRUCTURE_SAMPLE_ROWS = 1024


class Window(NamedTuple):
    """A network, and the scaling of the part of the domain that it covers."""

    network: Network
    scaling: PdeScaling


class PdeModel(PointwiseModel):
    """One network for each time window. `function` is that of the earliest."""

    kind = "pde"
    description = "the solution of a PDE"

    def __init__(
        self,
        card: ModelCard,
        networks: Sequence[Function],
        field_shifts: Sequence[float],
        field_scales: Sequence[float],
    ) -> None:
        super().__init__(card, networks[0])
        if not (isinstance(card.task, PdeTask) and card.pde):
            raise ValueError("its card describes no PDE.")
        self.task, self.report = task, report = card.task, card.pde
        self.scaling = PdeScaling.from_task(task, field_shifts, field_scales)
        self._time_axis = task.coordinates.index(report.time) if report.time else 0
        lower, upper = self.scaling.limits[self._time_axis]
        shape = len(self.scaling.input_axes), len(task.fields)
        self.windows = [
            Window(network, self.scaling.with_limits(self._time_axis, start, end))
            for network, (start, end) in zip(
                networks, pairwise((lower, *report.windows, upper)), strict=True
            )
            if isinstance(network, Network)
            and (network.input_count, network.output_count) == shape
            and start < end
        ]
        """By increasing time."""
        if (
            len(self.windows) != len(networks)
            or {len(field_shifts), len(field_scales)} != {shape[1]}
            or tuple(column.name for column in self.input_columns) != task.coordinates
        ):
            raise ValueError(
                f"its networks, windows and scaling do not fit the coordinates {task.coordinates} "
                f"and the fields {task.fields}."
            )

    @property
    def output_names(self) -> Sequence[str]:
        return self.task.fields

    def iter_window_rows(self, cells: FloatArray) -> Iterator[tuple[Window, IndexArray]]:
        """Yield each window with the indices of its rows, in interleaved chunks of bounded size."""
        indices = np.searchsorted(self.report.windows, cells[:, self._time_axis], side="right")
        for index in np.unique(indices):
            window, rows = self.windows[index], np.flatnonzero(indices == index)
            chunk_count = -(-len(rows) // window.network.chunk_rows)
            yield from ((window, rows[start::chunk_count]) for start in range(chunk_count))

    def evaluate_cells(self, cells: FloatArray) -> FloatArray:
        outputs = np.empty((len(cells), len(self.output_names)))
        for (network, scaling), rows in self.iter_window_rows(cells):
            inputs, _ = scaling.encode_cells(cells[rows])
            outputs[rows] = network.evaluate(torch.from_numpy(inputs)).numpy()
        return outputs * self.scaling.field_scales + self.scaling.field_shifts

    def linearize_cells(self, cells: FloatArray) -> tuple[FloatArray, Array]:
        jacobian = np.zeros((cells.shape[1], len(self.output_names), len(cells)))
        for (network, scaling), rows in self.iter_window_rows(cells):
            inputs, slopes = scaling.encode_cells(cells[rows])
            _, input_jacobian = compute_input_jacobian(network, torch.from_numpy(inputs))
            for index, axis in enumerate(scaling.input_axes):
                jacobian[axis][:, rows] += input_jacobian[index] * slopes[:, index]
        return self.evaluate_cells(cells), jacobian * np.array(self.scaling.field_scales)[:, None]

    def predict_cells(self, cells: FloatArray, interval: float | None = None) -> Prediction:
        if interval is not None:
            raise InputError(
                "no_intervals",
                'The solution of a PDE has no prediction intervals. Leave "interval" out, and see '
                '"pde.error_estimate" on its card.',
            )
        columns = dict(zip(self.output_names, self.evaluate_cells(cells).T.copy(), strict=True))
        return Prediction(columns, self._collect_warnings(cells))

    def describe_structure(self) -> ModelStructure:
        """A solution with several windows has no one network to list or plot."""
        if len(self.windows) > 1:
            return super().describe_structure()
        coordinates, scaling = self.task.coordinates, self.scaling
        inputs = []
        for axis, expression in zip(
            scaling.input_axes, scaling.build_inputs(coordinates), strict=True
        ):
            name, (lower, upper) = coordinates[axis], scaling.limits[axis]
            if axis in scaling.periodic_axes:
                text = to_text(expression, {name: name})
                inputs.append(Port(f"{text[:3]}({name})", name, text, 0.0, 1.0))
            else:
                inputs.append(Port(name, name, name, (lower + upper) / 2, (upper - lower) / 2))
        fields = self.task.fields
        outputs = map(Port, fields, fields, fields, scaling.field_shifts, scaling.field_scales)
        return ModelStructure([self.windows[0].network], inputs, list(outputs))

    def compute_network_inputs(self, frame: pd.DataFrame) -> Tensor:
        """Sample the domain, whatever `frame` measures."""
        shape = STRUCTURE_SAMPLE_ROWS, len(self.scaling.limits)
        lower, upper = np.transpose(self.scaling.limits)
        cells = np.random.default_rng(0).uniform(lower, upper, shape)
        return torch.from_numpy(self.scaling.encode_cells(cells)[0])

    def to_state(self) -> State:
        return {
            "field_shifts": list(self.scaling.field_shifts),
            "field_scales": list(self.scaling.field_scales),
            "later_networks": [write_function(network) for network, _ in self.windows[1:]],
        }

    @classmethod
    def from_state(cls, card: ModelCard, function: Function, state: State) -> Self:
        networks = [function, *map(read_function, state["later_networks"])]
        shifts, scales = (list(map(float, state[key])) for key in ("field_shifts", "field_scales"))
        return cls(card, networks, shifts, scales)

    def _collect_warnings(self, cells: FloatArray) -> list[Diagnostic]:
        warnings = []
        if not self.report.converged:
            message = "The solve did not converge, so these values may be wrong. See its notices."
            warnings.append(Diagnostic("not_converged", None, message))
        for axis, (name, values) in enumerate(zip(self.task.coordinates, cells.T, strict=True)):
            if blank_count := np.isnan(values).sum():
                message = f"Column {name!r} is blank in {blank_count:,} row(s), which get no value."
                warnings.append(Diagnostic("unexpected_missing", name, message))
            lower, upper = self.scaling.limits[axis]
            margin = FACE_TOLERANCE * (upper - lower)
            outside = values[(values < lower - margin) | (values > upper + margin)]
            if len(outside) and axis not in self.scaling.periodic_axes:
                low, high, example = format_distinct(lower, upper, outside[0])
                message = (
                    f"Column {name!r} is outside the domain, {low} to {high}, in {len(outside):,} "
                    f"row(s), such as {example}. The equations were not solved there."
                )
                warnings.append(Diagnostic("out_of_range", name, message))
        return warnings
