"""Typed ODEs find their constants without guesses, and say what the data leave open."""

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.spec.simulation import SimulationSpec
from tests.support.dynamics import (
    fit,
    integrate,
    make_spring_table,
    make_trajectory_table,
    simulate,
)

DECAY_TIMES = np.linspace(0, 10, 30)
DECAY = 10 * np.exp(-0.3 * DECAY_TIMES[:, None])
DOSE_TIMES = np.array([0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24])
ORAL_RATES = {"c": "ka*hidden_1/V - ke*c", "hidden_1": "-ka*hidden_1"}
ROBERTSON_RATES = {"a": "-k1*a + k3*b*c", "b": "k1*a - k3*b*c - k2*b**2", "c": "k2*b**2"}


def fit_typed(frame, known, task=None, **spec):
    states = [name for name in known if not name.startswith("hidden")]
    typed = {"known": known, "learned": [], "hidden_states": len(known) - len(states)}
    return fit(frame, states, typed | (task or {}), **spec)


def get_constants(model):
    return {name: each.value for name, each in model.card.dynamics.constants.items()}


def make_decay_table(noise=0.05, seed=0):
    return make_trajectory_table(DECAY_TIMES, DECAY, ["u"], noise, seed)


def make_dose_table(doses=(100, 300)):
    curve = 1.2 / 30 / 1.05 * (np.exp(-0.15 * DOSE_TIMES) - np.exp(-1.2 * DOSE_TIMES))[:, None]
    return pd.concat(
        make_trajectory_table(
            DOSE_TIMES, dose * curve, ["c"], 0.01 * dose * curve, dose, dose=dose, run=index
        )
        for index, dose in enumerate(doses)
    )


def compute_robertson_rates(_, u):
    fast, fastest = 0.04 * u[0] - 1e4 * u[1] * u[2], 3e7 * u[1] ** 2
    return [-fast, fast - fastest, fastest]


def test_arrhenius_constants_are_found_without_guesses():
    parts = []
    for temperature in (300, 320, 340):
        rate = 1e9 * np.exp(-60_000 / (8.314 * temperature))
        path = np.exp(-DECAY_TIMES[::2, None] / 3)
        parts.append(
            make_trajectory_table(DECAY_TIMES[::2] / 3 / rate, path, ["c"], 0.01, T=temperature)
        )
    known, task = {"c": "-A*exp(-Ea/(8.314*T))*c"}, {"series": "T", "constants": ["T"]}
    model = fit_typed(pd.concat(parts), known, task)
    assert get_constants(model) == pytest.approx({"A": 1e9, "Ea": 60_000}, rel=0.03)
    assert model.card.notices == ()


def test_growth_over_six_decades_is_fitted_and_simulated_from_a_new_seed():
    times = np.linspace(0, 24, 25)

    def compute_growth(seed):
        return 1e9 / (1 + (1e9 / seed - 1) * np.exp(-0.9 * times[:, None]))

    path = compute_growth(1e3)
    model = fit_typed(
        frame := make_trajectory_table(times, path, ["n"], 0.01 * path), {"n": "r*n*(1 - n/K)"}
    )
    np.testing.assert_allclose(model.replay_trajectories(frame)[0].simulated, path, rtol=0.03)
    assert get_constants(model) == pytest.approx({"r": 0.9, "K": 1e9}, rel=0.01)
    assert model.card.likelihoods["n"].noise == "relative"
    reloaded = kan_engine.load_model(model.to_bytes())
    np.testing.assert_allclose(simulate(reloaded, [50.0], times), compute_growth(50), rtol=0.03)


def test_stiff_kinetics_on_a_logarithmic_clock():
    times = np.append(0, np.geomspace(1e-4, 1e4, 40))
    path = integrate(compute_robertson_rates, [1, 0, 0], times, method="LSODA", atol=1e-18)
    model = fit_typed(
        frame := make_trajectory_table(times, path, "abc", 0.02 * path), ROBERTSON_RATES
    )
    np.testing.assert_allclose(model.replay_trajectories(frame)[0].simulated, path, 0.06, 1e-5)
    assert get_constants(model) == pytest.approx({"k1": 0.04, "k2": 3e7, "k3": 1e4}, rel=0.02)
    np.testing.assert_allclose(simulate(model, [1.0, 0.0, 0.0], times), path, rtol=0.03)


