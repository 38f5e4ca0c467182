"""Abusive requests beside steady one-row predictions, under a memory cap on the API.

python -m benchmarks.abuse [--seconds 8] [SCENARIO ...]

Each scenario repeats for at least `--seconds`. It passes if every request is answered or refused
with a problem document, the API and its job processes stay within the cap, and the predictions' p99
stays within 5x of the idle p99 measured just before. The exit status is 1 if any fails.
"""

import argparse
import multiprocessing
import os
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

from benchmarks.abusive_requests import SCENARIOS, fit_small_model, upload_model
from benchmarks.deployments import create_deployment
from benchmarks.raw_http import RawRequest

MEMORY_CAP_BYTES = 3 * 10**9
MAX_P99_RATIO = 5
PROBE_INTERVAL_SECONDS = 0.002
MAX_DRAIN_SECONDS = 10
"""How long the API may stay busy after the last client has left."""


def receive_message(connection):
    with suppress(EOFError):
        return connection.recv()


def run_probe(connection, request):
    """Between each two messages on `connection`, predict steadily and send back the latencies."""
    while receive_message(connection):
        latencies = []
        while not connection.poll(PROBE_INTERVAL_SECONDS):
            start_time = time.perf_counter()
            request()
            latencies.append(time.perf_counter() - start_time)
        connection.recv()
        connection.send(latencies)


class Probe:
    """Predicts from its own process, so that the load generator's GIL does not delay it."""

    def __init__(self, request):
        context = multiprocessing.get_context("spawn")
        self._connection, child_end = context.Pipe()
        context.Process(target=run_probe, args=(child_end, request), daemon=True).start()
        child_end.close()

    def measure_during(self, function):
        """Return the p99 and the maximum latency while `function` runs."""
        self._connection.send(True)
        function()
        self._connection.send(False)
        return np.quantile(self._connection.recv(), [0.99, 1])


class MemoryCap:
    """Kills the API when its processes use more than the cap. Shared libraries count once."""

    def __init__(self, process):
        self._process = process
        self.peak_bytes = 0
        threading.Thread(target=self._enforce_cap, daemon=True).start()

    def list_processes(self):
        return [self._process, *self._process.children()]

    def _enforce_cap(self):
        while self._process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = self.list_processes()
                for _ in range(20):
                    usages = [process.memory_info() for process in processes]
                    total_bytes = sum(usage.rss - usage.shared for usage in usages)
                    total_bytes += max(usage.shared for usage in usages)
                    self.peak_bytes = max(self.peak_bytes, total_bytes)
                    if total_bytes > MEMORY_CAP_BYTES:
                        self._process.kill()
                    time.sleep(0.02)


def measure_drain_seconds(memory_cap):
    """Return how long the API's processes go on using the CPU."""

    def read_cpu_seconds():
        with suppress(psutil.NoSuchProcess):
            return sum(sum(process.cpu_times()[:2]) for process in memory_cap.list_processes())
        return -1

    start_time = time.monotonic()
    while (elapsed := time.monotonic() - start_time) < 2 * MAX_DRAIN_SECONDS:
        cpu_seconds = read_cpu_seconds()
        time.sleep(0.5)
        if abs(read_cpu_seconds() - cpu_seconds) < 0.025:
            break
    return elapsed


def run_scenario(name, send_requests, probe, memory_cap, seconds):
    """Print one row of results, and return whether the scenario passed."""
    outcomes = Counter()

    def repeat_requests():
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            outcomes.update(send_requests())

    idle_p99, _ = probe.measure_during(lambda: time.sleep(seconds / 2))
    memory_cap.peak_bytes = 0
    p99, maximum = probe.measure_during(repeat_requests)
    drain_seconds = measure_drain_seconds(memory_cap)
    has_passed = (
        p99 <= MAX_P99_RATIO * idle_p99
        and memory_cap.peak_bytes <= MEMORY_CAP_BYTES
        and drain_seconds <= MAX_DRAIN_SECONDS
        and not any(outcome.startswith("5") or "memory" in outcome for outcome in outcomes)
    )
    print(
        f"{name:<14}{'pass' if has_passed else 'FAIL':<6}{idle_p99 * 1e3:>9.2f}{p99 * 1e3:>9.2f}"
        f"{p99 / idle_p99:>7.1f}{maximum * 1e3:>9.0f}{memory_cap.peak_bytes / 1e6:>9,.0f}"
        f"{drain_seconds:>9.1f}  {', '.join(f'{n} x {key}' for key, n in outcomes.items())}",
        flush=True,
    )
    return has_passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--seconds", type=float, default=8)
    arguments = parser.parse_args()
    with create_deployment() as server:
        server.store.migrate()
        memory_cap = MemoryCap(server.serve("api"))
        api = server.workspace()
        path = f"{upload_model(api, fit_small_model())}/predict"
        probe = Probe(RawRequest(server.port, path, {"rows": [{"x": 0.5}]}, api.key))
        api.json("POST", path, json={"rows": [{"x": 0.5}]})
        probe.measure_during(lambda: time.sleep(5))
        os.nice(10)  # A real load generator would not take the server's cores.
        print(f"{'':<20} idle p99   p99 ms  ratio   max ms  peak MB  drain s  responses")
        results = [
            run_scenario(name, SCENARIOS[name](server, api), probe, memory_cap, arguments.seconds)
            for name in arguments.scenarios or SCENARIOS
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
