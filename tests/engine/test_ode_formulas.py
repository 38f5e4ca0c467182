"""Formulas for ODEs: found from one trajectory, and selected by simulation."""

import numpy as np
import pandas as pd
import pytest
import sympy
from scipy.integrate import solve_ivp

import kan_engine
from kan_engine.data.profile import profile_frame
from kan_engine.optim.progress import Progress
from kan_engine.spec.formula import FormulaSpec
from kan_engine.spec.parsing import parse_expression
from kan_engine.spec.run import RunSpec
from kan_engine.spec.simulation import SimulationSpec
from kan_engine.symbolic.display import evaluate_on_columns
from kan_engine.symbolic.problem import RegressionProblem, describe_inputs
from kan_engine.symbolic.search_space import SearchSpace
from kan_engine.tasks.base import Job
from kan_engine.tasks.ode.formulas.rate_forms import make_rate_description_length
from kan_engine.tasks.ode.formulas.rate_regression import search_rate
from kan_engine.tasks.ode.formulas.run import FormulaRun
from kan_engine.tasks.ode.formulas.systems import is_stable_fit
from tests.support.dynamics import LINEAR, make_spring_table

FAST_SETTINGS = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 40}}


def integrate_rates(rates, start, times):
    return solve_ivp(rates, times[[0, -1]], start, t_eval=times, rtol=1e-11, atol=1e-12).y


def generate_frame(rates, start, times, noise=0.0):
    states = integrate_rates(rates, list(start.values()), times)
    states = states * (1 + noise * np.random.default_rng(0).standard_normal(states.shape))
    return pd.DataFrame({"t": times, **dict(zip(start, states, strict=True))})


def build_request(states, formula=True, **task):
    return {
        "task": {"kind": "ode", "time": "t", "states": states} | task,
        "formula": formula,
    } | FAST_SETTINGS


def compute_lotka_volterra_rates(_, u):
    return [1.5 * u[0] - u[0] * u[1], u[0] * u[1] - 3 * u[1]]


def compute_pendulum_rates(_, u):
    return [u[1], -2.3 * np.sin(u[0]) - 0.2 * u[1]]


def parse_terms(text):
    return {str(k): float(v) for k, v in sympy.sympify(text).as_coefficients_dict().items()}


@pytest.mark.parametrize(("state_unit", "time_unit"), [(1, 1), (1000, 3600)])
def test_search_recovers_lotka_volterra_in_any_units(state_unit, time_unit):
    frame = generate_frame(compute_lotka_volterra_rates, {"x": 1, "y": 1}, np.arange(36) / 10) * [
        time_unit,
        state_unit,
        state_unit,
    ]
    fitted = kan_engine.fit(frame, build_request(["x", "y"]))
    rates, product = fitted.model.card.formula.expressions, 1 / (state_unit * time_unit)
    assert parse_terms(rates["x"]) == pytest.approx(
        {"x": 1.5 / time_unit, "x*y": -product}, rel=1e-4
    )
    assert parse_terms(rates["y"]) == pytest.approx({"y": -3 / time_unit, "x*y": product}, rel=1e-4)


@pytest.fixture(scope="module")
def pendulum_run():
    frame = generate_frame(
        compute_pendulum_rates, {"a": 2.5, "w": 0}, np.linspace(0, 10, 100), noise=0.03
    )
    return frame, kan_engine.fit(frame, build_request(["a", "w"])).model


def test_noisy_pendulum_constants_are_within_standard_errors(pendulum_run):
    formula = pendulum_run[1].card.formula
    assert formula.expressions["a"] == "w"
    assert parse_terms(formula.expressions["w"]) == pytest.approx(
        {"sin(a)": -2.3, "w": -0.2}, rel=0.03
    )
    for constant in formula.constants.values():
        error = min(abs(constant.value - true) for true in (-2.3, -0.2))
        assert error < 4 * constant.standard_error < 0.1 * abs(constant.value)
    assert sum(option.recommended for option in formula.alternatives["w"]) == 1


def test_rounded_constant_is_no_rival_form(pendulum_run):
    certainty = pendulum_run[1].card.formula.certainty
    assert list(certainty) == ["a", "w"]
    assert certainty["a"].probability > 0.8


