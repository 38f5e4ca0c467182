"""An operator model as graph operations. A row holds one sample's sensor values and one point."""

import numpy as np

from kan_engine.export.models import write_scaling
from kan_engine.export.networks import write_network
from kan_engine.expressions.graph import Graph, Value
from kan_engine.models.operator import OperatorModel
from kan_engine.spec.base import InputError
from kan_engine.spec.expression import Variable

MAX_SENSORS = 20_000
_X = Variable("x")


def list_sensor_names(model: OperatorModel) -> dict[str, list[str]]:
    """Return each function's inputs, named for their coordinates: `a(0.25)` or `a(0.25, 1)`."""
    scalings = [model.encoding.scalings[name] for name in model.task.coordinates]
    names = {}
    for sensors in model.encoding.sensors:
        columns = []
        for axis, scaled in zip(sensors.axes, sensors.points.T, strict=True):
            values = scalings[axis].invert_values(scaled)
            is_zero = scalings[axis].is_linear & (np.abs(values) < 1e-13 * scalings[axis].scale)
            columns.append(np.where(is_zero, 0.0, values))
        for digits in (6, 9, 12, 17):
            texts = [
                ", ".join(f"{x:.{digits}g}" for x in point) for point in zip(*columns, strict=True)
            ]
            if len(set(texts)) == len(texts):
                break
        names[sensors.name] = [f"{sensors.name}({text})" for text in texts]
    return names


def write_operator_model(model: OperatorModel, graph: Graph) -> dict[str, Value]:
    task, encoding, operator = model.task, model.encoding, model.operator
    sensor_names = list_sensor_names(model)
    if len(encoding.mean) > MAX_SENSORS:
        detail = f"The model has {len(encoding.mean):,} sensors, and exports take {MAX_SENSORS:,}."
        raise InputError("too_large_to_export", detail)
    if clashes := set(task.columns).intersection(
        n for names in sensor_names.values() for n in names
    ):
        detail = f"Column {min(clashes)!r} has the name of an exported sensor. Rename the column."
        raise InputError("ambiguous_export", detail)

    def write_inputs(column: str, names: list[str]) -> Value:
        cells = graph.concatenate([graph.add_number_input(name) for name in names])
        return write_scaling(encoding.scalings[column], cells)

    parts = []
    if sensor_names:
        values = graph.concatenate([write_inputs(*item) for item in sensor_names.items()])
        parts.append((values - encoding.mean) @ (encoding.components / encoding.feature_scale))
    features = graph.concatenate([*parts, *(write_inputs(name, [name]) for name in task.inputs)])
    coefficients = write_network(operator.linear, features)
    if operator.correction:
        coefficients += write_network(operator.correction, features) * operator.correction_scale
    points = graph.concatenate([write_inputs(name, [name]) for name in task.coordinates])
    basis, count = write_network(operator.trunk, points), operator.linear.output_count
    outputs = {}
    for index, name in enumerate(task.targets):
        products = graph.take(basis, index * count + np.arange(count)) * coefficients
        expression = encoding.scalings[name].invert_expression(_X)
        outputs[name] = graph.add_expression(expression, {_X.name: products @ np.ones((count, 1))})
    return outputs
