"""What an ODE task and its model accept, and how they refuse the rest."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kan_engine import InputError, load_model
from kan_engine.archive import pack_state, unpack_state
from kan_engine.data.trajectory_reader import read_trajectories
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.simulation import RatesSpec, SimulationSpec, SimulationsSpec
from tests.support.dynamics import LINEAR, fit, integrate, make_spring_table, simulate, spring

FRAME = make_spring_table(12).assign(run="a", dose=1.0, u=0.5)
START = {"x": 1.0, "v": 0.0}


@pytest.fixture(scope="module")
def model():
    return fit(make_spring_table(), network=LINEAR)


def replace_cells(row, **cells):
    frame = FRAME.copy()
    frame.loc[row, list(cells)] = list(cells.values())
    return frame


@pytest.mark.parametrize(
    ("frame", "task", "code"),
    [
        (replace_cells(5, t=0.0, u=2.0), {"controls": ["u"]}, "repeated_time"),
        (pd.concat([FRAME, FRAME.assign(x=FRAME.x + 1)]), {}, "repeated_time"),
        (FRAME, {"known": {"x": "k*v*doze"}}, "invalid_task"),
        (FRAME, {"known": {"x": "k*v"}, "bounds": {"c": [0, 1]}}, "invalid_task"),
        (FRAME, {"initial": {"y": 0}}, "invalid_task"),
        (replace_cells(3, dose=2.0), {"initial": {"x": "dose"}}, "constant_varies"),
        (replace_cells(3, u=-1.0), {"weight": "u"}, "negative_weight"),
        (replace_cells(3, u=0.0), {"sigma": {"x": "u"}}, "invalid_sigma"),
        (FRAME, {"known": {"x": "k*log(-abs(x) - 1)"}, "learned": []}, "undefined_rate"),
        (FRAME, {"known": {"x": "0*k", "v": "1"}, "learned": []}, "no_usable_model"),
        (replace_cells(7, run="b"), {"series": "run"}, "too_few_points"),
        (FRAME[:2], {}, "too_few_points"),
        (replace_cells(3, dose=2.0), {"constants": ["dose"]}, "constant_varies"),
        (FRAME, {"controls": ["x"]}, "invalid_task"),
        (FRAME, {"known": {"y": "1"}}, "invalid_task"),
        (FRAME, {"known": {"x": "k*u"}}, "invalid_task"),
        (FRAME, {"known": {"x": "k*v"}, "guesses": {"c": 1}}, "invalid_task"),
        (FRAME, {"known": {"x": "__import__('os')"}}, "invalid_expression"),
        (FRAME, {"known": {"x": "log(x - 5)"}}, "undefined_rate"),
        (FRAME, {"learned": []}, "invalid_task"),
        (FRAME, {"field": {"spacing": 1}}, "invalid_task"),
        (FRAME, {"time": "run"}, "not_a_number_column"),
    ],
)
def test_invalid_task_raises_input_error(frame, task, code):
    with pytest.raises(InputError) as caught:
        fit(frame, task=task)
    assert caught.value.code == code


@given(st.randoms(use_true_random=False))
def test_reader_is_invariant_to_row_order(random):
    frame = pd.concat([FRAME, FRAME.assign(run="b", t=FRAME.t + 1)], ignore_index=True)
    task = OdeTask(time="t", states=["x", "v"], series="run", controls=["u"])
    apart = pd.concat([frame.assign(x=np.nan), frame.assign(v=np.inf)])
    actual = read_trajectories(apart.iloc[random.sample(range(len(apart)), len(apart))], task)
    assert (actual.labels, actual.data.offsets.tolist()) == (["a", "b"], [0, 12, 24])
    np.testing.assert_array_equal(actual.data.values, frame[["x", "v"]])


def test_constant_state_and_missing_cells():
    frame = make_spring_table().assign(level=3.0)
    frame.loc[4, "t"], frame.loc[9, "x"] = np.nan, np.inf
    model = fit(frame, ["x", "v", "level"], network=LINEAR)
    assert simulate(model, [1.0, 0.0, 3.0], [0, 8])[-1] == pytest.approx(
        frame.iloc[-1, [0, 1, 3]], abs=1e-3
    )
    assert [notice[:5] for notice in model.card.notices] == ["1 row", "1 mis"]


def test_timestamp_rates_are_per_second():
    frame = make_spring_table()
    timestamps = pd.Timestamp("2024-03-01") + pd.to_timedelta(frame.t, unit="h")
    model = fit(frame.assign(t=timestamps), network=LINEAR)
    times = ["2030-01-01T00:00:00Z", "2030-01-01T09:00:00+01:00"]
    assert simulate(model, START, times)[-1] == pytest.approx(frame.iloc[-1, :2], abs=1e-4)
    assert model.rates(RatesSpec(rows=[START])).rates[0]["v"] == pytest.approx(-2 / 3600, rel=1e-4)


def test_test_rows_with_restarted_clock_form_new_trajectory():
    frame, times = make_spring_table().assign(part="train"), np.linspace(0, 8, 60)
    test = frame.assign(part="test")
    test[["x", "v"]] = integrate(spring, [0.0, 1.0], times)
    split = {"test": {"column": "part", "value": "test"}}
    model = fit(both := pd.concat([frame, test]), network=LINEAR, split=split)
    assert model.card.metrics.held_out.rmse < 1e-4
    assert [replay.held_out.all() for replay in model.replay_trajectories(both)] == [False, True]


def test_batch_simulation_equals_single_simulations(model):
    starts, times = [START, {"x": 0.0, "v": 0.5}], [0.0, 1.0, 2.5]
    together = model.simulate_many(SimulationsSpec(starts=starts, times=times)).data
    assert together == [model.simulate(SimulationSpec(initial=s, times=times)) for s in starts]
    expected = integrate(spring, [0.0, 0.5], times)
    assert together[1].states["x"] == pytest.approx(expected[:, 0], abs=1e-5)


def test_range_warning_only_outside_training_range(model):
    assert not model.simulate(SimulationSpec(initial=START, times=range(9))).warnings
    (warning,) = model.simulate(SimulationSpec(initial={"x": 3, "v": 0}, times=[0])).warnings
    assert warning.startswith("'x' reaches 3, outside")


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        ({"initial": {"x": 1}}, "missing_column"),
        ({"initial": START | {"w": 1}}, "unknown_column"),
        ({"times": [0, 2, 1]}, "invalid_simulation"),
        ({"times": [-1e308, 1e308]}, "invalid_simulation"),
        ({"controls": {"u": [1, 1]}}, "unknown_column"),
        ({"history": {"times": [1], "states": {"x": [1]}}}, "invalid_simulation"),
        ({"history": {"times": [-1], "states": {"x": [1, 2]}}}, "invalid_simulation"),
        ({"history": {"times": [-1], "states": {}}}, "invalid_simulation"),
    ],
)
def test_invalid_simulation_raises_input_error(model, request_, code):
    with pytest.raises(InputError, check=lambda error: error.code == code):
        model.simulate(SimulationSpec(**{"initial": START, "times": [0, 1]} | request_))


@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(1e-300, 1e3))
def test_simulation_is_finite_for_any_initial_state(model, x, span):
    reply = model.simulate(SimulationSpec(initial={"x": x, "v": 0}, times=[0, span]))
    assert reply.states["x"][0] == x
    assert np.isfinite(list(reply.states.values())).all()


def test_serialization_round_trip_preserves_simulation(model):
    saved = model.to_bytes()
    path = simulate(model, START, [0, 1, 2])
    np.testing.assert_array_equal(simulate(load_model(saved), START, [0, 1, 2]), path)
    assert model.to_bytes() == saved


@pytest.mark.parametrize(
    "corrupt_state",
    [
        lambda file: file["function"]["state"]["wiring"][2][0].__setitem__(0, 9),
        lambda file: file["function"]["state"]["wiring"].__setitem__(1, 3),
        lambda file: file["function"]["state"].update(network=None),
        lambda file: file["function"]["state"]["network"]["state"].update(weights=torch.ones(2)),
        lambda file: file["state"]["scaling"].update(scale=[1.0, 0.0]),
        lambda file: file["state"].update(usual_start=[0.0]),
    ],
)
def test_inconsistent_model_file_is_rejected(model, corrupt_state):
    corrupt_state(file := unpack_state(model.to_bytes()))
    with pytest.raises(InputError, check=lambda error: error.code == "damaged_model"):
        load_model(pack_state(file))
