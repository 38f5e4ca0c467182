"""The home directory that each release stored still opens, and gives the same API responses."""

import json
import shutil
from types import SimpleNamespace

import pytest

from kan_store import keys
from kan_store.tables import Dataset, Run
from tests.deployment.generate_stored_home import ARCHIVE_DIRECTORY
from tests.support.api import Api
from tests.support.deployment import Deployment
from tests.support.rows import fetch_rows

# These lists hold prose, which may be reworded. Only their lengths are compared.
MESSAGE_FIELDS = {"warnings", "notices"}
TOLERANCE = {"rel": 1e-5, "abs": 1e-7}  # Allows for float32 models and adaptive ODE steps.


@pytest.fixture(
    scope="module", params=sorted(ARCHIVE_DIRECTORY.glob("*.zip")), ids=lambda path: path.stem
)
def stored_home(request, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("stored"), warm_up=False) as deployment:
        shutil.unpack_archive(request.param, deployment.home)
        deployment.store.migrate()
        workspace_id = fetch_rows(deployment.store, Dataset)[0].workspace_id
        secret = keys.generate_secret()
        with deployment.store.database.write() as session:
            keys.add_key(session, workspace_id, secret, "write")
        interrupted_runs = fetch_rows(deployment.store, Run, Run.name == "interrupted")
        deployment.serve()
        yield SimpleNamespace(
            api=Api(deployment.url, secret),
            recordings=json.loads((deployment.home / "responses.json").read_text()),
            interrupted_runs=interrupted_runs,
        )


def assert_compatible(actual, expected, location):
    """Assert that `actual` has every value of `expected`. It may have additional fields."""
    match expected:
        case dict():
            for key, value in expected.items():
                assert key in actual, f"{location}.{key} is missing"
                if key in MESSAGE_FIELDS:
                    assert len(actual[key]) == len(value), f"{location}.{key}"
                else:
                    assert_compatible(actual[key], value, f"{location}.{key}")
        case list():
            assert len(actual) == len(expected), location
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                assert_compatible(*pair, f"{location}[{index}]")
        case float():
            assert actual == pytest.approx(expected, **TOLERANCE), location
        case _:
            assert actual == expected, location


def test_responses_match_recordings(stored_home):
    for name, recordings in stored_home.recordings.items():
        for recording in recordings:
            method, path = recording["method"], recording["path"]
            actual = stored_home.api.json(method, path, json=recording["body"])
            assert_compatible(actual, recording["response"], f"{name}: {method} {path} ")


def test_stored_resources_are_listed_and_readable(stored_home):
    api = stored_home.api
    for collection in ("datasets", "runs", "models", "comparisons"):
        items = api.json("GET", f"/v1/{collection}")["data"]
        assert items
        for item in items:
            api.json("GET", f"/v1/{collection}/{item['id']}")


def test_downloaded_models_match_recordings_after_upload(stored_home):
    api = stored_home.api
    for name, recordings in stored_home.recordings.items():
        for recording in recordings:
            if recording["method"] == "POST":
                model_path, _, route = recording["path"].rpartition("/")
                content = api.get(f"{model_path}/download").content
                model_id = api.json("POST", "/v1/models", content=content)["id"]
                actual = api.json("POST", f"/v1/models/{model_id}/{route}", json=recording["body"])
                assert_compatible(actual, recording["response"], f"{name}: {route} ")


def test_interrupted_runs_succeed(stored_home):
    """A checkpoint of another version may be discarded, in which case its run restarts."""
    api = stored_home.api
    assert stored_home.interrupted_runs
    for row in stored_home.interrupted_runs:
        assert row.checkpoint
        run = api.wait({"id": row.id, "status": row.status})
        assert run["status"] == "succeeded", run["error"]
        models = api.json("GET", "/v1/models", params={"run_id": row.id})["data"]
        assert [model["id"] for model in models] == [run["model_id"]]
        steps = [step["step"] for step in api.json("GET", f"/v1/runs/{row.id}/metrics")["data"]]
        assert steps == sorted(set(steps))


@pytest.mark.parametrize("name", ["shifted_log_ensemble", "edited", "ode_known_terms"])
def test_stored_model_can_be_retrained(stored_home, name):
    api, parent_run = stored_home.api, stored_home.recordings[name][0]["response"]
    body = {"parent_model_id": parent_run["model_id"], "edits": [{"kind": "retrain", "steps": 2}]}
    run = api.wait(api.json("POST", "/v1/runs", json=body))
    assert run["status"] == "succeeded", run["error"]
