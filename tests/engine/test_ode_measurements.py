"""Learned ODEs on measured data: gross errors, weights, replicates, known values and failures."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.trajectory_reader import read_trajectories
from kan_engine.dynamics.spikes import find_spikes
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.spelling import check_spelling
from kan_engine.tasks.ode.diagnostics import find_divergent_samples
from tests.support.dynamics import (
    LINEAR,
    fit,
    integrate,
    make_spring_table,
    make_trajectory_table,
    simulate,
    spring,
)

TIMES = np.linspace(0, 8, 60)
SPRING = integrate(spring, [1.0, 0.0], TIMES)


def compute_max_error(model):
    return np.abs(simulate(model, [1.0, 0.0], TIMES) - SPRING).max()


def read_column(values):
    frame = pd.DataFrame({"t": np.arange(len(values)), "u": values})
    return read_trajectories(frame, OdeTask(time="t", states=["u"])).data


@pytest.mark.parametrize(
    ("noise", "rows"), [(0.0, [17, 20]), (0.01, [17, 20]), (0.01, [1, 33, 34, 52]), (0.0, [60])]
)
def test_mistyped_values_are_listed_and_do_not_affect_the_network(noise, rows):
    frame = make_spring_table(noise=noise)
    frame.loc[np.subtract(rows, 1), "x"] *= 10
    model = fit(frame, network=LINEAR)
    likelihoods = model.card.likelihoods
    assert {outlier.row for outlier in likelihoods["x"].outliers} == set(rows)
    assert (likelihoods["v"].loss, len(model.card.notices)) == ("squared", 1)
    assert compute_max_error(model) < 0.02
    squared = fit(frame, network=LINEAR, training={"loss": "squared"})
    assert compute_max_error(squared) > 2 * compute_max_error(model)


@given(st.floats(0.7, 5), st.floats(15, 45), st.integers(0, 1000))
def test_narrow_peak_with_noise_is_not_a_spike(width, center, seed):
    noise = 0.005 * np.random.default_rng(seed).standard_normal(60)
    values = np.exp(-(((np.arange(60) - center) / width) ** 2) / 2) + noise
    assert np.isnan(find_spikes(read_column(values))).all()


def test_fast_initial_transient_is_not_a_spike():
    assert np.isnan(find_spikes(read_column(np.append(4.0, 1 + TIMES / 10)))).all()


@pytest.mark.parametrize(
    ("task", "training"),
    [({"weight": "w"}, {}), ({"sigma": {"x": "sd", "v": "sd"}}, {}), ({}, {"loss": "cauchy"})],
    ids=["weight", "sigma", "cauchy"],
)
def test_unreliable_rows_are_discounted(task, training):
    stds = np.where(np.arange(60) % 10 > 7, 0.3, 0.003)
    frame = make_trajectory_table(TIMES, SPRING, noise=stds[:, None], sd=stds, w=stds**-2)
    error = compute_max_error(fit(frame, task=task, network=LINEAR, training=training))
    assert error < compute_max_error(fit(frame, network=LINEAR, training={"loss": "squared"})) / 2


def test_replicates_are_averaged():
    frame = pd.concat(
        make_trajectory_table(TIMES, SPRING, noise=0.1, seed=seed) for seed in range(16)
    )
    model = fit(frame, network=LINEAR)
    assert compute_max_error(model) < 0.03
    assert model.card.metrics.train.rows == 60


@pytest.mark.parametrize("noise", ["constant", "relative", "poisson"])
def test_requested_noise_model_is_used_and_stored(noise):
    path = 1000 * np.exp(-TIMES[:, None] / 2)
    stds = {"constant": 5.0, "relative": 0.03 * path, "poisson": np.sqrt(path)}[noise]
    model = fit(
        make_trajectory_table(TIMES, path, ["u"], stds), ["u"], {"noise": noise}, network=LINEAR
    )
    assert model.card.likelihoods["u"].noise == noise
    np.testing.assert_array_equal(kan_engine.load_model(model.to_bytes()).noise, model.noise)


def test_bounds_and_initial_values_hold_beside_a_network():
    task = {"known": {"x": "hidden_1", "hidden_1": "-k*x"}, "learned": ["hidden_1"]}
    task |= {"hidden_states": 1, "initial": {"hidden_1": 0}, "bounds": {"k": [3, 4]}}
    model = fit(make_spring_table(noise=0.01), ["x"], task, network=LINEAR)
    assert 3 - 1e-9 < model.card.dynamics.constants["k"].value < 4 + 1e-9
    assert model.card.dynamics.hidden_starts["hidden_1"] == pytest.approx(0, abs=1e-5)
    np.testing.assert_allclose(simulate(model, [1.0], TIMES)[:, 0], SPRING[:, 0], atol=0.02)


@pytest.mark.parametrize("task", [{}, {"known": {"x": "v", "v": "-k*x"}, "learned": []}])
def test_run_without_a_training_step_fails(task):
    with pytest.raises(kan_engine.InputError, check=lambda error: error.code == "no_usable_model"):
        fit(make_spring_table(), task=task, training={"max_seconds": 1e-6})


def test_divergence_from_default_hidden_state_shows_in_the_score():
    # The hidden state is each trajectory's own rate, and its mean is too large for the long one.
    rates, durations = (-0.2, 4.0), (10, 0.2)
    frame = pd.concat(
        make_trajectory_table(
            times := np.linspace(0, duration, 12), np.exp(rate * times[:, None]), ["u"], run=rate
        )
        for rate, duration in zip(rates, durations, strict=True)
    )
    task = {"series": "run", "hidden_states": 1, "learned": [], "bounds": {"k": [1, 1]}}
    card = fit(frame, ["u"], task | {"known": {"u": "k*hidden_1*u"}}).card
    assert card.metrics.train.r2 < -1000


def test_only_the_divergent_trajectory_is_marked():
    data = read_column([0.0, 1.0, 2.0, 3.0]).take_slices([slice(0, 2), slice(2, 4)])
    for value, expected in ((5.0, False), (100.0, True), (np.nan, True)):
        path = np.array([[0.0], [1.0], [2.0], [value]])
        assert find_divergent_samples(data, path).tolist() == [False, False, expected, expected]


@pytest.mark.parametrize("name", ["pray", "pery", "Prey", "preys", "hidden1", "predater"])
def test_misspelt_column_is_rejected(name):
    with pytest.raises(kan_engine.InputError, check=lambda error: error.code == "invalid_task"):
        check_spelling([name], ["prey", "predator", "hidden_1"], "invalid_task")


def test_constants_named_after_columns_are_accepted():
    task = {"known": {"prey": "-kprey*(prey - prey0) + 0*T*rate2"}, "learned": []}
    frame = pd.DataFrame({"t": TIMES, "prey": 2 + np.exp(-TIMES), "rate1": 1.0})
    constants = fit(frame, ["prey"], task).card.dynamics.constants
    assert constants["prey0"].value == pytest.approx(2, rel=1e-5)


def test_known_terms_beside_a_network_need_no_guesses():
    path = 1e9 / (1 + 30 * np.exp(-TIMES[:, None]))
    frame = make_trajectory_table(1e5 * TIMES, path, ["n"], 2e6)
    model = fit(frame, ["n"], {"known": {"n": "r*n*(1 - n/K)"}}, network=LINEAR)
    constants = model.card.dynamics.constants
    assert constants["r"].value / constants["K"].value == pytest.approx(1e-14, rel=0.05)
