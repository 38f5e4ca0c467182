"""Operator models through a real server and worker."""

import io

import numpy as np
import pandas as pd
import pytest

import kan_engine
from service import predicting, prediction_files
from tests.support.api import assert_problem
from tests.support.operators import TASK, make_antiderivatives


def label_samples(frame):
    return frame.assign(sample="run " + frame["sample"].astype(str)).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def run(module_api):
    return module_api.train(label_samples(make_antiderivatives()), TASK, split={"test": 0.2})


def test_predicts_json_rows_and_files(module_api, run):
    frame = label_samples(make_antiderivatives(3, seed=1)).replace("run 0", "new")
    inputs, path = frame.drop(columns="u"), f"/v1/models/{run['model_id']}/predict"
    reply = module_api.predict(run["model_id"], inputs.to_dict("records"))
    np.testing.assert_allclose([row["u"] for row in reply["predictions"]], frame.u, atol=1e-6)
    file = {"file": ("inputs.csv", inputs.to_csv(index=False).encode())}
    reply = module_api.post(path, files=file, params={"output": "csv"})
    np.testing.assert_allclose(pd.read_csv(io.BytesIO(reply.content)).u, frame.u, atol=1e-6)
    reply = module_api.post(path, json={"rows": inputs.to_dict("records")[:1]})
    assert_problem(reply, 422, "input_function_not_covered")


def test_batching_keeps_samples_whole(monkeypatch, tmp_path):
    monkeypatch.setattr(predicting, "MAX_BATCH_CELLS", 10)
    monkeypatch.setattr(prediction_files, "MIN_BATCH_CELLS", 10)
    monkeypatch.setattr(prediction_files, "respond_with_batches", lambda batches, *_: [*batches])
    frame = label_samples(make_antiderivatives(1_500, seed=1))
    frame.to_parquet(path := tmp_path / "rows.parquet", row_group_size=5_000)
    model = kan_engine.fit(label_samples(make_antiderivatives()), {"task": TASK}).model
    (batch,) = prediction_files.predict_file(model, path, prediction_files.PredictOptions(), "csv")
    np.testing.assert_allclose(batch["u"], frame.u, atol=1e-5)


def test_plots_edges_and_export(module_api, run):
    path = f"/v1/models/{run['model_id']}"
    assert "From 8 held-out samples" in module_api.get(f"{path}/plots/samples").text
    assert module_api.json("GET", f"{path}/edges")["layers"][0]["kind"] == "dense"
    assert "'a(0)'" in module_api.get(f"{path}/export", params={"format": "numpy"}).text
    assert_problem(module_api.get(f"{path}/plots/fit"), 422, "wrong_model_kind")


def test_comparison_of_layer_kinds(module_api, run):
    task = TASK | {"input_components": 3, "output_components": 4}
    body = {
        "dataset_id": run["dataset_id"],
        "task": task,
        "seeds": 1,
        "training": {"max_steps": 10},
    }
    comparison = module_api.json("POST", "/v1/comparisons", json=body)
    comparison = module_api.json(
        "GET", f"/v1/comparisons/{comparison['id']}", headers={"Prefer": "wait=200"}
    )
    assert comparison["runs"] == {"succeeded": 4}
    assert [row["kind"] for row in comparison["results"]] == ["add", "mult", "lean", "dense"]
    assert all(row["held_out_error"] < 1e-4 for row in comparison["results"])
    assert (
        module_api.refresh({"id": comparison["results"][0]["run_ids"][0]})["metrics"]["optimizer"]
        == "soap"
    )
