"""Whole fits on a GPU, beside the same machine's CPU."""

import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

import kan_engine
from benchmarks import fits
from kan_engine.data.profile import profile_frame
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt
from kan_engine.optim.lockstep import run_in_lockstep
from kan_engine.optim.loop import train
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.spec.devices import prefers_gpu
from kan_engine.warmup import prepare_cuda

TASK = {"kind": "regression", "targets": ["y"]}
SEED_COUNT = 32
SEED_NETWORK = {"layers": [{"kind": "add", "width": 9}, {"kind": "add"}]}
"""486 parameters on eight inputs."""


def make_friedman_table(row_count: int, input_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return Friedman's function of five of the inputs under noise of size 1, and without it."""
    generator = np.random.default_rng(0)
    x = generator.random((input_count, row_count))
    law = 10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]
    frame = pd.DataFrame(x.T, copy=False).add_prefix("x")
    return frame.assign(y=law + generator.normal(size=row_count)), law


def measure_seconds[Result](call: Callable[[], Result]) -> tuple[float, Result]:
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def time_seeds() -> None:
    print(f"\n{SEED_COUNT} seeds of a 486-parameter network under LM, against one seed")
    prepare_cuda()
    spec = kan_engine.NetworkSpec.model_validate(SEED_NETWORK)
    for row_count in (300, 1000, 3000):
        x = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (row_count, 8))).cuda()
        rows = Rows(x, (2 * x[:, :1] * x[:, 1:2]).sin() + x[:, 2:3] ** 2)
        calls = [
            partial(_train_for_100_steps, kan_engine.Network.build(spec, x, 1, seed), rows)
            for seed in range(SEED_COUNT)
        ]
        _print_batch_ratio(f"100 steps on {row_count:,} rows", calls)
    frame = make_friedman_table(1000, 8)[0]
    specs = ({"task": TASK, "network": SEED_NETWORK, "seed": seed} for seed in range(SEED_COUNT))
    calls = [partial(kan_engine.fit, frame, spec | {"device": "cuda"}) for spec in specs]
    _print_batch_ratio("Whole runs on 1,000 noisy rows", calls)


def _train_for_100_steps(network: kan_engine.Network, rows: Rows) -> None:
    objective, optimizer = SquaredError(network, rows), BatchedLevenbergMarquardt()
    train(objective, network.weights, optimizer, steps=100, tolerance=0)


def _print_batch_ratio(title: str, calls: list[Any]) -> None:
    calls[0](), run_in_lockstep(calls)  # Captures the graphs.
    alone = statistics.mean(measure_seconds(call)[0] for call in calls[:4])
    together = measure_seconds(partial(run_in_lockstep, calls))[0]
    print(f"  {title}: {alone:.3f} s alone, {together:.3f} s together, {together / alone:.2f}x")


def time_million_rows() -> None:
    print("\nA default fit of a million rows by 20 inputs")
    _compare_devices(1_000_000, 20, {})


def time_routing() -> None:
    print('\nJobs on each side of the thresholds of "device": "auto"')
    wide = {"layers": [{"kind": "add", "width": 64}, {"kind": "add", "width": 64}, {"kind": "add"}]}
    adam = {"training": {"optimizer": "adam"}}
    for row_count, input_count, settings in (
        (300, 5, {}),
        (3000, 8, {}),
        (20_000, 8, {}),
        (1000, 8, {"network": SEED_NETWORK}),
        (20_000, 8, {"network": SEED_NETWORK}),
        (20_000, 8, {"network": SEED_NETWORK} | adam),
        (3000, 8, {"network": wide} | adam),
        (20_000, 8, {"network": SEED_NETWORK, "training": {"optimizer": "lbfgs"}}),
    ):
        _compare_devices(row_count, input_count, settings)


def _compare_devices(row_count: int, input_count: int, settings: dict[str, Any]) -> None:
    frame, law = make_friedman_table(row_count, input_count)
    profile = profile_frame(frame)
    spec = kan_engine.RunSpec.model_validate({"task": TASK} | settings).resolve_columns(profile)
    kan_engine.warm_up(spec), prepare_cuda()
    results, seconds = [], {}
    for device in ("cuda", "cpu"):
        run = partial(kan_engine.fit, frame, spec.model_copy(update={"device": device}))
        seconds[device], (model, *_) = measure_seconds(run)
        rmse = math.sqrt(np.mean((model.predict(frame).columns["y"] - law) ** 2))
        results.append(f"{device} {seconds[device]:.2f} s, RMSE {rmse:.4f}")
    parameters = spec.count_given_parameters(profile)
    network = f"{parameters:,} parameters" if parameters else "default search"
    print(
        f"  {row_count:,} x {input_count}, {network}, {spec.training.optimizer}: "
        f"{'; '.join(results)}; {seconds['cpu'] / seconds['cuda']:.2f}x; "
        f"auto chooses {'cuda' if prefers_gpu(spec, profile) else 'cpu'}",
        flush=True,
    )


def time_schroedinger() -> None:
    print("\nThe Schrödinger surrogate")
    kan_engine.warm_up(), prepare_cuda()
    medians = {}
    for device in ("cuda", "cpu"):
        attempt = fits.prepare_kansmith_fit(fits.build_schroedinger_case(device))
        times, errors = zip(
            *(measure_seconds(partial(attempt, s, 60)) for s in range(3)), strict=True
        )
        medians[device] = statistics.median(times)
        print(f"  {device}: {medians[device]:.2f} s, largest MSE {max(errors):.1e}", flush=True)
    print(f"  {medians['cpu'] / medians['cuda']:.1f}x")
