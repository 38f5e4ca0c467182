"""The scoring criteria accept a correct answer and reject a wrong one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.scoring.__main__ import summarize_cases
from benchmarks.scoring.peers import PEERS
from benchmarks.scoring.service import ServiceLearner
from benchmarks.scoring.suites import SUITES, SuiteOptions
from tests.support.jobs import create_table


@pytest.fixture
def options(tmp_path):
    variables = [{"name": name, "low": 1, "high": 3} for name in ("m", "v")]
    problems = {
        "feynman.json": [{"id": "energy", "formula": "m*v**2/2", "variables": variables}],
        "odebench.json": [{"id": "decay", "equations": ["-x_0/2"], "starts": [[1.0], [5.0]]}],
        "tables.json": {"sine": {"target": "y", "drop": ["copy"]}},
    }
    for name, content in problems.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "tables").mkdir()
    create_table().eval("copy = y").to_csv(tmp_path / "tables/sine.csv", index=False)
    return SuiteOptions(tmp_path, seed=0, stride=5)


def score(suite, learner, options):
    return summarize_cases(list(SUITES[suite].score_cases(learner, options)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.5*x1*x2**2", (1, 1)),
        ("0.501*x1*x2**2", (0, 1)),
        ("0.5*x1*x2**2.1", (0, 0)),
        ("0.5*x1*x2**2" + "".join(f" + 1e-12*sin({k}*x1)" for k in range(2, 9)), (0, 0)),
        (None, (0, 0)),
    ],
    ids=["exact", "within_noise", "wrong_power", "too_long", "no_formula"],
)
def test_formula_criterion(options, text, expected):
    summary = score("formulas", SimpleNamespace(find_formula=lambda *_: text), options)
    assert (summary["found@0"], summary["found@0.01"]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("3.21e9*exp(-7801.3/x1)", (1, 1)), ("3.2e9*exp(-7800/x1)*(1 + sin(x1)/99/9)", (1, 0))],
    ids=["refitted_constants", "extra_term"],
)
def test_true_form_criterion(text, expected):
    learner = SimpleNamespace(find_formula=lambda *_: text)
    summary = score("correlations", learner, SuiteOptions(None, seed=0, stride=100))
    assert (summary["found@0.02"], summary["true_form@0.02"]) == expected


def test_memorized_trajectory_refits_but_does_not_generalise(options):
    def fit_dynamics(frame, states, **_):
        return lambda *_: frame[states].to_numpy()

    summary = score("dynamics", SimpleNamespace(fit_dynamics=fit_dynamics), options)
    assert (summary["refits@0"], summary["generalises@0"]) == (1, 0)


@pytest.mark.slow
def test_table_score_excludes_test_rows_and_dropped_columns(options):
    def fit_regression(frame, target):
        assert (list(frame), len(frame)) == (["a", "b", "y"], 48)
        return lambda rows: np.sin(2 * rows.a) + rows.b**2 + 0.25

    learner = SimpleNamespace(fit_regression=fit_regression)
    assert score("tables", learner, options)["rmse"] == pytest.approx(0.25)
    assert 0.01 < score("tables", PEERS["trees"], options)["rmse"] < 0.3


@pytest.mark.slow
def test_service_learner_forecasts_lotka_volterra(api, options):
    assert score("lotka", ServiceLearner(api), options)["forecast_mse"] < 1e-4
