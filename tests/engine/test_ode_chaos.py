"""Chaotic systems, whose free simulations say nothing of a model."""

import numpy as np
import pytest
import sympy

import kan_engine
from kan_engine.spec.simulation import RatesSpec
from tests.support.dynamics import fit, integrate, make_trajectory_table

NAMES = ["x", "y", "z"]


def lorenz(_, u):
    return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 * u[2] / 3]


def roessler(_, u):
    return [-u[1] - u[2], u[0] + 0.2 * u[1], 0.2 + u[2] * (u[0] - 5.7)]


@pytest.mark.slow
def test_noisy_lorenz_rates_are_recovered():
    times = np.linspace(0, 30, 900)
    path = integrate(lorenz, [-8, 8, 27], times)
    model = fit(make_trajectory_table(times, path, NAMES, noise=0.25), NAMES)
    rows = [dict(zip(NAMES, point, strict=True)) for point in path.tolist()]
    actual = np.array([list(row.values()) for row in model.rates(RatesSpec(rows=rows)).rates])
    true = np.array(lorenz(0, path.T)).T
    assert np.sqrt(np.mean((actual - true) ** 2)) < 0.05 * true.std()


@pytest.mark.slow
def test_search_keeps_small_stabilizing_term():
    times = np.linspace(0, 40, 600)
    path = integrate(roessler, [1, -6, 0.1], times)
    frame = make_trajectory_table(times, path, NAMES, noise=0.03 * path.std(axis=0))
    spec = {"task": {"kind": "ode", "time": "t", "states": NAMES}, "formula": True}
    texts = kan_engine.fit(frame, spec).model.card.formula.expressions
    terms = [set(map(str, sympy.expand(texts[name]).as_coefficients_dict())) for name in NAMES]
    assert terms == [{"y", "z"}, {"x", "y"}, {"1", "z", "x*z"}]
