"""Predicting and simulating over HTTP, with rows and with files."""

import http.client
import io
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from kan_engine import InputError
from service import predicting, prediction_responses
from service.problems import Problem
from tests.support.api import assert_problem
from tests.support.files import read_content, save_in_all_formats
from tests.support.table_model import QUICK, TARGET, create_served_model, make_input_rows
from tests.support.waiting import wait_until

ROW = {"temp %": 0.5, "lambda": 4, "grade": "02"}
ROWS = make_input_rows(7, seed=1).round(6).assign(note="ignored")


@pytest.fixture(scope="module")
def api(module_api):
    return module_api


@pytest.fixture(scope="module")
def model(api):
    return create_served_model(api)


@pytest.fixture(scope="module")
def decay_path(api):
    times = np.linspace(0, 4, 30)
    frame = pd.DataFrame({"t": times, "u": 2 * np.exp(-times / 2)})
    run = api.train(frame, {"kind": "ode", "time": "t", "states": ["u"]}, network=QUICK["network"])
    return f"/v1/models/{run['model_id']}"


def get_targets(reply):
    return [row[TARGET] for row in reply["predictions"]]


def test_cells_are_matched_by_name(api, model):
    reordered = {"extra": [1], **dict(reversed(ROW.items()))}
    reply = api.predict(model.id, [ROW, reordered])
    assert (get_targets(reply), reply["warnings"]) == (pytest.approx([2.25, 2.25], abs=0.02), [])
    assert api.predict(model.id, []) == {"predictions": [], "warnings": []}


@pytest.mark.parametrize(
    ("request_options", "code", "expected_text"),
    [
        ({"json": {"rows": [{"temp %": 0}]}}, "missing_column", "'lambda', 'grade'"),
        ({"json": {"rows": [ROW, {"temp %": 0, "grade": "1"}]}}, "missing_column", "Row 2 lacks"),
        ({"json": {"rows": [ROW | {"lambda": "four"}]}}, "text_in_number_column", "'lambda'"),
        ({"json": {"rows": [ROW], "intervall": 0.9}}, "invalid_request", "intervall"),
        ({"json": {"rows": [ROW], "interval": 90}}, "invalid_request", "interval"),
        ({"content": "temp %,lambda\n0,1\n"}, "missing_column", "'grade'"),
        ({"content": "a,b\n0,1\n"}, "missing_column", "'temp %', 'lambda', 'grade'"),
        (
            {"content": "temp %,lambda,grade\n0,1,1\n0,2,1\n0,x,1\n"},
            "text_in_number_column",
            "row 3",
        ),
    ],
)
def test_invalid_rows_are_rejected(api, model, request_options, code, expected_text):
    assert expected_text in assert_problem(
        api.post(f"{model.path}/predict", **request_options), 422, code
    )


def test_out_of_range_and_unseen_category_warnings(api, model):
    [out_of_range] = api.predict(model.id, [ROW | {"temp %": 3}])["warnings"]
    [unseen] = api.predict(model.id, [ROW | {"grade": "7"}])["warnings"]
    assert ("'temp %' is outside" in out_of_range, "'grade' has a category" in unseen) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    "format", ["csv", "european windows", "xlsx", "gzip", "parquet", "json lines"]
)
def test_file_is_read_with_model_column_types(api, model, format):
    reply = api.json(
        "POST", f"{model.path}/predict", files={"file": save_in_all_formats(ROWS)[format]}
    )
    assert (get_targets(reply), reply["warnings"]) == (
        pytest.approx(model.expected(ROWS), 1e-12),
        [],
    )


def test_numeric_value_matches_category_label(api, model):
    frame = pd.DataFrame([ROW | {"grade": 1}])
    expected = pytest.approx(model.expected(frame.assign(grade="1")), 1e-12)
    for content in (frame.to_csv(index=False), frame.astype(float).to_parquet()):
        assert get_targets(api.json("POST", f"{model.path}/predict", content=content)) == expected
    assert (
        get_targets(api.json("POST", f"{model.path}/predict", json=frame.to_dict("records")))
        == expected
    )


