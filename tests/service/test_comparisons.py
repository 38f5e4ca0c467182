"""Comparisons through a real server and worker."""

import io
import statistics

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem

TASK = {"kind": "regression", "targets": ["y"]}
QUICK = {"training": {"max_steps": 30}}
ADD = {"layers": [{"kind": "add"}]}
LEAN = {"layers": [{"kind": "lean", "multiplied": 2}]}


@pytest.fixture
def dataset(api):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 120))
    return api.upload(pd.DataFrame({"a": a, "b": b, "y": a * b}))


def create_comparison(api, dataset, task=TASK, **spec):
    return api.json(
        "POST", "/v1/comparisons", json={"dataset_id": dataset["id"], "task": task} | spec
    )


def wait_for_comparison(api, comparison):
    return api.json("GET", f"/v1/comparisons/{comparison['id']}", headers={"Prefer": "wait=200"})


def test_default_lineup_results_match_runs(api, dataset):
    comparison = wait_for_comparison(api, create_comparison(api, dataset, seeds=2, **QUICK))
    assert (comparison["status"], comparison["runs"]) == ("succeeded", {"succeeded": 8})
    assert [row["kind"] for row in comparison["results"]] == ["add", "mult", "lean", "dense"]
    assert [row["parameters"] for row in comparison["results"]] == [108, 144, 108, 109]
    settings = set()
    for row in comparison["results"]:
        metrics = [api.refresh({"id": id})["metrics"] for id in row["run_ids"]]
        assert row["held_out_error"] == statistics.median(m["held_out"]["rmse"] for m in metrics)
        assert row["bytes"] == len(api.get(f"/v1/models/{row['model_id']}/download").content)
        settings |= {(m["optimizer"], m["held_out"]["rows"]) for m in metrics}
    assert len(settings) == 1

    table = pd.read_csv(
        io.BytesIO(api.get(f"/v1/comparisons/{comparison['id']}/results.csv").content)
    )
    errors = [row["held_out_error"] for row in comparison["results"]]
    assert table.held_out_rmse_median.tolist() == pytest.approx(errors)


def test_product_layer_has_lower_error_on_product(api, dataset):
    add, lean = wait_for_comparison(
        api, create_comparison(api, dataset, networks=[ADD, LEAN], **QUICK)
    )["results"]
    assert lean["held_out_error"] < add["held_out_error"] / 10
    assert (add["pareto"], lean["pareto"]) == (False, True)


def test_create_honours_prefer_wait(api, dataset):
    body = {"dataset_id": dataset["id"], "task": TASK, "networks": [ADD], "seeds": 2} | QUICK
    comparison = api.json("POST", "/v1/comparisons", json=body, headers={"Prefer": "wait=200"})
    assert comparison["runs"] == {"succeeded": 2}
    for route, count in (("comparisons", 1), ("models", 2)):
        for text, expected in (("Y", count), ("absent", 0)):
            assert len(api.json("GET", f"/v1/{route}", params={"search": text})["data"]) == expected


def test_ode_comparison(api):
    t = np.linspace(0, 6, 40)
    dataset = api.upload(pd.DataFrame({"t": t, "u": np.exp(-t / 3)}))
    task = {"kind": "ode", "time": "t", "states": ["u"]}
    comparison = wait_for_comparison(
        api, create_comparison(api, dataset, task, lineup={"widths": [2]}, seeds=1, **QUICK)
    )
    assert all(row["held_out_error"] < 0.1 for row in comparison["results"])


def test_from_runs_groups_by_network_and_requires_same_split(api, dataset):
    specs = [{"network": ADD}, {"network": ADD, "seed": 1}, {"network": LEAN}]
    ids = [api.train(dataset, TASK, **spec, **QUICK)["id"] for spec in specs]
    comparison = api.json("POST", "/v1/comparisons/from-runs", json={"run_ids": ids})
    assert [row["run_ids"] for row in comparison["results"]] == [ids[:2], ids[2:]]

    other = api.train(dataset, TASK, network=ADD, split={"seed": 5}, **QUICK)["id"]
    reply = api.post("/v1/comparisons/from-runs", json={"run_ids": [*ids, other]})
    assert "another split" in assert_problem(reply, 422, "not_comparable")


def test_failed_run_keeps_other_results(api, dataset):
    good = api.train(dataset, TASK, network=ADD, **QUICK)
    wide = {"grid": 1000, "layers": [{"kind": "add", "width": 1000}, {"kind": "add"}]}
    bad = api.wait(api.submit(dataset, TASK, network=wide, training={"optimizer": "lm"}))
    body = {"run_ids": [good["id"], bad["id"]]}
    comparison = api.json("POST", "/v1/comparisons/from-runs", json=body)
    assert (comparison["status"], comparison["runs"]) == (
        "succeeded",
        {"succeeded": 1, "failed": 1},
    )
    assert comparison["results"][0]["held_out_error"] == good["metrics"]["held_out"]["rmse"]
    assert comparison["results"][1]["error"] == bad["error"]["detail"]


def test_cancel_comparison_cancels_runs(api, dataset):
    endless_training = {
        "optimizer": "adam",
        "learning_rate": 1e-6,
        "max_steps": 10**8,
        "patience": 0,
    }
    comparison = create_comparison(api, dataset, training=endless_training, seeds=30)
    api.json("POST", f"/v1/comparisons/{comparison['id']}/cancel")
    comparison = wait_for_comparison(api, comparison)
    assert (comparison["status"], comparison["runs"]) == ("canceled", {"canceled": 120})


def test_invalid_network_queues_nothing(api, dataset):
    networks = [ADD, {"layers": [{"kind": "lean", "multiplied": 3}]}]
    body = {"dataset_id": dataset["id"], "task": TASK, "networks": networks}
    assert "Network 2" in assert_problem(
        api.post("/v1/comparisons", json=body), 422, "invalid_network"
    )
    assert api.json("GET", "/v1/runs")["data"] == []