def test_search_recovers_oscillator_with_hidden_state():
    frame = make_spring_table(noise=0.02)
    request = build_request(["x"], hidden_states=1) | {"network": LINEAR, "training": {}}
    assert kan_engine.fit(frame, request).formula_model.card.metrics.train.r2 > 0.99


def test_search_recovers_elimination_between_boluses():
    times = np.arange(60) / 4
    levels = sum(5 * np.exp(-0.4 * (times - t)) * (times > t) for t in (-0.5, 5, 10))
    levels *= 1 + 0.02 * np.random.default_rng(0).normal(size=60)
    frame = pd.DataFrame({"t": times, "C": levels, "dose": np.where(np.isin(times, (5, 10)), 5, 0)})
    request = build_request(["C"], events=[{"column": "dose", "state": "C"}])
    text = kan_engine.fit(frame, request).model.card.formula.expressions["C"]
    assert parse_terms(text) == pytest.approx({"C": -0.4}, rel=0.02)


def test_reloaded_model_matches_its_expressions(pendulum_run):
    model, times = kan_engine.load_model(pendulum_run[1].to_bytes()), np.linspace(0, 5, 20)
    texts = model.card.formula.expressions
    rates = sympy.lambdify([sympy.symbols("a w")], [sympy.sympify(texts[name]) for name in "aw"])
    states = model.simulate(SimulationSpec(initial={"a": 0, "w": 4}, times=list(times))).states
    expected = integrate_rates(lambda _, u: rates(u), [0, 4], times)
    np.testing.assert_allclose([states["a"], states["w"]], expected, atol=1e-4)


def test_divergent_system_is_never_selected():
    frame = generate_frame(lambda _, u: u * (1 - u), {"u": 0.05}, np.linspace(0, 40, 200))
    profile, spec = profile_frame(frame), RunSpec(**build_request(["u"], formula=False))
    network = kan_engine.fit(frame, spec).model
    job = Job(frame, profile, spec, Progress(), network.function.weights.device, None)
    search, _ = FormulaRun(job, FormulaSpec()).start_search(network)
    # Within 1e-4 of the true rate on all the data, but the solution passes 1 and diverges.
    divergent = parse_expression("abs(u*(1 - u)) + 0.0001", ["u"])
    biased = parse_expression("u*(1 - u) + 0.01", ["u"])
    search.selection.add_systems([search.forms.split_rates([divergent])])
    assert search.selection.best.errors[0] < 1e-3
    assert not search.scorer.is_stable(search.selection.best)
    search.selection.add_systems([search.forms.split_rates([biased])])
    assert search.selection.best.errors[0] < 1e-3
    assert search.scorer.is_stable(search.select_system())


def test_typed_rates_for_every_state_are_fitted():
    frame = generate_frame(compute_lotka_volterra_rates, {"x": 1, "y": 1}, np.arange(36) / 10)
    typed = {"expressions": {"x": "a*x - b*x*y", "y": "c*x*y - d*y"}}
    formula = kan_engine.fit(frame, build_request(["x", "y"], typed)).formula_model.card.formula
    values = [formula.constants[name].value for name in "abcd"]
    assert values == pytest.approx([1.5, 1, 1, 3], rel=1e-4)


def test_typed_constant_stays_within_bounds():
    frame = generate_frame(lambda _, u: -0.7 * u, {"u": 2}, np.linspace(0, 4, 20))
    typed = {"expressions": {"u": "-k*u"}, "bounds": {"k": [0, 0.6]}}
    formula = kan_engine.fit(frame, build_request(["u"], typed)).formula_model.card.formula
    assert formula.constants["k"].value == pytest.approx(0.6)


def test_typed_task_is_its_own_formula():
    frame = generate_frame(lambda _, u: -0.7 * u, {"u": 2}, np.linspace(0, 4, 20))
    model = kan_engine.fit(frame, build_request(["u"], known={"u": "-k*u"}, learned=[])).model
    assert model.card.formula.constants["k"].value == pytest.approx(0.7)


