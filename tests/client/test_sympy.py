"""Formulas as SymPy."""

import numpy as np
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.spec.expression import PRIMITIVES
from kansmith import Formula
from tests.support.client_data import raises_code


def make_formula(text, **symbols):
    return Formula(expressions={"y": text}, symbols=symbols)


def test_reserved_sympy_names_stay_symbols():
    formula = make_formula(
        "E*I + N/gamma - lambda_*flow_rate", lambda_="lambda", flow_rate="flow rate"
    )
    names = {symbol.name for symbol in formula.sympy()["y"].free_symbols}
    assert names == {"E", "I", "N", "gamma", "lambda", "flow rate"}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitive_matches_numpy(name):
    x = 1.5 if name == "acosh" else 0.5
    value = make_formula(f"-2*{name}(x)**2 + pi/3").sympy()["y"].subs("x", x)
    assert float(value) == pytest.approx(
        -2 * getattr(np, PRIMITIVES[name].numpy)(x) ** 2 + np.pi / 3
    )


@pytest.mark.parametrize("text", ["sympify(x)", "x.real", "'x'", "[x][0]", "(lambda: 1)()"])
def test_non_arithmetic_text_is_rejected(text):
    with raises_code("invalid_formula"):
        make_formula(text).sympy()


@given(st.floats(1e-300, 1e300), st.floats(1e-300, 1e300))
def test_constants_keep_full_precision(a, b):
    formula = make_formula(f"{a!r}*Δp + {b!r}*x**2").sympy()["y"]
    assert float(formula.coeff(sympy.Symbol("Δp"))) == a
    assert float(formula.coeff(sympy.Symbol("x"), 2)) == b


def test_level_selects_category_constant():
    formula = make_formula("(2*(1 - e_mutant) + 3*e_mutant)*x", e_mutant="e = mutant")
    formula["by_category"] = [{"column": "e", "constants": {"wild": "c1", "mutant": "c2"}}]
    x = sympy.Symbol("x")
    assert [formula.sympy({"e": level})["y"] for level in ("wild", "mutant")] == [2 * x, 3 * x]
    assert sympy.Symbol("e = mutant") in formula.sympy()["y"].free_symbols
    with raises_code("unknown_level"):
        formula.sympy({"e": "Wild"})
