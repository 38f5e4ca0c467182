"""A whole model as graph operations: reading its columns, its function, and its outputs."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce, singledispatch

import numpy as np

from kan_engine.data.column_scaling import ColumnScaling
from kan_engine.data.decoding import ClassDecoding, RegressionDecoding
from kan_engine.data.encoding import Encoding, Feature
from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.export.local_correction import write_corrections
from kan_engine.export.networks import write_network
from kan_engine.expressions.graph import Graph, Value
from kan_engine.models.base import Model
from kan_engine.models.ode import OdeModel
from kan_engine.models.table import TableModel
from kan_engine.networks.ensemble import Ensemble
from kan_engine.networks.formula import Formula
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LocalCorrection
from kan_engine.networks.network import Network
from kan_engine.networks.vector_field import FieldLayout
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.expression import Expression, Variable

_X = Variable("x")


@singledispatch
def write_model(model: Model, graph: Graph) -> dict[str, Value]:
    """Declare the model's inputs in `graph`, and return its outputs by name.

    A model class supports export by registering a writer with `write_model.register`.
    """
    raise InputError("wrong_model_kind", f"This is {model.description}, which has no export.")


@write_model.register
def _write_table_model(model: TableModel, graph: Graph) -> dict[str, Value]:
    outputs = write_function(model.function, _write_encoding(graph, model.encoding))
    if isinstance(model.decoding, RegressionDecoding):
        return _write_regression_outputs(model.decoding, outputs)
    return _write_class_outputs(model.decoding, outputs)


@write_model.register
def _write_ode_model(model: OdeModel, graph: Graph) -> dict[str, Value]:
    scaling, field = model.scaling, model.function
    variables = {name: graph.add_number_input(name) for name in scaling.variables}
    terms = []
    if field.known_rates:
        terms.append(_write_expressions(graph, field.known_rates.expressions, variables))
    if field.network:
        terms.append(_write_network_rates(graph, field.network, field.layout, scaling, variables))
    rates = reduce(operator.add, terms)
    states = enumerate(model.task.all_states)
    return {f"d({name})/dt": graph.take(rates, [index]) for index, name in states}


def write_function(function: Function, x: Value) -> Value:
    """Write any function of a table, from (rows, inputs) to (rows, outputs)."""
    if isinstance(function, LocalCorrection):
        base_values = write_function(function.base, x)
        return base_values * function.base_weight + write_corrections(function, x)
    if isinstance(function, Ensemble):
        pairs = zip(function.members, function.member_weights, strict=True)
        return reduce(operator.add, (write_network(member, x) * weight for member, weight in pairs))
    if isinstance(function, Formula):
        variables = {
            name: x.graph.take(x, [index]) for index, name in enumerate(function.variables)
        }
        return _write_expressions(x.graph, function.expressions, variables)
    assert isinstance(function, Network)
    return write_network(function, x)


def _write_encoding(graph: Graph, encoding: Encoding) -> Value:
    cells = {c.name: (c, _add_column_input(graph, c, encoding.features)) for c in encoding.columns}
    return graph.concatenate(
        [_write_feature(feature, *cells[feature.column]) for feature in encoding.features]
    )


def _add_column_input(graph: Graph, column: ModelColumn, features: Sequence[Feature]) -> Value:
    if column.type in ("category", "text"):
        used = {feature.category for feature in features if feature.column == column.name}
        return graph.add_category_input(column.name, column.categories or (), used)
    if column.type == "datetime":
        return graph.add_datetime_input(column.name, column.time_column)
    return graph.add_number_input(column.name)


def _write_feature(feature: Feature, column: ModelColumn, cell: Value) -> Value:
    graph = cell.graph
    if feature.category is not None:
        labels = column.categories or ()
        code = labels.index(feature.category) if feature.category in labels else np.nan
        x = graph.apply("where", graph.apply("==", cell, code), 1, 0)
    else:
        present, missing = (0, 1) if feature.is_missing_flag else (cell, feature.fill_value)
        x = graph.apply("where", graph.is_finite(cell), present, missing)
    return write_scaling(feature.scaling, x)


def write_scaling(scaling: ColumnScaling, x: Value) -> Value:
    transformed = scaling.transform.build_expression(_X)
    argument = _write_argument(scaling, x)
    return x.graph.add_expression(scaling.standardize_expression(transformed), {_X.name: argument})


def _write_argument(scaling: ColumnScaling, x: Value) -> Value:
    """Write the argument of a scaling's transform, clipped to its domain."""
    argument = x.graph.add_expression(scaling.build_argument(_X), {_X.name: x})
    is_clipped = scaling.transform.requires_positive_argument
    return x.graph.apply("maximum", argument, scaling.floor) if is_clipped else argument


def _write_regression_outputs(decoding: RegressionDecoding, outputs: Value) -> dict[str, Value]:
    graph, targets = outputs.graph, zip(decoding.targets, decoding.scalings, strict=True)
    return {
        name: graph.add_expression(
            scaling.invert_expression(_X), {_X.name: graph.take(outputs, [index])}
        )
        for index, (name, scaling) in enumerate(targets)
    }


def _write_class_outputs(decoding: ClassDecoding, logits: Value) -> dict[str, Value]:
    graph = logits.graph
    probabilities = graph.softmax(
        logits * np.array([0.0, 1.0]) if len(decoding.output_names) == 1 else logits
    )
    columns = {
        name: graph.take(probabilities, [index])
        for index, name in enumerate(decoding.probability_columns)
    }
    return {
        decoding.target: graph.select_argmax_label(probabilities, np.array(decoding.classes)),
        **columns,
    }


def _write_network_rates(
    graph: Graph,
    network: Function,
    layout: FieldLayout,
    scaling: OdeScaling,
    variables: Mapping[str, Value],
) -> Value:
    """Write the network's term of each rate, (rows, states), in the user's units."""
    transformed = dict(variables)
    for name, transform in scaling.transforms.items():
        transformed[name] = write_scaling(transform, variables[name])
    scaled = (graph.concatenate(list(transformed.values())) - scaling.center) / scaling.scale
    inputs = graph.reshape(graph.take(scaled, layout.input_indices.ravel()), network.input_count)
    state_indices = layout.output_indices.ravel()
    outputs = graph.reshape(write_function(network, inputs), len(state_indices))
    if layout.output_projection is not None:
        outputs = outputs @ layout.output_projection
    # A state without a network term takes the first output, multiplied by zero.
    output_indices, factors = np.zeros(scaling.state_count, int), np.zeros(scaling.state_count)
    output_indices[state_indices] = range(len(state_indices))
    factors[state_indices] = scaling.rate_scale[state_indices]
    rates = graph.take(outputs, output_indices) * factors
    if not scaling.transforms:
        return rates
    columns = []
    for index, name in enumerate(scaling.variables[: scaling.state_count]):
        transform = scaling.transforms.get(name, ColumnScaling())
        argument = _write_argument(transform, variables[name])
        derivative = transform.transform.build_derivative(_X) * transform.slope
        divisor = graph.add_expression(derivative, {_X.name: argument})
        columns.append(graph.take(rates, [index]) / divisor)
    return graph.concatenate(columns)


def _write_expressions(
    graph: Graph, expressions: Sequence[Expression], variables: Mapping[str, Value]
) -> Value:
    """Write (rows, expressions). Adding a zero column broadcasts constant expressions to rows."""
    zeros = graph.apply("where", graph.is_finite(next(iter(variables.values()))), 0, 0)
    return graph.concatenate(
        [zeros + graph.add_expression(each, variables) for each in expressions]
    )
