"""The memory of one warm training process over many small runs of mixed kinds.

    python -m benchmarks.soak_memory --runs 1000

Every run has new data, so no cache can hide growth. The slope leaves out the first fifth of the
runs, in which the process loads its kernels.
"""

import argparse

import numpy as np
import pandas as pd

from benchmarks.deployments import create_deployment
from tests.support.jobs import NETWORK, ODE_TASK, SHORT, TASK

TYPED_RATES = {"known": {"u": "-k*u"}, "learned": []}
SEARCH = {"formula": True, "network": NETWORK, "training": {"optimizer": "lm", "patience": 3}}


def create_run(index):
    """Return a table, a task and its settings. Half of the runs are formula searches."""
    rng = np.random.default_rng(index)
    (a, b, c), k = rng.uniform(1, 3, (3, 200)), rng.uniform(0.5, 1.5)
    inputs, times = pd.DataFrame({"a": a, "b": b, "c": c}), np.linspace(0, 3, 20)
    decay = pd.DataFrame({"t": times, "u": np.exp(-k * times)})
    classes = {"kind": "classification", "target": "y"}
    typed = {"formula": {"expressions": {"y": "top*a/(half + a)"}}}
    runs = [
        (inputs.assign(y=k * a * np.exp(-b)), TASK, SEARCH),
        (inputs.assign(y=np.sin(k * a) + b), TASK, SHORT),
        (inputs.assign(y=k * a * b / c), TASK, SEARCH),
        (inputs.assign(y=a / (k + a) + rng.normal(0, 0.01, len(a))), TASK, typed),
        (inputs.assign(y=np.sin(a) + k * b * c), TASK, SEARCH),
        (decay, ODE_TASK | TYPED_RATES, {}),
        (inputs.assign(y=k * a * np.exp(-c) + b), TASK, SEARCH),
        (inputs.assign(y=np.where(a > k * b, "high", "low")), classes, SHORT),
        (inputs.assign(y=k * np.exp(-a) * b**2), TASK, SEARCH),
        (decay, ODE_TASK, SHORT),
    ]
    return runs[index % len(runs)]


def main():
    from tests.support.cluster import find_training_child

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    run_count, sizes = parser.parse_args().runs, []
    with create_deployment(lease_seconds=600, warm_up=False) as deployment:
        child = find_training_child(deployment.serve())
        api = deployment.workspace()
        for index in range(run_count):
            table, task, settings = create_run(index)
            api.train(table, task, **settings)
            sizes.append(child.memory_info().rss / 2**20)
            if len(sizes) % max(run_count // 10, 1) == 0:
                print(f"after {len(sizes)} runs: {sizes[-1]:.0f} MiB", flush=True)
    warm_sizes = sizes[run_count // 5 :]
    slope = np.polyfit(np.arange(len(warm_sizes)), warm_sizes, 1)[0]
    print(f"warm: {min(warm_sizes):.0f} to {max(warm_sizes):.0f} MiB, {slope:+.3f} MiB a run")


if __name__ == "__main__":
    main()
