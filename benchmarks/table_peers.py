"""Test error of Kansmith's engine and of four peers on the tables in a directory.

The error is the RMSE, averaged over three random splits. For a table with
`"kind": "classification"` in tables.json, it is the RMSE of the class probabilities (the root of
the Brier score).
"""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.stats import gmean
from sklearn import ensemble
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import kan_engine
from benchmarks.problems import compute_rmse, generate_splits, load_regression_tables
from benchmarks.scoring.peers import TunedGaussianProcess

KANSMITH_SETTINGS = {"kansmith": {}, "corrected": {"max_centers": 16_000}}
PEER_NAMES = ("catboost", "gaussian", "trees", "boosting")


class FastGaussianProcess(TunedGaussianProcess):
    """The same model, with a likelihood gradient that needs no (rows, rows, inputs) array."""

    def fit(self, x, y):
        points, targets = x[:1000], y[:1000].reshape(min(len(y), 1000), -1)

        def compute_cost(logs):
            variance, *lengths, noise = np.exp(logs)
            scaled = np.sqrt(3) * points / lengths
            distances = cdist(scaled, scaled)
            decay = variance * np.exp(-distances)
            covariance = (1 + distances) * decay
            factor = cho_factor(covariance + noise * np.eye(len(points)))
            precision = cho_solve(factor, np.eye(len(points)))
            solution, output_count = precision @ targets, targets.shape[1]
            adjoint = output_count * precision - solution @ solution.T
            pairs = adjoint * decay
            by_lengths = pairs.sum(axis=0) @ scaled**2 - (scaled * (pairs @ scaled)).sum(axis=0)
            cost = (solution * targets).sum() / 2 + output_count * np.log(
                factor[0].diagonal()
            ).sum()
            by_variance, by_noise = (adjoint * covariance).sum() / 2, noise * adjoint.trace() / 2
            return cost, np.array([by_variance, *by_lengths, by_noise])

        matern = kernels.Matern(np.full(x.shape[1], 3.0), nu=1.5)
        initial = 1.0 * matern + kernels.WhiteKernel(0.1)
        logs = minimize(compute_cost, initial.theta, jac=True, bounds=initial.bounds).x
        self.kernel, self.optimizer = initial.clone_with_theta(logs), None
        return GaussianProcessRegressor.fit(self, x, y)


def create_estimator(name: str, is_classification: bool):
    """The Gaussian process classifies by regression on the class indicators."""
    suffix = "Classifier" if is_classification else "Regressor"
    if name == "gaussian":
        return FastGaussianProcess()
    if name == "trees":
        return getattr(ensemble, f"ExtraTrees{suffix}")(200, random_state=0)
    if name == "boosting":
        return getattr(ensemble, f"HistGradientBoosting{suffix}")(max_iter=500, random_state=0)
    import catboost

    options = {"verbose": 0, "thread_count": 1, "allow_writing_files": False, "random_seed": 0}
    return getattr(catboost, f"CatBoost{suffix}")(**options)


def predict_with_peer(name, train, test, target, classes) -> np.ndarray:
    inputs = pd.get_dummies(train.drop(columns=target))
    test_inputs = pd.get_dummies(test).reindex(columns=inputs.columns, fill_value=0)
    scaler = make_pipeline(SimpleImputer(), StandardScaler()).fit(inputs)
    x, test_x = scaler.transform(inputs), scaler.transform(test_inputs)
    estimator = create_estimator(name, bool(classes))
    if hasattr(estimator, "predict_proba"):
        estimator.fit(x, train[target])
        probabilities = pd.DataFrame(estimator.predict_proba(test_x), columns=estimator.classes_)
        return probabilities.reindex(columns=classes, fill_value=0.0).to_numpy()
    y = encode_targets(train[target], classes)
    mean, std = y.mean(axis=0), y.std()
    predicted = estimator.fit(x, (y - mean) / std).predict(test_x) * std + mean
    return predicted.clip(0, 1) if classes else predicted


def predict_with_kansmith(name, train, test, target, classes) -> np.ndarray:
    spec = {"training": KANSMITH_SETTINGS[name]}
    if not classes:
        task = {"kind": "regression", "targets": [target]}
        return kan_engine.fit(train, spec | {"task": task}).model.predict(test).columns[target]
    task = {"kind": "classification", "target": target}
    columns = kan_engine.fit(train, spec | {"task": task}).model.predict(test).columns
    zeros = np.zeros(len(test))
    return np.column_stack([columns.get(f"{target}_probability_{c}", zeros) for c in classes])


def encode_targets(values: pd.Series, classes: list) -> np.ndarray:
    return np.column_stack([values == c for c in classes]) * 1.0 if classes else values.to_numpy()


def score_learner(name, frame, target, classes, seed) -> float:
    errors = []
    for train, test in generate_splits(frame, seed):
        if name in KANSMITH_SETTINGS:
            predicted = predict_with_kansmith(name, train, test, target, classes)
        else:
            predicted = predict_with_peer(name, train, test, target, classes)
        errors.append(compute_rmse(predicted, encode_targets(test[target], classes)))
    return float(np.mean(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--seed", type=int, default=0, help="of the splits")
    parser.add_argument("--learners", nargs="+", default=[*KANSMITH_SETTINGS, *PEER_NAMES])
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the peers' scores")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    tasks = json.loads((options.data / "tables.json").read_text())
    has_cache = options.cache and options.cache.exists()
    cache, scores = json.loads(options.cache.read_text()) if has_cache else {}, {}
    for table, frame, target in load_regression_tables(options.data):
        is_classification = tasks[table].get("kind") == "classification"
        classes = sorted(frame[target].unique()) if is_classification else []
        for name in options.learners:
            key, start_time = f"{table}/{name}/{options.seed}", time.process_time()
            if name in KANSMITH_SETTINGS or key not in cache:
                cache[key] = score_learner(name, frame, target, classes, options.seed)
                print(f"{key}: {time.process_time() - start_time:.1f} CPU seconds", flush=True)
            scores.setdefault(table, {})[name] = cache[key]
            if options.cache:
                options.cache.write_text(json.dumps(cache))
    results = pd.DataFrame(scores)
    results["geometric mean"] = gmean(results, axis=1)
    print(results.to_string(float_format="{:.4g}".format))


if __name__ == "__main__":
    main()
