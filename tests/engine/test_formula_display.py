"""Displayed formulas and numbers in messages keep the digits that matter."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.spec.number_text import format_distinct
from kan_engine.spec.parsing import parse_expression
from kan_engine.symbolic.display import evaluate_on_columns, make_error_function
from kan_engine.symbolic.formatting import describe_formulas


def describe_fit(template, constants, x, noise_std):
    """Return the card's text, and the RMSE of its display over that of its expression."""
    tree, columns = parse_expression(template, ["x"], constants), x[None]
    predicted = evaluate_on_columns(tree, ["x"], columns)
    y = predicted + noise_std * np.random.default_rng(0).standard_normal(len(x))
    compute_errors = make_error_function(["x"], columns, {"y": y}, {"y": np.ones(len(x))})
    text = describe_formulas({"y": tree}, ["x"], {}, {}, compute_errors)
    displayed = evaluate_on_columns(parse_expression(text.display["y"], ["x"]), ["x"], columns)
    return text, np.linalg.norm(displayed - y) / np.linalg.norm(predicted - y)


@given(st.floats(1, 1e9), st.floats(0.1, 10), st.floats(1e-4, 0.1))
def test_display_error_is_within_two_percent(offset, slope, noise_std):
    constants = {"a": slope, "b": -slope * offset}
    _, ratio = describe_fit("a*x + b", constants, offset + np.linspace(0, 1, 50), noise_std)
    assert ratio <= 1.02


def test_only_sensitive_constant_gets_more_digits():
    constants = {"a": 1400.123, "c": 852.110031, "w": 0.0400123}
    x = np.linspace(851, 853, 150)
    text, _ = describe_fit("a/(1 + ((x - c)/w)**2)", constants, x, 5.0)
    assert text.display["y"] == "1400/(1 + ((x - 852.11)/0.04001)**2)"
    assert "852.11" in text.latex["y"]


def test_display_keeps_literals_and_uses_scientific_notation():
    x = np.linspace(0, 1, 50)
    text, _ = describe_fit("a*(x + 273.15)", {"a": 3.1740001e9}, x, 1e9)
    assert text.display["y"] == "3.174e+09*(x + 273.15)"
    assert text.latex["y"].startswith(r"3.174 \cdot 10^{9}")


def test_digits_follow_standard_errors_without_data():
    tree = parse_expression("a*(x - c)", ["x"], {"a": 1.234567, "c": 852.11234})
    text = describe_formulas({"y": tree}, ["x"], {"a": 0.1, "c": 0.005}, {})
    assert text.display["y"] == "1.235*(x - 852.112)"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((1.7e9, 1.7e9 + 1200), ["1.7e+09", "1.7000012e+09"]),
        ((1 / 3, 2.0, 2.0), ["0.333333", "2", "2"]),
        ((0.0, float("inf")), ["0", "inf"]),
    ],
)
def test_close_values_get_distinct_text(values, expected):
    assert format_distinct(*values) == expected
