"""JSON limits, and validation errors that name the request's own paths."""

import json

import pytest
from fastapi.exceptions import RequestValidationError
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.spec.simulation import RatesSpec, SimulationSpec
from service import bodies
from service.bodies import MAX_JSON_DEPTH, parse_json
from service.problems import Problem
from service.routes.comparisons import ComparisonRequest
from service.run_schemas import RunRequest
from service.validation import describe_errors, validate_document
from tests.support.jobs import TASK

COMPARISON = {"dataset_id": "ds", "task": TASK}


def raise_validation_error(document_type, data):
    with pytest.raises(RequestValidationError) as raised:
        validate_document(document_type, data)
    return raised.value


@pytest.mark.parametrize(
    ("document_type", "data", "paths"),
    [
        (
            RunRequest,
            {"network": {"layers": [{"kind": "add", "width": 0}]}},
            ["network.layers.0.width"],
        ),
        (
            RunRequest,
            {"network": {"layers": [{"kind": "add", "add": 1}]}},
            ["network.layers.0.add"],
        ),
        (RunRequest, {"task": {"kind": "regression"}, "seed": -1}, ["task.targets", "seed"]),
        (RunRequest, {"formula": {"guesses": {"k": "x"}}}, ["formula.guesses.k"]),
        (RunRequest, {"formula": 3.5}, ["formula"]),
        (RunRequest, {"split": {"test": 7}}, ["split.test"]),
        (RunRequest, [], ["body"]),
        (ComparisonRequest, COMPARISON | {"seeds": 500}, ["seeds"]),
        (ComparisonRequest, COMPARISON | {"seeds": [1, -1]}, ["seeds.1"]),
        (SimulationSpec, {"times": ["2024-03-01", "2024-03-02", "soon"]}, ["times.2"]),
    ],
)
def test_error_paths_omit_union_labels(document_type, data, paths):
    errors = describe_errors(raise_validation_error(document_type, data))
    assert [error.path for error in errors] == paths


@pytest.mark.parametrize(
    ("document_type", "data"),
    [
        (SimulationSpec, {"times": [None] * 5000, "controls": {"u": [None] * 5000}}),
        (SimulationSpec, {"times": [0], "initial": dict.fromkeys(map(str, range(5000)))}),
        (RatesSpec, {"rows": [{"u": None}] * 5000}),
        (RatesSpec, dict.fromkeys(map(str, range(5000)))),
        (RunRequest, {"task": {"kind": "regression", "targets": [None] * 500}}),
    ],
)
def test_error_count_does_not_grow_with_input(document_type, data):
    assert len(raise_validation_error(document_type, data).errors()) <= 3


@given(st.text('[]{}",:\\a', max_size=20), st.integers(-2, 2))
def test_nesting_limit_ignores_brackets_in_strings(text, excess):
    document = [text * 20, text]
    for level in range(MAX_JSON_DEPTH + excess - 1):
        document = {text: document} if level % 2 else [text, document]
    body = json.dumps(document).encode()
    if excess <= 0:
        assert parse_json(body) == document
    else:
        with pytest.raises(Problem) as raised:
            parse_json(body)
        assert raised.value.code == "invalid_json"


@pytest.mark.parametrize("item", [b"{},", b"0," * 10])
def test_too_many_values_are_refused_before_parsing(monkeypatch, item):
    monkeypatch.setattr(bodies, "MAX_JSON_CONTAINERS", 200)
    with pytest.raises(Problem) as raised:
        parse_json(b"[" + item * 300, max_tokens=1000)  # Truncated, so parsing would fail.
    assert (raised.value.status_code, raised.value.code) == (413, "too_many_rows")


def test_large_spec_is_validated_like_small_spec(api):
    for name_length in (1, 100):
        inputs = [f"{index:0{name_length}}" for index in range(1000)]
        body = {"dataset_id": "ds_1", "task": TASK | {"inputs": inputs}}
        assert api.post("/v1/runs", json=body).json()["code"] == "dataset_not_found"
        [error] = api.post("/v1/runs", json=body | {"seed": -1}).json()["errors"]
        assert error["path"] == "seed"
