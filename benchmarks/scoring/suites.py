"""The problems and their scoring criteria. Each suite yields one dict of scores for each case."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import sympy
from scipy.integrate import solve_ivp

from benchmarks.problems import (
    LOTKA_VOLTERRA_NETWORK,
    compute_rmse,
    evaluate_expression,
    generate_splits,
    integrate_ode,
    load_regression_tables,
)
from benchmarks.scoring.common import call_timed, parse_expression, parse_law
from benchmarks.scoring.true_forms import score_correlations, score_srsd
from examples.make_data import generate_lotka_volterra

KINETICS_PATH = Path(__file__).with_name("kinetics.json")
ROW_COUNT = 1000
FORMULA_TOLERANCES = {0.0: 1e-4, 0.01: 1e-2}
"""For each relative noise level, the largest relative error at which a test row is correct."""


class SuiteOptions(NamedTuple):
    data_directory: Path | None
    seed: int
    stride: int

    def load_problems(self, file_name):
        return json.loads((self.data_directory / file_name).read_text())


class Suite(NamedTuple):
    score_cases: Callable[[object, SuiteOptions], Iterator[dict]]
    learner_method: str
    needs_data: bool = True


def score_tables(learner, options):
    """Test RMSE on real tables, averaged over three splits."""
    tables = list(load_regression_tables(options.data_directory))
    for name, frame, target in tables[:: options.stride]:
        scores = []
        for train, test in generate_splits(frame, options.seed):
            predict, seconds = call_timed(learner.fit_regression, train, target)
            scores.append((compute_rmse(predict(test.drop(columns=target)), test[target]), seconds))
        rmse, seconds = np.mean(scores, axis=0)
        yield {"case": name, "rmse": rmse, "seconds": seconds}


def sample_law(law, rng, range_factor=1.0):
    """Sample rows with the columns x1, x2, ... and y. Input ranges widen by `range_factor`."""
    inputs = pd.DataFrame()
    for variable in law["variables"]:
        low, high = variable["low"] / range_factor, variable["high"] * range_factor
        inputs[variable["name"]] = rng.uniform(low, high, ROW_COUNT)
    targets = evaluate_expression(parse_law(law), inputs)
    inputs.columns = [f"x{index + 1}" for index in range(inputs.shape[1])]
    return inputs.assign(y=targets)[np.isfinite(targets)]


def score_precision(learner, options):
    """Test RMSE on every fifth law, from exact rows, relative to the standard deviation of y."""
    for law in options.load_problems("feynman.json")[:: 5 * options.stride]:
        rng = np.random.default_rng(options.seed)
        train, test = sample_law(law, rng), sample_law(law, rng)
        predict, seconds = call_timed(learner.fit_regression, train, "y")
        rmse = compute_rmse(predict(test.drop(columns="y")), test.y) / test.y.std()
        yield {"case": law["id"], "rmse": rmse, "seconds": seconds}


def score_formulas(learner, options):
    """A law is found if the formula is short and correct on 90% of rows from wider input ranges."""
    for law in options.load_problems("feynman.json")[:: options.stride]:
        max_operations = 3 * sympy.count_ops(parse_law(law)) + 10
        for noise, tolerance in FORMULA_TOLERANCES.items():
            rng = np.random.default_rng(options.seed)
            train, test = sample_law(law, rng), sample_law(law, rng, range_factor=1.5)
            train["y"] *= 1 + noise * rng.standard_normal(len(train))
            text, seconds = call_timed(learner.find_formula, train, "y")
            found = False
            if text is not None:
                formula = parse_expression(text, train.columns[:-1])
                errors = np.abs(evaluate_expression(formula, test.drop(columns="y")) - test.y)
                correct = errors < tolerance * (test.y.abs() + 0.01 * train.y.std())
                found = bool(sympy.count_ops(formula) <= max_operations and correct.mean() >= 0.9)
            case = {"case": law["id"], "noise": noise}
            yield case | {"found": found, "seconds": seconds, "text": text}


def matches_trajectory(simulate, expected, times):
    """ODEBench's criterion: a simulation from the true start has a variance-weighted R2 > 0.9."""
    actual = simulate(expected[0], times)
    if actual is None or actual.shape != expected.shape:
        return False
    with np.errstate(all="ignore"):
        total_variance = np.sum((expected - expected.mean(axis=0)) ** 2)
        return bool(np.sum((actual - expected) ** 2) < 0.1 * total_variance)


