"""MLflow's scoring protocol and the Open Inference Protocol.

Triton's client runs here. KServe's and MLflow's are too large to install for each test run, so
`client_requests.json` holds the bytes that they sent. `record_client_requests.py` records them.
"""

import base64
import json
from pathlib import Path

import pandas as pd
import pytest
import tritonclient.http as triton

from tests.support.api import assert_problem
from tests.support.table_model import TARGET, create_served_model

ROWS = pd.DataFrame({"temp %": [0.5, -0.25], "lambda": [4, 7], "grade": ["02", "NA"]})
CLIENT_REQUESTS = json.loads(Path(__file__).with_name("client_requests.json").read_text())


@pytest.fixture(scope="module")
def api(module_api):
    return module_api


@pytest.fixture(scope="module")
def model(api):
    return create_served_model(api)


@pytest.mark.parametrize("name", CLIENT_REQUESTS)
def test_recorded_client_request(api, model, name):
    request = CLIENT_REQUESTS[name]
    path, content = request["path"].format(model.id), base64.b64decode(request["body"])
    reply = api.json("POST", path, content=content, headers=request["headers"])
    if path.startswith("/v2"):
        actual = reply["outputs"][0]["data"]
    else:
        actual = [row[TARGET] for row in reply["predictions"]]
    assert actual == pytest.approx(model.expected(ROWS), 1e-12)


@pytest.mark.parametrize(
    "body",
    [
        {"dataframe_records": ROWS.to_dict("records")},
        {"dataframe_split": {"data": ROWS.to_numpy().tolist()}},
        {"instances": ROWS.to_dict("records")},
        {"instances": ROWS.to_numpy().tolist(), "params": None},
        {"inputs": {name: [[value] for value in column] for name, column in ROWS.items()}},
    ],
)
def test_mlflow_body_forms(api, model, body):
    expected = api.predict(model.id, ROWS.to_dict("records"))
    assert api.json("POST", f"{model.path}/invocations", json=body) == expected


def test_mlflow_csv_parquet_and_scalar_inputs(api, model):
    expected = api.predict(model.id, ROWS.to_dict("records"))
    files = {"text/csv": ROWS.to_csv(), "application/vnd.apache.parquet": ROWS.to_parquet()}
    for media_type, content in files.items():
        headers = {"Content-Type": media_type}
        reply = api.json("POST", f"{model.path}/invocations", content=content, headers=headers)
        assert reply["predictions"] == expected["predictions"]
    reply = api.json(
        "POST", f"{model.path}/invocations", json={"inputs": ROWS.to_dict("records")[0]}
    )
    assert reply["predictions"] == [pytest.approx(expected["predictions"][0])]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({}, "invalid_request"),
        ({"inputs": [], "instances": []}, "invalid_request"),
        ({"dataframe_split": {"columns": ["a"], "data": [[1, 2]]}}, "invalid_request"),
        ({"instances": [[1, 2]]}, "invalid_request"),
        ({"inputs": {"lambda": [1], "temp %": [1, 2], "grade": "1"}}, "ragged_columns"),
        ({"inputs": {"lambda": [1]}}, "missing_column"),
    ],
)
def test_invalid_mlflow_body(api, model, body, code):
    assert_problem(api.post(f"{model.path}/invocations", json=body), 422, code)


def test_open_inference_errors_have_error_field(api, model):
    for reply in (api.get("/v2/models/absent"), api.post(f"/v2/models/{model.id}/infer", json={})):
        assert reply.json()["error"] == assert_problem(reply, reply.status_code)


@pytest.mark.parametrize("binary", [True, False])
def test_triton_client(api, model, binary):
    key = {"Authorization": f"Bearer {api.key}"}
    with triton.InferenceServerClient(api.url.removeprefix("http://")) as client:
        assert client.is_server_ready(headers=key)
        assert client.is_model_ready(model.id, headers=key)
        assert not client.is_model_ready(model.id)
        metadata, inputs = client.get_model_metadata(model.id, headers=key), []
        for tensor in metadata["inputs"]:
            cells = ROWS[tensor["name"]].to_numpy(triton.triton_to_np_dtype(tensor["datatype"]))
            inputs.append(triton.InferInput(tensor["name"], cells.shape, tensor["datatype"]))
            inputs[-1].set_data_from_numpy(cells, binary_data=binary)
        result = client.infer(model.id, inputs, request_id="7", headers=key)
    assert metadata["outputs"] == [{"name": TARGET, "datatype": "FP64", "shape": [-1]}]
    assert result.as_numpy(TARGET) == pytest.approx(model.expected(ROWS), 1e-12)
    assert result.get_response()["id"] == "7"


def test_matrix_tensor_must_fit_its_shape(api, model):
    path = f"/v2/models/{model.id}/infer"
    tensor = {"name": "input-0", "datatype": "BYTES", "data": ROWS.to_numpy().tolist()}
    reply = api.json("POST", path, json={"inputs": [tensor | {"shape": [2, 3]}]})
    assert reply["outputs"][0]["data"] == pytest.approx(model.expected(ROWS))
    for shape in ([3, 3], [3, 2]):
        assert_problem(
            api.post(path, json={"inputs": [tensor | {"shape": shape}]}), 422, "invalid_tensor"
        )
