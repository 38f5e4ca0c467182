"""The formula search on data with offsets, uneven noise and gross errors."""

import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.symbolic.origins import select_origin
from tests.support.formulas import find_model, sample_noise


def predict_row(model, **inputs):
    return model.predict(pd.DataFrame([inputs])).columns["y"][0]


def get_functions(model):
    expression = sympy.sympify(model.card.formula.expressions["y"])
    return {call.func.__name__ for call in expression.atoms(sympy.Function)}


def test_growth_against_year_uses_shifted_variable():
    year = np.linspace(1990, 2020, 90)
    y = 12 + 3 * np.exp(0.11 * (year - 1990)) + sample_noise(90, 0.3)
    model = find_model(pd.DataFrame({"year": year, "y": y}))
    assert "(year - 1990)" in model.card.formula.display["y"]
    assert predict_row(model, year=2035) == pytest.approx(12 + 3 * np.exp(0.11 * 45), rel=0.03)


def test_decay_against_timestamp_extrapolates():
    seconds = np.arange(50) * 60.0
    time = pd.Timestamp("2026-05-02 09:00") + pd.to_timedelta(seconds, "s")
    y = 19 + 45 * np.exp(-seconds / 700) + sample_noise(50, 0.05)
    model = find_model(pd.DataFrame({"time": time, "y": y}))
    assert predict_row(model, time=pd.Timestamp("2026-05-02 15:00")) == pytest.approx(19, rel=0.01)


@pytest.mark.slow
def test_narrow_peak_has_its_position_as_a_constant():
    nm = np.linspace(655, 658, 160)
    y = 20 + 900 / (1 + ((nm - 656.28) / 0.07) ** 2) + sample_noise(160, 3)
    model = find_model(pd.DataFrame({"nm": nm, "y": y}))
    assert "nm - 656.28" in model.card.formula.display["y"]
    assert not get_functions(model)
    assert not model.card.likelihoods["y"].outliers


def test_law_in_unshifted_variable_survives_narrow_range():
    kelvin = np.linspace(290, 320, 60)
    model = find_model(pd.DataFrame({"T": kelvin, "y": 3.2e9 * np.exp(-7800 / kelvin)}))
    assert model.card.formula.display["y"] == "3.2e+09*exp(-7800/T)"


@given(st.floats(-1e12, 1e12), st.floats(1e-3, 1e6))
def test_origin_is_just_below_the_range(low, span):
    origin = select_origin(low, low + span, 3.0)
    assert origin == 0 or 0 <= low - origin <= 0.03 * span


@pytest.mark.slow
def test_noisy_power_law_has_no_function():
    x = np.exp(np.random.default_rng(0).uniform(0, [[2], [3], [0.5], [3], [1], [1.5]], (6, 150)))
    exponents = np.array([[-0.2], [0.8], [0.8], [-0.4], [0.4], [0.6]])
    frame = pd.DataFrame(x.T, columns=list("abcdef"))
    model = find_model(
        frame.assign(y=np.prod(x**exponents, axis=0) * (1 + sample_noise(150, 0.05)))
    )
    assert not get_functions(model)
    assert predict_row(model, **dict.fromkeys("abcdef", 30.0)) == pytest.approx(900, rel=0.25)


@pytest.mark.parametrize("law", ["2.5*x**2/(3 + x**2)", "(1.2 + 0.7*x)/(1 + 0.3*x + 0.8*x**2)"])
def test_exact_rational_function_is_recovered(law):
    frame = pd.DataFrame({"x": np.linspace(0, 5, 60)})
    model = find_model(frame.assign(y=frame.eval(law)))
    assert not get_functions(model)
    assert predict_row(model, x=-40.0) == pytest.approx(pd.eval(law, local_dict={"x": -40.0}))


@pytest.mark.parametrize("noise_std", [0.0, 0.02])
def test_mistyped_targets_give_clean_formula(noise_std):
    a, b = np.random.default_rng(0).uniform(0.5, 3, (2, 150))
    y = 1.7 * a / b**2 * (1 + sample_noise(150, noise_std))
    y[[10, 50, 90, 130]] *= [10, 0.1, 10, 1.5]
    model = find_model(pd.DataFrame({"a": a, "b": b, "y": y}))
    assert model.card.formula.templates["y"] == "c1*a/b**2"
    assert model.card.formula.constants["c1"].value == pytest.approx(1.7, rel=1e-9 + noise_std / 3)
    assert {outlier.row for outlier in model.card.likelihoods["y"].outliers} == {11, 51, 91, 131}


def test_sigma_column_weights_constants_and_standard_errors():
    x, sigma = np.linspace(1, 5, 100), np.resize([0.01, 1.0], 100)
    frame = pd.DataFrame({"x": x, "sd": sigma, "y": 1.37 * x + sample_noise(100, sigma)})
    card = find_model(frame, sigma={"y": "sd"}).card
    expected_error = 1 / np.sqrt(0.8 * np.sum((x / sigma) ** 2))
    assert card.likelihoods["y"].noise == "sigma"
    assert card.formula.constants["c1"].value == pytest.approx(1.37, abs=4 * expected_error)
    assert card.formula.constants["c1"].standard_error == pytest.approx(expected_error, rel=0.3)
