"""A formula through the real service: asked for in a run, read back, and used."""

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem

TASK = {"kind": "regression", "targets": ["Δp"]}


@pytest.fixture(scope="module")
def dataset(module_api):
    n, flow = np.random.default_rng(0).uniform(1, 4, (2, 80))
    return module_api.upload(pd.DataFrame({"N": n, "flow rate": flow, "Δp": 0.5 * n * flow**2}))


def test_non_identifier_column_names_in_formula(module_api, dataset):
    run = module_api.train(dataset, TASK, formula=True)
    assert run["model_id"] == run["formula_model_id"]
    formula = module_api.json("GET", f"/v1/models/{run['model_id']}/formula")
    assert formula["expressions"] == {"Δp": "0.5*N*flow_rate**2"}
    assert formula["symbols"] == {"flow_rate": "flow rate"}
    reply = module_api.predict(run["model_id"], [{"flow rate": 10, "N": 3}])
    assert reply["predictions"] == [{"Δp": 150.0}]


def test_non_arithmetic_expression_is_rejected(module_api, dataset):
    formula = {"expressions": {"Δp": "N.__class__"}}
    body = {"dataset_id": dataset["id"], "task": TASK, "formula": formula}
    assert "N.__class__" in assert_problem(
        module_api.post("/v1/runs", json=body), 422, "invalid_expression"
    )


def test_typed_formula_run_has_no_network(module_api, dataset):
    formula = {"expressions": {"Δp": "k*10**log10(N)*`flow rate`**n"}}
    run = module_api.train(dataset, TASK, formula=formula)
    assert (run["model_id"], run["network_model_id"]) == (run["formula_model_id"], None)
    assert (run["metrics"]["train"]["rows"], run["metrics"]["held_out"]) == (80, None)
    reply = module_api.predict(run["model_id"], [{"flow rate": 10, "N": 3}])
    assert reply["predictions"] == [{"Δp": pytest.approx(150)}]
    model_path = f"/v1/models/{run['model_id']}"
    for path in (
        f"/v1/runs/{run['id']}/plots/loss",
        f"{model_path}/plots/fit",
        f"{model_path}/export?format=numpy",
        f"{model_path}/export?format=onnx",
    ):
        assert module_api.get(path).status_code == 200, path
