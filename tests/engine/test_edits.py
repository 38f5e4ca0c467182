"""Edits as runs on a parent model: tables and ODEs, from a trained network to its formula."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import kan_engine
from kan_engine import InputError
from kan_engine.export import export_model
from kan_engine.networks.edited_network import EditedLayer
from kan_engine.networks.ensemble import Ensemble
from kan_engine.nn.derivatives import MAX_JACOBIAN_ELEMENTS
from kan_engine.simplify.listing import list_edges
from kan_engine.spec.simulation import RatesSpec, SimulationSpec
from tests.support.exports import assert_same, run_module
from tests.support.tables import raises_input_error

TASK = {"kind": "regression", "targets": ["f"]}
ADD = {"kind": "add"}


def make_table(target_function, rows=250, low=-1.0, high=1.0):
    points = np.random.default_rng(0).uniform(low, high, (rows, 4))
    frame = pd.DataFrame(points, columns=["idle", "x", "y", "z"])
    return frame.assign(f=target_function(frame.x, frame.y, frame.z))


def train_model(frame, *layers, task=TASK, steps=60, **network):
    spec = {
        "network": {"layers": layers} | network,
        "training": {"max_steps": steps, "polish": False},
    }
    return kan_engine.fit(frame, {"task": task} | spec).model


def apply_edits(parent, frame, *edits, **spec):
    edits = [{"kind": edit} if isinstance(edit, str) else edit for edit in edits]
    return kan_engine.fit(frame, {"task": parent.card.task, "edits": edits} | spec, parent=parent)


def make_edge_edit(kind, layer, source, target, **fields):
    return {"kind": kind, "layer": layer, "source": source, "target": target} | fields


def predict_target(model, frame):
    return model.predict(frame).columns["f"]


def compute_relative_error(model, frame):
    return np.std(predict_target(model, frame) - frame.f) / np.std(frame.f)


def get_edge_functions(model):
    return [[edge.function for edge in layer.edges] for layer in list_edges(model).layers]


@pytest.fixture(scope="module")
def frame():
    return make_table(lambda x, y, z: np.exp(np.sin(np.pi * x) + y**2))


@pytest.fixture(scope="module")
def parent(frame):
    return train_model(frame, {"kind": "add", "width": 3}, ADD, basis="bspline")


@pytest.fixture(scope="module")
def pruned(frame, parent):
    return apply_edits(parent, frame, "sparsify", "prune").model


@pytest.mark.slow
def test_sparsify_prune_symbolify_recovers_formula(frame, pruned):
    fitted = apply_edits(pruned, frame, "symbolify")
    assert fitted.model is fitted.formula_model
    text = fitted.model.card.formula.expressions["f"]
    target_function = sympy.lambdify(sympy.symbols("x y"), sympy.sympify(text))
    assert target_function(1.7, -2.0) == pytest.approx(np.exp(np.sin(np.pi * 1.7) + 4), rel=1e-6)
    assert sympy.sympify(text).count_ops() <= 6, text
    np.testing.assert_allclose(
        predict_target(fitted.network_model, frame), target_function(frame.x, frame.y), rtol=1e-9
    )


def test_prune_reduces_edges_parameters_and_inputs(frame, parent, pruned):
    card = pruned.card
    assert (card.edges, card.task.inputs, card.network.layers[0].width) == (3, ("x", "y"), 1)
    assert (
        card.parameters
        == len(pruned.function.weights)
        == card.network.count_parameters(2, 1).parameters
    )
    assert card.parameters < parent.card.parameters / 4
    assert compute_relative_error(pruned, frame[["x", "y", "f"]]) < 0.02


@pytest.mark.parametrize(("optimizer", "steps"), [("lm", 30), ("lbfgs", 200), ("adam", 400)])
def test_sparsify_suppresses_unused_edges(optimizer, steps):
    frame = make_table(lambda x, y, z: np.sin(2 * x) + y**2)
    initial_model = train_model(frame, {"kind": "add", "width": 3}, ADD, steps=8)
    sparsify = {"kind": "sparsify", "strength": 0.02, "steps": steps}
    sparse = apply_edits(initial_model, frame, sparsify, training={"optimizer": optimizer}).model

    def count_important_edges(model):
        return sum(
            edge.importance > 0.02 for layer in list_edges(model).layers for edge in layer.edges
        )

    assert count_important_edges(sparse) <= count_important_edges(initial_model) - 3
    assert (sparse.card.metrics.optimizer, compute_relative_error(sparse, frame) < 0.15) == (
        optimizer,
        True,
    )
    assert sparse.card.metrics.steps <= steps


@pytest.mark.parametrize("basis", ["rbf", "bspline"])
@pytest.mark.parametrize(
    ("target_function", "layers"),
    [
        (lambda x, y, z: x * y, [{"kind": "lean", "multiplied": 4}]),
        (lambda x, y, z: x * y * z, [{"kind": "lean", "multiplied": 4}]),
        (lambda x, y, z: x * y, [{"kind": "mult", "width": 2}, ADD]),
    ],
    ids=["lean xy", "lean xyz", "mult xy"],
)
def test_prune_preserves_product_predictions(target_function, layers, basis):
    frame = make_table(target_function, low=1, high=3)
    initial_model = train_model(frame, *layers, basis=basis, grid=4)
    child = apply_edits(initial_model, frame, "prune").model
    assert (
        compute_relative_error(child, frame)
        < 1.2 * compute_relative_error(initial_model, frame) + 2e-3
        < 0.02
    )
    if layers[0]["kind"] == "lean":
        assert "idle" not in child.card.task.inputs
        assert all(edge.multiplied for edge in list_edges(child).layers[0].edges)


def test_prune_is_reverted_above_tolerance():
    frame = make_table(lambda x, y, z: x + 0.05 * y + 0.02 * z)
    initial_model = train_model(frame, ADD, basis="bspline")
    child = apply_edits(
        initial_model, frame, {"kind": "prune", "threshold": 0.9, "parts": ["inputs"]}
    ).model
    np.testing.assert_array_equal(
        predict_target(child, frame), predict_target(initial_model, frame)
    )
    assert child.card.edges == initial_model.card.edges
    assert any('"tolerance"' in notice for notice in child.card.notices)


@pytest.mark.slow
def test_edited_models_load_in_new_process(frame, parent, pruned, tmp_path):
    fix = make_edge_edit("fix_edge", 1, 1, 0, function="square")
    models = [
        apply_edits(parent, frame, {"kind": "remove_node", "layer": 1, "node": 1}).model,
        apply_edits(parent, frame, {"kind": "remove_input", "column": "idle"}).model,
        apply_edits(parent, frame, make_edge_edit("remove_edge", 1, 2, 1)).model,
        apply_edits(pruned, frame, fix).model,
        apply_edits(pruned, frame, fix, make_edge_edit("free_edge", 1, 1, 0)).model,
        apply_edits(
            pruned, frame, {"kind": "widen", "layer": 1}, {"kind": "extend_grid", "grid": 10}
        ).model,
        *apply_edits(pruned, frame, "symbolify")[1:],
    ]
    for number, model in enumerate(models):
        (tmp_path / f"{number}").write_bytes(model.to_bytes())
    script = f"""
