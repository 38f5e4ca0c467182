"""Data generation and error metrics that several benchmarks share."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
from scipy.integrate import solve_ivp

LOTKA_VOLTERRA_NETWORK = {
    "layers": [{"kind": "add", "width": 10}, {"kind": "lean", "multiplied": 5}]
}
"""The 240-parameter network of the LeanKAN paper."""


def compute_rmse(predicted, actual) -> float:
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(actual)) ** 2)))


def evaluate_expression(expression: sympy.Expr, frame: pd.DataFrame) -> np.ndarray:
    """Return one value for each row, NaN where undefined. Symbols are column names."""
    with np.errstate(all="ignore"):
        function = sympy.lambdify(sympy.symbols(list(frame)), expression)
        return function(*frame.to_numpy().T) * np.ones(len(frame))


def integrate_ode(compute_rates, initial_state, times, method="DOP853") -> np.ndarray:
    """Return the reference solution, with shape (times, states)."""
    span = times[0], times[-1]
    return solve_ivp(compute_rates, span, initial_state, method, times, rtol=1e-11, atol=1e-12).y.T


def load_regression_tables(data_directory: Path) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Yield the name, rows and target column of each table that tables.json lists."""
    for name, task in json.loads((data_directory / "tables.json").read_text()).items():
        frame = pd.read_csv(data_directory / "tables" / f"{name}.csv")
        yield name, frame.drop(columns=task.get("drop", [])), task["target"]


def generate_splits(
    frame: pd.DataFrame, seed: int, split_count: int = 3
) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Yield random 80/20 splits into training and test rows."""
    test_count = len(frame) // 5
    for index in range(split_count):
        order = np.random.default_rng([seed, index]).permutation(len(frame))
        yield frame.iloc[order[test_count:]], frame.iloc[order[:test_count]]