def integrate_system(system, states, times):
    """Return one trajectory for each of the system's initial states."""
    equations = [parse_expression(text, states) for text in system["equations"]]
    compute_rates = sympy.lambdify([sympy.Dummy(), sympy.symbols(states)], equations)
    return [integrate_ode(compute_rates, start, times, "LSODA") for start in system["starts"]]


def score_dynamics(learner, options, formula):
    """Train on one trajectory of 150 samples. Simulate it, and one from an unseen initial state."""
    times = np.linspace(0, 10, 150)
    for system in options.load_problems("odebench.json")[:: options.stride]:
        states = [f"x_{index}" for index in range(len(system["equations"]))]
        train, test = integrate_system(system, states, times)
        for noise in (0.0, 0.05):
            rng = np.random.default_rng(options.seed)
            observed = train * (1 + noise * rng.standard_normal(train.shape))
            frame = pd.DataFrame(observed, columns=states).assign(t=times)
            simulate, seconds = call_timed(learner.fit_dynamics, frame, states, formula=formula)
            yield {
                "case": system["id"],
                "noise": noise,
                "seconds": seconds,
                "refits": matches_trajectory(simulate, train, times),
                "generalises": matches_trajectory(simulate, test, times),
            }


def score_lotka_volterra(learner, options):
    """The LeanKAN paper's case on five seeds: train on t <= 3.5, and forecast to t = 14."""
    frame, states = generate_lotka_volterra(end_time=14), ["prey", "predator"]
    expected, is_training = frame[states].to_numpy(), (frame.t <= 3.5).to_numpy()
    for seed in range(options.seed, options.seed + 5, options.stride):
        spec = {"network": LOTKA_VOLTERRA_NETWORK, "seed": seed}
        simulate, seconds = call_timed(learner.fit_dynamics, frame[is_training], states, **spec)
        actual = simulate(expected[0], frame.t.to_numpy())
        errors = np.full(expected.shape, np.inf) if actual is None else (actual - expected) ** 2
        yield {
            "case": seed,
            "train_mse": errors[is_training].mean(),
            "forecast_mse": errors[~is_training].mean(),
            "seconds": seconds,
        }


def score_kinetics(learner, options):
    """Stiff systems and states over decades: three trajectories of 60 samples, then a new start.

    A simulation passes if every state is within 10% on 90% of the samples. Values below a
    millionth of a state's maximum count as zero.
    """
    for system in json.loads(KINETICS_PATH.read_text())[:: options.stride]:
        states = [f"x_{index}" for index in range(len(system["equations"]))]
        equations = [parse_expression(text, states) for text in system["equations"]]
        compute_rates = sympy.lambdify([sympy.Dummy(), sympy.symbols(states)], equations)
        span = system["first_time"], system["last_time"]
        is_logarithmic = system["spacing"] == "log"
        times = np.r_[0, np.geomspace(*span, 59)] if is_logarithmic else np.linspace(*span, 60)
        *trajectories, expected = (
            solve_ivp(
                compute_rates, (0, span[1]), start, "Radau", times, rtol=1e-10, atol=1e-16
            ).y.T
            for start in [*system["training_starts"], system["test_start"]]
        )
        for noise in (0.0, 0.02):
            rng = np.random.default_rng(options.seed)
            frame = pd.concat(
                pd.DataFrame(
                    path * (1 + noise * rng.standard_normal(path.shape)), columns=states
                ).assign(t=times, series=index)
                for index, path in enumerate(trajectories)
            )
            simulate, seconds = call_timed(learner.fit_dynamics, frame, states, formula=True)
            actual, error = simulate(expected[0], times), np.inf
            if actual is not None and actual.shape == expected.shape:
                scales = np.abs(expected) + 1e-6 * np.abs(expected).max(axis=0)
                error = float(np.quantile(np.abs(actual - expected) / scales, 0.9, axis=0).max())
            case = {"case": system["id"], "noise": noise, "seconds": seconds}
            yield case | {"generalises": error < 0.1, "relative_error": error}


SUITES = {
    "lotka": Suite(score_lotka_volterra, "fit_dynamics", needs_data=False),
    "precision": Suite(score_precision, "fit_regression"),
    "tables": Suite(score_tables, "fit_regression"),
    "formulas": Suite(score_formulas, "find_formula"),
    "correlations": Suite(score_correlations, "find_formula", needs_data=False),
    "srsd": Suite(score_srsd, "find_formula"),
    "refits": Suite(partial(score_dynamics, formula=False), "fit_dynamics"),
    "dynamics": Suite(partial(score_dynamics, formula=True), "fit_dynamics"),
    "kinetics": Suite(score_kinetics, "fit_dynamics", needs_data=False),
}
