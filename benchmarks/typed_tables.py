"""Typed formulas without guesses, against SciPy's least squares started at the true constants.

    python -m benchmarks.typed_tables --seed 1 --count 100 [--known-noise] [--outliers]

Each problem takes a family in turn, draws its shape, and rescales the input and the target by
factors from 1e-9 to 1e9. docs/typed-formulas.md defines when a fit reaches the optimum.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import sympy
from scipy.optimize import least_squares

import kan_engine

ROW_COUNTS = (20, 30, 60, 150)
NOISE_LEVELS = (0.002, 0.01, 0.03)
MIN_ROWS_PER_CONSTANT = 6
KNOWN_NOISE_TOLERANCE = 1e-6
"""The relative excess over SciPy's chi-square, where both minimise the same function."""
OUTLIER_FRACTION = 0.04


class Family(NamedTuple):
    formula: str
    input_range: tuple[float, float]
    constants: dict[str, tuple[float, float, int, int]]
    """The range of each constant, and the powers of the input's and target's units that it has."""
    spacing: Callable = np.linspace


AMPLITUDE, BASELINE = (0.5, 2, 0, 1), (0.05, 0.5, 0, 1)
FAMILIES = {
    "michaelis_menten": Family(
        "a*x/(k + x)", (0.02, 10), {"a": AMPLITUDE, "k": (0.1, 4, 1, 0)}, np.geomspace
    ),
    "substrate_inhibition": Family(
        "a*x/(k + x + x**2/q)",
        (0.01, 100),
        {"a": AMPLITUDE, "k": (0.1, 1, 1, 0), "q": (3, 30, 1, 0)},
        np.geomspace,
    ),
    "hill": Family(
        "b + a*x**n/(k**n + x**n)",
        (0.02, 50),
        {"a": AMPLITUDE, "b": BASELINE, "k": (0.2, 5, 1, 0), "n": (0.7, 4, 0, 0)},
        np.geomspace,
    ),
    "log_dose": Family(
        "b + (a - b)/(1 + 10**(n*(log10(k) - log10(x))))",
        (1e-3, 1e3),
        {"a": AMPLITUDE, "b": (0.02, 0.2, 0, 1), "k": (0.1, 10, 1, 0), "n": (0.6, 2, 0, 0)},
        np.geomspace,
    ),
    "decay": Family(
        "a*exp(-k*x) + b", (0, 10), {"a": AMPLITUDE, "b": BASELINE, "k": (0.15, 1.5, -1, 0)}
    ),
    "two_decays": Family(
        "a*exp(-k*x) + b*exp(-q*x)",
        (0.02, 30),
        {"a": AMPLITUDE, "b": BASELINE, "k": (1, 5, -1, 0), "q": (0.05, 0.2, -1, 0)},
        np.geomspace,
    ),
    "stretched_decay": Family(
        "a*exp(-(x/q)**n)",
        (0.01, 10),
        {"a": AMPLITUDE, "q": (0.7, 4, 1, 0), "n": (0.4, 1.2, 0, 0)},
        np.geomspace,
    ),
    "bateman": Family(
        "a*k/(k - q)*(exp(-q*x) - exp(-k*x))",
        (0.1, 24),
        {"a": AMPLITUDE, "k": (0.8, 3, -1, 0), "q": (0.05, 0.25, -1, 0)},
        np.geomspace,
    ),
    "arrhenius": Family(
        "a*exp(-q/(8.314*x))", (290, 400), {"a": (1e5, 1e9, 0, 1), "q": (3e4, 1.2e5, 1, 0)}
    ),
    "vogel": Family(
        "a*exp(k/(x - q))",
        (280, 450),
        {"a": AMPLITUDE, "k": (300, 900, 1, 0), "q": (120, 200, 1, 0)},
    ),
    "planck": Family(
        "a*x**3/(exp(k*x) - 1)", (0.2, 12), {"a": (0.5, 2, -3, 1), "k": (0.5, 1.5, -1, 0)}
    ),
    "logistic": Family(
        "a/(1 + exp(-k*(x - c)))",
        (1980, 2020),
        {"a": AMPLITUDE, "k": (0.15, 0.8, -1, 0), "c": (1990, 2010, 1, 0)},
    ),
    "gompertz": Family(
        "a*exp(-n*exp(-k*x))", (0, 10), {"a": AMPLITUDE, "n": (2, 9, 0, 0), "k": (0.4, 1.2, -1, 0)}
    ),
    "power_law": Family(
        "a*(x/q)**n/(1 + x/q)**m",
        (0.01, 100),
        {"a": AMPLITUDE, "q": (0.3, 3, 1, 0), "n": (0.5, 1.5, 0, 0), "m": (1.5, 3, 0, 0)},
        np.geomspace,
    ),
    "critical_point": Family(
        "a*(1 - x/c)**n",
        (200, 300),
        {"a": AMPLITUDE, "c": (301, 320, 1, 0), "n": (0.25, 0.7, 0, 0)},
    ),
    "lorentzian": Family(
        "b + a/(1 + ((x - c)/w)**2)",
        (850, 854),
        {"a": AMPLITUDE, "b": BASELINE, "c": (851, 853, 1, 0), "w": (0.12, 0.5, 1, 0)},
    ),
    "two_gaussians": Family(
        "a*exp(-((x - c)/w)**2) + b*exp(-((x - d)/v)**2)",
        (100, 110),
        {"a": AMPLITUDE, "c": (102, 104, 1, 0), "w": (0.5, 1.5, 1, 0)}
        | {"b": AMPLITUDE, "d": (106, 108, 1, 0), "v": (0.5, 1.5, 1, 0)},
    ),
    "damped_wave": Family(
        "a*exp(-k*x)*cos(w*x + p) + b",
        (0, 10),
        {"a": AMPLITUDE, "b": BASELINE, "k": (0.05, 0.3, -1, 0)}
        | {"w": (1, 5, -1, 0), "p": (0.1, 3, 0, 0)},
    ),
    "resonance": Family(
        "a/sqrt((1 - (x/c)**2)**2 + (x/(n*c))**2)",
        (0.2, 3),
        {"a": AMPLITUDE, "c": (0.8, 2, 1, 0), "n": (2, 10, 0, 0)},
    ),
    "competitive_inhibition": Family(
        "a*x/(k*(1 + z/q) + x)",
        (0.05, 20),
        {"a": AMPLITUDE, "k": (0.3, 2, 1, 0), "q": (0.5, 3, 0, 0)},
        np.geomspace,
    ),
}


