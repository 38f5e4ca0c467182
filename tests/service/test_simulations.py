"""Doses, subjects, intervals and Jacobians of an ODE model, over HTTP."""

import pandas as pd
import pytest

from tests.support.api import assert_problem
from tests.support.doses import ORAL_TASK, compute_concentrations, make_dose_table


def test_population_model_is_trained_and_simulated(api):
    rates = {"a": 0.1, "b": 0.15, "c": 0.2}
    frame = pd.concat(make_dose_table(0.02, ke=ke).assign(id=name) for name, ke in rates.items())
    task = {"kind": "ode", "time": "t", "states": ["C"], "series": "id", "per_series": ["ke"]}
    path = f"/v1/models/{api.train(frame, task | ORAL_TASK)['model_id']}"
    subjects = api.get(path).json()["dynamics"]["per_series"]["ke"]["series"]
    assert {name: each["value"] for name, each in subjects.items()} == pytest.approx(
        rates, rel=0.05
    )

    request = {
        "times": [0, 6, 20],
        "events": [{"time": 0, "amount": 50, "every": 8}],
        "series": "c",
    }
    plain = api.post(f"{path}/simulate", json=request).json()
    expected = compute_concentrations([0, 6, 20], dict.fromkeys([0, 8, 16], 50), ke=0.2)
    assert (plain["states"]["C"], "lower" in plain) == (pytest.approx(expected, abs=0.03), False)
    reply = api.post(f"{path}/simulate", json=request | {"interval": 0.9}).json()
    assert reply["lower"]["C"][2] < reply["states"]["C"][2] < reply["upper"]["C"][2]
    unknown = api.post(f"{path}/simulate", json=request | {"constants": {"CL": 1}})
    assert_problem(unknown, 422, "unknown_constant")

    body = {"rows": [{"C": 1, "gut": 10}], "derivatives": True}
    by_rates, by_predict = (
        api.post(f"{path}/{to}", json=body).json() for to in ("rates", "predict")
    )
    assert by_rates["derivatives"][0]["gut"] == pytest.approx({"C": 0, "gut": -1.2}, rel=0.05)
    assert (by_predict["predictions"], by_predict["derivatives"]) == (
        by_rates["rates"],
        by_rates["derivatives"],
    )