import json, pathlib, kan_engine
models = [kan_engine.load_model(pathlib.Path(str(n)).read_bytes()) for n in range({len(models)})]
rows = dict.fromkeys(["idle", "x", "y", "z"], [0.3, -0.8])
found = [[m.predict(rows).columns["f"].tolist(), m.card.model_dump_json()] for m in models]
print(json.dumps(found))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    rows = dict.fromkeys(["idle", "x", "y", "z"], (0.3, -0.8))
    expected = [
        [predict_target(model, rows).tolist(), model.card.model_dump_json()] for model in models
    ]
    assert json.loads(process.stdout) == expected
    assert [model.card.parameters for model in models[:5]] == [90, 108, 126, 22, 27]


INDEX = st.integers(0, 2)
EDGES = st.sampled_from(["remove_edge", "free_edge"]), st.integers(1, 3), INDEX, st.just(0)
EDITS = st.one_of(
    st.builds(make_edge_edit, *EDGES),
    st.builds(
        make_edge_edit, st.just("fix_edge"), *EDGES[1:], function=st.sampled_from(["linear", "log"])
    ),
    st.builds(dict, kind=st.just("remove_node"), layer=st.integers(1, 2), node=INDEX),
    st.builds(dict, kind=st.just("remove_input"), column=st.sampled_from(["idle", *"xyz"])),
    st.builds(dict, kind=st.just("widen"), layer=st.integers(1, 2)),
    st.builds(dict, kind=st.just("extend_grid"), grid=st.integers(2, 9)),
    st.builds(dict, kind=st.sampled_from(["retrain", "sparsify"]), steps=st.just(2)),
)


@pytest.fixture(scope="module")
def deep_model(frame):
    layers = {"kind": "mult", "width": 3}, {"kind": "lean", "width": 3}, {"kind": "lean"}
    return train_model(frame, *layers, steps=5)


@settings(max_examples=25)
@given(st.lists(EDITS, min_size=1, max_size=8))
@pytest.mark.slow
def test_random_edits_are_rejected_or_give_valid_model(frame, deep_model, edits):
    try:
        model = kan_engine.load_model(
            apply_edits(deep_model, frame, *edits).network_model.to_bytes()
        )
    except InputError as error:
        assert error.code == "invalid_edit"  # noqa: PT017
        return
    assert np.isfinite(predict_target(model, frame)).all()
    assert model.card.parameters == len(model.function.weights)
    assert model.card.edges == sum(map(len, get_edge_functions(model)))
    assert_same(run_module(export_model(model, "numpy").data, frame), model.predict(frame).columns)


