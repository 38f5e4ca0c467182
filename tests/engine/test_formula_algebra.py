"""The search's normal form and rewrites never change the function."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from kan_engine.expressions.printing import to_text
from kan_engine.kernels.tape import run_tape
from kan_engine.networks.formula import Formula
from kan_engine.spec.expression import (
    Call,
    Constant,
    Number,
    Operation,
    Variable,
    collect_constants,
    map_leaves,
)
from kan_engine.spec.parsing import parse_expression
from kan_engine.symbolic.conversion import to_expression, to_form
from kan_engine.symbolic.degeneracy import has_partial_cycle
from kan_engine.symbolic.description_length import DescriptionLength
from kan_engine.symbolic.forms import normalize_form
from kan_engine.symbolic.problem import UNDEFINED_ERRORS, RegressionProblem, describe_inputs
from kan_engine.symbolic.rewrites import iter_expansions, shorten_form
from kan_engine.symbolic.rounding import compute_snap_odds
from kan_engine.symbolic.simplification import simplify_expression
from kan_engine.symbolic.tidy import tidy_form

NAMES = ("x", "y", "s")
COLUMNS = np.random.default_rng(0).uniform([[1], [0.2], [-2]], [[3], [0.9], [2]], (3, 60))
INPUTS = describe_inputs(COLUMNS)
DESCRIPTION_LENGTH = DescriptionLength.for_inputs(3)

leaves = st.one_of(
    st.sampled_from(NAMES).map(Variable),
    st.sampled_from([-2.0, 0.5, 1.0, np.pi]).map(Number),
    st.sampled_from([-0.7, 1.3, 2.9]).map(lambda value: Constant(f"k{value}", value)),
)
trees = st.recursive(
    leaves,
    lambda tree: st.one_of(
        st.builds(Operation, st.sampled_from("+-**/"), tree, tree),
        st.builds(Operation, st.just("**"), tree, st.sampled_from([2, -1, 0.5, -1.5]).map(Number)),
        st.builds(Call, st.sampled_from(["sin", "cos", "exp", "log", "tanh", "abs"]), tree),
    ),
    max_leaves=9,
)


def evaluate_tree(tree):
    formula = Formula([tree], NAMES)
    return run_tape(formula.tape, formula.weights.detach().numpy(), COLUMNS)[0]


@given(trees)
def test_normalization_and_rewrites_preserve_values(tree):
    expected = evaluate_tree(tree)
    assume(np.abs(expected).max() < 1e4 and np.ptp(expected) > 1e-6)
    try:
        form = to_form(tree, dict(zip(NAMES, INPUTS, strict=True)))
    except UNDEFINED_ERRORS:
        assume(False)
    problem = RegressionProblem(INPUTS, COLUMNS, expected, DESCRIPTION_LENGTH)
    for other in (
        form,
        shorten_form(form, DESCRIPTION_LENGTH),
        tidy_form(form, COLUMNS),
        *map(normalize_form, iter_expansions(form)),
    ):
        np.testing.assert_allclose(problem.evaluate_form(other), expected, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(evaluate_tree(to_expression(other, NAMES)), expected, 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("2*x*(0.5*(y - 3) + 1.5)^2", "0.5*x*y**2"),
        ("0.2*(5*(x - 1) + 5)*sin(3.141592653589793*s + 1.5707963267948966)", "x*cos(pi*s)"),
        ("exp(2*log(x) - 1.0986122886681098)", "x**2/3"),
        ("3*log((x + y)^0.3333333333333333*exp(s))", "3*s + log(x + y)"),
        ("0.0795774715459477*x/y + 1e-19*s", "x/(4*pi*y)"),
    ],
)
def test_simplification_merges_shifts_and_scales(original, expected):
    def unfreeze_number(leaf):
        is_fitted = isinstance(leaf, Number) and leaf.value != 2
        return Constant(f"k{leaf.value}", leaf.value) if is_fitted else leaf

    tree = map_leaves(parse_expression(original, NAMES), unfreeze_number)
    result = simplify_expression(
        tree, NAMES, RegressionProblem(INPUTS, COLUMNS, evaluate_tree(tree), DESCRIPTION_LENGTH)
    )
    assert to_text(result, {name: name for name in NAMES}) == expected


@given(st.floats(0.01, 100), st.floats(1e-9, 0.1))
def test_snap_stays_within_three_standard_errors(value, relative_error):
    odds, simple = compute_snap_odds(-value, relative_error * value)
    assert odds <= 0 or abs(simple + value) <= 3 * relative_error * value * (1 + 1e-9)


@pytest.mark.parametrize(
    "template",
    [
        "k/(1 + (a*x + b)**2)",
        "k/(1 + a*x + b*x**2)",
        "k*exp(-(4*x + b)**2)",
        "k*sqrt(a*x + b)",
        "tanh(k + a*x + b*x**2)",
    ],
)
def test_centering_a_shifted_input_preserves_values_and_constant_count(template):
    tree = parse_expression(template, NAMES, {"k": 0.7, "a": 0.3, "b": 0.4})
    inputs = describe_inputs(COLUMNS, [0.5, 0.0, 0.0])
    form = to_form(tree, dict(zip(NAMES, inputs, strict=True)))
    shifted, centered = (
        to_expression(each, NAMES) for each in (form, tidy_form(form, COLUMNS - [[0.5], [0], [0]]))
    )
    np.testing.assert_allclose(evaluate_tree(centered), evaluate_tree(tree), rtol=1e-10)
    assert len(collect_constants([centered])) == len(collect_constants([shifted]))
    assert "x - 0.5)" not in to_text(centered, {name: name for name in NAMES})


@pytest.mark.parametrize(
    ("template", "frequency", "expected"),
    [("sin(k*x)", 1.0, True), ("sin(k*x)", 4.0, False), ("k*sin(x)", 1.0, False)],
)
def test_partial_cycle_needs_fitted_frequency(template, frequency, expected):
    tree = parse_expression(template, NAMES, {"k": frequency})
    problem = RegressionProblem(INPUTS, COLUMNS, evaluate_tree(tree), DESCRIPTION_LENGTH)
    form = to_form(tree, dict(zip(NAMES, INPUTS, strict=True)))
    assert has_partial_cycle(problem, form) == expected
