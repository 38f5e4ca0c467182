"""Time implementations on the same cases, each in a new process, and print their ratios."""

import multiprocessing
import os
import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

type TimedCall = Callable[[], object]
type Implementation = Callable[[Any], TimedCall | None]
"""Prepares a case and returns the call to time, or None if the case is unsupported."""

KANSMITH = "kansmith"


class Timing(NamedTuple):
    cold_seconds: float
    """Includes compilation and loading."""
    warm_seconds: list[float]
    peak_rss_mb: float
    """Of the process, up to and including this case."""

    @property
    def median(self) -> float:
        return statistics.median(self.warm_seconds)


def run_isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a new process pinned to one core. Return None if a module is missing."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_pin_to_one_core) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except ModuleNotFoundError as error:
            print(f"Skipped, as {error.name} is missing: install the `peers` extra")
            return None


def _pin_to_one_core() -> None:
    # JAX has no setting for its threads.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def measure_seconds(call: TimedCall) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def get_peak_rss_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _time_cases(
    implementation: Implementation, cases: Sequence[Any], min_seconds: float
) -> list[Timing | None]:
    timings: list[Timing | None] = []
    for case in cases:
        if (call := implementation(case)) is None:
            timings.append(None)
            continue
        cold_seconds, warm_seconds = measure_seconds(call), [measure_seconds(call)]
        while sum(warm_seconds) < min_seconds:
            warm_seconds.append(measure_seconds(call))
        timings.append(Timing(cold_seconds, warm_seconds, get_peak_rss_mb()))
    return timings


def compare_timings(
    title: str,
    cases: Sequence[Any],
    implementations: Mapping[str, Implementation],
    min_seconds: float = 0.4,
) -> None:
    """For each case, print every implementation's time and its ratio to Kansmith's."""
    print(f"\n{title}")
    results = {
        name: run_isolated(_time_cases, implementation, cases, min_seconds)
        for name, implementation in implementations.items()
    }
    for index, case in enumerate(cases):
        print(f"  {case}")
        timed = {
            name: timings[index] for name, timings in results.items() if timings and timings[index]
        }
        for name, timing in sorted(timed.items(), key=lambda item: item[1].median):
            print_timing(name, timing, timed[KANSMITH])


def print_timing(name: str, timing: Timing, baseline: Timing, note: str = "") -> None:
    """The ratio's range divides each quartile by the opposite quartile of `baseline`."""
    low, high = _compute_quartiles(timing.warm_seconds)
    baseline_low, baseline_high = _compute_quartiles(baseline.warm_seconds)
    ratio_range = f"{low / baseline_high:.2f}-{high / baseline_low:.2f}"
    ratio = f"{timing.median / baseline.median:.2f}x ({ratio_range})"
    print(
        f"    {name:<22}{1e3 * timing.median:>11.2f} ms  {'' if timing is baseline else ratio:<24}"
        f"cold {timing.cold_seconds:>7.3f} s  peak {timing.peak_rss_mb:>5.0f} MB  {note}",
        flush=True,
    )


def _compute_quartiles(times: Sequence[float]) -> tuple[float, float]:
    ordered = sorted(times)
    return ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]
