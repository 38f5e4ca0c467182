"""What the optimiser needs of a model. `PointwiseModel` implements and documents it."""

from collections.abc import Sequence
from typing import Protocol

from kan_engine.arrays import Array, FloatArray
from kan_engine.models.base import Prediction
from kan_engine.spec.card import ModelCard, ModelColumn


class Surrogate(Protocol):
    card: ModelCard

    @property
    def input_columns(self) -> Sequence[ModelColumn]: ...

    @property
    def output_names(self) -> Sequence[str]: ...

    @property
    def has_intervals(self) -> bool: ...

    def evaluate_cells(self, cells: FloatArray) -> FloatArray: ...

    def linearize_cells(self, cells: FloatArray) -> tuple[FloatArray, Array]: ...

    def predict_cells(self, cells: FloatArray, interval: float | None = None) -> Prediction: ...

    def compute_bounds(
        self, cells: FloatArray, coverage: float
    ) -> tuple[FloatArray, FloatArray]: ...
