"""The NumPy back end: a Python module that needs nothing else."""

import base64
import math
from collections.abc import Collection, Mapping, Sequence
from string import Template
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kan_engine.expressions.graph import OPERATIONS, Graph, Value

MAX_LITERAL_ELEMENTS = 64
"""A larger array of numbers is written as its bytes, which load much faster."""
CHUNK_ELEMENTS = 1 << 22
"""Rows times constants. A chunk keeps all of its intermediate arrays, which grow with both."""

MODULE_TEMPLATE = Template('''\
"""A model from Kansmith, in NumPy alone: predict({"column": [values], ...})."""

import base64
import datetime

import numpy as np

INPUTS = $inputs
OUTPUTS = $outputs


def predict(columns):
    """Map INPUTS, by name, from a dict of lists or a DataFrame to a dict of OUTPUTS' arrays."""
    missing_names = [name for name in INPUTS if name not in columns]
    if missing_names:
        raise KeyError(f"The model needs the column(s) {missing_names}.")
    cells = np.stack([$readers], axis=1)
    with np.errstate(all="ignore"):
        starts = range(0, len(cells) or 1, $chunk_rows)
        parts = [_compute_outputs(cells[start : start + $chunk_rows]) for start in starts]
    return {name: np.concatenate(part)[:, 0] for name, part in zip(OUTPUTS, zip(*parts))}


def _is_missing(value):
    return not value if isinstance(value, str) else str(value) in ("None", "nan", "NaT", "<NA>")


def _convert_values(values, convert_value):
    return np.array([np.nan if _is_missing(v) else convert_value(v) for v in values], np.float64)


def _read_numbers(values):
    def convert_value(value):
        if isinstance(value, str):  # Whether "1.234" is above 1,000 depends on its source.
            raise TypeError(f"A number column holds the text {value!r}. Convert it to a number.")
        return value

    array = np.asarray(values)
    if array.dtype.kind in "fiub":
        return array.astype(np.float64)
    return _convert_values(values, convert_value)


def _read_datetimes(values):
    def convert_value(value):
        if isinstance(value, (int, float, np.number)):
            raise TypeError(f"A datetime column holds the number {value!r}. Give a datetime.")
        time = datetime.datetime.fromisoformat(str(value).replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or datetime.timezone.utc).timestamp()

    array = np.asarray(values)
    if array.dtype.kind == "M":
        return (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return _convert_values(values, convert_value)


def _set_time_of_day(seconds, columns, name):
    def convert_value(value):
        if isinstance(value, (int, float, np.number)):
            return value
        time = datetime.time.fromisoformat(str(value))
        return 3600 * time.hour + 60 * time.minute + time.second + time.microsecond / 1e6

    times = _convert_values(columns[name], convert_value) if name in columns else np.nan
    return np.where(np.isnan(times), seconds, seconds // 86400 * 86400 + times)


def _read_categories(values, labels):
    def normalize(label):
        return label.lower().removesuffix(".0")

    codes = {label: code for code, label in enumerate(labels)}
    normalized_codes = {normalize(label): code for label, code in codes.items()}

    def convert_value(value):
        label = str(int(value) if isinstance(value, float) and value.is_integer() else value)
        return codes.get(label, normalized_codes.get(normalize(label), -1))

    return _convert_values(values, convert_value)


def _unpack_array(text, shape):
    return np.frombuffer(base64.b64decode(text), dtype="<f8").reshape(shape)


def _compute_outputs(cells):
    $lines
    return ($results,)


$constants
''')


class NumpyGraph(Graph):
    """Users' text is written only through `repr`, so it stays a string literal."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[str, str] = {}
        self._constants: list[str] = []
        self._lines: list[str] = []
        self._element_count = 1

    def add_number_input(self, column: str) -> Value:
        return self._add_input(column, f"_read_numbers(columns[{column!r}])")

    def add_datetime_input(self, column: str, time_column: str | None = None) -> Value:
        reader = f"_read_datetimes(columns[{column!r}])"
        if time_column is not None:
            reader = f"_set_time_of_day({reader}, columns, {time_column!r})"
        return self._add_input(column, reader)

    def add_category_input(
        self, column: str, labels: Sequence[str], used: Collection[str | None]
    ) -> Value:
        return self._add_input(column, f"_read_categories(columns[{column!r}], {list(labels)!r})")

    def add_constant(self, array: NDArray[Any]) -> Value:
        if not array.ndim and math.isfinite(array):
            return Value(self, repr(array.item()))
        if array.dtype.kind == "f" and (
            array.size > MAX_LITERAL_ELEMENTS or not np.isfinite(array).all()
        ):
            packed = base64.b64encode(array.astype("<f8").tobytes()).decode()
            source = f"_unpack_array({packed!r}, {array.shape})"
        else:
            source = f"np.array({array.tolist()!r})"
        value = self.create_value("C")
        self._element_count += array.size
        self._constants.append(f"{value.name} = {source}")
        return value

    def add_operation(self, operation: str, operands: Sequence[Value]) -> Value:
        return self._add_line(OPERATIONS[operation].numpy.format(*(each.name for each in operands)))

    def take(self, x: Value, indices: ArrayLike, axis: int = 1) -> Value:
        return self._add_line(f"{x.name}.take({np.asarray(indices).tolist()}, axis={axis})")

    def concatenate(self, parts: Sequence[Value], axis: int = 1) -> Value:
        return self._add_line(f"np.concatenate([{', '.join(p.name for p in parts)}], axis={axis})")

    def reshape(self, x: Value, *shape: int) -> Value:
        return self._add_line(f"{x.name}.reshape({(-1, *shape)})")

    def softmax(self, x: Value) -> Value:
        exponentials = self._add_line(f"np.exp({x.name} - {x.name}.max(axis=1, keepdims=True))")
        return self._add_line(
            f"{exponentials.name} / {exponentials.name}.sum(axis=1, keepdims=True)"
        )

    def select_argmax_label(self, x: Value, labels: NDArray[Any]) -> Value:
        return self._add_line(f"{self.add_constant(labels).name}[{x.name}.argmax(axis=1)[:, None]]")

    def serialize(self, outputs: Mapping[str, Value]) -> bytes:
        return MODULE_TEMPLATE.substitute(
            inputs=repr(list(self._inputs)),
            outputs=repr(list(outputs)),
            chunk_rows=min(max(CHUNK_ELEMENTS // self._element_count, 64), 4096),
            readers=", ".join(self._inputs.values()),
            lines="\n    ".join(self._lines),
            results=", ".join(value.name for value in outputs.values()),
            constants="\n".join(self._constants),
        ).encode()

    def _add_input(self, column: str, reader: str) -> Value:
        self._inputs[column] = reader
        return self.take(Value(self, "cells"), [len(self._inputs) - 1])

    def _add_line(self, source: str) -> Value:
        value = self.create_value()
        self._lines.append(f"{value.name} = {source}")
        return value
