"""Latency of listing runs, by the number of stored runs.

python -m benchmarks.listing --sizes 1000 100000 --on embedded
"""

import argparse
import statistics
import time

from sqlalchemy import insert, text

from benchmarks.deployments import BACKENDS, create_deployment
from tests.support.jobs import QUICK, TASK, create_table


def insert_run_copies(store, run_id, count):
    """Store `count` copies of a finished run, and return their ids."""
    from kan_store.tables import Run

    with store.database.read() as session:
        run = session.get(Run, run_id)
    columns = {column.name: getattr(run, column.name) for column in Run.__table__.columns}
    run_ids = [Run.new_id() for _ in range(count)]
    for offset in range(0, count, 2_000):
        with store.database.write() as session:
            session.execute(
                insert(Run),
                [columns | {"id": run_id} for run_id in run_ids[offset : offset + 2_000]],
            )
    if not store.database.is_sqlite:
        with store.database.write() as session:
            session.execute(text("ANALYZE"))  # As autovacuum would have by now.
    return run_ids


def measure_median_ms(call, repeats=30):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 100_000])
    parser.add_argument("--on", choices=BACKENDS, default="embedded")
    options = parser.parse_args()
    with create_deployment(options.on) as deployment:
        deployment.serve()
        api = deployment.workspace()
        dataset = api.upload(create_table())
        run_ids = [api.train(dataset, TASK, **QUICK)["id"]]
        for size in sorted(options.sizes):
            run_ids += insert_run_copies(deployment.store, run_ids[0], size - len(run_ids))
            queries = {
                "first page": {},
                "middle page": {"after": run_ids[size // 2]},
                "succeeded": {"status": "succeeded"},
                "failed (none)": {"status": "failed"},
                "of a dataset": {"dataset_id": dataset["id"]},
                "of an unused dataset": {"dataset_id": api.upload(create_table())["id"]},
            }
            times = {
                name: measure_median_ms(
                    lambda q=query: api.get("/v1/runs", params=q).raise_for_status()
                )
                for name, query in queries.items()
            }
            times["a whole small run"] = measure_median_ms(
                lambda: api.train(dataset, TASK, **QUICK), 9
            )
            print(f"{size:>7} runs: " + ", ".join(f"{k} {v:.1f} ms" for k, v in times.items()))


if __name__ == "__main__":
    main()
