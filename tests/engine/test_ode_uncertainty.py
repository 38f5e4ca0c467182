"""The report on an ODE's constants, forecast intervals, replaced constants, and Jacobians."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import kan_engine
from kan_engine.archive import pack_state, unpack_state
from kan_engine.spec.simulation import RatesSpec, SimulationSpec
from tests.support.dynamics import (
    ADDITIVE,
    LINEAR,
    fit,
    make_spring_table,
    make_trajectory_table,
    simulate,
)
from tests.support.tables import raises_input_error

TIMES = np.linspace(0, 10, 30)
DECAY = make_trajectory_table(TIMES, 10 * np.exp(-0.3 * TIMES[:, None]), ["u"], 0.1)
DECAY_TASK = {"known": {"u": "-k*u"}, "learned": [], "noise": "constant"}
SPRING_TASK = {"known": {"x": "a*v + b*x + e", "v": "c*x + d*v + f"}, "learned": []}


@pytest.fixture(scope="module")
def decay_model():
    return kan_engine.load_model(fit(DECAY, ["u"], DECAY_TASK).to_bytes())


def compute_half_widths(model, state, interval=0.9, **request):
    reply = model.simulate(SimulationSpec(interval=interval, **request))
    return np.subtract(reply.upper[state], reply.lower[state]) / 2


def test_report_and_interval_match_closed_form(decay_model):
    (_, rate), covariance = optimize.curve_fit(lambda t, u, k: u * np.exp(-k * t), TIMES, DECAY.u)
    error, multiple = covariance[1, 1] ** 0.5, stats.t.ppf([0.975, 0.95], 28)
    estimate, statistics = decay_model.card.dynamics.constants["k"], decay_model.card.fit_statistics
    expected = rate - multiple[0] * error, rate + multiple[0] * error
    assert (estimate.lower, estimate.upper) == pytest.approx(expected, abs=0.03 * error)
    assert (statistics.observations, statistics.degrees_of_freedom) == (30, 28)
    half_widths = compute_half_widths(decay_model, "u", initial={"u": 5}, times=TIMES.tolist())
    assert half_widths == pytest.approx(
        multiple[1] * error * TIMES * 5 * np.exp(-rate * TIMES), rel=2e-3
    )


def test_history_interval_matches_joint_fit(decay_model):
    times, rate = np.array([0.0, 1, 2]), decay_model.constant_values["k"]
    history = {"times": times.tolist(), "states": {"u": (8 * np.exp(-rate * times)).tolist()}}
    request = {"times": [2, 3], "history": history, "constants": {"k": rate}}
    noise = compute_half_widths(decay_model, "u", initial={"u": 5}, times=[0], include_noise=True)
    expected = noise * np.exp(-rate * np.array([2, 3])) / np.linalg.norm(np.exp(-rate * times))
    assert compute_half_widths(decay_model, "u", **request) == pytest.approx(expected, rel=2e-3)


def test_skewed_constant_gets_profile_interval():
    times = np.linspace(0, 6, 12)
    path = (4 - times + 0.5 * np.log1p(np.exp(2 * (times - 4))))[:, None]
    frame = make_trajectory_table(times, path, ["s"], 0.2)
    task = {"known": {"s": "-V*s/(K + s)"}, "learned": [], "bounds": {"K": [0, None]}}
    estimate = fit(frame, ["s"], task).card.dynamics.constants["K"]
    assert estimate.interval_method == "profile"
    assert estimate.upper - estimate.value > 1.3 * (estimate.value - estimate.lower)


def test_linear_network_interval_matches_typed_linear_system():
    frame, request = (
        make_spring_table(60, 0.03),
        {"initial": {"x": 0.5, "v": 0.5}, "times": [0, 2, 9]},
    )
    network, typed = fit(frame, network=LINEAR), fit(frame, task=SPRING_TASK)
    network = kan_engine.load_model(network.to_bytes())
    expected = compute_half_widths(typed, "x", **request)
    assert compute_half_widths(network, "x", **request) == pytest.approx(expected, rel=0.3)


def test_network_interval_widens_outside_training_range():
    model = fit(DECAY, ["u"], network=ADDITIVE)
    inside, outside = (
        compute_half_widths(model, "u", initial={"u": u}, times=[0, 1])[1] for u in (5, 15)
    )
    assert 0 < 3 * inside < outside


def test_rounded_formula_keeps_its_uncertainty(decay_model):
    rate = decay_model.constant_values["k"]
    model = fit(DECAY.assign(t=rate * TIMES), ["u"], network=LINEAR, formula={"functions": []})
    assert model.card.dynamics.constants == {}
    assert model.card.fit_statistics.aicc < decay_model.card.fit_statistics.aicc
    model = kan_engine.load_model(model.to_bytes())
    expected = compute_half_widths(decay_model, "u", initial={"u": 5}, times=[0, 1 / rate])
    actual = compute_half_widths(model, "u", initial={"u": 5}, times=[0, 1])
    assert actual == pytest.approx(expected, rel=0.25)  # It allows for autocorrelation.


def test_lower_bound_of_positive_state_is_not_negative(decay_model):
    reply = decay_model.simulate(
        SimulationSpec(initial={"u": 1}, times=[0, 40], interval=1 - 1e-12)
    )
    assert reply.lower["u"][1] == 0 < reply.upper["u"][1]


def test_replaced_constant_changes_only_that_simulation(decay_model):
    assert simulate(decay_model, [1], [0, 1], constants={"k": 2})[1] == pytest.approx(np.exp(-2))
    assert simulate(decay_model, [1], [0, 1])[1] == pytest.approx(np.exp(-0.3), rel=0.02)
    with raises_input_error("unknown_constant"):
        simulate(decay_model, [1], [0, 1], constants={"rate": 2})


def test_file_without_posterior_simulates_and_refuses_interval(decay_model):
    stored = unpack_state(decay_model.to_bytes())
    factor = stored["state"].pop("posterior")["factor"]
    model = kan_engine.load_model(pack_state(stored))
    assert simulate(model, [1], TIMES).tolist() == simulate(decay_model, [1], TIMES).tolist()
    with raises_input_error("no_posterior"):
        simulate(model, [1], TIMES, interval=0.9)
    stored = unpack_state(decay_model.to_bytes())
    stored["state"]["posterior"]["factor"] = factor[1:]
    with raises_input_error("damaged_model"):
        kan_engine.load_model(pack_state(stored))


def test_typed_jacobian_is_in_user_units(decay_model):
    rate = decay_model.constant_values["k"]
    reply = decay_model.rates(RatesSpec(rows=[{"u": 2}], derivatives=True))
    assert reply.derivatives == [{"u": {"u": pytest.approx(-rate)}}]
    prediction = decay_model.predict({"u": [2, 4]}, derivatives=True)
    assert prediction.columns["u"] == pytest.approx([-2 * rate, -4 * rate])
    assert prediction.derivatives["u"]["u"] == pytest.approx([-rate, -rate])


def test_jacobian_and_bolus_of_transformed_state():
    frame = pd.DataFrame({"t": TIMES, "u": 1e4 * np.exp(-1.5 * TIMES), "w": 3 + np.sin(TIMES)})
    model = fit(frame, ["u"], {"controls": ["w"]}, network=ADDITIVE)
    assert "u" in model.scaling.transforms
    point = {"u": 20.0, "w": 3.2}
    rows = [point, *(point | {name: value * (1 + 1e-7)} for name, value in point.items())]
    reply = model.rates(RatesSpec(rows=rows, derivatives=True))
    slopes = (np.array([row["u"] for row in reply.rates[1:]]) - reply.rates[0]["u"]) / [
        2e-6,
        3.2e-7,
    ]
    assert list(reply.derivatives[0]["u"].values()) == pytest.approx(slopes, abs=1e-4)
    request = {"controls": {"w": [3, 3]}, "events": [{"time": 1, "state": "u", "amount": 50}]}
    expected = 100 * np.exp(-3) + 50 * np.exp(-1.5)
    assert simulate(model, [100], [0, 2], interval=0.9, **request)[1] == pytest.approx(
        expected, rel=0.02
    )
