"""What a run with only a table and a target gets."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor

import kan_engine
from kan_engine import Progress
from kan_engine.networks.ensemble import get_networks
from tests.support.tables import compute_rmse, fit_regression, make_sine_table, raises_input_error


def gas(seed):
    n, kelvin, volume = (
        np.random.default_rng(seed).uniform([0.1, 200, 1e-3], [5, 900, 0.1], (300, 3)).T
    )
    return pd.DataFrame({"n": n, "T": kelvin, "V": volume, "y": n * 8.314 * kelvin / volume})


def friedman(rows, noise, seed):
    x, y = make_friedman1(rows, n_features=7, noise=noise, random_state=seed)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


@pytest.fixture(scope="module")
def ensemble():
    return fit_regression(friedman(250, noise=1.0, seed=0))


def test_power_law_reaches_rounding_error_in_few_steps():
    model, new = fit_regression(gas(0)), gas(1)
    np.testing.assert_allclose(model.predict(new).columns["y"], new.y, rtol=1e-9)
    assert model.card.metrics.steps < 40


def test_noise_free_function_reaches_high_precision_with_one_network():
    frame = make_sine_table(1000)
    frame = frame.assign(y=np.exp(np.sin(np.pi * frame.a) + frame.b**2))
    model = fit_regression(frame[:700])
    assert compute_rmse(model, frame[700:]) < 1e-4
    assert model.card.members == 1


@pytest.mark.slow
def test_noisy_table_error_is_below_gradient_boosting(ensemble):
    frame, new = friedman(250, noise=1.0, seed=0), friedman(1000, noise=0.0, seed=1)
    trees = HistGradientBoostingRegressor().fit(frame.drop(columns="y"), frame.y)
    assert compute_rmse(ensemble, new) < 0.7 * np.std(trees.predict(new.drop(columns="y")) - new.y)
    assert set(list(ensemble.card.importance)[-2:]) == {"x5", "x6"}


def test_ensemble_counts_averages_and_serializes_members(ensemble):
    function = kan_engine.load_model(ensemble.to_bytes()).function
    members, x = get_networks(function), torch.linspace(-1, 1, 35).double().view(5, 7)
    assert ensemble.card.members == len(members) > 1
    assert ensemble.card.parameters == sum(len(member.weights) for member in members)
    assert sum(function.member_weights) == pytest.approx(1)
    mean = sum(
        share * member(x) for share, member in zip(function.member_weights, members, strict=True)
    )
    torch.testing.assert_close(ensemble.function.evaluate(x), mean)


def test_max_members_and_max_parameters_limit_model():
    frame = make_sine_table(80, noise=0.1)
    assert fit_regression(frame, training={"max_members": 1, "max_steps": 300}).card.members == 1
    capped = fit_regression(frame, training={"max_parameters": 30, "max_steps": 300})
    assert capped.card.parameters <= 30
    assert compute_rmse(capped, make_sine_table(seed=1)) < 0.1
    with raises_input_error("too_few_parameters"):
        fit_regression(frame, training={"max_parameters": 2})


@pytest.mark.slow
def test_seed_reproduces_weights_across_checkpoint():
    def weights(seed=0, **progress):
        spec = {"training": {"max_steps": 250}, "seed": seed, "progress": Progress(**progress)}
        return fit_regression(make_sine_table(80, noise=0.1), **spec).function.weights.tolist()

    saved = []
    first = weights(on_checkpoint=saved.append, checkpoint_seconds=0)
    assert first == weights() == weights(resume=saved[len(saved) // 2]) != weights(seed=1)


@pytest.mark.parametrize(
    ("training", "progress", "reason"),
    [
        ({"max_steps": 1}, {}, "max_steps"),
        ({}, {"canceled": lambda: True}, "canceled"),
    ],
)
def test_interrupted_search_returns_model(training, progress, reason):
    model = fit_regression(
        make_sine_table(noise=0.1), training=training, progress=Progress(**progress)
    )
    assert (model.card.metrics.stop_reason, model.card.metrics.polished) == (reason, False)
    assert model.card.metrics.steps <= 1
    assert np.isfinite(compute_rmse(model, make_sine_table()))


@pytest.mark.parametrize("rows", [3, 12])
def test_few_collinear_rows_give_linear_fit(rows):
    a = np.linspace(-1, 1, rows)
    model = fit_regression(pd.DataFrame({"a": a, "y": 3 * a + 1}))
    assert model.predict({"a": [0.3]}).columns["y"] == pytest.approx(1.9, abs=0.01)


def test_constant_target_is_predicted():
    assert (
        compute_rmse(
            fit_regression(make_sine_table().assign(y=4.0)), make_sine_table().assign(y=4.0)
        )
        < 1e-6
    )


def test_relevant_inputs_are_selected_from_wide_table():
    def table(seed):
        idle = np.random.default_rng(seed + 9).normal(size=(120, 270))
        return make_sine_table(120, noise=0.05, seed=seed).join(pd.DataFrame(idle).add_prefix("x"))

    model = fit_regression(table(0), training={"max_steps": 60})
    assert compute_rmse(model, table(1)) < 0.15
    assert set(list(model.card.importance)[:2]) == {"a", "b"}


def test_input_outlier_does_not_set_column_scale():
    frame = make_sine_table(noise=0.05)
    frame.loc[3, "a"] = -9999.0
    assert (
        compute_rmse(fit_regression(frame, training={"max_steps": 150}), make_sine_table(seed=1))
        < 0.1
    )


@pytest.mark.parametrize("frequency", [90, 200])
@pytest.mark.slow
def test_high_frequency_target_is_fitted_to_noise_level(frequency):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, 500)
    clean = pd.DataFrame({"x": x, "y": np.sin(frequency * x) + 0.5 * np.sin(20 * x)})
    noisy = clean.assign(y=clean.y + 0.3 * rng.normal(size=len(x)))
    assert compute_rmse(fit_regression(noisy[:400]), clean[400:]) < 0.3
