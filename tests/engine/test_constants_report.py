"""Confidence intervals, correlations and information criteria of a table's constants."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import kan_engine
from kan_engine.losses.registry import LOSSES
from kan_engine.stats.estimates import compute_log_likelihood
from kan_engine.stats.likelihood import Measurements, select_likelihood

X = np.linspace(0.1, 2, 8)
TASK = {"kind": "regression", "targets": ["y"], "inputs": ["x"]}
SATURATION = "a*x/(k + x)"


def fit_ordinary(x, y, expression, task=None, formula=None, **spec):
    spec |= {
        "task": TASK | {"noise": "constant"} | (task or {}),
        "training": {"loss": "squared"},
        "formula": {"expressions": {"y": expression}} | (formula or {}),
    }
    return kan_engine.fit(pd.DataFrame({"x": x, "y": y, "sd": 0.1}), spec).model.card


def make_saturation(noise, seed=1):
    return 2 * X / (3 + X) + np.random.default_rng(seed).normal(0, noise, len(X))


def test_linear_report_matches_textbook_regression():
    y = 1 + 2 * X + np.random.default_rng(0).normal(0, 0.1, len(X))
    card = fit_ordinary(X, y, "a + b*x", task={"sigma": {"y": "sd"}}, confidence=0.9)
    line, slope, actual = stats.linregress(X, y), card.formula.constants["b"], card.fit_statistics
    expected_interval = stats.t.interval(0.9, 6, line.slope, line.stderr)
    assert (slope.lower, slope.upper) == pytest.approx(expected_interval)
    assert slope.interval_method == "wald"
    residuals = y - line.intercept - line.slope * X
    log_likelihood = stats.norm.logpdf(residuals, 0, residuals.std()).sum()
    assert (actual.observations, actual.parameters, actual.degrees_of_freedom) == (8, 3, 6)
    assert actual.reduced_chi_square == pytest.approx(np.sum((residuals / 0.1) ** 2) / 6)
    assert actual.aic == pytest.approx(6 - 2 * log_likelihood)
    assert actual.aicc == pytest.approx(actual.aic + 6)
    assert actual.bic == pytest.approx(3 * np.log(8) - 2 * log_likelihood)
    assert actual.correlations["a"]["b"] == pytest.approx(-X.mean() / np.sqrt(np.mean(X**2)))


def test_profile_interval_matches_f_test():
    y = make_saturation(0.03)
    k = fit_ordinary(X, y, SATURATION).formula.constants["k"]

    def compute_cost(value):
        return np.linalg.lstsq((X / (value + X))[:, None], y)[1][0]

    limit = compute_cost(k.value) * (1 + stats.f.ppf(0.95, 1, 6) / 6)
    expected = [
        optimize.brentq(lambda value: compute_cost(value) - limit, k.value, end)
        for end in (0.1, 100)
    ]
    assert k.interval_method == "profile"
    assert [k.lower, k.upper] == pytest.approx(expected, rel=0.01)


def test_unbounded_side_is_null_unless_bounded():
    y = 2 * X / (15 + X) + np.random.default_rng(1).normal(0, 0.012, len(X))
    k = fit_ordinary(X, y, SATURATION).formula.constants["k"]
    assert 0 < k.lower < k.value
    assert (k.upper, k.interval_method) == (None, "profile")
    card = fit_ordinary(X, y, SATURATION, formula={"bounds": {"k": [0, 200]}})
    assert card.formula.constants["k"].upper == 200


def test_prefactor_interval_spans_decades_and_stays_positive():
    x = np.linspace(300, 320, 8)
    y = 1e11 * np.exp(-9000 / x) * np.random.default_rng(0).normal(1, 0.2, 8)
    a = fit_ordinary(x, y, "a*exp(-e/x)", task={"noise": "relative"}).formula.constants["a"]
    assert 0 < a.lower < a.value / 30
    assert a.upper > 30 * a.value


def test_fixed_and_confounded_constants_have_no_interval():
    bounds = {"bounds": {"k": [3, 3]}}
    card = fit_ordinary(X, make_saturation(0.01), "a*b*x/(k + x) + c", formula=bounds)
    constants = card.formula.constants
    assert [name for name in constants if constants[name].interval_method] == ["c"]
    assert card.fit_statistics.correlations == {"c": {"c": 1}}
    assert card.fit_statistics.degrees_of_freedom == 6


def test_few_rows_allow_for_relative_noise():
    x, rng = np.geomspace(0.1, 10, 10), np.random.default_rng(0)
    spec, scores = {"task": TASK, "formula": {"expressions": {"y": "a*x"}}}, []
    for _ in range(40):
        frame = pd.DataFrame({"x": x, "y": x * rng.normal(1, 0.05, 10)})
        a = kan_engine.fit(frame, spec).model.card.formula.constants["a"]
        scores.append(a.lower <= 1 <= a.upper)
    assert np.mean(scores) >= 0.85


@pytest.mark.parametrize("loss", LOSSES)
def test_log_likelihood_is_comparable_between_losses(loss):
    observed = np.random.default_rng(0).normal(0, 3, 2000)
    likelihood = select_likelihood(Measurements(observed, "constant", loss), np.zeros(2000))
    expected = stats.norm.logpdf(observed, 0, np.sqrt(np.mean(observed**2))).sum()
    assert expected - 80 < compute_log_likelihood(likelihood) <= expected + 1e-6


def test_wrong_guesses_still_reach_global_optimum():
    x = np.linspace(0, 10, 60)
    y = np.sin(3 * x) + np.random.default_rng(0).normal(0, 0.05, 60)
    card = fit_ordinary(x, y, "a*sin(w*x)", formula={"guesses": {"w": 1}})
    assert card.formula.constants["w"].value == pytest.approx(3, abs=0.01)


def test_equations_are_ranked_with_a_penalty_for_constants():
    x = np.geomspace(0.1, 10, 30)
    y = 7.4 * x / (1.3 + x) + np.random.default_rng(0).normal(0, 0.1, 30)
    forms = {
        "line": "a*x",
        "hill": "a*x**n/(k + x**n)",
        "saturation": SATURATION,
        "nan": "log(-x)*a",
    }
    equations = {label: {"expressions": {"y": text}} for label, text in forms.items()}
    frame = pd.DataFrame({"x": x, "y": y})
    ranking, models = kan_engine.compare_equations(frame, {"task": TASK, "equations": equations})
    assert [each.label for each in ranking.equations] == ["saturation", "hill", "line"]
    assert sum(each.weight for each in ranking.equations) == pytest.approx(1)
    assert ranking.equations[2].delta > 50
    assert "nan" not in models
    assert ranking.warnings


def test_rate_equations_are_ranked():
    t = np.linspace(0, 5, 20)
    frame = pd.DataFrame({"t": t, "u": 1 / (1 + t) + np.random.default_rng(0).normal(0, 0.01, 20)})
    equations = {f"order {n}": {"expressions": {"u": f"-k*u**{n}"}} for n in (1, 2)}
    spec = {"task": {"kind": "ode", "time": "t", "states": ["u"]}, "equations": equations}
    best, _ = kan_engine.compare_equations(frame, spec).ranking.equations
    assert (best.label, best.weight) == ("order 2", pytest.approx(1))


def test_searched_formula_has_report():
    x = np.linspace(1, 5, 60)
    frame = pd.DataFrame(
        {"x": x, "y": 2.7183 * x + np.random.default_rng(0).normal(0, 0.05, 60) + 0.837}
    )
    spec = {
        "task": TASK,
        "formula": {"functions": [], "max_size": 5},
        "training": {"max_steps": 20},
    }
    card = kan_engine.fit(frame, spec).formula_model.card
    assert card.formula.constants
    assert all(each.lower < each.value < each.upper for each in card.formula.constants.values())
    assert card.fit_statistics.observations == card.metrics.train.rows
