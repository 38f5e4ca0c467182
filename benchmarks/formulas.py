"""Recovery rate of the formula search on laws sampled from a grammar, and its fits of NIST's data.

    python -m benchmarks.formulas laws --seed 1 --count 30
    python -m benchmarks.formulas nist pendulum --data DIRECTORY
    python -m benchmarks.formulas lotka nested

docs/formulas.md describes the grammar, and lists the files in DIRECTORY.
"""

import argparse
import statistics
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
import sympy

import kan_engine
from benchmarks.problems import evaluate_expression
from benchmarks.suites import run_suites
from examples.make_data import generate_lotka_volterra

ROW_COUNT = 1000
TOLERANCES = {0.0: 1e-4, 0.01: 1e-2}
"""For each level of relative noise, the largest relative error at which a test row is correct."""
TEST_RANGE_EXTENSION = 0.25
"""The fraction by which each input's range is extended at both ends for the test."""
NIST = {
    "misra1a": (0.0943, "b1*(1 - exp(-b2*x))"),
    "thurber": (12.35, "(b1 + b2*x + b3*x^2 + b4*x^3)/(1 + b5*x + b6*x^2 + b7*x^3)"),
    "eckerle4": (0.00647, "b1/b2*exp(-0.5*((x - b3)/b2)^2)"),
    "enso": (2.166, None),
}
"""The in-sample RMSE of NIST's certified fit, and its form."""


class Law(NamedTuple):
    expression: sympy.Expr
    input_ranges: dict[sympy.Symbol, tuple[float, float]]

    def sample_rows(self, rng, range_extension=0.0):
        columns = {}
        for symbol, (low, high) in self.input_ranges.items():
            margin = range_extension * (high - low)
            floor = low * (1 - range_extension) if low > 0 else low - margin
            columns[symbol.name] = rng.uniform(floor, high + margin, ROW_COUNT)
        frame = pd.DataFrame(columns)
        return frame.assign(y=evaluate_expression(self.expression, frame))


class Grammar:
    """law = term [+ term]; term = coefficient * product [* function of a short sum]."""

    def __init__(self, rng):
        self.rng = rng
        symbols = sympy.symbols(f"x1:{rng.integers(2, 7)}")
        self.input_ranges = {
            symbol: self.choose_option([(1, 5), (1, 3), (0.5, 2), (-2, 2)]) for symbol in symbols
        }

    def choose_option(self, options):
        return options[self.rng.integers(len(options))]

    def sample_coefficient(self):
        return self.choose_option([1, 2, sympy.Rational(1, 2), round(self.rng.uniform(0.2, 3), 2)])

    def sample_product(self, max_factors, signed=True):
        symbols = [symbol for symbol, (low, _) in self.input_ranges.items() if signed or low > 0]
        chosen = self.rng.permutation(len(symbols))[: self.rng.integers(1, max_factors + 1)]
        powers = {True: [1, 1, 1, -1, -1, 2, -2, sympy.Rational(1, 2), 3], False: [1, 1, 2]}
        factors = (
            symbols[k] ** self.choose_option(powers[self.input_ranges[symbols[k]][0] > 0])
            for k in chosen
        )
        return self.sample_coefficient() * sympy.Mul(*factors)

    def sample_nonlinearity(self):
        inner = self.sample_product(2)
        if self.sample_bernoulli(0.3):
            inner += self.choose_option([1, -1]) * self.sample_product(1)
        positive = self.choose_option([1, self.sample_product(1, signed=False)])
        positive += self.sample_product(2, signed=False)
        return self.choose_option(
            [
                *(function(inner) for function in (sympy.sin, sympy.cos, sympy.tanh)),
                sympy.exp(-inner),
                sympy.exp(-(inner**2)),
                1 / (1 + sympy.exp(inner)),
                *(function(positive) for function in (sympy.log, sympy.sqrt)),
                1 / positive,
                1 / sympy.sqrt(positive),
            ]
        )

    def sample_bernoulli(self, probability):
        return self.rng.random() < probability

    def sample_term(self, nonlinear_probability):
        term = self.sample_product(3)
        if self.sample_bernoulli(nonlinear_probability):
            term *= self.sample_nonlinearity()
        return term

    def sample_law(self):
        other = 0
        if self.sample_bernoulli(0.4):
            other = self.choose_option([1, -1]) * self.sample_term(0.3)
        return Law(self.sample_term(0.85) + other, self.input_ranges)


