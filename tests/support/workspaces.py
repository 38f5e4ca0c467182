"""A workspace with one resource of each type, for tests that call every route."""

from tests.support.jobs import NETWORK, QUICK, TASK, create_table


def populate_workspace(api):
    """Create one resource of each type, and return their ids by API parameter name."""
    dataset = api.upload(create_table())
    run = api.train(dataset, TASK, **QUICK)
    settings = {"task": TASK, "networks": [NETWORK], "seeds": 1, "training": QUICK["training"]}
    comparison = api.json("POST", "/v1/comparisons", json={"dataset_id": dataset["id"], **settings})
    api.json("GET", f"/v1/comparisons/{comparison['id']}", headers={"Prefer": "wait=200"})
    alias = f"alias-{run['id'][-8:]}"
    api.json("PUT", f"/v1/aliases/{alias}", json={"model_id": run["model_id"]})
    api.predict(run["model_id"], [{"a": 0, "b": 0}])  # Loads the server's model cache.
    return {
        "dataset_id": dataset["id"],
        "run_id": run["id"],
        "parent_run_id": run["id"],
        "run_ids": [run["id"]],
        "model_id": run["model_id"],
        "parent_model_id": run["model_id"],
        "comparison_id": comparison["id"],
        "key_id": api.json("POST", "/v1/keys", json={})["id"],
        "name": alias,
    }


def is_reference(name):
    return name.endswith(("_id", "_ids"))
