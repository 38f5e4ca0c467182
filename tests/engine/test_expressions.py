"""Expressions: what may be typed, how they print, and the compiled tape against PyTorch."""

import keyword

import numpy as np
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.mathtext import MathTextParser

from kan_engine import InputError
from kan_engine.expressions.printing import to_latex, to_text
from kan_engine.networks.formula import Formula
from kan_engine.networks.function import Function
from kan_engine.spec.expression import (
    LIBRARY,
    Call,
    Constant,
    Negation,
    Number,
    Operation,
    Variable,
    collect_constants,
    collect_variables,
)
from kan_engine.spec.parsing import assign_symbols, parse_expression

AWKWARD = ["N", "E", "I", "lambda", "gamma", "temp %", "flow rate", "Δp", "µ", "sin", "pi", "2nd"]
SYMBOLS = {"x": "x", "y": "y"}
ROWS = torch.tensor([[0.3, 1.7], [1.2, 0.4], [0.8, 0.9]], dtype=torch.float64)

leaves = st.one_of(
    st.sampled_from([Variable("x"), Variable("y"), Constant("a", -0.75), Constant("b", 1.5)]),
    st.sampled_from([-2.0, -1.0, 0.5, 3.0, 1e-7]).map(Number),
)
trees = st.recursive(
    leaves,
    lambda tree: st.one_of(
        st.builds(Operation, st.sampled_from("+-*/"), tree, tree),
        st.builds(Operation, st.just("**"), tree, leaves),
        st.builds(Negation, tree),
        st.builds(Call, st.sampled_from(["sin", "exp", "tanh"]), tree),
    ),
    max_leaves=8,
)


def evaluate_tree(tree):
    return Formula([tree], ["x", "y"]).evaluate(ROWS).numpy()


@pytest.mark.parametrize("name", LIBRARY)
def test_functions_match_torch_and_sympy(name):
    inner = Constant("a", 0.25) * Variable("x") * Variable("y") + (1.1 if name == "acosh" else 0.2)
    formula = Formula([LIBRARY[name](inner), Variable("x") ** Constant("b", 1.3)], ["x", "y"])
    fast = formula.linearize(ROWS, formula.weights)
    for ours, autograd in zip(
        fast, Function.linearize(formula, ROWS, formula.weights), strict=True
    ):
        torch.testing.assert_close(ours, autograd)
    torch.testing.assert_close(fast.values, formula(ROWS))
    read = sympy.sympify(to_text(formula.expressions[0], SYMBOLS))
    assert float(read.subs({"x": 0.3, "y": 1.7})) == pytest.approx(fast.values[0, 0].item())


def test_undefined_expression_keeps_other_derivatives_finite():
    formula = Formula([parse_expression(text, "xy") for text in ("a*x", "sqrt(-a*x)")], ["x", "y"])
    by_weights = formula.linearize(ROWS, formula.weights).weight_jacobian
    torch.testing.assert_close(by_weights[0, 0], ROWS[:, 0])


@given(trees)
def test_printed_text_round_trips(tree):
    for named in (False, True):
        again = parse_expression(
            to_text(tree, SYMBOLS, use_constant_names=named), "xy", collect_constants([tree])
        )
        np.testing.assert_array_equal(evaluate_tree(again), evaluate_tree(tree))


@given(st.lists(st.text(max_size=6) | st.sampled_from(AWKWARD), unique=True, max_size=8))
def test_column_names_get_distinct_symbols(columns):
    symbols = assign_symbols(columns)
    assert len(set(symbols.values())) == len(columns)
    for name, symbol in symbols.items():
        assert symbol.isidentifier()
        assert not keyword.iskeyword(symbol)
        assert parse_expression(symbol, columns) == Variable(name)


def test_special_column_names_parse_and_typeset():
    tree = parse_expression(
        "N*E - I^2 + lambda/gamma + `temp %`*`flow rate` + sin(Δp*µ) + k", AWKWARD
    )
    assert collect_variables([tree]) == tuple(AWKWARD[:9])
    assert collect_constants([tree]) == {"k": 1.0}
    assert r"\frac{\lambda}{\gamma}" in to_latex(tree)
    MathTextParser("path").parse(f"${to_latex(tree)}$")


@pytest.mark.parametrize("operators", ["+-", "*/"])
@pytest.mark.parametrize("count", [150, 1000])
def test_long_flat_chain_is_within_depth_limit(operators, count):
    signs = np.random.default_rng(0).choice(list(operators), count - 1)
    text = "x" + "".join(f" {sign} (1 + y/{k + 2})" for k, sign in enumerate(signs))
    tree = parse_expression(text, "xy")
    expected = [eval(text, {"x": x, "y": y}) for x, y in ROWS.tolist()]
    np.testing.assert_allclose(evaluate_tree(tree)[:, 0], expected, rtol=1e-11)
    np.testing.assert_allclose(
        evaluate_tree(parse_expression(to_text(tree, SYMBOLS), "xy")), evaluate_tree(tree), 1e-11
    )


def test_caret_has_power_precedence():
    assert parse_expression("-2*x^2 + 1", "x") == parse_expression("-2*x**2 + 1", "x")


def test_display_rounds_to_significant_digits():
    tree = Constant("a", 3.000004e-7) * Variable("x") + Constant("b", -12.34567)
    assert to_text(tree, SYMBOLS, digits=4) == "3e-07*x - 12.35"
    assert to_latex(tree) == r"3 \cdot 10^{-7} \, x - 12.35"


def test_display_omits_unit_factor():
    tree = Constant("a", 2.0) + Constant("b", -0.9999999) * Variable("x")
    assert to_text(tree, SYMBOLS, digits=4) == "2 - x"
    assert to_text(tree, SYMBOLS) == "2 - 0.9999999*x"


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "x.real",
        "x[0]",
        "open(x)",
        "sin(x, y)",
        "sin",
        "lambda: 1",
        "x if y else 1",
        "x # and more",
        "2 x",
        "1j",
        "True",
        "1e999",
        "9" * 400,
        "`z`",
        "",
        "-" * 5000 + "x",
        "(" * 300 + "x" + ")" * 300,
        "x" + "+x" * 30_000,
        "sinc(" * 60 + "x" + ")" * 60,
    ],
    ids=lambda text: text[:20],
)
def test_invalid_expression_is_rejected(text):
    with pytest.raises(InputError) as refusal:
        parse_expression(text, "xy")
    assert refusal.value.code == "invalid_expression"
    assert len(refusal.value.detail) < 600
