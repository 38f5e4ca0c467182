"""Derivatives, optimisation and the ranking of equations, through a real server and worker."""

import io

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem
from tests.support.table_model import TARGET, create_served_model, make_input_rows


@pytest.fixture
def model(api):
    return create_served_model(api)


def test_derivatives_agree_in_every_format(api, model):
    frame, url = make_input_rows(3), f"{model.path}/predict"
    expected = pd.DataFrame(model.local.predict(frame, derivatives=True).derivatives[TARGET])
    body = {"rows": frame.to_dict("records"), "derivatives": True}
    for reply in (
        api.json("POST", url, json=body),
        api.json("POST", url, json=body | {"keep": ["grade"]}),
        api.json("POST", f"{url}?derivatives=true", content=frame.to_csv(index=False)),
    ):
        actual = pd.DataFrame(row[TARGET] for row in reply["derivatives"])
        pd.testing.assert_frame_equal(actual, expected)
        assert set(reply["predictions"][0]) <= {TARGET, "grade"}
    table = pd.read_csv(io.BytesIO(api.post(f"{url}?output=csv", json=body).content))
    assert table[f"d({TARGET})/d(lambda)"].tolist() == pytest.approx(expected["lambda"].tolist())
    assert api.json("POST", url, json=body | {"rows": []})["derivatives"] == []


def test_optimum_is_a_valid_prediction_request(api, model):
    url = f"{model.path}/optimize"
    reply = api.json("POST", url, json={"minimize": TARGET, "bounds": {"lambda": [2, 5]}})
    assert reply["inputs"] == {"temp %": pytest.approx(0, abs=0.05), "lambda": 2, "grade": "1"}
    predicted = api.json("POST", f"{model.path}/predict", json={"rows": [reply["inputs"]]})
    assert reply["prediction"][TARGET] == pytest.approx(predicted["predictions"][0][TARGET])
    assert_problem(api.post(url, json={}), 422, "invalid_request")
    assert_problem(api.post(url, json={"maximize": "grade"}), 422, "unknown_column")


def test_comparison_ranks_equations(api):
    x = np.linspace(1, 5, 20)
    dataset = api.upload(
        pd.DataFrame({"x": x, "y": x**2 + np.random.default_rng(0).normal(size=20)})
    )
    equations = {"=line": {"expressions": {"y": "a*x"}}, "square": {"expressions": {"y": "a*x**2"}}}
    body = {"dataset_id": dataset["id"], "task": {"kind": "regression", "targets": ["y"]}}
    wait = {"Prefer": "wait=200"}
    reply = api.json("POST", "/v1/comparisons", json=body | {"equations": equations}, headers=wait)
    assert [each["label"] for each in reply["ranking"]["equations"]] == ["square", "=line"]
    table = pd.read_csv(io.BytesIO(api.get(f"/v1/comparisons/{reply['id']}/results.csv").content))
    assert table.sort_values("aicc")["label"].tolist() == ["square", "'=line"]

    run_ids = [row["run_ids"][0] for row in reply["results"]]
    regrouped = api.json("POST", "/v1/comparisons/from-runs", json={"run_ids": run_ids})
    assert regrouped["ranking"]["equations"][0]["label"] == "y = a*x**2"
    invalid = body | {"equations": {"open": {"expressions": {"y": "a*("}}}}
    assert api.post("/v1/comparisons", json=invalid).status_code == 422
