"""Using a model in the browser: formulas, predictions, simulations, edits, aliases and exports."""

import io
import json
import os
import re
import runpy
import subprocess

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.support import jobs
from tests.support.browser import (
    IMAGE_NAME,
    PHONE_VIEWPORT,
    SCRIPT_NAME,
    assert_fits_viewport,
    copy_text,
    download_file,
    expect_plots,
    get_button,
    get_field,
    open_section,
    press_until_focused,
    skip_plots,
)

ONE_LAYER = {"layers": [{"kind": "add"}]}


def drop_file(page, text, name):
    script = "([t, n]) => { const d = new DataTransfer(); d.items.add(new File([t], n)); return d }"
    data_transfer = page.evaluate_handle(script, [text, name])
    page.dispatch_event(".drop", "drop", {"dataTransfer": data_transfer})


def run_shell(command):
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)


def download_simulation(page):
    get_button(page, "Simulate").click()
    return pd.read_csv(io.BytesIO(download_file(page, "Download the path as CSV")))


@pytest.fixture(scope="module")
def network_run(module_api):
    table = jobs.create_table().assign(y=lambda t: 2 * t.a + t.b**2)
    network = ONE_LAYER | {"basis": "bspline"}
    return module_api.train(table, jobs.TASK, network=network, training={"max_steps": 30})


@pytest.fixture(scope="module")
def tank_run(module_api):
    """Seven tanks with timestamps, newest row first. Each level integrates a held inflow."""
    hours, tank = np.tile(np.arange(6), 7), np.repeat(np.arange(7), 6)
    level = tank + np.tile([0, 0, 1, 3, 3, 4], 7)
    times = pd.Timestamp("2024-03-05") + pd.to_timedelta(hours, "h")
    table = pd.DataFrame({"at": times, "tank": tank, "inflow": hours % 3, "=level": level})
    task = {"kind": "ode", "time": "at", "series": "tank", "states": ["=level"], "learned": []}
    task |= {"controls": ["inflow"], "interpolation": "hold", "known": {"=level": "k*inflow/3600"}}
    return module_api.train(table[::-1], task)


def test_dropped_file_becomes_formula_prediction_and_exports(page, tmp_path):
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 80))
    table = pd.DataFrame({SCRIPT_NAME: a, IMAGE_NAME: b, "y": 2.5 * a * b**2})
    drop_file(page, table.to_csv(index=False), f"{IMAGE_NAME}.csv")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{IMAGE_NAME}.csv")
    expect(page.get_by_role("cell").first).to_have_text(SCRIPT_NAME)
    get_button(page, "Train").click()

    expect(page.locator(".equation")).to_have_text(f"y=2.5⋅{SCRIPT_NAME}⋅x12")
    expect(page.get_by_role("list", name="Symbols")).to_have_text(f"x1 {IMAGE_NAME}")
    assert copy_text(page, "Copy LaTeX").startswith("y = 2.5")
    page.get_by_role("spinbutton", name=SCRIPT_NAME).fill("1.2")
    page.get_by_role("spinbutton", name=IMAGE_NAME).fill("3")
    get_button(page, "Predict").click()
    expect(page.locator(".prediction dd")).to_have_text(re.compile(r"^27(90%|$)"))
    expect(page.locator(".notices", has_text="outside")).to_contain_text("<img")
    expect_plots(page, 2)
    assert page.locator("main script, main img:not([src^='blob:'])").count() == 0

    open_section(page, "Predict a whole file")
    rows = {"name": "rows.csv", "mimeType": "text/csv", "buffer": table.to_csv().encode()}
    page.get_by_label("Rows to predict").set_input_files(rows)
    predicted = pd.read_csv(io.BytesIO(download_file(page, "Download predictions")))
    np.testing.assert_allclose(predicted[["y", "y_observed"]], table[["y", "y"]])

    (tmp_path / "model.py").write_bytes(download_file(page, "NumPy module"))
    predict = runpy.run_path(str(tmp_path / "model.py"))["predict"]
    assert predict({SCRIPT_NAME: [1.2], IMAGE_NAME: [3]})["y"] == pytest.approx([27])
    assert download_file(page, "Download Loss as PNG").startswith(b"\x89PNG")

    (served,) = json.loads(run_shell(copy_text(page, "Copy with my key")).stdout)["predictions"]
    assert served["y"] == pytest.approx(2.5 * 1.5**3, rel=0.1)
    without_key = run_shell(copy_text(page, "Copy without the key"))
    assert (without_key.stdout, "KANSMITH_API_KEY" in without_key.stderr) == ("", True)