def test_sparse_exact_samples_give_exact_constants():
    times = np.array([0, 1, 2, 4, 8, 12, 13, 14, 18, 24, 25, 26, 30, 36, 48.0])
    rates, values = 100.0 * np.isin(times, [0, 12, 24]), [0.0]
    for rate, duration in zip(rates, np.diff(times), strict=False):
        values.append(rate / 4.5 + (values[-1] - rate / 4.5) * np.exp(-0.15 * duration))
    frame = pd.DataFrame({"t": times, "rate": rates, "c": values})
    task = {"controls": ["rate"], "interpolation": "hold"}
    model = fit_typed(frame, {"c": "rate/V - ke*c"}, task)
    assert get_constants(model) == pytest.approx({"V": 30, "ke": 0.15}, rel=1e-6)
    assert model.card.notices == ()


def test_initial_column_identifies_volume_and_starts_simulations():
    frame = make_dose_table()
    frame.loc[0, "c"] = np.nan  # The dose is given before the first measurement.
    task = {"series": "run", "initial": {"hidden_1": "dose", "c": 0}, "bounds": {"ka": [0.5, None]}}
    model = fit_typed(frame, ORAL_RATES, task)
    assert get_constants(model) == pytest.approx({"ka": 1.2, "V": 30, "ke": 0.15}, rel=0.03)
    reply = model.simulate(SimulationSpec(initial={"dose": 200}, times=DOSE_TIMES))
    assert reply.states["hidden_1"][0] == 200
    assert reply.states["c"] == pytest.approx(make_dose_table([200]).c, rel=0.04)


def test_second_solution_is_reported_and_guesses_choose():
    task = {"series": "run", "initial": {"hidden_1": "dose"}, "guesses": {"ka": 0.1, "ke": 1}}
    model = fit_typed(make_dose_table(), ORAL_RATES, task)
    assert get_constants(model)["ka"] == pytest.approx(0.15, rel=0.03)
    (notice,) = model.card.notices
    assert "ka = 1.2" in notice


@pytest.mark.parametrize(
    ("frame", "known", "task", "expected"),
    [
        (make_decay_table(), {"u": "-a*b*u + c"}, {}, {"a", "b"}),
        (make_dose_table(), ORAL_RATES, {"series": "run"}, {"V"}),
        (make_decay_table(), {"u": "-k*u + 0*m"}, {}, {"m"}),
    ],
    ids=["product", "initial_value", "no_effect"],
)
def test_unidentifiable_constants_are_named(frame, known, task, expected):
    card = fit_typed(frame, known, task).card
    constants = card.dynamics.constants
    assert {name for name, each in constants.items() if each.standard_error is None} == expected
    assert any(all(repr(name) in notice for name in expected) for notice in card.notices)


def test_bounds_limit_and_fix_constants():
    known = {"u": "-a*b*u"}
    fixed = fit_typed(make_decay_table(), known, {"bounds": {"a": [2, 2]}})
    assert get_constants(fixed) == pytest.approx({"a": 2, "b": 0.15}, rel=0.01)
    assert fixed.card.notices == ()
    limited = fit_typed(make_decay_table(), known, {"bounds": {"a": [2, 2], "b": [None, 0.1]}})
    assert get_constants(limited) == {"a": 2, "b": 0.1}
    assert "'b'" in limited.card.notices[0]


@pytest.mark.parametrize("row", [0, 8, 29])
def test_mistyped_value_is_listed_and_not_diagnosed_as_chaos(row):
    frame = make_decay_table()
    frame.loc[row, "u"] *= 10
    model = fit_typed(frame, {"u": "-k*u"})
    assert get_constants(model)["k"] == pytest.approx(0.3, rel=0.01)
    assert [outlier.row for outlier in model.card.likelihoods["u"].outliers] == [row + 1]
    assert model.card.dynamics.noise["u"] < 0.07
    assert len(model.card.notices) == 1
    squared = fit_typed(frame, {"u": "-k*u"}, training={"loss": "squared"})
    assert squared.card.likelihoods["u"].outlier_count == 0