def test_model_without_inputs_predicts_mean(frame, parent):
    removals = [{"kind": "remove_input", "column": name} for name in parent.card.task.inputs]
    other_edits = {"kind": "extend_grid", "grid": 9}, "sparsify", "prune", "symbolify"
    fitted = apply_edits(parent, frame, *removals, *other_edits)
    assert (fitted.network_model.card.parameters, fitted.network_model.card.edges) == (1, 0)
    np.testing.assert_allclose(predict_target(fitted.model, frame), frame.f.mean(), rtol=0.05)


def test_edits_use_parent_indices_and_preserve_parent(frame, parent):
    stored, first, last = (
        parent.to_bytes(),
        *({"kind": "remove_node", "layer": 1, "node": n} for n in (0, 2)),
    )
    first_result, other = (
        apply_edits(parent, frame, *order).model for order in ([first, last], [last, first])
    )
    assert first_result.card.network.layers[0].width == 1
    assert list_edges(first_result).layers[0].edges[1].y == list_edges(parent).layers[0].edges[4].y
    np.testing.assert_allclose(
        predict_target(first_result, frame), predict_target(other, frame), atol=1e-6
    )
    assert parent.to_bytes() == stored


def test_grid_extension_and_retraining_reduce_error(frame, pruned):
    child = apply_edits(pruned, frame, {"kind": "extend_grid", "grid": 15}, "retrain").model
    assert compute_relative_error(child, frame) < compute_relative_error(pruned, frame) / 10


def test_symbolify_respects_functions_and_min_r2(frame, pruned):
    fitted = apply_edits(
        pruned, frame, {"kind": "symbolify", "functions": ["square"], "min_r2": 0.9999}
    )
    assert get_edge_functions(fitted.model) == [[None, "square"], [None]]
    assert fitted.formula_model is None
    assert any('"min_r2"' in notice for notice in fitted.model.card.notices)


@pytest.mark.parametrize("name", ["log", "sqrt"])
def test_symbolify_near_domain_boundary(name):
    frame = make_table(lambda x, y, z: getattr(np, name)(x) + 1e-9 * (1e9 * y), low=1e-3)
    frame["y"], frame["z"] = -1e12 * frame.y, 5.0
    initial_model = train_model(frame, ADD, basis="bspline", grid=12)
    fitted = apply_edits(initial_model, frame, {"kind": "symbolify", "min_r2": 0})
    for model in (fitted.network_model, fitted.formula_model):
        assert compute_relative_error(model, frame) < 1e-3


@pytest.mark.slow
def test_symbolify_processes_large_table_in_chunks(monkeypatch):
    frame = make_table(lambda x, y, z: x**2 + np.sin(3 * y), rows=300_000)[["x", "y", "f"]]
    initial_model, element_counts, compute_terms = (
        train_model(frame.head(300), ADD, basis="bspline"),
        [],
        EditedLayer.compute_terms,
    )

    def record_element_count(layer, x, weights):
        element_counts.append(len(x) * len(layer.default_parameters))
        return compute_terms(layer, x, weights)

    monkeypatch.setattr(EditedLayer, "compute_terms", record_element_count)
    fitted = apply_edits(initial_model, frame, "symbolify")
    assert compute_relative_error(fitted.formula_model, frame) < 1e-6
    assert max(element_counts) < 1.01 * MAX_JACOBIAN_ELEMENTS


def test_edge_listing_uses_column_units_and_ignores_predictions():
    frame = make_table(lambda x, y, z: 3 * x**2 + y).assign(x=lambda f: 300 + 20 * f.x)
    model = kan_engine.load_model(train_model(frame, ADD, basis="bspline").to_bytes())
    before = list_edges(model, suggestions=2)
    model.predict(frame * 100)
    assert list_edges(model, suggestions=2) == before
    assert [(node.label, node.importance > 0.1) for node in before.inputs] == [
        ("idle", False),
        ("x", True),
        ("y", True),
        ("z", False),
    ]
    square = before.layers[0].edges[1]
    assert (square.x[0], square.x[-1]) == pytest.approx((frame.x.min(), frame.x.max()))
    assert square.suggestions[0].function == "square"
    curve = sympy.lambdify(sympy.Symbol("x"), sympy.sympify(square.suggestions[0].expression))
    np.testing.assert_allclose(curve(np.array(square.x)), square.y, atol=0.01)
    assert [edge.source for edge in list_edges(model, limit=2).layers[0].edges] == [1, 2]


