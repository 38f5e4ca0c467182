"""Recovery rate of known laws by the default sparsify, prune and symbolify edits.

    python -m benchmarks.editing [--seeds 10]

A law is recovered if the formula is correct on twice the training range.
"""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd

import kan_engine

ADD = {"kind": "add"}
LAYERS_BY_LAW: dict[str, list[dict[str, Any]]] = {
    "exp(sin(3.141592653589793*x) + y**2)": [ADD | {"width": 5}, ADD],
    "sin(3*x) + y**2 + 0.5*z": [ADD | {"width": 5}, ADD],
    "x*y": [{"kind": "mult", "width": 4}, ADD],
    "exp(-x)*sin(2*y + 1)*(z + 2)": [{"kind": "lean", "multiplied": 3}],
}
EDITS = [{"kind": "sparsify"}, {"kind": "prune"}, {"kind": "symbolify"}]
TASK = {"kind": "regression", "targets": ["f"]}


def recover_law(law: str, basis: str, seed: int) -> tuple[bool, float]:
    """Return whether the law was recovered, and the CPU time of the edits in seconds."""
    points = pd.DataFrame(np.random.default_rng(seed).uniform(-1, 1, (500, 3)), columns=[*"xyz"])
    frame, network = (
        points.assign(f=points.eval(law)),
        {"basis": basis, "layers": LAYERS_BY_LAW[law]},
    )
    parent = kan_engine.fit(frame, {"task": TASK, "network": network, "seed": seed}).model
    start_time = time.process_time()
    formula = kan_engine.fit(frame, {"task": TASK, "edits": EDITS}, parent=parent).formula_model
    seconds, expected = time.process_time() - start_time, (2 * points).eval(law)
    if formula is None:
        return False, seconds
    errors = formula.predict(2 * points).columns["f"] - expected
    return bool(np.abs(errors.to_numpy()).max() < 1e-3 * expected.std()), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    for law in LAYERS_BY_LAW:
        for basis in ("rbf", "bspline"):
            found, seconds = zip(
                *(recover_law(law, basis, seed) for seed in range(seeds)), strict=True
            )
            print(f"{law:38}{basis:9}{sum(found)}/{seeds}  {np.median(seconds):.1f} s", flush=True)


if __name__ == "__main__":
    main()