def test_missing_term_is_reported():
    model = fit_typed(make_spring_table(noise=0.01), {"x": "v", "v": "-k*x"})
    assert any("'x', 'v'" in notice for notice in model.card.notices)


def test_all_rows_are_fitted_unless_a_split_is_requested():
    metrics = fit_typed(make_decay_table(), {"u": "-k*u"}).card.metrics
    assert (metrics.train.rows, metrics.held_out, metrics.stop_reason) == (30, None, "converged")
    metrics = fit_typed(make_decay_table(), {"u": "-k*u"}, split={"validation": 0.2}).card.metrics
    assert (metrics.held_out.rows, metrics.polished) == (6, True)
    assert metrics.held_out.rmse < 0.1


def test_weight_two_equals_a_replicate_and_sigma():
    frame, known = make_decay_table(), {"u": "-k*u"}
    frame["w"] = np.where(frame.t > 5, 2.0, 1.0)
    task = {"noise": "constant"}
    expected = get_constants(fit_typed(frame, known, task | {"weight": "w"}))
    repeated = fit_typed(pd.concat([frame, frame[frame.t > 5]]), known, task)
    given = fit_typed(frame.assign(sd=frame.w**-0.5), known, {"sigma": {"u": "sd"}})
    assert get_constants(repeated) == pytest.approx(expected, rel=1e-5)
    assert get_constants(given) == pytest.approx(expected, rel=1e-5)
    assert get_constants(fit_typed(frame, known, task)) != pytest.approx(expected, rel=1e-5)
    assert given.card.likelihoods["u"].noise == "sigma"


def test_standard_errors_match_the_scatter_between_experiments():
    models = [fit_typed(make_decay_table(0.2, seed), {"u": "-k*u"}) for seed in range(20)]
    estimates = [model.card.dynamics.constants["k"] for model in models]
    scores = [(each.value - 0.3) / each.standard_error for each in estimates]
    assert np.sqrt(np.mean(np.square(scores))) == pytest.approx(1, abs=0.35)


def test_chaotic_system_is_fitted_on_windows():
    def compute_rates(_, u):
        return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 * u[2] / 3]

    times = np.linspace(0, 20, 400)
    frame = make_trajectory_table(
        times, integrate(compute_rates, [-8, 8, 27], times, rtol=1e-7), "xyz", 0.3
    )
    model = fit_typed(frame, {"x": "s*(y - x)", "y": "x*(r - z) - y", "z": "x*y - b*z"})
    assert get_constants(model) == pytest.approx({"s": 10, "r": 28, "b": 8 / 3}, rel=0.01)
    assert len(model.card.notices) == 1


def test_long_recording_is_searched_on_a_subset():
    model = fit_typed(make_spring_table(4000, noise=0.1), {"x": "v", "v": "-k*x - c*v"})
    assert get_constants(model) == pytest.approx({"k": 2, "c": 0.3}, rel=0.03)
    assert (model.card.metrics.train.rows, model.card.notices) == (4000, ())


def test_parent_is_continued_on_new_data():
    parent = fit_typed(make_decay_table(), {"u": "-k*u"})
    faster = make_decay_table().assign(t=DECAY_TIMES / 2)
    assert get_constants(fit_typed(faster, {"u": "-k*u"}, parent=parent))["k"] == pytest.approx(
        0.6, rel=0.01
    )


def test_step_budget_is_kept_and_reported():
    frame, task = make_dose_table(), {"series": "run", "initial": {"hidden_1": "dose"}}
    metrics = fit_typed(frame, ORAL_RATES, task, training={"max_steps": 3}).card.metrics
    assert (metrics.steps, metrics.stop_reason) == (3, "max_steps")


def test_first_measurement_outside_domain_is_fitted():
    path = np.exp(np.log(1e-2) * np.exp(-0.8 * DECAY_TIMES[:, None]))
    frame = make_trajectory_table(DECAY_TIMES, path, ["u"], 0.01)
    frame.loc[0, "u"] = -0.005
    model = fit_typed(frame, {"u": "r*u*log(K/u)"})
    assert get_constants(model) == pytest.approx({"r": 0.8, "K": 1}, rel=0.05)