def sample_well_scaled_law(rng):
    """Reject laws whose median magnitude is above 1e6, or below 0.1% of the maximum."""
    while True:
        law = Grammar(rng).sample_law()
        magnitudes = law.sample_rows(rng, TEST_RANGE_EXTENSION).y.abs()
        if law.expression.free_symbols and 1e-3 * magnitudes.max() < magnitudes.median() < 1e6:
            return law


def fit_formula(frame, task=None, **spec):
    """Return the formula model, or None, and the wall time in seconds."""
    task = task or {"kind": "regression", "targets": ["y"]}
    start_time = time.perf_counter()
    model = kan_engine.fit(frame, {"task": task, "formula": True} | spec).formula_model
    return model, time.perf_counter() - start_time


def is_recovered(law, model, rng, tolerance):
    """Whether the formula is short, and correct on 90% of rows from wider input ranges."""
    if not model:
        return False
    formula = sympy.sympify(model.card.formula.expressions["y"])
    test = law.sample_rows(rng, TEST_RANGE_EXTENSION)
    errors = np.abs(evaluate_expression(formula, test.drop(columns="y")) - test.y)
    correct = errors < tolerance * (test.y.abs() + 0.01 * test.y.std())
    max_operations = 2 * sympy.count_ops(law.expression) + 8
    return correct.mean() >= 0.9 and sympy.count_ops(formula) <= max_operations


def run_random_laws(arguments):
    results = {noise: [] for noise in TOLERANCES}
    for index in range(arguments.count):
        rng = np.random.default_rng([arguments.seed, index])
        law = sample_well_scaled_law(rng)
        print(f"{index}: {law.expression}")
        for noise, tolerance in TOLERANCES.items():
            frame = law.sample_rows(rng)
            frame["y"] *= 1 + noise * rng.standard_normal(ROW_COUNT)
            model, seconds = fit_formula(frame)
            found = is_recovered(law, model, rng, tolerance)
            results[noise].append((found, seconds))
            outcome = "found" if found else "missed"
            text = format_formula(model)
            print(f"    noise {noise:<4} {outcome:<6} {seconds:5.1f} s  {text}", flush=True)
    for noise, cases in results.items():
        found, seconds = zip(*cases, strict=True)
        print(
            f"noise {noise}: {sum(found)} of {len(found)} found, median "
            f"{statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s"
        )


def run_nist(arguments):
    for name, (certified_rmse, certified_form) in NIST.items():
        frame = pd.read_csv(arguments.data / "tables" / f"nist_{name}.csv")
        requests = {"searched": True} | (
            {"typed": {"expressions": {"y": certified_form}}} if certified_form else {}
        )
        for mode, formula in requests.items():
            model, seconds = fit_formula(frame, formula=formula, split={"validation": 0})
            rmse = f"{model.card.metrics.train.rmse:.4g}" if model else "-"
            print(f"{name} {mode}: RMSE {rmse} (certified {certified_rmse}), {seconds:.1f} s")
            print(f"    {format_formula(model)}", flush=True)


def run_pendulum(arguments):
    frame = pd.read_csv(arguments.data / "dynamics" / "pendulum_real.csv")
    model, seconds = fit_formula(frame, {"kind": "ode", "time": "t", "states": ["theta", "omega"]})
    print(f"pendulum, {seconds:.1f} s: {format_formula(model)}")


def run_lotka_volterra(arguments):
    frame = generate_lotka_volterra().rename(columns={"prey": "x", "predator": "y"})
    model, seconds = fit_formula(frame, {"kind": "ode", "time": "t", "states": ["x", "y"]})
    print(f"Lotka-Volterra, {seconds:.1f} s: {model and model.card.formula.expressions}")


def run_nested_law(arguments):
    a, b = sympy.symbols("a b")
    law = Law(sympy.exp(sympy.sin(sympy.pi * a) + b**2), {a: (-1, 1), b: (-1, 1)})
    for seed in range(arguments.seed, arguments.seed + 10):
        model, seconds = fit_formula(law.sample_rows(np.random.default_rng(seed)), seed=seed)
        print(f"seed {seed}, {seconds:.1f} s: {format_formula(model)}", flush=True)


def format_formula(model):
    texts = model.card.formula.display.items() if model else [("formula", "none")]
    return "; ".join(f"{name}: {text}" for name, text in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30, help="laws to draw")
    synthetic_suites = {
        "laws": run_random_laws,
        "lotka": run_lotka_volterra,
        "nested": run_nested_law,
    }
    run_suites(parser, synthetic_suites, {"nist": run_nist, "pendulum": run_pendulum})


if __name__ == "__main__":
    main()
