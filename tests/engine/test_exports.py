"""Exported ONNX graphs and NumPy modules reproduce the model's predictions."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.cells import read_cells
from kan_engine.export import export_model
from kan_engine.export.networks import write_network
from kan_engine.export.numpy_graph import NumpyGraph
from kan_engine.export.onnx_graph import OnnxGraph
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.networks.ensemble import Ensemble
from kan_engine.networks.network import Network
from kan_engine.spec.columns import Column
from kan_engine.spec.expression import TYPED_FUNCTIONS, Variable
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.simulation import RatesSpec
from tests.support.edited_networks import (
    HIDDEN_LAYERS,
    ROWS,
    fix_random_edges,
    make_editable_network,
    make_randomly_edited_network,
)
from tests.support.exports import RUNNERS, assert_same

FORMATS = pytest.mark.parametrize("format", ["onnx", "numpy"])
GRAPHS = {"onnx": OnnxGraph, "numpy": NumpyGraph}
QUICK = {
    "network": {"layers": [{"kind": "add", "width": 2}, {"kind": "lean"}]},
    "training": {"max_steps": 8},
}
UNUSUAL_NAMES = ["lambda", "temp %", "Δp", "_v1", "__v2", '"""\nraise SystemExit(1) #\\', "$lines"]


def check_network(network, format):
    graph, x = GRAPHS[format](), ROWS * 3  # Well beyond the grids too.
    y = write_network(network, graph.concatenate([graph.add_number_input(name) for name in "abcd"]))
    data = graph.serialize({"y": graph.take(y, [0]), "z": graph.take(y, [1])})
    actual = RUNNERS[format](data, dict(zip("abcd", x.T.numpy(), strict=True)))
    assert_same(actual, dict(zip("yz", network.evaluate(x).T.numpy(), strict=True)))


def check_model(model, frame, format):
    actual = RUNNERS[format](export_model(model, format).data, frame)
    assert_same(actual, model.predict(frame).columns)


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.normal(5, 2, 150) for name in UNUSUAL_NAMES})
    frame["wide"] = 10 ** rng.uniform(-3, 4, 150)
    frame["site"] = pd.Categorical(rng.choice(["it's", "b\\", "NA", None], 150))
    frame["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 9000, 150), "h")
    frame["y"] = frame["wide"] ** 0.5 * frame["lambda"].abs()
    frame["z"] = frame["Δp"] + (frame["site"] == "NA")
    frame["two"] = (frame["Δp"] > 5).astype(int)
    frame["three"] = pd.Categorical(pd.cut(frame["Δp"], 3, labels=["low", "mi'd", "high"]))
    frame.loc[::7, "temp %"] = np.nan
    return frame


@pytest.fixture(scope="module")
def unusual_rows(table):
    """Rows with blanks, infinities, an unseen category, and values out of every range."""
    rows = table.head(12).astype({"site": object})
    rows.loc[0, "lambda"], rows.loc[1, "Δp"], rows.loc[2, "wide"] = np.nan, np.inf, -4.0
    rows.loc[3, "site"], rows.loc[4, "when"], rows.loc[5, "_v1"] = "new", pd.NaT, 300.0
    return rows


@FORMATS
@pytest.mark.parametrize(
    "hidden", [*HIDDEN_LAYERS, {"kind": "dense", "width": 3}], ids=lambda layer: layer["kind"]
)
@pytest.mark.parametrize(
    "basis",
    [
        {"basis": "rbf"},
        {"basis": "rbf", "normalizer": "none", "spread": 0.7},
        {"basis": "bspline"},
        {"basis": "bspline", "degree": 1, "normalizer": "softsign"},
    ],
    ids=str,
)
def test_layers_and_bases_match_network(format, hidden, basis):
    spec = NetworkSpec(**basis, layers=[hidden, {"kind": "mult", "additive": 0}])
    check_network(Network.build(spec, ROWS, 2), format)


@FORMATS
@pytest.mark.parametrize("hidden", HIDDEN_LAYERS, ids=lambda layer: layer["kind"])
def test_removed_and_fixed_edges_match_network(format, hidden):
    for seed in range(3):
        check_network(make_randomly_edited_network("bspline", hidden, seed).build_network(), format)
    editable = make_editable_network("rbf", [hidden, {"kind": "lean"}])
    fix_random_edges(editable, seed=0)
    check_network(editable.build_network(), format)


@FORMATS
def test_library_functions_keep_precision_and_domain(format):
    graph, x = GRAPHS[format](), np.array([-30, -1.7, -1, -0.3, 0, 1e-4, 0.8, 1, 2.5, 40, np.nan])
    trees = {name: f(Variable("x")) for name, f in TYPED_FUNCTIONS.items()}
    column = graph.add_number_input("x")
    data = graph.serialize(
        {name: graph.add_expression(tree, {"x": column}) for name, tree in trees.items()}
    )
    expected = {
        name: evaluate_expression(tree, {"x": torch.tensor(x)}).numpy()
        for name, tree in trees.items()
    }
    actual = RUNNERS[format](data, {"x": x})
    actual["sign"][-1] = expected["sign"][-1]  # torch alone gives NaN a sign.
    assert_same(actual, expected)


@FORMATS
@pytest.mark.parametrize(
    "task",
    [
        {"kind": "regression", "targets": ["y", "z"]},
        {"kind": "classification", "target": "two"},
        {"kind": "classification", "target": "three"},
    ],
    ids=["numbers", "two classes", "three classes"],
)
def test_export_includes_input_encoding(table, unusual_rows, task, format):
    model = kan_engine.fit(table, {"task": task} | QUICK).model
    check_model(model, unusual_rows, format)
    check_model(model, unusual_rows.head(0), format)


@FORMATS
@given(st.lists(st.text("aAiIİıΣσςsſkK.0\\*\n", min_size=1, max_size=4), min_size=1, unique=True))
@example(["true", "false", "1", "2.0", "İstanbul", "οδος"])
def test_category_spellings_match_as_in_model(format, labels):
    spellings = (str, str.lower, str.upper, str.title, str.casefold, "{}.0".format)
    columns = {"c": [spell(label) for label in labels for spell in spellings] + ["", "2"]}
    graph = GRAPHS[format]()
    data = graph.serialize({"code": graph.add_category_input("c", labels, labels)})
    expected = read_cells(columns, [Column(name="c", type="category", categories=labels)])
    assert_same(RUNNERS[format](data, columns), {"code": expected[:, 0]})


@FORMATS
def test_boolean_category_spelled_differently(format):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 40), "flag": ["true", "false"] * 20})
    frame["y"] = frame.x + 10 * (frame.flag == "true")
    model = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}} | QUICK).model
    check_model(model, pd.DataFrame({"x": 0.5, "flag": ["True", "FALSE", "TRUE"]}), format)


