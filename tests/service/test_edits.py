"""Reading, editing and exporting a model through the running service."""

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem
from tests.support.exports import RUNNERS, assert_same

POINTS = np.random.default_rng(0).uniform(1, 3, (200, 3))
TABLE = pd.DataFrame(POINTS, columns=["idle", "flow rate", "Δp"]).assign(
    y=lambda f: np.sin(2 * f["flow rate"]) + 0.5 * f["Δp"] ** 2
)
NETWORK = {"basis": "bspline", "layers": [{"kind": "add"}]}


def submit_edits(api, parent, *edits):
    return api.post("/v1/runs", json={"parent_model_id": parent, "edits": edits})


def apply_edits(api, parent, *edits):
    run = api.wait(submit_edits(api, parent, *edits).json())
    assert run["status"] == "succeeded", run["error"]
    return run


@pytest.fixture(scope="module")
def lineage(module_api):
    """The ids of a network, its pruned child, and that one's formula."""
    task = {"kind": "regression", "targets": ["y"]}
    first = module_api.train(TABLE, task, network=NETWORK)["model_id"]
    pruned = apply_edits(module_api, first, {"kind": "prune"})["model_id"]
    return first, pruned, apply_edits(module_api, pruned, {"kind": "symbolify"})["formula_model_id"]


def test_fix_edge_to_suggested_function(module_api, lineage):
    [layer] = module_api.json("GET", f"/v1/models/{lineage[1]}/edges")["layers"]
    best = [edge["suggestions"][0]["function"] for edge in layer["edges"]]
    assert best == ["sin", "square"]
    fix = {"kind": "fix_edge", "layer": 1, "source": 1, "target": 0, "function": best[1]}
    child = apply_edits(module_api, lineage[1], fix, {"kind": "retrain"})["model_id"]
    query = {"functions": ["linear", "exp"], "suggestions": 5}
    [layer] = module_api.json("GET", f"/v1/models/{child}/edges", params=query)["layers"]
    assert [edge["function"] for edge in layer["edges"]] == [None, "square"]
    assert {item["function"] for item in layer["edges"][1]["suggestions"]} == {"linear", "exp"}


def test_symbolified_formula_extrapolates(module_api, lineage):
    [row] = module_api.predict(lineage[2], [{"flow rate": 7.0, "Δp": -4.0}])["predictions"]
    assert row["y"] == pytest.approx(np.sin(14) + 8)
    assert_problem(module_api.get(f"/v1/models/{lineage[2]}/edges"), 422, "no_edges")


def test_history_pagination(module_api, lineage):
    path = f"/v1/models/{lineage[2]}/history"
    first = module_api.json("GET", path, params={"limit": 2})
    rest = module_api.json("GET", path, params={"after": first["data"][-1]["id"]})
    steps = [
        (item["id"], [e["kind"] for e in item["edits"]]) for item in first["data"] + rest["data"]
    ]
    assert steps == [(lineage[2], ["symbolify"]), (lineage[1], ["prune"]), (lineage[0], [])]
    assert (first["has_more"], rest["has_more"]) == (True, False)


def test_invalid_edits_are_rejected_at_submit(module_api, lineage):
    out_of_range = {"kind": "remove_edge", "layer": 1, "source": 2, "target": 0}
    assert "0 to 1" in assert_problem(
        submit_edits(module_api, lineage[1], out_of_range), 422, "invalid_edit"
    )
    assert "formula" in assert_problem(
        submit_edits(module_api, lineage[2], {"kind": "prune"}), 422, "invalid_edit"
    )
    unknown = {"kind": "symbolify", "functions": ["zeta"]}
    assert "zeta" in assert_problem(submit_edits(module_api, lineage[1], unknown), 422)
    assert_problem(module_api.get(f"/v1/models/{lineage[0]}/edges?member=1"), 422, "no_such_member")


def test_mismatched_parent_is_rejected_at_submit(module_api, lineage):
    def get_mismatch_detail(parent, **body):
        reply = module_api.post("/v1/runs", json={"parent_model_id": parent} | body)
        return assert_problem(reply, 422, "parent_mismatch")

    regression = {"kind": "regression", "targets": ["y"]}
    assert "formula" in get_mismatch_detail(lineage[2])
    assert '"network"' in get_mismatch_detail(lineage[0], network=NETWORK)
    assert "predicts ['y']" in get_mismatch_detail(
        lineage[0], task=regression | {"targets": ["idle"]}
    )
    assert "'flow rate'" in get_mismatch_detail(
        lineage[0], task=regression | {"inputs": ["idle", "Δp"]}
    )
    assert "ode" in get_mismatch_detail(
        lineage[0], task={"kind": "ode", "time": "idle", "states": ["y"]}
    )


def test_edges_and_history_are_404_in_other_workspace(api, lineage):
    for route in ("edges", "history"):
        assert_problem(api.get(f"/v1/models/{lineage[0]}/{route}"), 404)


@pytest.mark.parametrize("format", RUNNERS)
def test_exports_match_service_predictions(module_api, lineage, format):
    rows = TABLE.drop(columns="y").head(20) * 1.5
    for id in lineage:
        served = module_api.predict(id, rows.to_dict("records"))["predictions"]
        exported = module_api.get(f"/v1/models/{id}/export", params={"format": format})
        assert_same(RUNNERS[format](exported.content, rows), {"y": [row["y"] for row in served]})
