"""Folds through the queue, and a stored model's scores, residuals, curve and report."""

import io
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import kan_engine
from tests.support import jobs
from tests.support.api import assert_problem
from tests.support.waiting import wait_until

X, Y = "<img src=x onerror=alert(1)>", "</pre><script>alert(2)</script>"
TASK = {"kind": "regression", "targets": [Y]}
SPEC = jobs.QUICK | {"split": {"folds": 2}, "seed": 3}


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data)


def create_table(rows=60):
    return jobs.create_table(rows).rename(columns={"a": X, "y": Y})


def list_folds(api, run):
    return api.json("GET", "/v1/runs", params={"parent_run_id": run["id"]})["data"]


@pytest.fixture(scope="module")
def run(module_api):
    return module_api.train(create_table(), TASK, name="</title><script>", **SPEC)


@pytest.fixture(scope="module")
def path(run):
    return f"/v1/models/{run['model_id']}"


def test_folds_are_runs_and_match_library(module_api, run):
    metrics, folds = run["metrics"], list_folds(module_api, run)
    assert [(each["fold"], each["status"]) for each in folds] == [
        (1, "succeeded"),
        (0, "succeeded"),
    ]
    assert folds[1]["metrics"]["held_out"] == metrics["cross_validation"]["folds"][0]
    assert (metrics["held_out_from"], metrics["held_out"]["rows"]) == ("folds", 60)
    expected = kan_engine.fit(create_table(), {"task": TASK} | SPEC).model.card.metrics
    assert metrics["held_out"]["rmse"] == pytest.approx(expected.held_out.rmse, rel=1e-6)
    assert metrics["train"]["rmse"] == pytest.approx(expected.train.rmse, rel=1e-6)
    assert all(each["fold"] is None for each in module_api.json("GET", "/v1/runs")["data"])


def test_cancel_and_delete_reach_folds(api):
    run = api.submit(create_table(), TASK, **jobs.ENDLESS, split={"folds": 3})
    wait_until(lambda: any(each["step"] for each in list_folds(api, run)))
    fold = list_folds(api, run)[0]
    assert_problem(api.post(f"/v1/runs/{fold['id']}/cancel"), 409, "run_in_use")
    assert api.json("POST", f"/v1/runs/{run['id']}/cancel")["status"] == "canceled"
    assert [each["status"] for each in list_folds(api, run)] == ["canceled"] * 3
    api.delete(f"/v1/runs/{run['id']}")
    assert_problem(api.get(f"/v1/runs/{fold['id']}"), 404)


def test_failed_fold_fails_run(api):
    table = create_table(8).assign(b=[1.0, *[np.nan] * 7])
    run = api.wait(api.submit(table, TASK | {"inputs": [X, "b"]}, **SPEC))
    assert (run["status"], run["error"]["code"]) == ("failed", "empty_column")


def test_scores_pages_and_file_agree_with_predictions(module_api, run, path):
    table = create_table(25)
    table.loc[3, Y] = np.nan
    query = {"dataset_id": module_api.upload(table)["id"]}
    rows = table.drop(columns=Y).to_dict("records")
    predicted = [row[Y] for row in module_api.predict(run["model_id"], rows)["predictions"]]
    expected = table[Y] - predicted
    page = module_api.json("POST", f"{path}/scores", json=query | {"after": 2, "limit": 3})
    assert (page["rows"], page["has_more"]) == (24, True)
    assert page["rmse"] == pytest.approx(np.sqrt((expected**2).mean()))
    assert [row[Y] for row in page["residuals"]] == pytest.approx([expected[2], None, expected[4]])
    file = pd.read_csv(io.BytesIO(module_api.get(f"{path}/residuals", params=query).content))
    np.testing.assert_allclose(file[f"{Y}_residual"], expected)
    lacking = {"dataset_id": module_api.upload(table.drop(columns=Y))["id"]}
    assert_problem(module_api.post(f"{path}/scores", json=lacking), 422, "missing_column")


def test_curve_has_selected_input(module_api, path):
    svg = ElementTree.fromstring(module_api.get(f"{path}/plots/curve", params={"x": X}).content)
    texts = {"".join(text.itertext()) for text in svg.findall(".//{*}text")}
    assert {X, Y, "Residual", "95% prediction band"} <= texts
    assert "b" not in texts
    assert_problem(module_api.get(f"{path}/plots/curve", params={"x": "c"}), 422, "unknown_column")


def test_report_keeps_names_as_text_and_its_request_repeats_run(module_api, run, path):
    reply = module_api.get(f"{path}/report")
    assert "sandbox" in reply.headers["content-security-policy"]
    page = ParsedPage(reply.text)
    assert "script" not in page.tags
    links = [value for name, value in page.attributes if name in ("src", "href", "onerror")]
    assert {link.split(";")[0] for link in links} == {"data:image/svg+xml"}
    assert {X, Y} <= set(page.texts)
    request = json.loads(next(text for text in page.texts if text.startswith("{")))
    repeated = module_api.json("POST", "/v1/runs", json=request)
    module_api.post(f"/v1/runs/{repeated['id']}/cancel")
    assert repeated["spec"] == run["spec"]