def test_numpy_module_parses_datetimes_as_model_or_raises():
    graph, column = NumpyGraph(), Column(name="t", type="datetime")
    data = graph.serialize({"seconds": graph.add_datetime_input("t")})
    naive = pd.Series(pd.to_datetime(["2024-03-01 12:00", None]))
    texts = ["2024-03-01T12:00+02:00", "2024-03-01 12:00:00.5Z", "2024-03-01", None, ""]
    for values in (naive, naive.dt.tz_localize("Asia/Tokyo"), texts):
        expected = read_cells({"t": values}, [column])[:, 0]
        assert_same(RUNNERS["numpy"](data, {"t": values}), {"seconds": expected})
    with pytest.raises(TypeError):
        RUNNERS["numpy"](data, {"t": [1_700_000_000]})


def test_numpy_module_adds_separate_time_column():
    times = pd.date_range("2024-03-01", periods=60, freq="95min")
    frame = pd.DataFrame({"date": times.strftime("%Y-%m-%d"), "time": times.strftime("%H:%M:%S")})
    frame["y"] = np.linspace(0, 1, 60)
    model = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}} | QUICK).model
    assert model.encoding.columns[0].time_column == "time"
    check_model(model, frame, "numpy")
    check_model(model, frame[["date"]], "numpy")


@FORMATS
def test_ensemble_export(table, unusual_rows, format):
    model = kan_engine.fit(table, {"task": {"kind": "regression", "targets": ["y"]}} | QUICK).model
    x = torch.from_numpy(model.encoding.encode_columns(table))
    stacks = [[{"kind": "add"}], [{"kind": "dense", "width": 3}, {"kind": "add"}]]
    members = [Network.build(NetworkSpec(layers=layers), x, 1) for layers in stacks]
    model.function = Ensemble(members, [1 / 3, 2 / 3])
    check_model(model, unusual_rows, format)


def test_module_is_standalone_and_onnx_is_valid(table, tmp_path):
    model = kan_engine.fit(table, {"task": {"kind": "regression", "targets": ["y"]}} | QUICK).model
    onnx.checker.check_model(export_model(model, "onnx").data, full_check=True)
    (tmp_path / "exported.py").write_bytes(export_model(model, "numpy").data)
    script = (
        "import json, sys, exported; y = exported.predict(json.load(sys.stdin))['y'];"
        "assert not {'torch', 'pandas', 'kan_engine'} & set(sys.modules); print(y.tolist())"
    )
    rows = table.astype({"when": str, "site": object}).to_dict("list")
    process = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        input=json.dumps(rows),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert_same({"y": np.array(json.loads(process.stdout))}, model.predict(table).columns)


@pytest.mark.parametrize(
    "task",
    [
        {"states": ["u", "v"], "controls": ["w"], "time_dependent": True},
        {"states": ["u", "v"], "known": {"u": "k*v - sin(u)"}, "learned": ["v"]},
        {"states": ["u", "v"], "known": {"u": "-k*u", "v": "2"}, "learned": []},
        {"states": ["u", "v", "w"], "field": {"spacing": 0.5}},
    ],
    ids=["driven", "partly known", "formula", "field"],
)
def test_ode_export_matches_rates(task):
    t = np.linspace(0, 3, 25)
    frame = pd.DataFrame({"t": 3600 * t, "u": 1000 * np.cos(t), "v": -np.sin(t), "w": t**2})
    spec = {
        "task": {"kind": "ode", "time": "t", "guesses": {"k": 1e-4} if "known" in task else {}}
        | task,
        "training": {"max_steps": 4},
    }
    model = kan_engine.fit(frame, spec).model
    rows = frame[list(model.task.variables)]
    rates = pd.DataFrame(model.rates(RatesSpec(rows=rows.to_dict("records"))).rates)
    for format, run in RUNNERS.items():
        actual = run(export_model(model, format).data, rows)
        assert_same(actual, {f"d({name})/dt": rates[name].to_numpy() for name in rates})
