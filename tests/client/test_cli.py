"""The command line against the real server. Most commands run in this process, to be quick."""

import io
import json
import re
import runpy
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest

from tests.support.client_data import compute_target, make_oscillator, make_table
from tests.support.deployment import KANSMITH, find_free_port
from tests.support.jobs import ENDLESS

QUICK_OPTIONS = ("--layers", "add", "--max-steps", 30)


def test_fit_prints_run_json_and_predict_accepts_run_id(kansmith):
    run = json.loads(kansmith("fit", "table.csv", "--target", "y", *QUICK_OPTIONS, "--json").out)
    assert run["status"] == "succeeded"
    for name in (run["model_id"], run["id"]):
        predicted = pd.read_csv(io.StringIO(kansmith("predict", name, "table.csv").out))
        assert predicted["y"].to_numpy() == pytest.approx(
            compute_target(make_table()).to_numpy(), abs=0.05
        )


def test_options_merge_with_spec(kansmith):
    arguments = "-t y --input b --layers lean:3,add --basis bspline --grid 4 --test 0.1 --seed 7"
    extra = ("--max-steps", 2, "--spec", '{"training": {"polish": false}}', "--json")
    spec = json.loads(kansmith("fit", "table.csv", *arguments.split(), *extra).out)["spec"]
    layers = [(layer["kind"], layer["width"]) for layer in spec["network"]["layers"]]
    assert (layers, spec["network"]["grid"]) == ([("lean", 3), ("add", None)], 4)
    assert (spec["task"]["inputs"], spec["split"]["test"], spec["seed"]) == (["b"], 0.1, 7)
    assert (spec["training"]["max_steps"], spec["training"]["polish"]) == (2, False)


def test_noise_options_reach_request(kansmith):
    make_table().assign(y_sd=0.1).to_csv("measured.csv", index=False)
    options = "-t y --sigma y=y_sd --noise constant --loss huber --layers add --max-steps 2 --json"
    run = json.loads(kansmith("fit", "measured.csv", *options.split()).out)
    task, training = run["spec"]["task"], run["spec"]["training"]
    assert (task["sigma"], task["noise"], training["loss"]) == ({"y": "y_sd"}, "constant", "huber")
    assert "huber" in kansmith("show", run["model_id"]).out


def test_read_options_override_detection(kansmith, tmp_path):
    (tmp_path / "odd.txt").write_text("1,5;7\n-9;8\n")
    overrides = ("--separator", ";", "--decimal", "comma", "--no-header", "--missing", "-9")
    dataset = json.loads(kansmith("upload", "odd.txt", *overrides, "--json").out)
    assert (dataset["columns"][0]["maximum"], dataset["columns"][0]["missing"]) == (1.5, 1)


def test_column_names_are_escaped_in_terminal_output(kansmith):
    names = {"a": "[/bold] [m/s] :smile:", "b": "x\x1b[2Jx", "y": "[red]y=1"}
    make_table().rename(columns=names).to_parquet("named.parquet")
    printed = kansmith(
        "fit", "named.parquet", "-t", names["y"], *QUICK_OPTIONS, "--alias", "named"
    ).out
    assert names["a"] in printed
    assert r"x\x1b[2Jx" in printed
    assert names["y"] in kansmith("models").out
    row = kansmith("predict", "named", f"{names['a']}=0.5", f"{names['b']}=0").out
    assert float(row.removeprefix("[red]y=1 = ")) == pytest.approx(1.5, abs=0.05)


def test_predict_writes_file_and_refuses_to_overwrite_input(kansmith, table_model):
    kansmith(
        "predict",
        table_model.id,
        "table.csv",
        "--interval",
        0.5,
        "--keep",
        "b",
        "-o",
        "out.parquet",
    )
    assert list(pd.read_parquet("out.parquet")) == ["b", "y", "y_lower", "y_upper"]
    kansmith("predict", table_model.id, "table.csv", "-o", "./table.csv", code=2)
    assert list(pd.read_csv("table.csv")) == ["a", "b", "y"]


def test_fit_and_simulate_ode_with_escaped_csv_header(kansmith):
    make_oscillator().rename(columns={"v": "@v"}).to_csv("path.csv", index=False)
    task = ("--time", "t", "--state", "x", "--state", "@v")
    kansmith("fit", "path.csv", *task, "--layers", "add", "--max-steps", 60, "--alias", "swing")
    printed = kansmith("simulate", "swing", "x=1", "@v=0", "--until", 1, "--step", 0.3).out
    path = pd.read_csv(io.StringIO(printed))
    assert (list(path), list(path["t"])) == (["t", "x", "'@v"], [0, 0.3, 0.6, 0.9, 1])
    assert path["x"].to_numpy() == pytest.approx(np.cos(path["t"]).to_numpy(), abs=0.05)


def test_diverged_simulation_prints_partial_trajectory_and_fails(kansmith):
    t = np.linspace(0, 0.5, 20)
    pd.DataFrame({"t": t, "u": 1 / (1 - t)}).to_csv("growth.csv", index=False)
    known = ("--known", "u=k*u**2", "--no-learned", "--guess", "k=2")
    kansmith("fit", "growth.csv", "--time", "t", "--state", "u", *known, "--alias", "blow_up")
    request = json.dumps({"times": [0, 0.5, 2]})
    result = kansmith("simulate", "blow_up", "u=1", "--spec", request, code=1)
    assert list(pd.read_csv(io.StringIO(result.out))["u"]) == pytest.approx([1, 2], rel=1e-2)
    assert "after 2 of 3 times" in result.err


