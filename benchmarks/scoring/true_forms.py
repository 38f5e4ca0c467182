"""Suites that ask for the law itself, and not only for a formula that approximates it."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
from scipy.optimize import least_squares

from benchmarks.problems import evaluate_expression
from benchmarks.scoring.common import call_timed, parse_expression, parse_law

CORRELATIONS_PATH = Path(__file__).with_name("correlations.json")
TEST_ROW_COUNT = 1000
TEST_MARGIN = 0.15
"""Test rows come from ranges that are wider by this fraction on each side."""
EXACT_TOLERANCE = 1e-4
FITTED_NUMBER = re.compile(r"(?<![\w.])(?:\d+\.\d+(?:e[-+]?\d+)?|\d+e[-+]?\d+|\d{3,})")


def sample_variable(variable, rng, row_count, margin):
    """`margin` widens the range by that fraction on each side, without crossing zero."""
    low, high = variable["low"], variable["high"]
    if variable["spacing"] == "integer":
        values = rng.integers(int(low), int(high), row_count).astype(float)
    else:
        is_log = variable["spacing"] == "log"
        start, stop = np.log([low, high]) if is_log else (low, high)
        padding = margin * (stop - start)
        floor = -np.inf if is_log or low < 0 else low / 1.5
        values = rng.uniform(max(start - padding, floor), stop + padding, row_count)
        values = np.exp(values) if is_log else values
    return values * rng.choice(variable["signs"], row_count)


def sample_rows(law, rng, row_count, margin=0.0):
    """Sample rows with the columns x1, x2, ... and y, at which the law is finite and not 0."""
    inputs = pd.DataFrame(
        {v["name"]: sample_variable(v, rng, 20 * row_count, margin) for v in law["variables"]}
    )
    targets = evaluate_expression(parse_law(law), inputs)
    inputs.columns = [f"x{index + 1}" for index in range(inputs.shape[1])]
    is_usable = (np.abs(targets) > 1e-100) & (np.abs(targets) < 1e100)
    return inputs.assign(y=targets)[is_usable][:row_count].copy()


def compute_relative_errors(values, test):
    return (values - test.y) / (test.y.abs() + 0.1 * test.y.abs().median())


def is_law_found(text, law, test, tolerance):
    """Return whether the formula is short, and within `tolerance` on 90% of the test rows."""
    inputs = test.drop(columns="y")
    formula = parse_expression(text, inputs.columns)
    errors = compute_relative_errors(evaluate_expression(formula, inputs), test).abs()
    is_short = sympy.count_ops(formula) <= 2 * sympy.count_ops(parse_law(law)) + 6
    return bool(is_short and (errors < tolerance).mean() >= 0.9)


def has_true_form(text, test):
    """Return whether the formula equals the law once its decimals are refitted to exact rows."""
    inputs, counter = test.drop(columns="y"), itertools.count()
    literals = np.array([float(literal) for literal in FITTED_NUMBER.findall(text)])
    names = [*inputs, *(f"c{index}" for index in range(len(literals)))]
    template = parse_expression(FITTED_NUMBER.sub(lambda _: f"c{next(counter)}", text), names)
    function = sympy.lambdify(sympy.symbols(names), template)

    @np.errstate(all="ignore")
    def compute_residuals(factors):
        values = function(*inputs.to_numpy().T, *(factors * literals))
        return np.nan_to_num(compute_relative_errors(values, test), nan=1.0).clip(-1e3, 1e3)

    factors = np.ones(len(literals))
    if len(literals):
        tolerances = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-14)
        options = {"loss": "cauchy", "f_scale": 0.01, "x_scale": "jac", "max_nfev": 300}
        factors = least_squares(compute_residuals, factors, **options, **tolerances).x
    return bool(np.quantile(np.abs(compute_residuals(factors)), 0.9) < 1e-7)


def score_laws(learner, laws, options, row_count, noise_level):
    for law, noise in itertools.product(laws[:: options.stride], (0.0, noise_level)):
        rng = np.random.default_rng(options.seed)
        train = sample_rows(law, rng, row_count)
        test = sample_rows(law, rng, TEST_ROW_COUNT, TEST_MARGIN)
        train["y"] *= 1 + noise * rng.standard_normal(len(train))
        text, seconds = call_timed(learner.find_formula, train, "y")
        found = text is not None and is_law_found(text, law, test, noise or EXACT_TOLERANCE)
        scores = {"found": found, "true_form": found and has_true_form(text, test)}
        yield {"case": law["id"], "noise": noise, **scores, "seconds": seconds, "text": text}


def score_srsd(learner, options):
    """Feynman laws in SI units, with inputs over decades: 1,000 rows, exact and at 1% noise."""
    return score_laws(learner, options.load_problems("srsd.json"), options, 1000, 0.01)


def score_correlations(learner, options):
    """Empirical laws of chemistry, biology and engineering: 200 rows, exact and at 2% noise."""
    return score_laws(learner, json.loads(CORRELATIONS_PATH.read_text()), options, 200, 0.02)