@pytest.mark.parametrize("term", ["2*x**2/(1.7 + x**2)", "1.3/(1 + exp(2.1 - 1.9*x))"])
def test_regression_recovers_saturating_term_along_one_trajectory(term):
    rate = sympy.lambdify(sympy.symbols("x y"), sympy.sympify(f"{term} - 0.2*y"))
    columns = integrate_rates(
        lambda _, u: [1.2 - 0.5 * u[0], rate(*u)], [0.3, 0], np.linspace(0, 15, 60)
    )
    problem = RegressionProblem(
        describe_inputs(columns), columns, rate(*columns), make_rate_description_length(2)
    )
    with np.errstate(all="ignore"):
        options = search_rate("xy", SearchSpace.from_spec(FormulaSpec(), Progress()), problem, [])
    distant = np.array([[8.0], [1.0]])
    assert evaluate_on_columns(options.general[0], "xy", distant) == pytest.approx(rate(*distant))


def test_system_that_diverges_from_default_hidden_state_is_unstable():
    # The hidden state is each trajectory's growth rate, and its mean is too large for the long one.
    frame = pd.concat(
        generate_frame(lambda _, u, k=rate: k * u, {"u": 1}, np.linspace(0, end, 12)).assign(
            run=rate
        )
        for rate, end in ((-0.2, 10), (4.0, 0.2))
    )
    task = {"series": "run", "hidden_states": 1, "learned": [], "bounds": {"k": [1, 1]}}
    spec = RunSpec(**build_request(["u"], False, known={"u": "k*hidden_1*u"}, **task))
    model = kan_engine.fit(frame, spec).model
    job = Job(frame, profile_frame(frame), spec, Progress(), model.function.weights.device, None)
    search, fit = FormulaRun(job, FormulaSpec()).start_search(model)
    assert fit.path_mse < 1e-3
    assert not is_stable_fit(search.problem, fit)


def test_search_uses_controls_and_keeps_typed_constant_names():
    times = np.linspace(0, 10, 80)

    def compute_tank_rates(t, u):
        return [np.sin(t) - 0.7 * u[0], 0.7 * u[0] - 0.4 * u[1]]

    frame = generate_frame(compute_tank_rates, {"a": 1, "b": 0}, times).assign(feed=np.sin(times))
    typed = {"expressions": {"b": "inflow*a - outflow*b"}}
    formula = kan_engine.fit(
        frame, build_request(["a", "b"], typed, controls=["feed"])
    ).model.card.formula
    assert parse_terms(formula.expressions["a"]) == pytest.approx({"feed": 1, "a": -0.7}, rel=0.01)
    values = [formula.constants[name].value for name in ("inflow", "outflow")]
    assert values == pytest.approx([0.7, 0.4], rel=0.01)


def test_pure_noise_gives_no_formula():
    frame = pd.DataFrame({"t": np.arange(60.0), "u": np.random.default_rng(0).normal(size=60)})
    assert kan_engine.fit(frame, build_request(["u"])).formula_model is None


@pytest.mark.slow
def test_field_source_term_is_shared_by_grid_points():
    def compute_fisher_rates(_, u):
        return 0.1 * (np.roll(u, 1) - 2 * u + np.roll(u, -1)) + 0.8 * u * (1 - u)

    start = {f"u{k}": 0.5 * np.exp(-((k - 2.2) ** 2) / 2) for k in range(5)}
    frame = generate_frame(compute_fisher_rates, start, np.linspace(0, 4, 30))
    spec = build_request(list(start), field={"spacing": 1, "diffusion": 0.1})
    formula = kan_engine.fit(frame, spec).formula_model.card.formula
    assert list(formula.display) == list(formula.latex) == ["u"]
    displayed = parse_terms(sympy.sympify(formula.display["u"]).expand())
    assert displayed == pytest.approx({"u_xx": 0.1, "u": 0.8, "u**2": -0.8})
    text = formula.expressions["u3"]
    expected = {"u2": 0.1, "u4": 0.1, "u3": 0.6, "u3**2": -0.8}
    assert parse_terms(sympy.sympify(text).expand()) == pytest.approx(expected, rel=1e-4)
