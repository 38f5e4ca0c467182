"""Solve PDEs on one core. Errors are the RMSE over the field's standard deviation.

standard, further  Each problem with default settings.
layers             AddKAN, MultKAN, LeanKAN and an MLP, at equal size and steps.
peers              The time to reach 2e-3 on Burgers' equation, beside DeepXDE and jaxkan.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

import kan_engine
from benchmarks.pdes.peers import PEERS, Monitor
from benchmarks.pdes.problems import FURTHER_PROBLEMS, PROBLEMS, STANDARD_PROBLEMS, Problem
from benchmarks.suites import run_suites
from kan_engine.comparisons.lineup import format_network_label, plan_runs
from kan_engine.models.base import Model
from kan_engine.spec.columns import EMPTY_PROFILE
from kan_engine.spec.comparison import ComparisonSpec

PEER_ERROR = 2e-3
PEER_TIME_FACTOR = 50
"""A peer is stopped after this many times Kansmith's time."""
SEED_COUNT = 3


def solve_problem(problem: Problem, spec: Any, data: Any) -> tuple[Model, float, float]:
    """Return the model, its error and its CPU seconds."""
    test, measurements = data
    kan_engine.warm_up(kan_engine.RunSpec(task=problem.task))
    start_time = time.process_time()
    model = kan_engine.fit(measurements, spec).model
    seconds = time.process_time() - start_time
    return model, problem.compute_error(test, model.predict(test).columns), seconds


def score_problems(problems: Sequence[Problem], options: argparse.Namespace) -> None:
    for problem in problems:
        if options.problem and problem.id not in options.problem:
            continue
        spec = {"task": problem.task | {"tolerance": options.tolerance}, "seed": options.seed}
        model, error, seconds = solve_problem(problem, spec, problem.sample_data(options.seed))
        report = model.card.pde
        constants = "".join(
            f", {name} off by {report.constants[name].value / value - 1:.2%} "
            f"(standard error {(report.constants[name].standard_error or 0) / value:.2%})"
            for name, value in (problem.constants or {}).items()
        )
        print(
            f"{problem.id}: {error:.1e} (estimated {report.error_estimate:.1e}) in "
            f"{seconds:.1f} s, {model.card.parameters:,} parameters, {len(report.windows) + 1} "
            f"window(s){constants}{'' if report.converged else ', not converged'}",
            flush=True,
        )


def compare_layers(options: argparse.Namespace) -> None:
    """Train the runs of `POST /v1/comparisons` with its default lineup."""
    for problem in (PROBLEMS[name] for name in options.problem or ("poisson", "burgers")):
        comparison = ComparisonSpec(
            task=problem.task,
            lineup={"parameters": [200]},
            training={"max_steps": 100},
            seeds=SEED_COUNT,
        )
        data = problem.sample_data(options.seed)
        shape = comparison.task.get_network_shape(EMPTY_PROFILE)
        for runs in plan_runs(comparison, EMPTY_PROFILE):
            models, errors, _ = zip(
                *(solve_problem(problem, run, data) for run in runs), strict=True
            )
            print(
                f"{problem.id}: {format_network_label(runs[0].network, *shape)}, "
                f"{models[0].card.parameters} parameters: {statistics.median(errors):.1e} "
                f"({min(errors):.1e}, {max(errors):.1e})",
                flush=True,
            )


def compare_peers(options: argparse.Namespace) -> None:
    problem, times = PROBLEMS["burgers"], []
    data = problem.sample_data(options.seed)
    for seed in range(options.seed, options.seed + SEED_COUNT):
        spec = {"task": problem.task | {"tolerance": PEER_ERROR}, "seed": seed}
        _, error, seconds = solve_problem(problem, spec, data)
        times.append(seconds if error <= PEER_ERROR else float("inf"))
        print(f"kansmith, seed {seed}: {error:.1e} in {seconds:.2f} s", flush=True)
    seconds = statistics.median(times)
    for name in options.peer or PEERS:
        monitor = Monitor(data[0], PEER_ERROR, PEER_TIME_FACTOR * seconds)
        PEERS[name](monitor, options.seed)
        outcome = "reached" if monitor.best_error <= PEER_ERROR else "was stopped at"
        print(
            f"{name} {outcome} {monitor.best_error:.1e} after {monitor.seconds:.0f} s, "
            f"{monitor.seconds / seconds:.0f} times Kansmith's median",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pdes", description=__doc__)
    parser.add_argument("--problem", choices=PROBLEMS, action="append")
    parser.add_argument("--tolerance", type=float, help="for standard and further")
    parser.add_argument("--peer", choices=PEERS, action="append")
    suites = {
        "standard": lambda options: score_problems(STANDARD_PROBLEMS, options),
        "further": lambda options: score_problems(FURTHER_PROBLEMS, options),
        "layers": compare_layers,
        "peers": compare_peers,
    }
    run_suites(parser, suites, {})


if __name__ == "__main__":
    main()