@pytest.mark.slow
def test_classifier_works_by_keyboard_on_phone(page, api):
    table = jobs.create_table().assign(y=lambda t: np.where(t["a"] > 0, SCRIPT_NAME, "low"))
    api.train(table, {"kind": "classification", "target": "y"}, network=ONE_LAYER)
    page.set_viewport_size(PHONE_VIEWPORT)
    for name, key in (("Models", "Shift+Tab"), ("Classify y", "Tab")):
        press_until_focused(page, page.get_by_role("link", name=name), key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name=name, level=1)).to_be_focused()
    press_until_focused(page, page.get_by_role("spinbutton", name="a", exact=True))
    page.keyboard.type("0.8\n")
    expect(page.locator(".prediction dd")).to_contain_text(re.compile(f"^{SCRIPT_NAME * 2} (9|10)"))
    expect_plots(page, 2)
    assert_fits_viewport(page)


@pytest.mark.slow
def test_simulation_starts_at_earliest_row_with_measured_control(open_page, module_api, tank_run):
    page = open_page(module_api, f"runs/{tank_run['id']}")
    get_field(page, "Start from tank").select_option("2")
    expect(get_field(page, "=level")).to_have_value("2")
    simulation = download_simulation(page)
    assert list(simulation.columns) == ["at", "'=level", "inflow"]
    assert list(simulation["'=level"].iloc[[0, -1]]) == pytest.approx([2, 6], abs=1e-3)
    chart = page.get_by_role("img", name="The simulated states")
    expect(chart).to_contain_text(re.compile("2024-03-05.*03:00"))

    with page.expect_response("**/plots/trajectories?series_offset=6*") as response:
        get_button(page, "Next series").click()
    assert "tank: 6" in module_api.get(response.value.url).text
    expect(get_button(page, "Next series")).to_be_disabled()


@pytest.mark.slow
def test_typed_control_series_and_error_clears_result(
    anonymous_page, open_page, module_api, tank_run
):
    skip_plots(anonymous_page)
    page = open_page(module_api, f"models/{tank_run['model_id']}")
    get_field(page, "=level").fill("0")
    get_field(page, "Source of inflow").select_option("typed")
    get_field(page, "inflow (series)").fill("2024-03-05 00:00, 4\n2024-03-05 00:37\t0")
    assert download_simulation(page)["'=level"].iloc[-1] == pytest.approx(4 * 37 / 60, abs=1e-3)

    get_field(page, "Tolerance").fill("5")
    expect(get_button(page, "Download the path as CSV")).to_be_hidden()
    get_button(page, "Simulate").click()
    expect(page.get_by_role("alert")).to_contain_text("Tolerance: ")
    expect(page.get_by_role("img", name="The simulated states")).to_have_count(0)


@pytest.mark.slow
def test_clicked_edges_become_formula(anonymous_page, open_page, module_api, network_run):
    skip_plots(anonymous_page)
    page = open_page(module_api, f"runs/{network_run['id']}")
    expect(page.locator(".legend span")).to_have_text(["Training loss", "Validation loss"])
    expect(page.locator(".scores")).to_contain_text("on 12 validation rows")
    get_field(page, "Edit edges").check()
    get_button(page, "Layer 1: a → y").click()
    get_button(page, "Remove the edge").click()
    get_button(page, "Fix to linear").click()
    get_button(page, "Layer 1: b → y").click()
    get_field(page, "Fix to another function").select_option("square")
    with page.expect_response(lambda response: response.status == 202) as response:
        get_button(page, "Apply the edits").click()
    edits = [
        (edit["kind"], edit.get("function")) for edit in response.value.json()["spec"]["edits"]
    ]
    assert edits == [("fix_edge", "linear"), ("fix_edge", "square"), ("retrain", None)]
    expect(page.locator(".equation")).to_contain_text("2a")


@pytest.mark.slow
def test_alias_is_set_moved_and_removed(
    anonymous_page, open_page, module_api, network_run, tank_run
):
    skip_plots(anonymous_page)
    module_api.json("PUT", "/v1/aliases/current", json={"model_id": tank_run["model_id"]})
    page = open_page(module_api, f"models/{network_run['model_id']}")
    open_section(page, "Give it an alias")
    get_field(page, "Alias").fill("current")
    get_button(page, "Set the alias").click()
    get_button(page, "Move alias").click()
    expect(get_button(page, "Remove the alias current")).to_be_visible()
    assert module_api.json("GET", "/v1/aliases/current")["model_id"] == network_run["model_id"]

    get_button(page, "Delete").click()
    get_button(page, "Delete model").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("'current'")
    page.goto("/#/models")
    get_button(page, "Remove the alias current").click()
    get_button(page, "Remove alias").click()
    expect(page.get_by_role("heading", name="Aliases")).to_have_count(0)
    assert module_api.json("GET", "/v1/aliases")["data"] == []