def test_all_missing_row_is_preserved(api, model):
    content = "temp %,lambda,grade\n0.5,4,02\n,,\n\n0.5,4,02\n,,\n"
    first, _, last = get_targets(api.json("POST", f"{model.path}/predict", content=content))
    assert first == pytest.approx(last)


def test_output_formats_are_equivalent(api, model):
    body = {"rows": [ROW, ROW | {"temp %": 3}], "interval": 0.9}
    plain = api.json("POST", f"{model.path}/predict", json=body)
    expected = pd.DataFrame(plain["predictions"])
    assert (expected[f"{TARGET}_lower"] < expected[TARGET]).all()
    accept = {"Accept": "application/vnd.apache.arrow.stream"}
    stream = api.post(f"{model.path}/predict", json=body, headers=accept)
    assert pa.ipc.open_stream(stream.content).read_pandas().equals(expected)
    assert json.loads(stream.headers["Kansmith-Warnings"]) == plain["warnings"]
    file = pd.DataFrame(body["rows"]).to_csv(index=False)
    parquet = api.post(f"{model.path}/predict?interval=0.9&output=parquet", content=file)
    assert pd.read_parquet(io.BytesIO(parquet.content)).equals(expected)
    text = api.post(f"{model.path}/predict?output=csv", json=body).text
    assert read_content(text).cells == expected.add_prefix("'").to_dict("list")


def test_batches_report_each_warning_once_and_number_error_rows(model, monkeypatch):
    monkeypatch.setattr(predicting, "MAX_BATCH_CELLS", 1)
    frame = make_input_rows(3500).assign(**{"lambda": np.arange(3500) + 20})
    columns, predictor = frame.to_dict("list"), predicting.BatchPredictor(model.local, None)
    batches = list(predictor.predict_columns(columns, 3500))
    assert len(batches) == 4
    actual = pa.Table.from_batches(batches)[TARGET].to_pylist()
    assert actual == pytest.approx(model.expected(frame), 1e-12)
    assert len(predictor.warnings) == 1
    columns["lambda"][1500] = "text"
    predictor = predicting.BatchPredictor(model.local, None)
    with pytest.raises(InputError, match=r"row 1,001 .* row 501"):
        list(predictor.predict_columns(columns, 3500))


@pytest.mark.parametrize("limit", ["MAX_JSON_CELLS", "MAX_JSON_BYTES"])
def test_oversized_response_is_rejected(model, monkeypatch, limit):
    monkeypatch.setattr(prediction_responses, limit, 1000)
    with pytest.raises(Problem) as raised:
        prediction_responses.respond_for_columns(model.local, dict(make_input_rows(100_001)), None)
    assert raised.value.code == "response_too_large"


def test_large_and_chunked_json_bodies_match_inline_predictions(api, model):
    for row_count in (1, 120_000):
        frame = make_input_rows(row_count)
        content = json.dumps({"rows": frame.to_dict("records")}).encode()
        chunks = (content[start : start + 50_000] for start in range(0, len(content), 50_000))
        headers = {"Content-Type": "application/json"}
        reply = api.json("POST", f"{model.path}/predict", content=chunks, headers=headers)
        np.testing.assert_allclose(get_targets(reply), model.expected(frame), 1e-12)


def test_predict_has_no_side_effects(api, model, server):
    def read_state():
        [directory] = {file.parents[1] for file in server.home.rglob(f"{model.id}*")}
        return (
            api.get(model.path).text,
            api.get(f"{model.path}/download").content,
            [*directory.rglob("*")],
        )

    before, frames = (
        read_state(),
        [make_input_rows(rows, seed=rows) for rows in (1, 10_000, 2, 9_000, 3)],
    )
    with ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda frame: api.predict(model.id, frame.to_dict("records")), frames)
    for frame, reply in zip(frames, replies, strict=True):
        assert get_targets(reply) == pytest.approx(model.expected(frame), 1e-12)
    assert read_state() == before