def test_ensemble_is_kept_unless_edit_needs_single_network(frame, parent):
    other = train_model(frame, {"kind": "lean", "width": 2}, ADD, steps=20)
    ensemble = parent.with_card(members=2)
    ensemble.function = Ensemble([parent.function, other.function], [0.7, 0.3])
    kept = apply_edits(ensemble, frame, {"kind": "remove_input", "column": "z"}).model
    assert (kept.card.members, kept.card.task.inputs) == (2, ("idle", "x", "y"))
    assert list_edges(kan_engine.load_model(kept.to_bytes()), member=1).layers[0].kind == "lean"
    single = apply_edits(ensemble, frame, make_edge_edit("remove_edge", 1, 0, 0)).model
    assert (single.card.members, single.card.edges) == (1, 14)


def test_simplified_classifier_has_no_formula():
    frame = make_table(lambda x, y, z: np.where(x + y > 0, "up", "down")).astype({"f": "category"})
    frame["idle"] = pd.Categorical(np.where(frame.idle > 0.3, "a", np.where(frame.z > 0, "b", "c")))
    initial_model = train_model(
        frame, ADD, task={"kind": "classification", "target": "f"}, steps=10
    )
    removal = {"kind": "remove_input", "column": "idle"}
    lines = {"kind": "symbolify", "functions": ["linear"], "min_r2": 0}
    fitted = apply_edits(initial_model, frame, removal, lines, training={"dtype": "float32"})
    assert fitted.formula_model is None
    assert (predict_target(fitted.model, frame[["x", "y", "z"]]) == frame.f).mean() > 0.97


@pytest.mark.parametrize(
    ("edits", "code", "named_values"),
    [
        (
            [make_edge_edit("remove_edge", 3, 0, 0)],
            "invalid_edit",
            ["1 (remove_edge)", "3", "2"],
        ),
        (
            ["prune", make_edge_edit("free_edge", 1, 4, 0)],
            "invalid_edit",
            ["2 (free_edge)", '"source" 4', "3"],
        ),
        ([{"kind": "remove_node", "layer": 2, "node": 0}], "invalid_edit", ["remove_node", "2"]),
        (
            [{"kind": "remove_input", "column": "f"}],
            "invalid_edit",
            ["'f'", "'idle', 'x', 'y', 'z'"],
        ),
        (
            [{"kind": "widen", "layer": 1, "products": True}],
            "invalid_edit",
            ['"products"', '"mult"'],
        ),
        (
            [{"kind": "widen", "layer": 1, "nodes": 9000}, {"kind": "extend_grid", "grid": 900}],
            "network_too_large",
            ["10,000,000"],
        ),
        (
            [{"kind": "remove_node", "layer": 1, "node": 0}, make_edge_edit("free_edge", 2, 0, 0)],
            "invalid_edit",
            ["2 (free_edge)"],
        ),
        (
            [
                make_edge_edit("remove_edge", 1, 0, 0),
                make_edge_edit("fix_edge", 1, 0, 0, function="log"),
            ],
            "invalid_edit",
            ["2 (fix_edge)", "log"],
        ),
    ],
)
def test_invalid_edit_is_rejected(frame, parent, edits, code, named_values):
    with raises_input_error(code, *named_values):
        apply_edits(parent, frame, *edits)


def test_pendulum_prune_and_symbolify_keep_known_term():
    def compute_pendulum_rates(_, u):
        return [u[1], -2 * np.sin(u[0]) - 0.2 * u[1]]

    t = np.arange(0, 8, 0.125)
    path = solve_ivp(compute_pendulum_rates, (0, 8), [2.5, 0], t_eval=t, rtol=1e-11, atol=1e-11).y
    frame = pd.DataFrame({"t": t, "angle": path[0], "speed": path[1]})
    task = {"kind": "ode", "time": "t", "states": ["angle", "speed"], "known": {"speed": "k*speed"}}
    initial_model = train_model(frame, ADD, task=task, basis="bspline")
    sparse = apply_edits(initial_model, frame, "sparsify", "prune").model
    assert sparse.card.edges == 2
    request = SimulationSpec(initial={"angle": 2.5, "speed": 0}, times=t.tolist())
    np.testing.assert_allclose(sparse.simulate(request).states["angle"], path[0], atol=0.05)
    fitted = apply_edits(sparse, frame, "symbolify")
    for model in (fitted.network_model, fitted.formula_model):
        [rates] = model.rates(RatesSpec(rows=[{"angle": -5.0, "speed": 9.0}])).rates
        assert list(rates.values()) == pytest.approx(
            compute_pendulum_rates(0, [-5.0, 9.0]), rel=1e-4
        )
    assert "sin(angle)" in fitted.formula_model.card.formula.expressions["speed"]
