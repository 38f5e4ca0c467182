"""What a PDE task accepts and refuses before it runs."""

import pandas as pd
import pytest
import torch

from kan_engine import InputError, RunSpec
from kan_engine.data.profile import profile_frame
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.spec.columns import EMPTY_PROFILE
from kan_engine.spec.differentiation import compute_partial_derivative
from kan_engine.spec.expression import PRIMITIVES, Variable
from kan_engine.spec.parsing import parse_expression
from kan_engine.spec.pde_conditions import find_time_axis
from kan_engine.spec.pde_equations import collect_derivatives, parse_equation
from tests.support.pdes import HEAT, make_task

SQUARE = {"x": [0, 1], "y": [0, 1]}
FACES = [{name: limit} for name in SQUARE for limit in (0, 1)]
STOKES = [
    "diff(p, x) = diff(u, x, 2) + diff(u, y, 2)",
    "diff(p, y) = diff(v, x, 2) + diff(v, y, 2)",
    "diff(u, x) + diff(v, y) = 0",
]
WALLS = [(face, f"{field} = y") for face in FACES for field in "uv"]


def resolve_run(task, profile=EMPTY_PROFILE, **spec):
    return RunSpec(task=task, **spec).resolve_columns(profile)


def with_equation(text):
    return HEAT | {"equations": [text]}


@pytest.mark.parametrize("function", PRIMITIVES)
def test_symbolic_derivative_matches_autograd(function):
    expression = parse_expression(f"-{function}(x)*x**x/(2 - x)**3", ["x"])
    x = torch.tensor(1.3 if function == "acosh" else 0.3, dtype=torch.float64, requires_grad=True)
    [expected] = torch.autograd.grad(evaluate_expression(expression, {"x": x}), x)
    derivative = compute_partial_derivative(expression, Variable("x"))
    torch.testing.assert_close(evaluate_expression(derivative, {"x": x}), expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("diff(u, x, 2, y, 2) = 0", {(2, 2)}),
        ("diff(u, y, x) = diff(diff(u, x), x)", {(1, 1), (2, 0)}),
        ("diff((1 + u**2)*diff(u, x), x) = diff(sin(x*y), y)", {(0, 0), (1, 0), (2, 0)}),
    ],
)
def test_diff_expands_to_field_derivatives(text, expected):
    residual = parse_equation(text, ["x", "y"], ["u"], {})
    assert {each.orders for each in collect_derivatives([residual])} == expected


@pytest.mark.parametrize(
    ("task", "code"),
    [
        (with_equation("diff(u, t) = k*diff(u, x, 2)"), "unknown_name"),
        (HEAT | {"periodic": ["y"]}, "unknown_name"),
        (with_equation("diff(u, t) - diff(u, x, 2)"), "invalid_expression"),
        (with_equation("diff(u, t) = diff(u, y, 2)"), "invalid_expression"),
        (with_equation("diff(u, t) = diff(u, x, 1.5)"), "invalid_expression"),
        (with_equation("diff(u, t) = diff(diff(u, x, 3), x, 2)"), "invalid_expression"),
        (with_equation("diff(u, t) = u.__class__"), "invalid_expression"),
        (with_equation("u = " + "diff(" * 9 + "tan(x)**x" + ", x, 4)" * 9), "invalid_expression"),
        (HEAT | {"fields": ["u", "v"]}, "unused_field"),
        (HEAT | {"conditions": HEAT["conditions"][1:]}, "missing_condition"),
        (HEAT | {"conditions": HEAT["conditions"][:2]}, "missing_condition"),
        (with_equation("diff(u, t, 2) = diff(u, x, 2)"), "missing_condition"),
        (make_task(SQUARE, STOKES, WALLS, ["u", "v", "p"]), "missing_condition"),
        (with_equation("diff(u, t) = diff(v, x, 2)") | {"fields": ["u", "v"]}, "invalid_pde"),
        (HEAT | {"domain": {"t": [0, 1], "x": [0, 0.5]}}, "invalid_pde"),
        (HEAT | {"domain": {"t": [1, 0], "x": [0, 1]}}, "invalid_pde"),
        (HEAT | {"guesses": {"k": 1}}, "invalid_pde"),
    ],
)
def test_invalid_task_is_refused(task, code):
    with pytest.raises(InputError) as error:
        resolve_run(task)
    assert error.value.code == code


@pytest.mark.parametrize(
    ("task", "time_axis"),
    [
        (HEAT, 0),
        (HEAT | {"conditions": HEAT["conditions"][:1], "periodic": ["x"]}, 0),
        (with_equation("diff(u, t) = k*diff(u, x, 2)") | {"bounds": {"k": [2, 2]}}, 0),
        (make_task(SQUARE, STOKES, [*WALLS, ({"x": 0, "y": 0}, "p = 0")], ["u", "v", "p"]), None),
        # The axis of a cylinder and an outflow need no condition.
        (make_task({"r": [0, 1]}, ["diff(r*diff(u, r), r)/r = 1"], [({"r": 1}, "u = 0")]), None),
        (make_task({"r": [0, 1]}, ["diff(r*diff(u, r), r) = r"], [({"r": 1}, "u = 0")]), None),
        (make_task(SQUARE, ["diff(u, y) + x*diff(u, x) = 0"], [({"y": 0}, "u = x")]), 1),
    ],
)
def test_well_posed_task_is_accepted(task, time_axis):
    assert find_time_axis(resolve_run(task).task.system) == time_axis


@pytest.mark.parametrize(
    ("spec", "code"),
    [
        ({"split": {"test": 0.2}}, "invalid_pde"),
        ({"training": {"dtype": "float32"}}, "invalid_pde"),
        ({"formula": True}, "invalid_formula"),
        ({"network": {"basis": "bspline", "degree": 1}}, "invalid_network"),
        ({"network": {"layers": [{"kind": "dense", "activation": "relu"}]}}, "invalid_network"),
        (
            {"network": {"layers": [{"kind": "add", "width": 900}, {"kind": "add"}]}},
            "network_too_large",
        ),
    ],
)
def test_inapplicable_setting_is_refused(spec, code):
    with pytest.raises(InputError) as error:
        resolve_run(HEAT, **spec)
    assert error.value.code == code


@pytest.mark.parametrize(
    ("equation", "columns", "code"),
    [
        ("diff(u, t) = k*diff(u, x, 2)", {"t": 1.0, "x": 1.0, "U": 0.0}, "unknown_column"),
        ("diff(u, t) = k*diff(u, x, 2)", {"t": 60.0, "x": 1.0, "u": 0.0}, "invalid_pde"),
        ("c*diff(u, t) = k*diff(u, x, 2)", {"t": 1.0, "x": 1.0, "u": 0.0}, "invalid_pde"),
    ],
)
def test_invalid_inverse_problem_is_refused(equation, columns, code):
    with pytest.raises(InputError) as error:
        resolve_run(with_equation(equation), profile_frame(pd.DataFrame([columns])))
    assert error.value.code == code
