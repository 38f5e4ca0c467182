"""Constants that differ between trajectories, with partial pooling."""

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.spec.simulation import SimulationSpec
from tests.support.doses import (
    DOSES,
    TIMES,
    compute_concentrations,
    fit_oral_doses,
    list_dose_events,
    make_dose_table,
)
from tests.support.dynamics import fit, make_trajectory_table
from tests.support.tables import raises_input_error

RATES = 0.15 * np.exp(0.3 * np.array([-1.5, -0.9, -0.5, -0.15, 0.15, 0.5, 0.9, 1.5]))
TASK = {"series": "subject", "per_series": ["ke"]}
EVENTS = list_dose_events(DOSES)


def make_population_table(seed=0):
    return pd.concat(
        make_dose_table(0.05, seed + index, ke=rate).assign(subject=index + 1)
        for index, rate in enumerate(RATES)
    )


@pytest.fixture(scope="module")
def model():
    return kan_engine.load_model(fit_oral_doses(make_population_table(), TASK).to_bytes())


def simulate_doses(model, times=(0, *TIMES), **request):
    return model.simulate(SimulationSpec(times=list(times), events=EVENTS, **request))


def test_card_reports_population_spread_and_subjects(model):
    report = model.card.dynamics.per_series["ke"]
    assert (report.value, report.distribution) == (pytest.approx(0.15, rel=0.02), "lognormal")
    assert report.relative_spread == pytest.approx(np.log(RATES).std(ddof=1), rel=0.05)
    assert report.standard_error == pytest.approx(report.spread / len(RATES) ** 0.5, rel=0.05)
    assert list(report.series) == [str(index + 1) for index in range(len(RATES))]
    for estimate, rate in zip(report.series.values(), RATES, strict=True):
        assert abs(estimate.value - rate) < 3.5 * estimate.standard_error < 0.1 * rate
    assert model.card.metrics.train.rmse < 0.06


def test_marginal_likelihood_ranks_effects(model):
    pooled = fit_oral_doses(make_population_table(), {"series": "subject"})
    redundant = fit_oral_doses(make_population_table(), TASK | {"per_series": ["ke", "ka"]})
    best, *others = (each.card.fit_statistics.bic for each in (model, pooled, redundant))
    assert best < min(others)
    assert redundant.card.dynamics.per_series["ka"].relative_spread < 0.05


def test_fitted_subject_is_simulated_with_own_constants(model):
    reply = simulate_doses(model, series=1, interval=0.99)
    assert reply.constants == {"ke": model.card.dynamics.per_series["ke"].series["1"].value}
    expected = compute_concentrations(reply.times, ke=RATES[0])
    assert (np.array([reply.lower["C"], expected]) <= [expected, reply.upper["C"]]).all()
    assert np.subtract(reply.upper["C"], reply.lower["C"]).max() < 0.3


def test_new_subject_interval_spans_population(model):
    reply = simulate_doses(model, [0, 30], interval=0.8)
    extremes = [compute_concentrations([30], ke=rate)[0] for rate in RATES[[-1, 0]]]
    assert [reply.lower["C"][1], reply.upper["C"][1]] == pytest.approx(extremes, rel=0.25)
    fixed = simulate_doses(model, [0, 30], interval=0.8, constants={"ke": 0.2})
    assert fixed.upper["C"][1] - fixed.lower["C"][1] < 0.01


def test_history_identifies_new_subject(model):
    history = {"times": [4, 11], "states": {"C": compute_concentrations([4, 11], ke=0.09).tolist()}}
    reply = simulate_doses(model, [12, 24], history=history, interval=0.9)
    assert reply.constants["ke"] == pytest.approx(0.09, rel=0.03)
    expected = compute_concentrations([24], ke=0.09)[0]
    assert expected - 0.3 < reply.lower["C"][1] < expected < reply.upper["C"][1] < expected + 0.3
    assert not any("history" in warning for warning in reply.warnings)
    undosed = model.simulate(SimulationSpec(times=[12, 24], history=history))
    assert any("history" in warning for warning in undosed.warnings)


def test_replay_tells_fitted_subjects_from_others_with_same_label(model):
    fitted, other = (
        model.replay_trajectories(make_population_table(seed), limit=1)[0] for seed in (0, 50)
    )
    assert (fitted.request.series, other.request.series) == ("1", None)
    assert np.nanmax(np.abs(fitted.simulated - fitted.observed)) < 0.2


def test_held_out_subjects_get_population_constants():
    model = fit_oral_doses(make_population_table(), TASK, split={"test": 0.25})
    assert len(model.card.dynamics.per_series["ke"].series) == 6
    assert model.card.metrics.train.rmse < 0.06 < model.card.metrics.held_out.rmse < 1


@pytest.mark.parametrize(
    ("bounds", "distribution"), [({}, "normal"), ({"a": [-3, 5]}, "logitnormal")]
)
def test_effect_can_change_sign(bounds, distribution):
    times, levels = np.linspace(0, 5, 8), [-1.0, -0.4, 0.3, 0.9, 1.5]
    frame = pd.concat(
        make_trajectory_table(times, (a + (4 - a) * np.exp(-times))[:, None], ["u"], 0.02, k, run=k)
        for k, a in enumerate(levels)
    )
    task = {"known": {"u": "h*(a - u)"}, "learned": [], "series": "run", "per_series": ["a"]}
    report = fit(frame, ["u"], task | {"bounds": bounds}).card.dynamics.per_series["a"]
    assert report.distribution == distribution
    assert [each.value for each in report.series.values()] == pytest.approx(levels, abs=0.05)


@pytest.mark.parametrize(
    "task",
    [{"series": None}, {"per_series": ["CL"]}, {"learned": ["C"]}, {"bounds": {"ke": [1, 1]}}],
)
def test_invalid_per_series_is_rejected(task):
    with raises_input_error("invalid_task"):
        fit_oral_doses(make_population_table(), TASK | task)


def test_unknown_series_is_rejected(model):
    with raises_input_error("unknown_series"):
        simulate_doses(model, series=1.5)
