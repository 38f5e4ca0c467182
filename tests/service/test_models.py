"""Models over HTTP: their cards, files, aliases and cache."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from service.model_cache import ModelCache
from tests.support.api import assert_problem
from tests.support.table_model import TARGET, create_served_model, make_input_rows

ROWS = make_input_rows(4, seed=1)
RECORDS = ROWS.to_dict("records")


@pytest.fixture(scope="module")
def api(module_api):
    return module_api


@pytest.fixture(scope="module")
def model(api):
    return create_served_model(api)


@pytest.fixture(scope="module")
def formula(api):
    frame = pd.DataFrame({"flow rate": np.linspace(1, 2, 40)})
    task = {"kind": "regression", "targets": ["y"]}
    spec = {"formula": {"expressions": {"y": "k * `flow rate`"}}, "training": {"max_steps": 20}}
    return api.train(frame.assign(y=3 * frame["flow rate"]), task, **spec)["formula_model_id"]


def upload_copy(api, model):
    return api.json("POST", "/v1/models?name=copy", content=model.local.to_bytes())


def test_model_card_has_columns_ranges_and_origin(api, model):
    card = api.json("GET", model.path)
    columns = {column["name"]: column for column in card["columns"]}
    assert (columns["lambda"]["minimum"], columns["lambda"]["maximum"]) == (1, 8)
    assert (columns["grade"]["categories"], columns[TARGET]["role"]) == (
        ["02", "1", "NA"],
        "target",
    )
    assert card["parameters"] == model.local.function.weights.numel()
    assert api.json("GET", "/v1/models", params={"run_id": model.run["id"]})["data"] == [card]


def test_formula_route(api, model, formula):
    reply = api.json("GET", f"/v1/models/{formula}/formula")
    [(symbol, column)] = reply["symbols"].items()
    assert column == "flow rate"
    assert eval(reply["expressions"]["y"], {symbol: 2.0}) == pytest.approx(6)
    assert reply["metrics"] == api.json("GET", f"/v1/models/{formula}")["metrics"]
    assert '"formula": true' in assert_problem(api.get(f"{model.path}/formula"), 404, "no_formula")


def test_numpy_export_matches_service(api, model):
    reply = api.get(f"{model.path}/export?format=numpy")
    assert reply.headers["content-disposition"] == f'attachment; filename="{model.id}.py"'
    exec(reply.text, module := {})
    predicted = module["predict"](ROWS.to_dict("list"))[TARGET]
    assert predicted == pytest.approx(model.expected(ROWS), 1e-9)
    assert_problem(api.get(f"{model.path}/export?format=pickle"), 422, "invalid_request")


def test_uploaded_model_predicts_until_deleted(api, model):
    copy = upload_copy(api, model)
    assert (copy["name"], copy["run_id"]) == ("copy", None)
    assert api.predict(copy["id"], RECORDS) == api.predict(model.id, RECORDS)
    assert api.delete(f"/v1/models/{copy['id']}").status_code == 204
    reply = api.post(f"/v1/models/{copy['id']}/predict", json={"rows": RECORDS})
    assert_problem(reply, 404, "model_not_found")


def test_damaged_or_oversized_model_is_rejected(api, model):
    content = model.local.to_bytes()
    for damaged in (content[:-8], content[:50], b"\x80\x04not a model"):
        assert_problem(api.post("/v1/models", files={"file": damaged}), 422, "damaged_model")
    assert_problem(api.post("/v1/models", content=(bytes(2**20) for _ in range(257))), 413)


def test_alias_resolves_to_current_model(api, model, formula):
    api.json("PUT", "/v1/aliases/drag", json={"model_id": model.id})
    assert api.json("GET", "/v1/models/drag")["id"] == model.id
    assert api.predict("drag", RECORDS) == api.predict(model.id, RECORDS)
    child = api.json(
        "POST", "/v1/runs", json={"parent_model_id": "drag", "training": {"max_steps": 1}}
    )
    assert api.wait(child)["parent_model_id"] == model.id
    moved = api.json("PUT", "/v1/aliases/drag", json={"model_id": formula})
    assert api.predict("drag", [{"flow rate": 1}])["predictions"] == [{"y": pytest.approx(3)}]
    assert api.json("GET", "/v1/aliases")["data"] == [moved]
    assert "'drag'" in assert_problem(api.delete(f"/v1/models/{formula}"), 409, "model_in_use")
    assert api.delete("/v1/aliases/drag").status_code == 204
    assert_problem(api.post("/v1/models/drag/predict", json={"rows": []}), 404, "model_not_found")
    assert_problem(api.get("/v1/aliases/drag"), 404, "alias_not_found")


def test_invalid_alias_is_rejected(api, model):
    assert_problem(
        api.put("/v1/aliases/model_1", json={"model_id": model.id}), 422, "invalid_alias"
    )
    assert_problem(
        api.put("/v1/aliases/drag", json={"model_id": "model_1"}), 404, "model_not_found"
    )


@pytest.mark.parametrize("limits", [{"max_models": 2}, {"max_bytes": 25}])
def test_cache_evicts_least_recently_used(model, limits):
    fetched = []
    blobs = SimpleNamespace(get=lambda name: fetched.append(name) or model.local.to_bytes())
    cache = ModelCache(**limits)
    for name in "abacab":
        cache.load_model(blobs, SimpleNamespace(id=name, blob=name, bytes=10))
    assert "".join(fetched) == "abcb"
