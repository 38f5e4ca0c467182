"""ODE formulas for stiff systems, states over decades and logarithmic sampling times."""

import numpy as np
import pandas as pd
import pytest
import sympy
from scipy.integrate import solve_ivp

import kan_engine
from kan_engine.data.trajectory_reader import read_trajectories
from kan_engine.dynamics.coordinates import (
    StateCoordinates,
    has_logarithmic_times,
    list_wide_range_states,
)
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.simulation import SimulationSpec

FAST_SETTINGS = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 2}}
LOG_TIMES = np.r_[0, np.geomspace(1e-4, 40, 44)]
BINDING = {"a": "-250*a + 80*b", "b": "250*a - 80.3*b"}
GROWTH = {"n": "0.6*n*(1 - n/5e8)"}


def integrate_rates(rates, start, times):
    function = sympy.lambdify(
        [sympy.Dummy(), sympy.symbols([*rates])], sympy.sympify([*rates.values()])
    )
    return solve_ivp(function, times[[0, -1]], start, "LSODA", times, rtol=1e-10, atol=1e-16).y.T


def generate_frame(rates, starts, times, noise):
    frames = [
        pd.DataFrame(integrate_rates(rates, start, times), columns=[*rates]).assign(
            t=times, run=run
        )
        for run, start in enumerate(starts)
    ]
    frame = pd.concat(frames, ignore_index=True)
    frame[[*rates]] *= 1 + noise * np.random.default_rng(0).normal(size=(len(frame), len(rates)))
    return frame


def fit_formula(frame, rates, formula=True):
    task = {"kind": "ode", "time": "t", "states": [*rates], "series": "run"}
    return kan_engine.fit(frame, {"task": task, "formula": formula} | FAST_SETTINGS).model


def assert_generalizes(model, rates, start, times, tolerance):
    """A reloaded model has a small relative error at every time, from an unseen start."""
    spec = SimulationSpec(initial=dict(zip(rates, start, strict=True)), times=times.tolist())
    states = kan_engine.load_model(model.to_bytes()).simulate(spec).states
    expected = integrate_rates(rates, start, times)
    actual = np.column_stack([states[name] for name in rates])
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-9 * expected.max())


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-5), (0.02, 0.05)])
@pytest.mark.slow
def test_search_recovers_fast_equilibrium_on_logarithmic_times(noise, tolerance):
    model = fit_formula(generate_frame(BINDING, [[1, 0], [0.2, 1]], LOG_TIMES, noise), BINDING)
    for text in model.card.formula.expressions.values():
        assert set(sympy.sympify(text).expand().as_coefficients_dict()) == set(sympy.symbols("a b"))
    assert_generalizes(model, BINDING, [1.5, 0.1], LOG_TIMES, tolerance)


@pytest.mark.slow
def test_search_recovers_growth_from_seed_despite_gaps_and_outlier():
    times = np.linspace(0, 36, 50)
    frame = generate_frame(GROWTH, [[200], [3e4]], times, noise=0.02)
    frame.loc[[7, 31, 62], "n"] = np.nan
    frame.loc[15, "n"] *= 10
    model = fit_formula(frame, GROWTH)
    assert [outlier.row for outlier in model.card.likelihoods["n"].outliers] == [16]
    assert_generalizes(model, GROWTH, [2500], times, 0.03)


def test_search_recovers_gompertz_growth_after_misfitted_polynomials():
    rates, times = {"n": "0.3*n*log(5e8/n)"}, np.linspace(0, 25, 60)
    model = fit_formula(generate_frame(rates, [[10], [1e3], [300]], times, noise=0.02), rates)
    assert_generalizes(model, rates, [80], times, 0.03)


def test_network_learns_growth_from_seed_on_transformed_state():
    times = np.linspace(0, 36, 50)
    frame = generate_frame(GROWTH, [[200], [3e4]], times, noise=0.02)
    task = {"kind": "ode", "time": "t", "states": ["n"], "series": "run"}
    model = kan_engine.fit(frame, {"task": task}).model
    assert model.scaling.transforms["n"].nonlinearity == "asinh"
    assert_generalizes(model, GROWTH, [2500], times, 0.1)


def test_typed_rate_keeps_its_constants_beside_a_searched_one():
    frame = generate_frame(BINDING, [[1, 0], [0.2, 1]], LOG_TIMES, noise=0)
    model = fit_formula(frame, BINDING, {"expressions": {"a": "k_off*b - k_on*a"}})
    values = [model.card.formula.constants[name].value for name in ("k_on", "k_off")]
    assert values == pytest.approx([250, 80], rel=1e-5)


@pytest.mark.parametrize(
    ("function", "floor", "expected"),
    [
        (np.exp, 0, True),
        (lambda t: np.exp(-t), 0.01, False),
        (lambda t: np.sin(3 * t), 0, False),
        (lambda t: np.exp(5 * np.sin(3 * t)), 0, False),
    ],
    ids=["growth", "decay_into_noise", "zero_crossings", "spikes"],
)
def test_wide_range_needs_resolved_decades_without_oscillation(function, floor, expected):
    times, noise = np.linspace(0, 12, 120), np.random.default_rng(0).normal(size=(2, 120))
    frame = pd.DataFrame(
        {"t": times, "u": function(times) * (1 + 0.02 * noise[0]) + floor * noise[1]}
    )
    data = read_trajectories(frame, OdeTask(kind="ode", time="t", states=["u"]), None).data
    assert not has_logarithmic_times(data)
    assert bool(list_wide_range_states(data, StateCoordinates.from_trajectories(data))) == expected