class Problem(NamedTuple):
    formula: str
    frame: pd.DataFrame
    """The inputs, the target `y`, and its true standard deviation `sd`."""
    truth: dict[str, float]
    is_inlier: np.ndarray


def compile_formula(formula, names):
    """Return a function of the constants `names` and a table, which the engine has no part in."""
    symbols = {name: sympy.Symbol(name) for name in (*names, "x", "z")}
    expression = sympy.sympify(formula, symbols | {"log10": lambda x: sympy.log(x, 10)})
    function = sympy.lambdify(list(symbols.values()), expression)
    return lambda values, frame: function(*values, frame["x"].to_numpy(), frame["z"].to_numpy())


def generate_problem(family, rng, has_outliers=False):
    input_unit, target_unit = 10 ** rng.uniform(-9, 9, 2)
    truth = {
        name: np.exp(rng.uniform(np.log(low), np.log(high))) * input_unit**p * target_unit**q
        for name, (low, high, p, q) in family.constants.items()
    }
    row_count = max(rng.choice(ROW_COUNTS), MIN_ROWS_PER_CONSTANT * len(truth))
    x = family.spacing(*family.input_range, row_count) * input_unit
    frame = pd.DataFrame({"x": x, "z": rng.choice([0.0, 1.0, 3.0, 10.0], row_count)})
    exact = compile_formula(family.formula, truth)(truth.values(), frame)
    is_relative = exact.min() > 1e-8 * exact.max() and rng.random() < 0.5
    frame["sd"] = rng.choice(NOISE_LEVELS) * (exact if is_relative else np.ptp(exact))
    frame["y"] = exact + rng.normal(0, frame["sd"])
    is_inlier = np.ones(row_count, dtype=bool)
    if has_outliers:
        # A slipped decimal point is an outlier only where the value is well above the noise.
        rows = rng.permutation(np.flatnonzero(np.abs(exact) > 5 * frame["sd"]))
        is_inlier[rows[: round(OUTLIER_FRACTION * row_count)]] = False
        frame.loc[~is_inlier, "y"] *= 10
    return Problem(family.formula, frame, truth, is_inlier)


