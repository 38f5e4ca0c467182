"""Interval coverage, classification accuracy and scale on tables, with default settings.

benchmarks.scoring compares the regression error with that of other libraries.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import kan_engine
from benchmarks.problems import compute_rmse, generate_splits, load_regression_tables
from benchmarks.timing import get_peak_rss_mb, run_isolated

COVERAGE = 0.9


def measure_split(train: pd.DataFrame, test: pd.DataFrame, target: str) -> dict[str, float]:
    model = kan_engine.fit(train, {"task": {"kind": "regression", "targets": [target]}}).model
    predictions = model.predict(test, interval=COVERAGE).columns
    covered = test[target].between(predictions[f"{target}_lower"], predictions[f"{target}_upper"])
    return {"coverage": covered.mean(), "parameters": model.card.parameters}


def report_interval_coverage(data_directory: Path, seed: int, split_count: int) -> None:
    results = {}
    for name, frame, target in load_regression_tables(data_directory):
        splits = generate_splits(frame, seed, split_count)
        results[name] = pd.DataFrame([measure_split(*split, target) for split in splits]).mean()
    table = pd.DataFrame(results).T
    print(table.to_string(float_format="{:.4g}".format))
    print(f"Mean coverage of {COVERAGE:.0%} intervals: {table.coverage.mean():.1%}")


def report_classification_accuracy(data_directory: Path, seed: int, split_count: int) -> None:
    frame, correct = pd.read_csv(data_directory / "tables" / "penguins.csv"), []
    for train, test in generate_splits(frame, seed, split_count):
        task = {"kind": "classification", "target": "species"}
        predicted = kan_engine.fit(train, {"task": task}).model.predict(test).columns["species"]
        correct += list(predicted == test.species)
    print(f"Penguins' species: {np.mean(correct):.1%} of {len(correct)} held-out rows")


def report_million_row_fit() -> None:
    """Fit Friedman's function of five inputs out of twenty, with noise of unit variance."""
    rng = np.random.default_rng(0)
    x = rng.random((20, 1_000_000))
    exact = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    frame = (
        pd.DataFrame(x.T, copy=False).add_prefix("x").assign(y=exact + rng.normal(size=len(exact)))
    )
    start_time = time.process_time()
    model = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}}).model
    seconds, rmse = (
        time.process_time() - start_time,
        compute_rmse(model.predict(frame).columns["y"], exact),
    )
    print(
        f"A million rows by 20 inputs: {seconds:.0f} s, peak {get_peak_rss_mb():,.0f} MB, "
        f"{model.card.parameters:,} parameters, RMSE {rmse:.3f} from the noiseless law"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="see docs/benchmarks.md")
    parser.add_argument("--seed", type=int, default=0, help="of the splits")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--million", action="store_true", help="train on a million generated rows")
    options = parser.parse_args()
    if not (options.data or options.million):
        parser.error("give --data, --million or both")
    if options.data:
        for suite in (report_interval_coverage, report_classification_accuracy):
            run_isolated(suite, options.data, options.seed, options.splits)
    if options.million:
        run_isolated(report_million_row_fit)


if __name__ == "__main__":
    main()
