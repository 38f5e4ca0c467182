"""PDE runs, comparisons and plots through a real server and worker, with no dataset."""

import pytest

from tests.support.api import assert_problem
from tests.support.pdes import HEAT

WAIT = {"Prefer": "wait=200"}


def test_run_predicts_and_plots(api):
    run = api.wait(api.json("POST", "/v1/runs", json={"task": HEAT | {"tolerance": 1e-3}}))
    assert (run["status"], run["dataset_id"]) == ("succeeded", None)
    path = f"/v1/models/{run['model_id']}"
    assert api.json("GET", path)["pde"]["converged"]
    reply = api.predict(run["model_id"], [{"t": 1, "x": 0.5}, {"t": 2, "x": 0.5}])
    assert reply["predictions"][0]["u"] == pytest.approx(0.3727, abs=2e-3)
    assert len(reply["warnings"]) == 1
    for plot in ("solution", "residual?at=t:0.5"):
        assert api.get(f"{path}/plots/{plot}").headers["content-type"] == "image/svg+xml"
    assert_problem(api.get(f"{path}/plots/solution?at=t:7"), 422, "invalid_section")
    assert_problem(api.get(f"{path}/plots/fit"), 422, "wrong_model_kind")


def test_missing_condition_is_refused_at_submit(api):
    reply = api.post("/v1/runs", json={"task": HEAT | {"conditions": HEAT["conditions"][1:]}})
    assert_problem(reply, 422, "missing_condition")


def test_comparison_of_layer_kinds(api):
    body = {"task": HEAT, "seeds": 1, "lineup": {"widths": [2]}, "training": {"max_steps": 4}}
    comparison = api.json("POST", "/v1/comparisons", json=body)
    comparison = api.json("GET", f"/v1/comparisons/{comparison['id']}", headers=WAIT)
    assert comparison["runs"] == {"succeeded": 4}
    assert [row["kind"] for row in comparison["results"]] == ["add", "mult", "lean", "dense"]
    assert all(row["held_out"] for row in comparison["results"])
