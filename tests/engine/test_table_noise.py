"""Outliers, noise models and robust losses in regression on tables."""

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.losses.base import Loss
from kan_engine.losses.registry import LOSSES
from kan_engine.stats.screening import screen_target
from tests.support.tables import (
    ADDITIVE,
    compute_rmse,
    fit_regression,
    make_sine_table,
    raises_input_error,
)

SLIPPED_ROWS = [6, 50, 99, 180, 200]


def make_positive_table(noise=0.05, seed=0):
    frame = make_sine_table(noise=noise, seed=seed)
    return frame.assign(y=frame.y + 3)


def make_slipped_table(noise=0.05):
    frame = make_positive_table(noise)
    frame.loc[SLIPPED_ROWS, "y"] *= [10, 0.1, 10, 10, 0.1]
    return frame


EXACT = make_positive_table(noise=0, seed=1)


@pytest.mark.parametrize("training", [{}, {"optimizer": "lbfgs"}, {"loss": "huber"}])
def test_decimal_slips_are_listed_and_do_not_affect_fit_or_intervals(training):
    clean = fit_regression(make_positive_table(), ADDITIVE, training=training)
    model = fit_regression(make_slipped_table(), ADDITIVE, training=training)
    summary = kan_engine.load_model(model.to_bytes()).card.likelihoods["y"]
    assert sorted(outlier.row - 1 for outlier in summary.outliers) == SLIPPED_ROWS
    assert compute_rmse(model, EXACT) < 1.2 * compute_rmse(clean, EXACT)
    bounds = model.predict(EXACT, interval=0.97).columns
    assert (bounds["y_upper"] - bounds["y_lower"]).max() < 0.4


def test_noise_free_table_with_slips_reaches_high_precision():
    assert compute_rmse(fit_regression(make_slipped_table(noise=0)), EXACT) < 1e-5


def test_squared_loss_keeps_outliers_and_equals_default_on_clean_data():
    squared = {"loss": "squared"}
    assert (
        compute_rmse(fit_regression(make_slipped_table(), ADDITIVE, training=squared), EXACT) > 0.2
    )
    models = [
        fit_regression(make_positive_table(), ADDITIVE, training=each) for each in ({}, squared)
    ]
    assert models[0].function.weights.equal(models[1].function.weights)
    assert models[0].card.likelihoods["y"].loss == "squared"


def test_test_rows_are_not_screened():
    frame = make_slipped_table().assign(part=["test"] * 40 + ["train"] * 200)
    model = fit_regression(frame, ADDITIVE, split={"test": {"column": "part", "value": "test"}})
    assert model.card.likelihoods["y"].outlier_count == len(SLIPPED_ROWS) - 1
    assert model.card.metrics.held_out.rmse == pytest.approx(compute_rmse(model, frame[:40]))


@pytest.mark.parametrize(
    "compute_target",
    [
        lambda a, b, noise: 1 + 5 * np.exp(-(((a - 0.4) / 0.008) ** 2)) + 0.05 * noise,
        lambda a, b, noise: b + 5 * np.exp(-((a - 0.5) ** 2 + (b - 0.5) ** 2) / 0.005),
        lambda a, b, noise: b + 5 * (a > 0.9) + 0.02 * noise,
        lambda a, b, noise: a / b,
        lambda a, b, noise: np.exp(a + noise),
        lambda a, b, noise: 100.0 * (noise > 2),
    ],
    ids=["narrow_peak", "peak_2d", "step", "pole", "lognormal", "rare_events"],
)
def test_extreme_true_values_are_not_outliers(compute_target):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (400, 2))
    screening = screen_target(x, compute_target(*x.T, rng.normal(size=400)))
    assert screening is None


def test_outliers_outside_pilot_sample_are_found():
    frame = make_sine_table(3000, noise=0.05)
    frame.loc[::50, "y"] += 20
    model = fit_regression(frame, ADDITIVE, training={"max_steps": 3})
    assert sorted(o.row - 1 for o in model.card.likelihoods["y"].outliers) == [*range(0, 3000, 50)]


