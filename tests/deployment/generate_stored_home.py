"""Archive a small home directory, with its API responses, for later versions to be tested against.

Run this once for each release, on that release's code:

    python -m tests.deployment.generate_stored_home
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from kan_store.tables import Run
from tests.deployment.stored_models import build_model_cases
from tests.support.deployment import Deployment, kill_process_tree
from tests.support.jobs import (
    ODE_TASK,
    SHORT,
    TASK,
    create_adam_settings,
    create_table,
    create_trajectory,
)
from tests.support.rows import fetch_rows
from tests.support.waiting import wait_until

ARCHIVE_DIRECTORY = Path(__file__).with_name("homes")


def record_response(api, path, body=None):
    method = "GET" if body is None else "POST"
    response = api.json(method, path, json=body)
    return {"method": method, "path": path, "body": body, "response": response}


def record_model(api, case, model_id, resource):
    path = f"/v1/models/{model_id}"
    return [
        *(record_response(api, f"{path}{suffix}") for suffix in ("", "/history", resource)),
        *(record_response(api, f"{path}/{route}", body) for route, body in case.requests),
    ]


def train_models(api):
    """Train every case, and return the recorded requests and responses by case name."""
    model_ids, recordings = {}, {}
    for name, case in build_model_cases().items():
        dataset = api.upload(case.frame)
        parent = {"parent_model_id": model_ids[case.parent]} if case.parent else {}
        run = api.train(dataset, case.task, name=name, **parent, **case.spec)
        model_ids[name] = run["network_model_id"]
        paths = [f"/v1/runs/{run['id']}", f"/v1/datasets/{dataset['id']}/rows?limit=5"]
        recordings[name] = [record_response(api, path) for path in paths]
        recordings[name] += record_model(api, case, model_ids[name], "/edges?limit=4&suggestions=0")
        if run["formula_model_id"]:
            recordings[name] += record_model(api, case, run["formula_model_id"], "/formula")

    api.json("PUT", "/v1/aliases/best", json={"model_id": model_ids["rbf"]})
    body = {
        "dataset_id": api.upload(create_table())["id"],
        "task": TASK,
        "training": SHORT["training"],
    }
    path = "/v1/comparisons/" + api.json("POST", "/v1/comparisons", json=body | {"seeds": 1})["id"]
    api.json("GET", path, headers={"Prefer": "wait=200"})
    return recordings | {
        "alias": [record_response(api, "/v1/aliases/best")],
        "comparison": [record_response(api, path)],
    }


def interrupt_run(deployment, api, frame, task, **spec):
    """Submit a run, and kill its worker once it has stored a checkpoint."""
    worker = deployment.start("worker", KANSMITH_CHECKPOINT_SECONDS="0.05")
    run_id = api.submit(frame, task, name="interrupted", **spec)["id"]
    wait_until(
        lambda: fetch_rows(deployment.store, Run, Run.id == run_id)[0].checkpoint, interval=0.005
    )
    kill_process_tree(worker)
    assert fetch_rows(deployment.store, Run, Run.id == run_id)[0].status == "running"


def copy_home(home, output_directory):
    """Copy the database and files as they are. `kansmith backup` would drop the checkpoints."""
    shutil.copytree(home / "files", output_directory / "files")
    with closing(sqlite3.connect(home / "kansmith.db", autocommit=True)) as connection:
        # The leases must be expired whatever the clock of the machine that runs the tests.
        connection.execute("UPDATE runs SET lease = 0 WHERE status = 'running'")
        connection.execute("UPDATE workers SET lease = 0")
        connection.execute("VACUUM INTO ?", [str(output_directory / "kansmith.db")])


def main():
    with tempfile.TemporaryDirectory() as directory:
        with Deployment(Path(directory), lease_seconds=3600) as deployment:
            deployment.store.migrate()
            deployment.serve("api")
            api, worker = deployment.workspace(), deployment.start("worker")
            recordings = train_models(api)
            kill_process_tree(worker)
            noisy = create_table().assign(y=lambda rows: rows.y + rows.index % 3 / 5)
            interrupt_run(deployment, api, create_table(), TASK, **create_adam_settings(2_000))
            interrupt_run(deployment, api, noisy, TASK)
            interrupt_run(
                deployment, api, create_trajectory(), ODE_TASK, **create_adam_settings(300)
            )
        output_directory = Path(directory, "archive")
        copy_home(deployment.home, output_directory)
        (output_directory / "responses.json").write_text(json.dumps(recordings, indent=1))
        name = ARCHIVE_DIRECTORY / version("kansmith")
        print(shutil.make_archive(str(name), "zip", output_directory))


if __name__ == "__main__":
    main()
