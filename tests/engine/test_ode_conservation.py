"""Conserved quantities, and constants that several rates share."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.profile import profile_frame
from kan_engine.export import export_model
from kan_engine.spec.run import RunSpec
from kan_engine.symbolic.forms import Factor, Input, Term
from kan_engine.tasks.ode.formulas.fluxes import FluxSpace
from kan_engine.tasks.ode.formulas.rate_forms import make_rate_description_length
from tests.support.dynamics import ADDITIVE, fit, integrate, make_trajectory_table, simulate
from tests.support.exports import RUNNERS

STATES = ("A", "B", "C")
LAW = np.array([1.0, 1.0, 0.5])
CONSERVED = {"conserved": ["A + B + C/2"]}
BRIEF = {"network": ADDITIVE, "training": {"max_steps": 25}}
CHAIN = {"A": "-k1*A", "B": "k1*A - k2*B", "C": "2*k2*B"}


def make_chain_table(noise=0.01, yield_factor=2.0, times=None):
    def compute_rates(_, u):
        return [-0.8 * u[0], 0.8 * u[0] - 0.35 * u[1], yield_factor * 0.35 * u[1]]

    times = np.linspace(0, 5, 40) if times is None else times
    return make_trajectory_table(times, integrate(compute_rates, [2, 0.3, 0], times), STATES, noise)


def assert_conserves(model):
    """The law holds far from the training data, after a round trip through the model file."""
    path = simulate(kan_engine.load_model(model.to_bytes()), [0.4, 1.7, 3.0], np.linspace(0, 2, 9))
    assert np.ptp(path, axis=0).min() > 0.01
    np.testing.assert_allclose(path @ LAW, path[0] @ LAW, rtol=1e-12)


def resolve_run(formula=False, **task):
    task = {"kind": "ode", "time": "t", "states": STATES} | CONSERVED | task
    return RunSpec(task=task, formula=formula).resolve_columns(profile_frame(make_chain_table()))


@pytest.fixture(scope="module")
def network_model():
    return fit(make_chain_table(), STATES, CONSERVED, **BRIEF)


def test_network_conserves(network_model):
    assert network_model.card.metrics.train.r2 > 0.99
    assert_conserves(network_model)


def test_projected_derivatives_match_autograd(network_model):
    field, x = network_model.function, torch.linspace(-1, 1, 12, dtype=torch.float64).view(4, 3)
    by_inputs, by_weights = torch.func.jacrev(field.forward, argnums=(0, 1))(x, field.weights.data)
    actual = field.linearize(x, field.weights.data)
    torch.testing.assert_close(actual.weight_jacobian, by_weights.permute(2, 1, 0))
    torch.testing.assert_close(actual.input_jacobian, by_inputs.sum(2).permute(2, 1, 0))


@pytest.mark.parametrize("export_format", RUNNERS)
def test_export_conserves(network_model, export_format):
    data = export_model(network_model, export_format).data
    rates = RUNNERS[export_format](data, {"A": [0.4], "B": [1.7], "C": [3.0]})
    rates = np.ravel([rates[f"d({name})/dt"] for name in STATES])
    assert abs(rates @ LAW) < 1e-14 < 0.01 < np.abs(rates).min()


@pytest.mark.parametrize(
    "edit",
    [
        {"kind": "remove_edge", "layer": 1, "source": 2, "target": 0},
        {"kind": "symbolify", "functions": ["linear"], "min_r2": 0},
    ],
)
def test_edited_network_conserves(network_model, edit):
    spec = {"task": network_model.task, "edits": [edit], "training": {"max_steps": 10}}
    fitted = kan_engine.fit(make_chain_table(), spec, parent=network_model)
    assert (fitted.formula_model is not None) == (edit["kind"] == "symbolify")
    for model in filter(None, fitted[1:]):
        assert_conserves(model)


def test_network_balances_known_term():
    model = fit(make_chain_table(), STATES, CONSERVED | {"known": {"A": "-k*A"}}, **BRIEF)
    assert model.card.metrics.train.r2 > 0.99
    assert_conserves(model)


def test_law_determines_hidden_state():
    table = make_chain_table()
    task = CONSERVED | {"hidden_states": ["B"], "initial": {"B": 0.3}}
    model = fit(table, ("A", "C"), task, **BRIEF)
    assert model.card.metrics.train.r2 > 0.99


@pytest.mark.parametrize(
    ("formula", "times"),
    [(True, None), ({"expressions": {"A": "-k*A"}}, None), (True, np.geomspace(1e-3, 5, 30))],
    ids=["searched", "partly_typed", "multiscale"],
)
def test_formula_conserves_despite_data(formula, times):
    table = make_chain_table(yield_factor=2.01, times=times)
    task = {"kind": "ode", "time": "t", "states": STATES} | CONSERVED
    model = kan_engine.fit(table, {"task": task, "formula": formula} | BRIEF).formula_model
    assert len(model.card.formula.constants) == 2
    assert_conserves(model)


@pytest.mark.parametrize(
    ("yield_factor", "expected"),
    [(1.0, "c2*B"), (2.0, "2*c2*B"), (1.4, "c3*B")],
)
def test_rates_share_constants_where_data_supports_it(yield_factor, expected):
    model = fit(make_chain_table(yield_factor=yield_factor), STATES, formula=True, **BRIEF)
    templates = model.card.formula.templates
    assert templates["A"] == "-c1*A"
    assert templates["B"].startswith("c1*A")
    assert templates["C"] == expected


@pytest.mark.parametrize(
    "task",
    [
        {"known": CHAIN, "learned": []},
        {"known": CHAIN | {"A": "-A/tau", "B": "(A - r*B)/tau", "C": "B*r*2/tau"}, "learned": []},
        {"known": CHAIN | {"C": "y*k2*B"}, "learned": [], "bounds": {"y": [2, 2]}},
        {"known": {"A": "-k*A", "B": "q*sqrt(A - B)"}},
    ],
)
def test_balanced_equations_are_accepted(task):
    assert resolve_run(**task).task.conserved


@pytest.mark.parametrize(
    ("request_fields", "code"),
    [
        ({"known": CHAIN | {"C": "2*k3*B"}, "learned": []}, "invalid_task"),
        ({"known": CHAIN | {"C": "2*k2*B + 1e-9*A"}, "learned": []}, "invalid_task"),
        ({"known": CHAIN | {"C": "2*k2*B + exp(-15000/A)"}, "learned": []}, "invalid_task"),
        ({"known": {"A": "-k*A"}, "learned": []}, "invalid_task"),
        ({"field": {"spacing": 1}}, "invalid_task"),
        ({"formula": {"expressions": CHAIN | {"C": "k2*B"}}}, "invalid_formula"),
    ],
)
def test_unbalanced_equations_are_refused(request_fields, code):
    with pytest.raises(kan_engine.InputError) as error:
        resolve_run(**request_fields)
    assert error.value.code == code


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([0, 0, 1, 2, -1, 0.3]), min_size=4, max_size=4), max_size=3)
)
def test_every_move_keeps_the_laws(laws):
    space = FluxSpace(4, laws, make_rate_description_length(4))
    terms = [Term((Factor(input=Input(index % 2)),), 1.0 + index / 10) for index in range(4)]
    fluxes = space.split_forms([(term,) for term in terms])
    systems = [
        fluxes,
        *space.iter_removals(fluxes),
        *space.iter_merges(fluxes),
        *(space.replace_rate(fluxes, index, (Term(),)) for index in range(4)),
    ]
    stoichiometries = [flux.stoichiometry for system in systems for flux in system]
    stoichiometries += space.list_stoichiometries(with_transfers=True)
    products = np.reshape(laws, (-1, 4)) @ np.reshape(stoichiometries, (-1, 4)).T
    np.testing.assert_allclose(products, 0, atol=1e-12)
