"""Decode a function's outputs as the user's targets: numbers, or classes with probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from kan_engine.arrays import FloatArray
from kan_engine.data.cells import format_label
from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.spec.base import Spec


class RegressionDecoding(Spec):
    """Each output is a scaled target."""

    targets: tuple[str, ...]
    scalings: tuple[ColumnScaling, ...]

    @property
    def output_names(self) -> tuple[str, ...]:
        """The name of each of the function's outputs."""
        return self.targets

    def encode_targets(self, values: FloatArray) -> FloatArray:
        """Return the expected outputs for `values`, (rows, targets) in the user's units."""
        return np.stack(
            [s.transform_values(v) for s, v in zip(self.scalings, values.T, strict=True)], axis=1
        )

    def decode_values(self, outputs: FloatArray) -> FloatArray:
        """Return the targets, (rows, targets), in the user's units."""
        return np.stack(list(self.decode_columns(outputs).values()), axis=1)

    def decode_columns(self, outputs: FloatArray) -> dict[str, NDArray[Any]]:
        return {
            name: self.scalings[index].invert_values(outputs[:, index])
            for index, name in enumerate(self.targets)
        }


class ClassDecoding(Spec):
    """The outputs are logits. With two classes, the first logit is 0 and is not an output."""

    target: str
    classes: tuple[str, ...] | tuple[int, ...] | tuple[float, ...]

    @property
    def output_names(self) -> tuple[str, ...]:
        """The name of each of the function's outputs."""
        names = tuple(f"{self.target} = {format_label(name)}" for name in self.classes)
        return names[1:] if len(names) == 2 else names

    @property
    def scalings(self) -> tuple[ColumnScaling, ...]:
        """One identity for each output, since logits are not scaled."""
        return (ColumnScaling(),) * len(self.output_names)

    @property
    def probability_columns(self) -> list[str]:
        return [f"{self.target}_probability_{format_label(name)}" for name in self.classes]

    def encode_targets(self, values: FloatArray) -> FloatArray:
        """Return the expected probability of each output, for one-hot `values` (rows, classes)."""
        return values[:, -len(self.output_names) :]

    def decode_values(self, outputs: FloatArray) -> FloatArray:
        """Return the probabilities, (rows, classes)."""
        logits = np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs
        return softmax(logits, axis=1)

    def decode_columns(self, outputs: FloatArray) -> dict[str, NDArray[Any]]:
        probabilities = self.decode_values(outputs)
        predicted_classes = np.array(self.classes)[probabilities.argmax(axis=1)]
        probability_columns = zip(self.probability_columns, probabilities.T, strict=True)
        return {self.target: predicted_classes, **dict(probability_columns)}


type Decoding = RegressionDecoding | ClassDecoding
