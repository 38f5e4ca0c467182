"""Many small runs on two workers, with random kills and steady predictions.

    python -m benchmarks.soak --runs 1000 --kill-every 10

Exits with status 1 if a run is lost or duplicated, or a prediction is wrong.
"""

import argparse
import random
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress

import httpx
import psutil
from sqlalchemy import func, select

from benchmarks.deployments import BACKENDS, create_deployment
from tests.support.jobs import TASK, create_adam_settings, create_table

RUN_SPEC = create_adam_settings(200)
ROWS = [{"a": 0.1, "b": 0.2}]
MAX_RUNS_IN_FLIGHT = 8


class SoakTest:
    def __init__(self, deployment, seed):
        self.deployment, self.rng = deployment, random.Random(seed)
        self.done = threading.Event()
        self.kills, self.predictions, self.latencies = Counter(), Counter(), []
        self.memory = defaultdict(list)
        deployment.store.migrate()
        self.workers = [deployment.start("worker") for _ in range(2)]
        self.api_process = deployment.serve("api")
        self.api = deployment.workspace()
        self.dataset = self.api.upload(create_table())
        self.reference = self.api.train(self.dataset, TASK, **RUN_SPEC)
        self.expected = self.api.predict(self.reference["model_id"], ROWS)

    def submit_runs(self, count):
        """Keep `MAX_RUNS_IN_FLIGHT` runs active. A retried submit reuses its idempotency key."""
        body, run_ids = {"dataset_id": self.dataset["id"], "task": TASK, **RUN_SPEC}, []
        for index in range(count):
            key = {"Idempotency-Key": str(index)}
            run = retry_on_disconnect(self.api.json, "POST", "/v1/runs", json=body, headers=key)
            run_ids.append(run["id"])
            if len(run_ids) > MAX_RUNS_IN_FLIGHT:
                self._wait_for_run(run_ids[-MAX_RUNS_IN_FLIGHT])
        for run_id in run_ids:
            self._wait_for_run(run_id)
        return run_ids

    def kill_processes(self, seconds):
        from tests.support.cluster import find_training_child
        from tests.support.deployment import kill_process_tree

        while not self.done.wait(seconds):
            component = self.rng.choice(["child", "worker", "api"])
            self.kills[component] += 1
            index = self.rng.randrange(len(self.workers))
            if component == "child":
                find_training_child(self.workers[index]).kill()
            elif component == "worker":
                kill_process_tree(self.workers[index])
                self.workers[index] = self.deployment.start("worker")
            else:
                kill_process_tree(self.api_process)
                self.api_process = self.deployment.serve("api")

    def send_predictions(self):
        while not self.done.wait(0.02):
            start_time = time.perf_counter()
            try:
                correct = self.api.predict(self.reference["model_id"], ROWS) == self.expected
            except httpx.TransportError:
                self.predictions["refused while the API was down"] += 1
            except AssertionError:
                self.predictions["wrong"] += 1
            else:
                self.predictions["correct" if correct else "wrong"] += 1
                self.latencies.append(time.perf_counter() - start_time)

    def sample_memory(self):
        while not self.done.wait(1):
            with suppress(psutil.Error):
                children = [child for worker in self.workers for child in worker.children()]
                processes_by_role = {
                    "api": [self.api_process],
                    "worker": self.workers,
                    "child": children,
                }
                for role, processes in processes_by_role.items():
                    for process in processes:
                        if rss_bytes := process.memory_info().rss:
                            self.memory[role, process.pid].append(rss_bytes / 2**20)

    def count_faults(self, run_ids):
        """Count the runs that differ from the reference run, which had no faults."""
        from kan_store.tables import Model, Run, Step
        from tests.support.rows import fetch_rows

        store = self.deployment.store
        runs = {run.id: run for run in fetch_rows(store, Run, Run.id != self.reference["id"])}
        with store.database.read() as session:
            models = Counter(session.scalars(select(Model.run_id)))
            steps = dict(
                session.execute(select(Step.run_id, func.count()).group_by(Step.run_id)).all()
            )
        succeeded = [run for run in runs.values() if run.status == "succeeded"]
        print(f"runs started more than once: {sum(run.attempt > 1 for run in runs.values())}")
        return {
            "lost": len(set(run_ids) - {run.id for run in succeeded}),
            "duplicated runs": len(runs.keys() - set(run_ids)),
            "duplicated models": sum(count > 1 for count in models.values()),
            "wrong step count": sum(steps[r.id] != steps[self.reference["id"]] for r in succeeded),
            "wrong training error": sum(
                run.metrics.train.rmse != self.reference["metrics"]["train"]["rmse"]
                for run in succeeded
            ),
            "wrong predictions": self.predictions["wrong"],
        }

    def report_memory(self):
        """Report each role's longest-lived process, since restarts would hide a leak."""
        for role in ("api", "worker", "child"):
            sizes = max((v for (name, _), v in self.memory.items() if name == role), key=len)
            quartiles = ", ".join(f"{sizes[(len(sizes) - 1) * n // 4]:.0f}" for n in (1, 2, 3, 4))
            print(f"{role} memory at each quarter of a lifetime of {len(sizes)} s: {quartiles} MiB")

    def _wait_for_run(self, run_id):
        retry_on_disconnect(self.api.wait, {"id": run_id, "status": "queued"})


def retry_on_disconnect(call, *arguments, **options):
    while True:
        with suppress(httpx.TransportError):
            return call(*arguments, **options)
        time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--kill-every", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--on", choices=BACKENDS, default="servers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with create_deployment(options.on) as deployment:
        soak = SoakTest(deployment, options.seed)
        tasks = (
            lambda: soak.kill_processes(options.kill_every),
            soak.send_predictions,
            soak.sample_memory,
        )
        threads = [threading.Thread(target=task, daemon=True) for task in tasks]
        start_time = time.monotonic()
        for thread in threads:
            thread.start()
        run_ids = soak.submit_runs(options.runs)
        print(f"{options.runs} runs in {time.monotonic() - start_time:.0f} s")
        soak.done.set()
        for thread in threads:
            thread.join()
        print(f"kills: {dict(soak.kills)}\npredictions: {dict(soak.predictions)}")
        print(f"median prediction: {1000 * statistics.median(soak.latencies):.1f} ms")
        soak.report_memory()
        print(faults := soak.count_faults(run_ids))
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
