"""The array operations in which a model is written once, for each export format to record."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from kan_engine.spec import expression as tree
from kan_engine.spec.expression import PRIMITIVES


class OperationSpec(NamedTuple):
    numpy: str
    """Python source, with `{}` for each operand."""
    onnx: str


OPERATIONS = {
    "+": OperationSpec("{} + {}", "Add"),
    "-": OperationSpec("{} - {}", "Sub"),
    "*": OperationSpec("{} * {}", "Mul"),
    "/": OperationSpec("{} / {}", "Div"),
    "**": OperationSpec("np.power({}, {})", "Pow"),
    "@": OperationSpec("{} @ {}", "MatMul"),
    "<": OperationSpec("{} < {}", "Less"),
    "==": OperationSpec("{} == {}", "Equal"),
    "negative": OperationSpec("-{}", "Neg"),
    "floor": OperationSpec("np.floor({})", "Floor"),
    "minimum": OperationSpec("np.minimum({}, {})", "Min"),
    "maximum": OperationSpec("np.maximum({}, {})", "Max"),
    "where": OperationSpec("np.where({}, {}, {})", "Where"),
    **{
        name: OperationSpec(f"np.{entry.numpy}({{}})", entry.onnx)
        for name, entry in PRIMITIVES.items()
    },
}


@dataclass(frozen=True)
class Value:
    """An array with one row for each row of input, in float64 unless it says otherwise."""

    graph: "Graph"
    name: str

    def __add__(self, other: "Operand") -> "Value":
        return self.graph.apply("+", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.graph.apply("-", self, other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.graph.apply("*", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.graph.apply("/", self, other)

    def __matmul__(self, other: "Operand") -> "Value":
        return self.graph.apply("@", self, other)

    def __neg__(self) -> "Value":
        return self.graph.apply("negative", self)


type Operand = Value | Tensor | NDArray[Any] | float


class Graph(ABC):
    """Records operations. Users' text reaches a back end only as data, never as a name."""

    def __init__(self) -> None:
        self._value_count = 0

    def create_value(self, prefix: str = "v") -> Value:
        self._value_count += 1
        return Value(self, f"{prefix}{self._value_count}")

    def to_value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        array = operand.numpy(force=True) if isinstance(operand, Tensor) else np.asarray(operand)
        return self.add_constant(array if array.dtype == bool else array.astype(np.float64))

    def apply(self, operation: str, *operands: Operand) -> Value:
        """Record one of `OPERATIONS`, with NumPy's broadcasting."""
        return self.add_operation(operation, [self.to_value(operand) for operand in operands])

    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        return self.apply("minimum", self.apply("maximum", x, low), high)

    def is_finite(self, x: Value) -> Value:
        return self.apply("<", self.apply("abs", x), np.inf)

    def add_expression(self, node: tree.Expression, variables: Mapping[str, Value]) -> Value:
        """Record an expression tree. The result is a scalar if it reads no variable."""
        parts = [self.add_expression(child, variables) for child in tree.get_children(node)]
        match node:
            case tree.Variable(name):
                return variables[name]
            case tree.Number(value) | tree.Constant(_, value):
                return self.to_value(value)
            case tree.Operation(name) | tree.Call(name):
                return self.apply(name, *parts)
        return -parts[0]

    @abstractmethod
    def add_number_input(self, column: str) -> Value:
        """Declare an input of numbers, (rows, 1)."""

    def add_datetime_input(self, column: str, time_column: str | None = None) -> Value:
        """Declare an input of datetimes, as (rows, 1) seconds since 1970."""
        return self.add_number_input(column)

    @abstractmethod
    def add_category_input(
        self, column: str, labels: Sequence[str], used: Collection[str | None]
    ) -> Value:
        """Declare an input of text, as (rows, 1) indices in `labels`: -1 if unseen, NaN if blank.

        A value matches a label exactly, or else after `normalize_label`. The graph only compares
        the result with the indices of the `used` labels, so another spelling of the rest may be -1.
        """

    @abstractmethod
    def add_constant(self, array: NDArray[Any]) -> Value: ...

    @abstractmethod
    def add_operation(self, operation: str, operands: Sequence[Value]) -> Value: ...

    @abstractmethod
    def take(self, x: Value, indices: ArrayLike, axis: int = 1) -> Value:
        """Select `indices` along `axis`, keeping that axis."""

    @abstractmethod
    def concatenate(self, parts: Sequence[Value], axis: int = 1) -> Value: ...

    @abstractmethod
    def reshape(self, x: Value, *shape: int) -> Value:
        """Reshape to (rows, *shape)."""

    @abstractmethod
    def softmax(self, x: Value) -> Value:
        """Apply the softmax along each row."""

    @abstractmethod
    def select_argmax_label(self, x: Value, labels: NDArray[Any]) -> Value:
        """Return the label of each row's largest entry, with shape (rows, 1)."""

    @abstractmethod
    def serialize(self, outputs: Mapping[str, Value]) -> bytes:
        """Return the file that computes these (rows, 1) outputs by name, each as a flat array."""
