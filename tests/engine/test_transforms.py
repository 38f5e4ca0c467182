"""Transforms and the scalings that apply them, for table columns and ODE variables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import kan_engine
from kan_engine.archive import pack_state, unpack_state
from kan_engine.data.column_scaling import ColumnScaling, MatrixScaling
from kan_engine.data.transforms.registry import TRANSFORMS
from kan_engine.export import export_model
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.models.ode import OdeModel
from kan_engine.simplify.listing import list_edges
from kan_engine.spec.expression import Number, Variable
from kan_engine.spec.simulation import RatesSpec, SimulationSpec
from tests.support.exports import RUNNERS, assert_same
from tests.support.tables import ADDITIVE, raises_input_error

VALUES = np.linspace(-3, 0.4, 9)
STATE_TRANSFORMS = {
    "u": ColumnScaling(nonlinearity="log", floor=1e-9),
    "v": ColumnScaling(nonlinearity="asinh", slope=100.0),
}
POINTS = pd.DataFrame({"u": [1.0, 1e-2, 1e-4], "v": [2.0, 0.2, 0.02]})
EXPECTED_RATES = {"u": -2 * POINTS.u, "v": -POINTS.v}


def make_scaling(name):
    return ColumnScaling(nonlinearity=name, slope=-2.0, offset=1.0, shift=0.3, scale=1.7)


def evaluate_at(expression, values):
    result = evaluate_expression(expression, {"x": torch.from_numpy(values)})
    return result.expand(len(values)).numpy()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivative_and_expressions_match_values(name):
    scaling, step = make_scaling(name), 1e-6
    differences = scaling.transform_values(VALUES + step) - scaling.transform_values(VALUES - step)
    derivatives = scaling.compute_derivatives(VALUES)
    assert derivatives == pytest.approx(differences / (2 * step), rel=1e-6)
    assert evaluate_at(scaling.build_derivative(Variable("x")), VALUES) == pytest.approx(
        derivatives
    )
    assert evaluate_at(scaling.transform_expression(Variable("x")), VALUES) == pytest.approx(
        scaling.transform_values(VALUES)
    )


@pytest.mark.parametrize("name", sorted(TRANSFORMS.keys() - {"sin"}))
def test_inverse_recovers_values(name):
    scaling = make_scaling(name)
    scaled = scaling.transform_values(VALUES)
    assert scaling.invert_values(scaled) == pytest.approx(VALUES)
    assert evaluate_at(scaling.invert_expression(Variable("x")), scaled) == pytest.approx(VALUES)
    assert np.isfinite(scaling.invert_values(np.array([-1e9, 1e9]))).all()


def test_matrix_scaling_matches_column_scalings():
    scalings = [make_scaling(name) for name in 2 * [*TRANSFORMS]]
    values = np.random.default_rng(0).normal(size=(20, len(scalings)))
    expected = [s.transform_values(column) for s, column in zip(scalings, values.T, strict=True)]
    np.testing.assert_array_equal(MatrixScaling(scalings).transform_in_place(values).T, expected)


def fit_decay(**task_fields):
    """Fit u' = -2u and v' = -v over several decades, with `STATE_TRANSFORMS` applied."""
    times = np.linspace(0, 5, 40)
    frame = pd.DataFrame({"t": times, "u": np.exp(-2 * times), "v": 2 * np.exp(-times)})
    task = {"kind": "ode", "time": "t", "states": ["u", "v"]} | task_fields
    spec = {"task": task, "network": ADDITIVE, "training": {"max_steps": 1}}
    initial = kan_engine.fit(frame, spec).model
    scaling = replace(
        initial.scaling,
        center=np.array([-5.0, 3.5]),
        scale=np.array([5.0, 2.5]),
        transforms=STATE_TRANSFORMS,
    )
    field = initial.function
    if known := field.known_rates:
        field = type(field)(field.layout, field.network, type(known)(known.expressions, scaling))
    parent = OdeModel(initial.card, field, scaling, initial.noise, np.ones(2), initial.split)
    # A run keeps its parent's scaling.
    model = kan_engine.fit(
        frame, {"task": task, "training": {"max_steps": 60}}, parent=parent
    ).model
    return frame, kan_engine.load_model(model.to_bytes())


@pytest.fixture(scope="module", params=[{}, {"known": {"u": "-2*u"}}], ids=["network", "hybrid"])
def decay(request):
    return fit_decay(**request.param)


def test_transformed_states_keep_relative_accuracy(decay):
    frame, model = decay
    assert model.scaling.transforms == STATE_TRANSFORMS
    request = SimulationSpec(initial={"u": 1.0, "v": 2.0}, times=frame.t.tolist())
    for name, values in model.simulate(request).states.items():
        np.testing.assert_allclose(values, frame[name], rtol=0.02)


def test_rates_and_exports_apply_chain_rule(decay):
    _, model = decay
    rates = pd.DataFrame(model.rates(RatesSpec(rows=POINTS.to_dict("records"))).rates)
    np.testing.assert_allclose(rates, pd.DataFrame(EXPECTED_RATES), rtol=0.1)
    expected = {f"d({name})/dt": values.to_numpy() for name, values in rates.items()}
    for export_format, run in RUNNERS.items():
        assert_same(run(export_model(model, export_format).data, POINTS), expected)


def test_edge_listing_names_state_transforms(decay):
    diagram = list_edges(decay[1])
    assert [node.reads for node in diagram.inputs] == ["log(u)", "asinh(100*v)"]
    assert diagram.layers[-1].nodes[-1].reads == "d(asinh(100*v))/dt"


def test_rate_expressions_apply_chain_rule(decay):
    scaling, scaled_rates = decay[1].scaling, np.array([[0.5, -2.0]])
    expected = scaling.invert_rates(scaled_rates, POINTS.to_numpy())
    variables = {
        name: torch.tensor(values.tolist(), dtype=torch.float64) for name, values in POINTS.items()
    }
    for index, scaled_rate in enumerate(scaled_rates[0]):
        rate = scaling.invert_rate_expression(index, Number(scaled_rate))
        np.testing.assert_allclose(evaluate_expression(rate, variables), expected[:, index])
        rescaled = scaling.transform_rate_expression(index, rate)
        np.testing.assert_allclose(evaluate_expression(rescaled, variables), scaled_rate)


def test_state_outside_log_domain_is_rejected(decay):
    _, model = decay
    with raises_input_error("outside_domain", "'u'"):
        model.simulate(SimulationSpec(initial={"u": 0.0, "v": 1.0}, times=[0, 1]))
    with raises_input_error("outside_domain", "'u'"):
        model.rates(RatesSpec(rows=[{"u": 1.0, "v": -1.0}, {"u": -1.0, "v": 1.0}]))


@pytest.mark.parametrize(
    "transform",
    [["u", {"curve": "unknown"}], ["u", {"curve": "sin"}], ["u", {"scale": 2}], ["w", {}]],
)
def test_file_with_invalid_state_transform_is_rejected(decay, transform):
    stored = unpack_state(decay[1].to_bytes())
    stored["state"]["scaling"]["transforms"] = [transform]
    with raises_input_error("damaged_model"):
        kan_engine.load_model(pack_state(stored))
