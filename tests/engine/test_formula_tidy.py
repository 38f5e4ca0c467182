"""Formulas are written so that their constants are positions and scales."""

import numpy as np
import pandas as pd
import pytest

from kan_engine.expressions.printing import to_text
from kan_engine.spec.expression import Constant, Number, map_leaves
from kan_engine.spec.parsing import parse_expression
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.display import evaluate_on_columns
from kan_engine.symbolic.problem import RegressionProblem, describe_inputs
from kan_engine.symbolic.simplification import simplify_expression
from tests.support.formulas import find_model, sample_noise

RANGES = {"x": (640, 680), "y": (-1, 1), "S": (0.1, 9), "t": (0, 900)}


def simplify_text(text, law, noise_std):
    """Simplify `text`, whose decimals are fitted constants, against samples of `law`."""

    def unfreeze_decimal(leaf):
        is_fitted = isinstance(leaf, Number) and leaf.value not in (1, 2)
        return Constant(f"k{leaf.value}", leaf.value) if is_fitted else leaf

    names = list(RANGES)
    columns = np.array([np.linspace(*bounds, 120) for bounds in RANGES.values()])
    target = evaluate_on_columns(parse_expression(law, names), names, columns)
    target += sample_noise(120, noise_std)
    prior = DescriptionLength.for_table(len(names))
    problem = RegressionProblem(describe_inputs(columns), columns, target, prior)
    expression = map_leaves(parse_expression(text, names), unfreeze_decimal)
    symbols = dict(zip(names, names, strict=True))
    return to_text(simplify_expression(expression, names, problem), symbols, digits=4)


@pytest.mark.parametrize("noise_std", [0.0, 1e-6])
@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("3.412e-08*(1 - 5416*y)**2", "y**2"),
        ("exp(-8757*(1 - 0.001511*x)**2)", "exp(-(x - 661.7)**2/50)"),
        ("7.4/(1 + 1.3/S)", "7.4*S/(1.3 + S)"),
        ("5.692*S/(1 + 0.7692*S)", "7.4*S/(1.3 + S)"),
        ("0.9/(1 + 2.2/S + 0.0699*S)", "0.9*S/(2.2 + S + S**2/14.3)"),
        ("12.5/(1 + 0.547*S**(-2.7))", "12.5/(1 + (0.81/S)**2.7)"),
        ("1.7*sqrt(S)/sqrt(x)", "1.7*sqrt(S/x)"),
        ("45.1*exp(-0.001428*t)", "45.1*exp(-t/700)"),
        ("0.0344*exp(2.13*S - 0.2537*S**2)", "3.1*exp(-0.26*(S - 4.2)**2)"),
    ],
)
def test_simplified_formula_is_tidy(original, expected, noise_std):
    assert simplify_text(original, expected, noise_std) == expected


@pytest.mark.parametrize("noise_std", [0.0, 1e-6])
def test_searched_peak_has_position_and_width(noise_std):
    frame, law = pd.DataFrame({"x": np.linspace(630, 690, 200)}), "exp(-(x - 661.7)**2/50)"
    model = find_model(frame.assign(y=frame.eval(law) * (1 + sample_noise(200, noise_std))))
    assert model.card.formula.display["y"] == law
