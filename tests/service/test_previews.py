"""A preview validates a run without queueing it."""

import numpy as np
import pandas as pd
import pytest

from service.routes.previews import MAX_CHECKED_CELLS
from tests.support import jobs
from tests.support.api import assert_problem


def test_preview_resolves_inputs_and_counts_parameters(api):
    dataset = api.upload(jobs.create_table().assign(kind=["p", "q", "r"] * 20, same=1))
    run = {"dataset_id": dataset["id"], "task": jobs.TASK}
    assert api.json("POST", "/v1/run-previews", json=run)["count"] is None
    preview = api.json("POST", "/v1/run-previews", json=run | {"network": jobs.NETWORK})
    assert preview["task"]["inputs"] == ["a", "b", "kind"]
    assert preview["count"]["parameters"] == ((2 + 3) * 2 + 2) * 6
    assert api.json("GET", "/v1/runs")["data"] == []


def test_pde_preview_lists_constants_without_dataset(api):
    task = {"kind": "pde", "domain": {"t": [0, 1]}, "fields": ["u"]}
    task["equations"] = ["diff(u, t) = -k*u"]
    task["conditions"] = [{"at": {"t": 0}, "equation": "u = 1"}]
    preview = api.json("POST", "/v1/run-previews", json={"task": task, "check_constants": False})
    assert preview["task_constants"] == ["k"]
    assert_problem(api.post("/v1/run-previews", json={"task": task}), 422, "unknown_name")
    assert_problem(api.post("/v1/run-previews", json={"task": jobs.TASK}), 422, "invalid_request")


def test_preview_and_run_fail_with_same_error(api):
    task = {"kind": "regression", "targets": ["z"]}
    run = {"dataset_id": api.upload(jobs.create_table())["id"], "task": task}
    details = [
        assert_problem(api.post(path, json=run), 422) for path in ("/v1/run-previews", "/v1/runs")
    ]
    assert details[0] == details[1]


@pytest.mark.parametrize(
    ("task_fields", "code"),
    [
        ({"controls": ["flow"]}, "repeated_time"),
        ({"series": "batch", "constants": ["flow"]}, "constant_varies"),
    ],
)
def test_ode_preview_checks_rows(api, task_fields, code):
    trajectory = jobs.create_trajectory().assign(flow=np.arange(40))
    table = pd.concat([trajectory.assign(batch=1), trajectory.assign(batch=2, flow=0)])
    body = {"dataset_id": api.upload(table)["id"], "task": jobs.ODE_TASK | task_fields}
    assert_problem(api.post("/v1/run-previews", json=body), 422, code)


def test_ode_preview_accepts_trajectory_truncated_by_cell_limit(api):
    index = np.arange(MAX_CHECKED_CELLS // 3 + 10)
    table = pd.DataFrame({"t": index, "u": 1.5, "batch": 1 * (index >= len(index) - 11)})
    body = {"dataset_id": api.upload(table)["id"], "task": jobs.ODE_TASK | {"series": "batch"}}
    assert api.json("POST", "/v1/run-previews", json=body)["task"]["series"] == "batch"


def test_unchecked_preview_lists_constant_that_resembles_column(api):
    dataset = api.upload(jobs.create_trajectory().assign(rates=1))
    task = jobs.ODE_TASK | {"known": {"u": "-rate*u"}}
    body = {"dataset_id": dataset["id"], "task": task}
    assert_problem(api.post("/v1/run-previews", json=body), 422, "invalid_task")
    body |= {"task": task | {"guesses": {"removed": 2}}, "check_constants": False}
    assert api.json("POST", "/v1/run-previews", json=body)["task_constants"] == ["rate"]
