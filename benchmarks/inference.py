"""Default table models in use: intervals outside the data, derivatives and optimisation.

python -m benchmarks.inference tables
"""

import argparse
import copy
from functools import partial

import numpy as np
import pandas as pd

import kan_engine
from benchmarks.constants import measure_milliseconds
from benchmarks.suites import run_suites
from kan_engine.spec.optimization import OptimizationSpec


def compute_friedman(x):
    return (
        10 * np.sin(np.pi * x[0] * x[1])
        + 20 * (x[2] - 0.5) ** 2
        + 10 * x[3]
        + 5 * x[4]
        - sum(x[5:] ** 2)
    )


PROBLEMS = {
    "wave": (1, lambda x, noise: np.sin(3 * x[0]) + x[0] + 0.1 * noise),
    "exponential": (2, lambda x, noise: np.exp(2 * x[0] + x[1] ** 2) * (1 + 0.05 * noise)),
    "exact": (2, lambda x, noise: np.sin(2 * x[0]) * x[1]),
    "friedman": (10, lambda x, noise: compute_friedman(x) + 0.5 * noise),
}
"""The input count, and the target from inputs in [-1, 1] and standard normal noise."""
ROW_COUNT = 500
RANGES = {"inside": (0, 1), "near": (1, 1.3), "far": (1.3, 2)}
"""Of the magnitude of the first input."""


def generate_rows(name, row_count, rng, magnitudes=(0, 1)):
    input_count, compute_target = PROBLEMS[name]
    x = rng.uniform(-1, 1, (input_count, row_count))
    x[0] = np.sign(x[0]) * rng.uniform(*magnitudes, row_count)
    target = compute_target(x, rng.normal(size=row_count))
    return {f"x{k}": column for k, column in enumerate(x)} | {"y": target}


def compute_coverage(model, rows):
    columns = model.predict(rows, interval=0.9).columns
    return np.mean((columns["y_lower"] <= rows["y"]) & (rows["y"] <= columns["y_upper"]))


def run_tables(arguments):
    rng = np.random.default_rng(arguments.seed)
    for name in PROBLEMS:
        frame = pd.DataFrame(generate_rows(name, ROW_COUNT, rng))
        model = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}}).model
        without_posterior = copy.copy(model)
        without_posterior.posterior = None
        print(f"{name}: {model.card.members} member(s), {model.card.parameters} weights")
        for label, magnitudes in RANGES.items():
            rows = generate_rows(name, 2000, rng, magnitudes)
            actual, baseline = (compute_coverage(each, rows) for each in (model, without_posterior))
            print(f"  90% intervals cover {actual:.0%} {label} ({baseline:.0%} without posterior)")
        for row_count in (1, 10_000):
            predict = partial(model.predict, generate_rows(name, row_count, rng))
            ratio = measure_milliseconds(partial(predict, derivatives=True)) / measure_milliseconds(
                predict
            )
            print(f"  Derivatives of {row_count} row(s) cost {ratio:.1f} predictions")
        for request in ({"maximize": "y"}, {"match": {"y": 0.8}}):
            milliseconds = measure_milliseconds(
                partial(model.optimize, OptimizationSpec(**request)), 2
            )
            print(f"  {request} takes {milliseconds:.0f} ms", flush=True)


if __name__ == "__main__":
    run_suites(argparse.ArgumentParser(description=__doc__), {"tables": run_tables}, {})
