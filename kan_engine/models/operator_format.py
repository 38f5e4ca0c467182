"""The keys of an operator model's state. As in `file_format`, the literals are the format."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.archive import State
from kan_engine.arrays import FloatArray, as_array
from kan_engine.data.operator.encoding import OperatorEncoding
from kan_engine.data.operator.sensors import Sensors
from kan_engine.models.file_format import (
    read_column_scaling,
    read_function,
    write_column_scaling,
    write_function,
)
from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.spec.card import ModelCard
from kan_engine.spec.operator import OperatorTask


def write_operator_state(encoding: OperatorEncoding, operator: DeepOperator) -> State:
    """Return all but `operator.branch`, which is the file's function."""
    return {
        "scalings": [
            write_column_scaling(encoding.scalings[name]) for name in encoding.task.columns[1:]
        ],
        "sensors": [
            {"axes": each.axes, "points": torch.tensor(each.points), "max_gap": each.max_gap}
            for each in encoding.sensors
        ],
        "mean": torch.tensor(encoding.mean),
        "components": torch.tensor(encoding.components),
        "feature_scale": encoding.feature_scale,
        "max_norms": encoding.max_norms,
        "trunk": write_function(operator.trunk),
        "linear": operator.correction and write_function(operator.linear),
        "correction_scale": operator.correction_scale,
    }


def read_operator_state(
    card: ModelCard, function: Function, state: State
) -> tuple[OperatorEncoding, DeepOperator]:
    """Raises `ValueError` if the parts are inconsistent."""
    if not isinstance(task := card.task, OperatorTask):
        raise ValueError(f"its task has the kind {task.kind!r}, not 'operator'.")
    scalings = map(read_column_scaling, state["scalings"])
    kept_norm, discarded_norm = map(float, state["max_norms"])
    encoding = OperatorEncoding(
        task=task,
        scalings=dict(zip(task.columns[1:], scalings, strict=True)),
        sensors=[
            _read_sensors(name, each, len(task.coordinates))
            for name, each in zip(task.functions, state["sensors"], strict=True)
        ],
        mean=_read_array(state["mean"], 1),
        components=_read_array(state["components"], 2),
        feature_scale=float(state["feature_scale"]),
        max_norms=(kept_norm, discarded_norm),
    )
    branch, trunk = _require_network(function), _require_network(read_function(state["trunk"]))
    operator = DeepOperator(trunk, branch)
    if state["linear"]:
        linear = _require_network(read_function(state["linear"]))
        operator = DeepOperator(trunk, linear, branch, float(state["correction_scale"]))
    sensor_count = sum(len(each.points) for each in encoding.sensors)
    branch_shape = encoding.feature_count, branch.output_count
    shapes = {
        "mean": (encoding.mean.shape, (sensor_count,)),
        "components": (encoding.components.shape[:1], (sensor_count,)),
        "branch": (_get_shape(branch), branch_shape),
        "linear map": (_get_shape(operator.linear), branch_shape),
        "trunk": (_get_shape(trunk), (len(task.coordinates), len(task.targets) * branch_shape[1])),
    }
    for name, (actual, expected) in shapes.items():
        if actual != expected:
            raise ValueError(f"its {name} must have shape {expected}, got {actual}.")
    return encoding, operator


def _read_sensors(name: str, state: State, coordinate_count: int) -> Sensors:
    axes, points = tuple(map(int, state["axes"])), _read_array(state["points"], 2)
    if not (points.size and points.shape[1] == len(axes) and {*axes} <= {*range(coordinate_count)}):
        raise ValueError(f"the sensors of {name!r} have shape {points.shape} on the axes {axes}.")
    return Sensors(name, axes, points, float(state["max_gap"]))


def _read_array(tensor: Tensor, dimension_count: int) -> FloatArray:
    array = as_array(tensor)
    if array.ndim != dimension_count or not np.isfinite(array).all():
        raise ValueError(f"an array must be finite with {dimension_count} axes, got {array.shape}.")
    return array


def _require_network(function: Function) -> Network:
    if not isinstance(function, Network) or function.weights.dtype != torch.float64:
        raise ValueError("its branch and trunk must be float64 networks.")
    return function


def _get_shape(network: Network) -> tuple[int, ...]:
    return network.input_count, network.output_count
