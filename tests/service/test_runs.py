"""The lifecycle of a run over HTTP, on a real server and worker."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import Api, assert_problem
from tests.support.jobs import ENDLESS, NETWORK, QUICK, TASK, create_adam_settings, create_table
from tests.support.waiting import wait_until


@pytest.fixture
def dataset(api):
    return api.upload(create_table())


@pytest.fixture
def endless_run(api, dataset):
    """A run that is training, and holds the only slot."""
    run = api.submit(dataset, TASK, **ENDLESS)
    try:
        wait_until(lambda: api.refresh(run)["step"])
        yield run
    finally:
        api.post(f"/v1/runs/{run['id']}/cancel")


def stream_events(api, run, **headers):
    with api.stream("GET", f"/v1/runs/{run['id']}/events", headers=headers) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        fields = {}
        for line in reply.iter_lines():
            if line:
                name, _, fields[name] = line.partition(": ")
            elif "event" in fields:
                yield fields["event"], json.loads(fields["data"])
                fields = {}


def test_upload_train_predict_end_to_end(server, api, dataset):
    queued = api.submit(dataset, TASK, name="first try")
    assert (queued["status"], queued["attempt"], queued["model_id"]) == ("queued", 0, None)
    assert queued["spec"]["task"]["inputs"] == ["a", "b"]
    run = api.wait(queued)
    assert (run["status"], run["error"], run["name"]) == ("succeeded", None, "first try")
    assert run["network"]["layers"]
    assert run["created_at"] <= run["started_at"] <= run["finished_at"]
    assert run["metrics"]["held_out"]["rmse"] < 0.05
    (predicted,) = api.predict(run["model_id"], [{"a": 0.0, "b": 0.5}])["predictions"]
    assert predicted["y"] == pytest.approx(0.25, abs=0.05)
    assert "the broker delivers nothing" not in server.log.read_text()


def test_runs_are_deterministic_on_reused_worker(api, dataset):
    rows = create_table().head().to_dict("records")
    runs = [api.train(dataset, TASK, seed=seed, **QUICK) for seed in (0, 1, 0, 0)]
    first, other, *repeats = (api.predict(run["model_id"], rows) for run in runs)
    assert repeats == [first, first]
    assert other != first


def test_child_run_inherits_dataset_task_and_split(api, dataset):
    parent = api.train(dataset, TASK, split={"test": 0.25, "seed": 5}, **QUICK)
    api.delete(f"/v1/runs/{parent['id']}")
    body = {"parent_model_id": parent["model_id"], "training": {"max_steps": 30}}
    child = api.json("POST", "/v1/runs", json=body, headers={"Prefer": "wait=200"})
    assert (child["status"], child["dataset_id"]) == ("succeeded", dataset["id"])
    assert child["spec"]["task"] == parent["spec"]["task"]
    assert child["spec"]["split"] == parent["spec"]["split"]
    assert child["metrics"]["train"]["rmse"] < parent["metrics"]["train"]["rmse"]


@pytest.mark.parametrize(
    ("change", "code", "expected_text"),
    [
        ({"task": {"kind": "regression", "targets": ["Y"]}}, "unknown_column", "mean 'y'"),
        ({"task": None}, "invalid_request", '"task"'),
        ({"dataset_id": None}, "invalid_request", '"dataset_id"'),
        ({"epochs": 3}, "invalid_request", "epochs: Unknown field"),
        ({"training": {"max_steps": 0}}, "invalid_request", "training.max_steps"),
        ({"network": {"layers": [{"kind": "lean", "multiplied": 3}]}}, "invalid_network", "only 2"),
        ({"network": {"layers": [{"kind": "add", "width": 4}]}}, "invalid_network", "width 4"),
        (
            {"network": {"layers": [{"kind": "add", "width": 9999}] * 3 + [{"kind": "add"}]}},
            "network_too_large",
            "limit",
        ),
        ({"device": "cuda"}, "no_gpu_worker", "--gpus"),
        ({"split": {"test": {"column": "b", "value": "a\0"}}}, "invalid_request", "U+0000"),
    ],
)
def test_invalid_run_is_rejected_at_submit(api, dataset, change, code, expected_text):
    reply = api.post("/v1/runs", json={"dataset_id": dataset["id"], "task": TASK} | change)
    assert expected_text in assert_problem(reply, 422, code)
    assert not api.json("GET", "/v1/runs")["data"]


def test_text_in_number_column_is_rejected(api):
    frame = create_table().astype({"y": object})
    frame.loc[6, "y"] = "oops"
    reply = api.post("/v1/runs", json={"dataset_id": api.upload(frame)["id"], "task": TASK})
    assert "row 7" in assert_problem(reply, 422, "text_in_number_column")


def test_failed_run_reports_error_and_worker_survives(api, dataset):
    split = {"test": {"column": "b", "value": 7}}
    run = api.wait(api.submit(dataset, TASK, split=split, **QUICK))
    assert (run["status"], run["model_id"]) == ("failed", None)
    assert "split.test" in run["error"]["detail"]
    api.train(dataset, TASK, **QUICK)


def test_cancel_ends_runs_and_frees_slot(server, api, dataset, endless_run):
    waiting = api.submit(dataset, TASK, **QUICK)
    assert api.json("GET", "/v1/workers")["data"][0]["running"] == 1
    assert server.workspace().json("GET", "/v1/workers")["data"][0]["running"] == 0
    for run in (waiting, endless_run):
        assert api.json("POST", f"/v1/runs/{run['id']}/cancel")["status"] == "canceled"
    done = api.train(dataset, TASK, **QUICK)
    assert api.json("POST", f"/v1/runs/{done['id']}/cancel") == done
    assert api.refresh(waiting)["attempt"] == 0
    assert [model["id"] for model in api.json("GET", "/v1/models")["data"]] == [done["model_id"]]


def test_wait_timeout_returns_current_state(api, endless_run):
    reply = api.json("GET", f"/v1/runs/{endless_run['id']}", headers={"Prefer": "wait=0.05"})
    assert reply["status"] == "running"


def test_active_run_blocks_deletion_of_inputs(api, dataset):
    model_id = api.train(dataset, TASK, **QUICK)["model_id"]
    run = api.submit(dataset, TASK, parent_model_id=model_id, training=ENDLESS["training"])
    responses = api.delete(f"/v1/datasets/{dataset['id']}"), api.delete(f"/v1/models/{model_id}")
    api.json("POST", f"/v1/runs/{run['id']}/cancel")
    assert run["id"] in assert_problem(responses[0], 409, "dataset_in_use")
    assert run["id"] in assert_problem(responses[1], 409, "model_in_use")
    assert api.delete(f"/v1/datasets/{dataset['id']}").is_success
    assert api.predict(model_id, [{"a": 0, "b": 0}])["predictions"]
    assert api.delete(f"/v1/models/{model_id}").is_success
    assert {r["model_id"] for r in api.json("GET", "/v1/runs")["data"]} == {None}


def test_delete_run_stops_it_and_keeps_models(api, dataset, endless_run):
    assert api.delete(f"/v1/runs/{endless_run['id']}").status_code == 204
    assert_problem(api.get(f"/v1/runs/{endless_run['id']}"), 404, "run_not_found")
    done = api.train(dataset, TASK, **QUICK)
    assert api.delete(f"/v1/runs/{done['id']}").status_code == 204
    assert api.json("GET", f"/v1/models/{done['model_id']}")["run_id"] is None


def test_pagination_order(api, dataset, endless_run):
    queued = [api.submit(dataset, TASK, **QUICK)["id"] for _ in range(5)]
    seen, page = [], {"has_more": True}
    while page["has_more"]:
        query = {"status": "queued", "limit": 2} | ({"after": seen[-1]} if seen else {})
        page = api.json("GET", "/v1/runs", params=query)
        seen += [run["id"] for run in page["data"]]
    assert seen == queued[::-1]


def test_idempotent_submit_creates_one_run(api, dataset):
    body, key = {"dataset_id": dataset["id"], "task": TASK, **QUICK}, {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: api.json("POST", "/v1/runs", json=body, headers=key), range(4))
        ids = {run["id"] for run in replies}
    assert [run["id"] for run in api.json("GET", "/v1/runs")["data"]] == list(ids)
    changed = api.post("/v1/runs", json=body | {"seed": 1}, headers=key)
    assert_problem(changed, 422, "idempotency_key_reused")


def test_event_stream_sends_each_step_once_and_resumes(api, dataset):
    run = api.submit(dataset, TASK, **QUICK)
    events = list(stream_events(api, run))
    steps = [data for name, data in events if name == "step"]
    assert events[-1] == ("end", api.refresh(run))
    assert [step["step"] for step in steps] == list(range(1, events[-1][1]["metrics"]["steps"] + 1))
    assert steps == api.json("GET", f"/v1/runs/{run['id']}/metrics")["data"]
    resumed = list(stream_events(api, run, **{"Last-Event-ID": "5"}))
    assert [data for _, data in resumed[:-1]] == steps[5:]
    page = api.json("GET", f"/v1/runs/{run['id']}/metrics", params={"after": 5, "limit": 3})
    assert page == {"data": steps[5:8], "has_more": True}


def test_event_stream_ends_on_cancel(api, endless_run):
    stream = stream_events(api, endless_run)
    assert next(stream)[1]["status"] == "running"
    assert next(stream)[0] == "step"
    api.json("POST", f"/v1/runs/{endless_run['id']}/cancel")
    name, run = list(stream)[-1]
    assert (name, run["status"]) == ("end", "canceled")


def test_event_stream_and_wait_end_when_key_is_revoked(api, dataset, endless_run):
    queued = api.submit(dataset, TASK, **QUICK)
    key = api.json("POST", "/v1/keys", json={})
    with Api(api.url, key["key"]) as client, ThreadPoolExecutor(1) as pool:
        streams = [stream_events(client, run) for run in (endless_run, queued)]
        assert [next(stream)[0] for stream in streams] == ["status", "status"]
        wait = pool.submit(client.get, f"/v1/runs/{queued['id']}", headers={"Prefer": "wait=1"})
        api.delete(f"/v1/keys/{key['id']}")
        assert "end" not in [name for stream in streams for name, _ in stream]
        assert_problem(wait.result(), 401, "invalid_key")


def test_search_matches_names_datasets_targets_and_ids(api, endless_run):
    dataset = api.upload(create_table().rename(columns={"y": "Δp"}), name="pipe_50%.csv")
    run = api.submit(dataset, {"kind": "regression", "targets": ["Δp"]}, name="Éclair", **QUICK)

    def search_runs(text):
        return [row["id"] for row in api.json("GET", "/v1/runs", params={"search": text})["data"]]

    for text in ("éCLAIR", "PIPE_", "%", "_", "Δp", run["id"]):
        assert search_runs(text) == [run["id"]], text
    assert search_runs("null") == search_runs("regression") == []


@pytest.mark.slow
def test_long_run_steps_are_subsampled(api):
    single = {"network": {"layers": [{"kind": "add"}]}}
    run = api.train(
        create_table(20), TASK, **create_adam_settings(10_025) | single, split={"validation": 0}
    )
    page = api.json("GET", f"/v1/runs/{run['id']}/metrics", params={"after": 9_998})
    assert [step["step"] for step in page["data"]] == [9_999, 10_000, 10_010, 10_020, 10_025]


def test_run_reports_resolved_network(api, dataset):
    run = api.train(dataset, TASK, **QUICK)
    assert [layer["width"] for layer in run["network"]["layers"]] == [2, 1]
    counted = {"inputs": 2, "outputs": 1, "networks": [NETWORK]}
    (count,) = api.json("POST", "/v1/parameter-counts", json=counted)["data"]
    assert run["metrics"]["parameters"] == count["parameters"]