def fit_problem(problem, has_known_noise):
    task = {"kind": "regression", "targets": ["y"]}
    task["inputs"] = ["x", "z"] if "z" in problem.formula else ["x"]
    spec = {"task": task, "formula": {"expressions": {"y": problem.formula}}}
    if has_known_noise:
        task["sigma"], spec["training"] = {"y": "sd"}, {"loss": "squared"}
    return kan_engine.fit(problem.frame, spec).model.card


def compute_chi_squares(problem, constants):
    """Return the inliers' chi-square under the true noise, at `constants` and by SciPy's fit."""
    frame, truth = problem.frame[problem.is_inlier], np.array(list(problem.truth.values()))
    predict = compile_formula(problem.formula, problem.truth)

    def compute_residuals(ratios):
        return ((predict(ratios * truth, frame) - frame["y"]) / frame["sd"]).to_numpy()

    tolerances = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}
    optimum = least_squares(compute_residuals, np.ones(len(truth)), x_scale="jac", **tolerances)
    fitted = np.array([constants[name].value for name in problem.truth])
    return np.sum(compute_residuals(fitted / truth) ** 2), 2 * optimum.cost


def run_benchmark(seed, count, has_known_noise, has_outliers):
    reached_count = silent_count = notice_count = 0
    durations = []
    for index in range(count):
        name = list(FAMILIES)[index % len(FAMILIES)]
        rng = np.random.default_rng([seed, index])
        problem = generate_problem(FAMILIES[name], rng, has_outliers)
        start = time.process_time()
        try:
            card = fit_problem(problem, has_known_noise)
        except kan_engine.InputError as error:
            print(f"{index} {name}: failed with {error.code}")
            continue
        durations.append(time.process_time() - start)
        with np.errstate(all="ignore"):
            actual, expected = compute_chi_squares(problem, card.formula.constants)
        # With the noise left to the fit, the objectives differ. The true constants themselves
        # exceed the optimum by one for each constant, on average.
        margin = KNOWN_NOISE_TOLERANCE * expected if has_known_noise else len(problem.truth)
        notices = [notice for notice in card.notices if "outliers" not in notice]
        if actual <= expected + margin:
            reached_count += 1
            notice_count += bool(notices)
            continue
        silent_count += card.metrics.stop_reason == "converged" and not notices
        print(
            f"{index} {name}, {len(problem.frame)} rows: chi-square {actual:.4g} for "
            f"{expected:.4g}, {card.likelihoods['y'].noise} noise, {len(notices)} notice(s)"
        )
    print(
        f"{reached_count} of {count} reached the optimum, {notice_count} of them with a notice. "
        f"{silent_count} of the rest converged without a notice. CPU seconds: median "
        f"{statistics.median(durations):.3f}, 95th percentile {np.quantile(durations, 0.95):.3f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=100)
    noise = parser.add_mutually_exclusive_group()
    noise.add_argument("--known-noise", action="store_true", help="give sigma and a squared loss")
    noise.add_argument("--outliers", action="store_true", help="multiply 4%% of the targets by 10")
    arguments = parser.parse_args()
    run_benchmark(arguments.seed, arguments.count, arguments.known_noise, arguments.outliers)


if __name__ == "__main__":
    main()
