"""The plot routes. An SVG keeps its labels as text, so the tests can read them."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support import jobs
from tests.support.api import assert_problem

NAMES = {"a": "<script>", "b": r"cost $\undefined{ per $", "y": "_面积 " + "very " * 60 + "long"}


def read_svg_texts(api, path, **query):
    reply = api.get(path, params=query)
    assert reply.headers["content-type"] == "image/svg+xml", reply.text
    svg = ElementTree.fromstring(reply.content)
    assert not svg.findall(".//{*}script")
    return ["".join(text.itertext()) for text in svg.findall(".//{*}text")]


def get_plots_path(run):
    return f"/v1/models/{run['model_id']}/plots"


@pytest.fixture(scope="module")
def run(module_api):
    task = {"kind": "regression", "targets": [NAMES["y"]]}
    table = jobs.create_table().rename(columns=NAMES)
    return module_api.train(table, task, **jobs.QUICK, split={"test": 0.25})


def test_labels_are_literal_and_elided(module_api, run):
    network, fit = (
        read_svg_texts(module_api, f"{get_plots_path(run)}/{name}") for name in ("network", "fit")
    )
    assert {NAMES["a"], NAMES["b"]} <= set(network)
    (target,) = (text for text in fit if text.startswith("_面积"))
    assert target.endswith("long")
    assert len(target) <= 40
    assert "Held-out rows" in fit


def test_png_themes_and_determinism(module_api, run):
    path = f"/v1/runs/{run['id']}/plots/loss"
    assert {"Training", "Mean squared error"} <= set(read_svg_texts(module_api, path))
    assert module_api.get(path).content == module_api.get(path).content
    corners = [
        Image.open(io.BytesIO(reply.content)).convert("L").getpixel((0, 0))
        for theme in ("light", "dark")
        for reply in [module_api.get(path, params={"format": "png", "theme": theme})]
    ]
    assert corners[0] > 200 > 60 > corners[1]


def test_fit_plot_on_other_dataset(module_api, run):
    other = module_api.upload(jobs.create_table(5000).rename(columns=NAMES))
    texts = read_svg_texts(module_api, f"{get_plots_path(run)}/fit", dataset_id=other["id"])
    assert "Showing 2,000 of 5,000 rows." in texts
    assert "Held-out rows" not in texts
    query = {"dataset_id": module_api.upload(jobs.create_table())["id"]}
    reply = module_api.get(f"{get_plots_path(run)}/fit", params=query)
    assert "'<script>'" in assert_problem(reply, 422, "missing_column")


def test_plot_error_codes(module_api, api, run):
    assert_problem(module_api.get(f"{get_plots_path(run)}/trajectories"), 422, "wrong_model_kind")
    assert_problem(module_api.get(f"{get_plots_path(run)}/network?member=1"), 422, "no_such_member")
    assert_problem(
        module_api.get(f"{get_plots_path(run)}/network?format=gif"), 422, "invalid_request"
    )
    assert_problem(api.get(f"{get_plots_path(run)}/network"), 404, "model_not_found")
    assert_problem(api.get(f"/v1/runs/{run['id']}/plots/loss"), 404, "run_not_found")
    file = module_api.get(f"/v1/models/{run['model_id']}/download").content
    copy = f"/v1/models/{api.json('POST', '/v1/models', content=file)['id']}/plots"
    assert NAMES["a"] in read_svg_texts(api, f"{copy}/network")
    assert_problem(api.get(f"{copy}/fit"), 422, "no_dataset")
    assert_problem(api.get(f"{copy}/fit?dataset_id={run['dataset_id']}"), 404, "dataset_not_found")


def test_wide_layer_is_truncated_with_footnote(api):
    network = {"layers": [{"kind": "add", "width": 100}, {"kind": "lean", "multiplied": 2}]}
    wide = api.train(
        jobs.create_table(), jobs.TASK, **jobs.create_adam_settings(2) | {"network": network}
    )
    assert "Showing 60 of 300 edges" in " ".join(
        read_svg_texts(api, f"{get_plots_path(wide)}/network")
    )


def test_confusion_matrix_matches_predictions(api):
    table = jobs.create_table().assign(y=lambda t: np.where(t["y"] > 0.5, "high", "low"))
    task = {"kind": "classification", "target": "y"}
    run = api.train(table, task, **jobs.QUICK, split={"validation": 0})
    predicted = api.predict(run["model_id"], table[["a", "b"]].to_dict("records"))["predictions"]
    counts = pd.crosstab(table["y"], np.array([row["y"] for row in predicted])).to_numpy()
    texts = [
        int(text) for text in read_svg_texts(api, f"{get_plots_path(run)}/fit") if text.isdigit()
    ]
    assert texts == counts[counts > 0].tolist()


@pytest.mark.slow
def test_trajectory_plot_reports_truncation(api):
    days = np.tile(np.linspace(0, 2, 8), 7)
    states = {f"x{k}": np.repeat(np.linspace(1, 2, 7), 8) * np.exp(-k * days / 9) for k in range(9)}
    dates = pd.Timestamp("2024-03-05") + pd.to_timedelta(days, "D").round("s")
    table = pd.DataFrame({"t": dates, "batch": np.repeat(list("abcdefg"), 8), **states})
    task = {"kind": "ode", "time": "t", "series": "batch", "states": list(states)}
    run = api.train(table, task, network={"layers": [{"kind": "add"}]}, training={"max_steps": 2})
    texts = " ".join(read_svg_texts(api, f"{get_plots_path(run)}/trajectories"))
    for text in ("Phase portrait", "6 of 7 series", "8 of 9 states", "batch: a", "2024", "x8"):
        assert text in texts
    assert_problem(api.get(f"{get_plots_path(run)}/fit"), 422, "wrong_model_kind")


def test_error_plot_has_pareto_front_and_order(api):
    body = {"dataset_id": api.upload(jobs.create_table(200))["id"], "task": jobs.TASK, "seeds": 1}
    body |= {"lineup": {"kinds": ["dense"], "widths": [1, 2, 4]}, "training": {"max_steps": 30}}
    comparison = api.json("POST", "/v1/comparisons", json=body)
    path = f"/v1/comparisons/{comparison['id']}"
    while comparison["status"] in ("queued", "running"):
        comparison = api.json("GET", path, headers={"Prefer": "wait=60"})
    (order,) = comparison["orders"]
    expected = {"Pareto front", f"MLP, order {order['order']:.2f}"}
    assert expected <= set(read_svg_texts(api, f"{path}/plots/errors"))