def test_fully_typed_ode_has_formula_plot_and_constants(kansmith, tmp_path):
    make_oscillator().to_csv("path.csv", index=False)
    task = "--time t --state x --state v --known x=v --known v=-k*x --no-learned --guess k=1.3"
    task += " --bound k=0: --initial x=1"
    run = json.loads(kansmith("fit", "path.csv", *task.split(), "--json").out)
    assert (run["spec"]["task"]["guesses"], run["spec"]["task"]["learned"]) == ({"k": 1.3}, [])
    assert (run["spec"]["task"]["bounds"], run["spec"]["task"]["initial"]) == (
        {"k": [0, None]},
        {"x": 1},
    )
    assert re.fullmatch(
        r"d\(x\)/dt = v\nd\(v\)/dt = -(1\*)?x\n", kansmith("formula", run["id"]).out
    )
    latex = kansmith("formula", run["id"], "--latex").out
    assert latex.startswith(r"\frac{\mathrm{d}x}{\mathrm{d}t} = v")
    for id in (run["id"], run["model_id"]):
        value, standard_error = re.search(
            r"^ *k +(\S+) +(\S+)", kansmith("show", id).out, re.M
        ).groups()
        assert (float(value), float(standard_error)) == pytest.approx((1, 0), abs=1e-3)
    kansmith("plot", run["model_id"], "-o", "plot.svg")
    assert "Phase portrait" in (tmp_path / "plot.svg").read_text()


def test_typed_formula_reports_named_constants_and_plots(kansmith, tmp_path):
    typed = ("--expression", "y=slope*a + b**power", "--guess", "slope=2", "--guess", "power=2")
    make_table().abs().assign(y=compute_target).to_csv("positive.csv", index=False)
    run = json.loads(
        kansmith("fit", "positive.csv", "-t", "y", *typed, *QUICK_OPTIONS, "--json").out
    )
    assert run["spec"]["formula"]["guesses"] == {"slope": 2, "power": 2}
    printed = kansmith("show", run["formula_model_id"]).out
    constants = dict(re.findall(r"^ *(slope|power) +(\S+) +\S+ +\S+ to", printed, re.M))
    assert constants == {"slope": "3", "power": "2"}
    kansmith("plot", run["formula_model_id"], "-o", "plot.svg")
    assert "Residuals" in (tmp_path / "plot.svg").read_text()


def test_formula_prints_expression_or_fails(kansmith, formula_run, table_model):
    printed = kansmith("formula", formula_run.network_model_id).out
    expression = re.match(r"y = (.*)", printed)[1]
    assert eval(expression, {"flow_rate": 2, "N": 5}) == pytest.approx(31, rel=1e-3)
    assert "flow_rate is 'flow rate'" in printed
    assert "--formula" in kansmith("formula", table_model.id, code=1).err


def test_export_format_follows_suffix_and_model_file_imports(kansmith, table_model):
    kansmith("export", table_model.id, "-o", "exported.py")
    predicted = runpy.run_path("exported.py")["predict"]({"a": [0.5], "b": [0.5]})
    assert predicted["y"] == pytest.approx([1.75], abs=0.05)
    kansmith("export", table_model.id, "-o", "model.safetensors")
    copy = kansmith("import", "model.safetensors").out.strip()
    assert json.loads(kansmith("show", copy, "--json").out)["metrics"] == table_model.metrics


def test_compare_prints_each_architecture(kansmith):
    options = ("--seeds", 1, "--width", 2, "--max-steps", 3)
    printed = kansmith("compare", "table.csv", "-t", "y", *options).out
    assert all(kind in printed for kind in ("AddKAN", "MultKAN", "LeanKAN", "MLP"))
    assert re.search(r"cmp_\w+", printed)[0] in kansmith("comparisons").out


def test_delete_alias_keeps_model(kansmith, table_model):
    kansmith("alias", "temporary", table_model.id)
    assert "temporary" in kansmith("aliases").out
    kansmith("delete", "temporary")
    assert "temporary" not in kansmith("aliases").out
    assert table_model.id in kansmith("show", table_model.id).out


def test_exit_codes(kansmith, monkeypatch):
    make_oscillator().to_csv("path.csv", index=False)
    varying_constant = ("--time", "t", "--state", "x", "--constant", "v")
    failed = kansmith("fit", "path.csv", *varying_constant, "--json", code=1)
    assert json.loads(failed.out)["error"]["detail"] in failed.err
    assert "'Y'" in kansmith("fit", "table.csv", "-t", "Y", code=2).err
    assert "absent.csv" in kansmith("fit", "absent.csv", "-t", "y", code=2).err
    assert "--target" in kansmith("fit", "table.csv", code=2).err
    monkeypatch.setenv("KANSMITH_URL", url := f"http://127.0.0.1:{find_free_port()}")
    assert url in kansmith("runs", code=3).err


def test_detached_run_is_listed_awaited_and_canceled(kansmith, table_run):
    spec = json.dumps(ENDLESS)
    id = kansmith("fit", "table.csv", "-t", "y", "--spec", spec, "--detach").out.strip()
    try:
        assert id in kansmith("runs").out
        assert id in kansmith("wait", id, "--timeout", 0, code=4).err
    finally:
        kansmith("cancel", id)
    assert "canceled" in kansmith("wait", id, code=1).err
    assert "already succeeded" in kansmith("cancel", table_run.id, code=1).err


def test_sigint_cancels_run(kansmith, client):
    command = [KANSMITH, "fit", "table.csv", "-t", "y", "--spec", json.dumps(ENDLESS)]
    # A test runner in the background ignores SIGINT, which its children would inherit.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, previous_handler)
        id = next(match[0] for line in process.stderr if (match := re.search(r"run_\w+", line)))
        process.send_signal(signal.SIGINT)
        assert f"{id} was canceled" in process.stderr.read()
    assert (process.returncode, client.runs.get(id).status) == (130, "canceled")