def test_simulate_simulations_and_rates(api, decay_path):
    times = [0, 1, 2]
    one = api.json("POST", f"{decay_path}/simulate", json={"initial": {"u": 2}, "times": times})
    assert one["status"] == "completed"
    assert one["states"]["u"] == pytest.approx(2 * np.exp(-np.array(times) / 2), abs=0.01)
    body = {"starts": [{"u": 2}, {"u": 1.5}], "times": times}
    many = api.json("POST", f"{decay_path}/simulations", json=body)["data"]
    assert [path["states"]["u"][-1] for path in many] == pytest.approx([2 / np.e, 1.5 / np.e], 0.02)
    rates = api.json("POST", f"{decay_path}/rates", json={"rows": [{"u": 1}]})["rates"]
    assert rates == [{"u": pytest.approx(-0.5, abs=0.02)}]


def test_long_simulations_are_limited_and_dropped_when_clients_leave(
    api, model, decay_path, server
):
    body = json.dumps({"initial": {"u": 2}, "times": [0, 1e9]})
    headers = {"Authorization": f"Bearer {api.key}", "Content-Type": "application/json"}
    request = partial(api.post, f"{decay_path}/simulate", content=body, headers=headers)
    with ExitStack() as connections:

        def get_refusal_after_stalled_request():
            """A stalled request holds its reservation, since the rest of its body never arrives."""
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            connections.callback(connection.close)
            stalled_headers = headers | {"Content-Length": 10**6}
            connection.request("POST", f"{decay_path}/simulate", body, stalled_headers)
            return (reply := request()).status_code == 429 and reply

        refused = wait_until(get_refusal_after_stalled_request)
        assert_problem(refused, 429, "server_busy")
        assert int(refused.headers["Retry-After"]) >= 1
        api.json("POST", f"{decay_path}/simulate", json={"initial": {"u": 2}, "times": [0, 1]})
        assert api.predict(model.id, [ROW])["predictions"]
    wait_until(lambda: request().is_success)


def test_openapi_examples_succeed(api, decay_path):
    paths = api.json("GET", "/openapi.json")["paths"]

    def send_examples(path, model=""):
        forms, replies = paths[path]["post"]["requestBody"]["content"], []
        for kind, form in forms.items():
            for example in (
                [form["example"]] if "example" in form else form["schema"].get("examples", ())
            ):
                content = example if isinstance(example, str) else json.dumps(example)
                options = {"content": content, "headers": {"Content-Type": kind}}
                replies.append(api.json("POST", path.format(model_id=model), **options))
        return replies

    [dataset] = send_examples("/v1/datasets")
    square = api.train(dataset, {"kind": "regression", "targets": ["y"]}, **QUICK)["model_id"]
    replies = [
        r
        for to in ("predict", "invocations")
        for r in send_examples(f"/v1/models/{{model_id}}/{to}", square)
    ]
    assert [reply["predictions"][0]["y"] for reply in replies] == pytest.approx([2.25] * 4, abs=0.2)
    [inferred] = send_examples("/v2/models/{model_id}/infer", square)
    assert inferred["outputs"][0]["data"] == pytest.approx([2.25, 6.25], abs=0.2)
    for route in ("simulate", "simulations", "rates"):
        assert (
            len(send_examples(f"/v1/models/{{model_id}}/{route}", decay_path.rpartition("/")[2]))
            == 1
        )


def test_wrong_model_kind_is_rejected(api, model, decay_path):
    reply = api.post(f"{decay_path}/predict", json={"rows": [ROW]})
    assert "simulate" in assert_problem(reply, 422, "wrong_model_kind")
    reply = api.post(f"{model.path}/simulate", json={"times": [0]})
    assert "predict" in assert_problem(reply, 422, "wrong_model_kind")