def test_sigma_weights_rows_and_is_not_an_input():
    frame, rng = make_sine_table(), np.random.default_rng(1)
    frame["spread"] = rng.choice([0.01, 0.5], len(frame))
    frame["y"] += frame.spread * rng.normal(size=len(frame))
    model = fit_regression(frame, ADDITIVE, task={"sigma": {"y": "spread"}})
    unweighted = fit_regression(frame.drop(columns="spread"), ADDITIVE)
    assert (model.card.task.inputs, model.card.likelihoods["y"].noise) == (("a", "b"), "sigma")
    assert (
        compute_rmse(model, make_sine_table(seed=1))
        < compute_rmse(unweighted, make_sine_table(seed=1)) / 5
    )


@pytest.mark.parametrize(
    ("sigma", "code"),
    [({"a": "b"}, "invalid_sigma"), ({"y": "b"}, "invalid_sigma"), ({"y": "y"}, "repeated_column")],
)
def test_invalid_sigma_is_rejected(sigma, code):
    with raises_input_error(code):
        fit_regression(make_sine_table(), task={"sigma": sigma})


@pytest.mark.parametrize("network", [None, ADDITIVE | {"grid": 12}])
def test_relative_noise_fits_small_values(network):
    a, rng = np.linspace(0, 5, 80), np.random.default_rng(0)
    frame = pd.DataFrame({"a": a, "y": np.exp(a) * (1 + 0.05 * rng.normal(size=80))})
    model = fit_regression(frame, network, task={"noise": "relative"}, training={"max_steps": 150})
    assert model.card.likelihoods["y"].noise == "relative"
    np.testing.assert_allclose(model.predict(frame).columns["y"], np.exp(a), rtol=0.08)


@pytest.mark.parametrize(
    ("name", "is_input"),
    [("sd (1/s)", False), ("rate_sd", False), ("SE of rate", False), ("± (1/s)", False),
     ("rate error", False), ("a_sd", True), ("speed", True)],
)  # fmt: skip
def test_uncertainty_column_is_not_a_default_input(name, is_input):
    frame = (
        make_sine_table(40)
        .rename(columns={"y": "rate (1/s)"})
        .assign(**{name: np.linspace(1, 2, 40)})
    )
    model = fit_regression(
        frame, ADDITIVE, task={"targets": ["rate (1/s)"]}, training={"max_steps": 1}
    )
    assert (name in model.card.task.inputs) is is_input


class PseudoHuberLoss(Loss):
    name = "pseudo_huber"

    def compute_values(self, residuals, scale=1.0):
        return 2 * scale**2 * ((1 + (residuals / scale) ** 2) ** 0.5 - 1)

    def compute_weights(self, residuals, scale=1.0):
        return (1 + (residuals / scale) ** 2) ** -0.5


@pytest.mark.parametrize("optimizer", ["lm", "lbfgs"])
def test_registered_loss_trains_saves_and_predicts(optimizer, monkeypatch):
    monkeypatch.setitem(LOSSES, "pseudo_huber", PseudoHuberLoss())
    frame = make_sine_table(noise=0.02)
    frame.loc[::4, "y"] += 0.5  # Too frequent to be screened out, so only the loss can resist it.
    trained = fit_regression(
        frame, ADDITIVE, training={"loss": "pseudo_huber", "optimizer": optimizer}
    )
    model = kan_engine.load_model(trained.to_bytes())
    squared = fit_regression(frame, ADDITIVE, training={"optimizer": optimizer})
    assert model.card.likelihoods["y"].loss == "pseudo_huber"
    assert compute_rmse(model, make_sine_table(seed=1)) < 0.85 * compute_rmse(
        squared, make_sine_table(seed=1)
    )


def test_target_with_one_value_is_accepted():
    frame = make_sine_table().assign(z=[1.0] + [np.nan] * 239)
    model = fit_regression(frame, ADDITIVE, task={"targets": ["y", "z"]})
    assert model.card.likelihoods["z"].outlier_count == 0


def test_relative_noise_applies_below_minimum_pilot_size():
    frame = pd.DataFrame({"a": 1.0, "y": [1.0, 1.0, 100.0]})
    model = fit_regression(frame, ADDITIVE, task={"inputs": ["a"], "noise": "relative"})
    assert model.predict(frame).columns["y"] == pytest.approx(1, abs=0.1)


def test_poisson_noise_is_unbiased_for_mostly_zero_counts():
    frame = make_sine_table()
    frame["y"] = np.random.default_rng(0).poisson(0.3 * np.exp(frame.a)).astype(float)
    model = fit_regression(frame, ADDITIVE, task={"noise": "poisson"})
    assert model.predict(frame).columns["y"].mean() == pytest.approx(frame.y.mean(), rel=0.15)
