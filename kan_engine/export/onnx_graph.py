"""The ONNX back end: float64 throughout, with one named input per column."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import TensorProto, helper, numpy_helper

from kan_engine.data.cells import normalize_label
from kan_engine.export.label_patterns import build_label_pattern
from kan_engine.expressions.graph import OPERATIONS, Graph, Value

OPSETS = {"": 20, "ai.onnx.ml": 4}


class OnnxGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[str, tuple[Value, int]] = {}
        self._constants: dict[str, NDArray[Any]] = {}
        self._nodes: list[tuple[str, Sequence[Value], Value, dict[str, Any]]] = []
        self._types: dict[str, int] = {}
        """The element types of the outputs that are not float64."""

    def add_number_input(self, column: str) -> Value:
        return self._add_input(column, TensorProto.DOUBLE)

    def add_category_input(
        self, column: str, labels: Sequence[str], used: Collection[str | None]
    ) -> Value:
        text = self._add_input(column, TensorProto.STRING)
        code = self._add_node(
            "LabelEncoder",
            text,
            domain="ai.onnx.ml",
            keys_strings=[*labels, ""],
            values_floats=[*map(float, range(len(labels))), np.nan],
            default_float=-1.0,
        )
        code = self._add_node("Cast", code, to=TensorProto.DOUBLE)
        # StringNormalizer would depend on the locales installed where the file runs.
        fallback = self.to_value(-1.0)
        for normalized, index in {normalize_label(n): i for i, n in enumerate(labels)}.items():
            if labels[index] in used:
                matches = self._add_node(
                    "RegexFullMatch", text, pattern=build_label_pattern(normalized)
                )
                fallback = self.apply("where", matches, index, fallback)
        return self.apply("where", self.apply("<", code, 0), fallback, code)

    def add_constant(self, array: NDArray[Any]) -> Value:
        value = self.create_value()
        self._constants[value.name] = array
        return value

    def add_operation(self, operation: str, operands: Sequence[Value]) -> Value:
        if operation in _COMPOSITE_FUNCTIONS:
            return _COMPOSITE_FUNCTIONS[operation](*operands)
        if operation == "atan":
            return self._add_atan(*operands)
        return self._add_node(OPERATIONS[operation].onnx, *operands)

    def take(self, x: Value, indices: ArrayLike, axis: int = 1) -> Value:
        return self._add_node(
            "Gather", x, self.add_constant(np.asarray(indices, np.int64)), axis=axis
        )

    def concatenate(self, parts: Sequence[Value], axis: int = 1) -> Value:
        return self._add_node("Concat", *parts, axis=axis)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self._add_node("Reshape", x, self.add_constant(np.array([-1, *shape], np.int64)))

    def softmax(self, x: Value) -> Value:
        return self._add_node("Softmax", x, axis=1)

    def select_argmax_label(self, x: Value, labels: NDArray[Any]) -> Value:
        labels = labels.astype(object) if labels.dtype.kind == "U" else labels
        value = self._add_node(
            "Gather", self.add_constant(labels), self._add_node("ArgMax", x, axis=1)
        )
        self._types[value.name] = helper.np_dtype_to_tensor_dtype(labels.dtype)
        return value

    def serialize(self, outputs: Mapping[str, Value]) -> bytes:
        results = {
            name: (self.reshape(value), self._types.get(value.name, TensorProto.DOUBLE))
            for name, value in outputs.items()
        }
        public_names = {value.name: name for name, (value, _) in (self._inputs | results).items()}
        # Longer than any run of underscores that starts a column's name, so no names collide.
        prefix = "_" * (
            1 + max(len(name) - len(name.lstrip("_")) for name in public_names.values())
        )

        def get_name(value: Value) -> str:
            return public_names.get(value.name, prefix + value.name)

        def declare_values(values: Mapping[str, tuple[Value, int]]) -> list[Any]:
            return [helper.make_tensor_value_info(n, t, ["rows"]) for n, (_, t) in values.items()]

        nodes = [
            helper.make_node(
                operator_type, list(map(get_name, operands)), [get_name(result)], **attributes
            )
            for operator_type, operands, result, attributes in self._nodes
        ]
        constants = [numpy_helper.from_array(a, prefix + n) for n, a in self._constants.items()]
        graph = helper.make_graph(
            nodes, "kansmith", declare_values(self._inputs), declare_values(results), constants
        )
        opsets = [helper.make_opsetid(*pair) for pair in OPSETS.items()]
        model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="kansmith")
        return model.SerializeToString()

    def _add_input(self, column: str, element_type: int) -> Value:
        self._inputs[column] = (self.create_value(), element_type)
        return self.reshape(self._inputs[column][0], 1)

    def _add_node(self, operator_type: str, *operands: Value, **attributes: Any) -> Value:
        result = self.create_value()
        self._nodes.append((operator_type, operands, result, attributes))
        return result

    def _add_atan(self, x: Value) -> Value:
        """Compute in float32, and refine by adding the tangent of the remaining angle."""
        x = self.clip(x, -1e30, 1e30)
        estimate = self._add_node("Atan", self._add_node("Cast", x, to=TensorProto.FLOAT))
        estimate = self._add_node("Cast", estimate, to=TensorProto.DOUBLE)
        sine, cosine = _apply_function("sin", estimate), _apply_function("cos", estimate)
        return estimate + (x * cosine - sine) / (cosine + x * sine)


def _apply_function(name: str, x: Value) -> Value:
    return x.graph.apply(name, x)


_COMPOSITE_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "tan": lambda x: _apply_function("sin", x) / _apply_function("cos", x),
    "asin": lambda x: _apply_function("atan", x / _apply_function("sqrt", (-x + 1) * (x + 1))),
    "acos": lambda x: _apply_function("atan", _apply_function("sqrt", (-x + 1) / (x + 1))) * 2,
    "cosh": lambda x: (_apply_function("exp", x) + _apply_function("exp", -x)) / 2,
    "sinh": lambda x: _apply_function("tanh", x) * _apply_function("cosh", x),
    "asinh": lambda x: (
        _apply_function("sign", x)
        * _apply_function("log", _apply_function("abs", x) + _apply_function("sqrt", x * x + 1))
    ),
    "acosh": lambda x: _apply_function("log", x + _apply_function("sqrt", (x - 1) * (x + 1))),
    "atanh": lambda x: _apply_function("log", (x + 1) / (-x + 1)) / 2,
}
"""ONNX Runtime has these, and the arctangent, only in float32."""
