"""The Radau solver and its sensitivities, against SciPy and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.dynamics.equations.radau import COMPLETED, DIVERGED, STEP_LIMIT, ErrorControl
from kan_engine.dynamics.equations.system import EquationSystem, SampleMesh
from kan_engine.spec.parsing import parse_expression
from tests.support.dynamics import integrate


def solve(rates, constants, state, times, inputs=None, tolerance=1e-9, max_steps=100_000):
    variables = [*rates, *(["drive"] if inputs is not None else [])]
    system = EquationSystem([parse_expression(r, variables) for r in rates.values()], variables)
    inputs = np.zeros((len(times), 0)) if inputs is None else inputs[:, None]
    ends = np.stack([inputs[:-1], inputs[1:]], axis=1)
    mesh = SampleMesh(np.array([0, len(times)]), np.diff(times), ends)
    control = ErrorControl(tolerance, np.zeros(len(state)), np.full(len(state), np.inf), max_steps)
    return system.integrate(
        np.array(constants, float), np.array([state], float), mesh, control, with_sensitivities=True
    )


@given(st.floats(0, 8), st.floats(-9, 9))
def test_stiff_linear_chain_matches_closed_form(log_stiffness, log_unit):
    rate, unit, times = 2 * 10**log_stiffness, 10**log_unit, np.append(0, np.geomspace(1e-9, 5, 12))
    result = solve({"a": "-k*a", "b": "k*a - b"}, [rate], [unit, 0], times)
    expected = -unit * rate / (rate - 1) * np.exp(-times) * np.expm1((1 - rate) * times)
    np.testing.assert_allclose(result.path[:, 1], expected, rtol=1e-6)
    assert result.status == COMPLETED
    assert result.step_count < 2000


def test_driven_path_and_sensitivities_match_references():
    rates = {"x": "y + drive", "y": "m*(1 - x**2)*y - k*x"}
    times, point = np.linspace(0, 6, 7), np.array([3.0, 2.0, 1.0, 0.5])

    def solve_at(values):
        return solve(rates, values[:2], values[2:], times, np.cos(times), 1e-11)

    def compute_rates(t, u):
        return [u[1] + np.interp(t, times, np.cos(times)), 3 * (1 - u[0] ** 2) * u[1] - 2 * u[0]]

    actual = solve_at(point)
    np.testing.assert_allclose(actual.path, integrate(compute_rates, point[2:], times), atol=1e-7)
    differences = [solve_at(point + h).path - solve_at(point - h).path for h in 1e-4 * np.eye(4)]
    expected = np.stack(differences, axis=2) / 2e-4
    np.testing.assert_allclose(actual.sensitivities, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("rate", "max_steps", "status", "reached"),
    [("u**2", 10**5, DIVERGED, 4), ("-sqrt(u) - 1", 10**5, DIVERGED, 3), ("-u", 1, STEP_LIMIT, 1)],
)
def test_failure_keeps_the_path_before_it(rate, max_steps, status, reached):
    result = solve({"u": rate}, [], [1.0], 0.3 * np.arange(8), max_steps=max_steps)
    assert (result.status, np.isfinite(result.path).sum()) == (status, reached)
