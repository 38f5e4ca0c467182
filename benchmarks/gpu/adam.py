"""One float32 Adam step on a GPU, beside other KAN libraries and the bare matrix products."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from threading import Barrier, Lock

import torch

from benchmarks import steps
from benchmarks.steps import Case
from kan_engine.backends.graphs import capture_graph
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.objective import PenalizedObjective

SHAPES = (*steps.SHAPES, ((256, 512, 512, 10), 8192))
STEPS_PER_SAMPLE = 20
"""Steps between two waits for the device, as in a training loop."""
PEERS = {
    "inkan": partial(steps.prepare_spline_library_step, name="inkan"),
    "flashkan": partial(steps.prepare_spline_library_step, name="flashkan"),
    "jaxkan": steps.prepare_jaxkan_step,
}


def time_adam_steps() -> None:
    print("\nOne Adam step in float32, in ms. Ratios are to ours on B-splines.")
    cases = [Case(*shape, "bspline", grid, "cuda") for shape in SHAPES for grid in (5, 50)]
    peer_times = _time_peers(cases)
    for case in cases:
        ours = _measure_ms(_prepare_own_steps(case, "add"))
        others = {name: times[case] for name, times in peer_times.items() if case in times}
        others["bare products"] = _measure_ms(_prepare_bare_products(case))
        others["our RBFs"] = _measure_ms(_prepare_own_steps(case._replace(basis="rbf"), "add"))
        others["our LeanKAN"] = _measure_ms(_prepare_own_steps(case, "lean"))
        ratios = (f"{name} {ms:.3f} ({ms / ours:.2f}x)" for name, ms in others.items())
        print(f"  {case}: kansmith {ours:.3f};", ", ".join(ratios), flush=True)


def _prepare_own_steps(case: Case, kind: str) -> Callable[[], object]:
    problem = PenalizedObjective(case.build_objective(kind), None)
    optimizer = GraphedAdam(steps.LEARNING_RATE, case.row_count)
    weights = problem.objective.function.weights.detach()
    optimizer.begin_stage(steps=1)
    return lambda: optimizer.take_steps(problem, weights, STEPS_PER_SAMPLE)


def _prepare_bare_products(case: Case) -> Callable[[], object]:
    """They replay as a graph too, so that launches do not count."""
    return _repeat_step(capture_graph(steps.prepare_matrix_products(case), torch.device("cuda")))


def _repeat_step(step: Callable[[], object]) -> Callable[[], object]:
    return lambda: [step() for _ in range(STEPS_PER_SAMPLE)][-1]


def _measure_ms(take_steps: Callable[[], object], sample_count: int = 5) -> float:
    samples = []
    for _ in range(sample_count + 1):
        start = time.perf_counter()
        if wait := getattr(take_steps(), "block_until_ready", None):  # JAX has its own stream.
            wait()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return 1e3 * statistics.median(samples[1:]) / STEPS_PER_SAMPLE


def _time_peers(cases: list[Case]) -> dict[str, dict[Case, float]]:
    """Peers compile for seconds for each case. So they compile side by side, then time in turn."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    jobs = [(name, cases[start : start + 2]) for name in PEERS for start in range(0, len(cases), 2)]
    times: dict[str, dict[Case, float]] = {name: {} for name in PEERS}
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        locks = manager.Barrier(len(jobs)), manager.Lock()
        for (name, _), future in [(job, pool.submit(_time_peer, *job, *locks)) for job in jobs]:
            times[name] |= future.result()
    return times


def _time_peer(name: str, cases: list[Case], compiled: Barrier, device: Lock) -> dict[Case, float]:
    def measure_cases() -> dict[Case, float]:
        return {case: _measure_ms(_repeat_step(PEERS[name](case))) for case in cases}

    try:
        measure_cases()  # Fills the compilers' caches.
    except ModuleNotFoundError as error:
        print(f"  {name} is skipped, as {error.name} is missing.")
        return {}
    finally:
        compiled.wait()
    with device:
        return measure_cases()
