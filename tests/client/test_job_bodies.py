"""The conversion of keyword arguments to request bodies, without a server."""

import pytest

from kansmith.job_bodies import build_job_body
from tests.support.client_data import raises_code


def test_guesses_go_to_the_expression_that_names_them():
    settings = {"time": "t", "states": "x", "known": {"x": "-k*x"}, "guesses": {"k": 2, "r": 3}}
    body = build_job_body(None, settings | {"formula": {"expressions": {"x": "r*x"}}}, [])
    assert (body["task"]["guesses"], body["formula"]["guesses"]) == ({"k": 2}, {"r": 3})


def test_guesses_of_named_hidden_states_and_event_factors_stay_in_task():
    event = {"column": "dose", "state": "gut", "factor": "1/V"}
    settings = {"time": "t", "states": "C", "hidden_states": "gut", "events": event}
    guesses = {"gut": 1, "V": 2, "k": 3}
    body = build_job_body(None, settings | {"formula": "k*gut", "guesses": guesses}, [])
    assert (body["task"]["hidden_states"], body["task"]["events"]) == (["gut"], [event])
    assert body["task"]["guesses"] == {"gut": 1, "V": 2}
    assert body["formula"] == {"expressions": {"C": "k*gut"}, "guesses": {"k": 3}}


def test_shorthands_merge_into_their_fields():
    settings = {"loss": "huber", "training": {"max_steps": 5}, "folds": 3, "input_shape": [8]}
    body = build_job_body("y", settings, [])
    assert body["training"] == {"loss": "huber", "max_steps": 5}
    assert (body["split"], body["network"]) == ({"folds": 3}, {"input_shape": [8]})


def test_bounds_go_to_each_equation_that_names_them():
    equations = {"line": "a*x", "power": {"y": "a*x**n"}, "flat": {"expressions": {"y": "c"}}}
    body = build_job_body("y", {"equations": equations, "bounds": {"a": 1, "n": 2}}, [])
    assert body["equations"] == {
        "line": {"expressions": {"y": "a*x"}, "bounds": {"a": 1}},
        "power": {"expressions": {"y": "a*x**n"}, "bounds": {"a": 1, "n": 2}},
        "flat": {"expressions": {"y": "c"}, "bounds": {}},
    }
    assert body["task"] == {"kind": "regression", "targets": ["y"]}
    assert equations["flat"] == {"expressions": {"y": "c"}}


def test_conditions_are_text_or_documents():
    document = {"at": {"t": 0}, "equation": "u = 0"}
    settings = {"domain": {}, "conditions": ["x=-1, y = 2e-3: u = 1", document]}
    task = build_job_body(None, settings, [])["task"]
    assert task["kind"] == "pde"
    assert task["conditions"] == [{"at": {"x": -1, "y": 0.002}, "equation": "u = 1"}, document]


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        (["y", "z"], {"formula": "a*x"}),
        (None, {"domain": {}, "conditions": "u = 0"}),
        (None, {"domain": {}, "conditions": "x=left: u = 0"}),
        ("u", {"domain": {}}),
    ],
)
def test_ambiguous_arguments_are_rejected(target, settings):
    with raises_code("invalid_request"):
        build_job_body(target, settings, [])


def test_unknown_task_kind_passes_through():
    body = build_job_body("y", {"task": {"kind": "survival", "censored": "c"}}, [])
    assert body["task"] == {"kind": "survival", "targets": ["y"], "censored": "c"}
