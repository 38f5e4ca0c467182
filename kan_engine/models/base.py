"""The interface of a trained model, which works in the user's columns and units."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from kan_engine.archive import State, pack_state
from kan_engine.arrays import FloatArray
from kan_engine.data.cells import Columns
from kan_engine.data.diagnostics import Diagnostic
from kan_engine.models.attribution import LayerAttribution
from kan_engine.models.file_format import ModelDocument, write_document
from kan_engine.models.provenance import FittedRows
from kan_engine.models.structure import ModelStructure
from kan_engine.networks.function import Function
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard, ModelColumn
from kan_engine.spec.optimization import OptimizationSpec, Optimum
from kan_engine.spec.simulation import (
    Rates,
    RatesSpec,
    Simulation,
    Simulations,
    SimulationSpec,
    SimulationsSpec,
)

type Derivatives = dict[str, dict[str, FloatArray]]
"""By predicted column, then by number input: one value a row, in the user's units."""


class Prediction(NamedTuple):
    columns: dict[str, NDArray[Any]]
    diagnostics: list[Diagnostic]
    derivatives: Derivatives | None = None

    @property
    def warnings(self) -> list[str]:
        return [diagnostic.message for diagnostic in self.diagnostics]


class Model(ABC):
    """A trained function with its card. It is immutable, and safe to share between threads."""

    kind: ClassVar[str]
    """The class's name in model files."""
    description: ClassVar[str]
    """A noun phrase for error messages, such as "a table model"."""
    inference_method: ClassVar[str] = "predict"
    """The method that users call for results: `predict` or `simulate`."""
    sample_column: str | None = None
    """If set, rows that share this column's value must be passed to `predict` in one call."""

    def __init__(self, card: ModelCard, function: Function) -> None:
        self.card = card
        self.function = function
        self.attributions: Sequence[Sequence[LayerAttribution]] = ()
        """Indexed by network, then by layer."""
        self.provenance: tuple[FittedRows, ...] = ()
        """The datasets that it and its ancestors were fitted to. Format 1 has none."""
        self.validation_leaked = False
        """For a format 1 model, whether an ancestor trained on its validation rows."""

    @property
    def input_columns(self) -> Sequence[ModelColumn]:
        """The columns that `predict` reads."""
        return [column for column in self.card.columns if column.role == "input"]

    @property
    def output_count(self) -> int:
        """The number of values that are computed for each row."""
        return self.function.output_count

    def predict(
        self, columns: Columns, *, interval: float | None = None, derivatives: bool = False
    ) -> Prediction:
        """Predict the targets from columns matched by name.

        Args:
            interval: If given, add prediction intervals with this coverage, between 0 and 1.
            derivatives: Whether to add the derivatives of the predictions by the inputs.
        """
        raise self.make_wrong_kind_error("predict")

    def optimize(self, request: OptimizationSpec) -> Optimum:
        """Find the inputs that maximise, minimise or match a prediction."""
        raise self.make_wrong_kind_error("optimize")

    def simulate(self, request: SimulationSpec) -> Simulation:
        """Integrate the model from the request's initial state."""
        raise self.make_wrong_kind_error("simulate")

    def describe_structure(self) -> ModelStructure:
        """Return the networks whose edges can be listed, plotted and edited: by default, none."""
        return ModelStructure([], [], [])

    def compute_network_inputs(self, frame: pd.DataFrame) -> Tensor:
        """Return a sample (rows, inputs) of what those networks receive for a dataset."""
        raise NotImplementedError(f"{type(self).__name__} describes no networks.")

    @abstractmethod
    def to_state(self) -> State:
        """Return everything but the card and the function. No key may be a column's name."""

    @classmethod
    @abstractmethod
    def from_state(cls, card: ModelCard, function: Function, state: State) -> Self:
        """Rebuild a model from a file's parts. Raises `ValueError` if they are inconsistent."""

    def with_card(self, **changes: Any) -> Self:
        """Return a copy whose card has these fields replaced."""
        other = copy.copy(self)
        other.card = self.card.model_copy(update=changes)
        return other

    def with_notices(self, *notices: str) -> Self:
        """Return a copy with `notices` appended to those of its card."""
        return self.with_card(notices=(*self.card.notices, *notices))

    def to_bytes(self) -> bytes:
        """Serialize to one safetensors file, which `load_model` opens."""
        document = ModelDocument(
            self.kind,
            self.card,
            self.function,
            self.to_state(),
            self.attributions,
            self.validation_leaked,
            self.provenance,
        )
        return pack_state(write_document(document))

    def make_wrong_kind_error(self, method: str) -> InputError:
        detail = f"This is {self.description}. Use {self.inference_method}, not {method}."
        return InputError("wrong_model_kind", detail)


@runtime_checkable
class SupportsSimulation(Protocol):
    """A model of a dynamical system."""

    def simulate(self, request: SimulationSpec) -> Simulation: ...

    def simulate_many(self, request: SimulationsSpec) -> Simulations: ...

    def rates(self, request: RatesSpec) -> Rates: ...
