"""Service overhead for a run: startup, submit to first step, end to response, and crash recovery.

python -m benchmarks.queueing
"""

import argparse
import statistics
import subprocess
import sys
import time
from datetime import datetime
from functools import partial

from benchmarks.deployments import BACKENDS, create_deployment
from tests.support.jobs import ENDLESS, TASK, create_adam_settings, create_table
from tests.support.waiting import wait_until

RUN_SPEC = create_adam_settings(300)


def measure_torch_import():
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.perf_counter() - start_time


def measure_first_step_latency(api, dataset):
    """Seconds from the submit until the event stream delivers the first step."""
    start_time = time.perf_counter()
    run = api.submit(dataset, TASK, **RUN_SPEC)
    with api.stream("GET", f"/v1/runs/{run['id']}/events") as stream:
        next(line for line in stream.iter_lines() if line == "event: step")
        seconds = time.perf_counter() - start_time
    api.wait(run)
    return seconds


def measure_response_latency(api, dataset):
    """Seconds from the run's `finished_at` until the `Prefer: wait` response arrives."""
    run = api.train(dataset, TASK, **RUN_SPEC)
    return time.time() - datetime.fromisoformat(run["finished_at"]).timestamp()


def measure_recovery_time(deployment, server, api, dataset):
    """Kill all processes. Return the seconds from their restart until training resumes."""
    from tests.support.deployment import kill_process_tree

    run = api.submit(dataset, TASK, **ENDLESS)
    wait_until(lambda: api.refresh(run)["step"])
    kill_process_tree(server)
    start_time = time.perf_counter()
    deployment.serve()
    wait_until(lambda: api.refresh(run)["attempt"] == 2, interval=0.1)
    return time.perf_counter() - start_time


def summarize_latencies(measure, repeats):
    times = []
    for index in range(repeats):
        time.sleep(0.1 + 0.007 * index)  # Varies the phase of the idle worker's polling.
        times.append(1000 * measure())
    return f"median {statistics.median(times):.0f} ms ({min(times):.0f} to {max(times):.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    repeats = parser.parse_args().repeats
    torch_seconds = statistics.median(measure_torch_import() for _ in range(3))
    print(f"import torch: {torch_seconds:.2f} s")
    for backend in BACKENDS:
        with create_deployment(backend) as deployment:
            report_latencies(backend, deployment, torch_seconds, repeats)


def report_latencies(backend, deployment, torch_seconds, repeats):
    start_time = time.perf_counter()
    server = deployment.serve()
    ready_seconds = time.perf_counter() - start_time
    api = deployment.workspace()
    wait_until(lambda: api.json("GET", "/readyz")["workers"], interval=0.05)
    startup_seconds = {"ready": ready_seconds, "worker warm": time.perf_counter() - start_time}
    for name, seconds in startup_seconds.items():
        print(f"{backend}: {name} after {seconds:.2f} s, {seconds / torch_seconds:.1f}x the import")
    dataset = api.upload(create_table())
    api.train(dataset, TASK, **RUN_SPEC)
    for name, measure in {
        "to first step": measure_first_step_latency,
        "end to response": measure_response_latency,
    }.items():
        print(f"{backend}: {name}: {summarize_latencies(partial(measure, api, dataset), repeats)}")
    print(f"{backend}: recovery: {measure_recovery_time(deployment, server, api, dataset):.1f} s")


if __name__ == "__main__":
    main()
