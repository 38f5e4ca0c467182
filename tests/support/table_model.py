"""A small table model with every type of input, trained through the API."""

from types import SimpleNamespace

import numpy as np
import pandas as pd

import kan_engine

QUICK = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 25}}
TARGET = "=Δp"


def make_input_rows(rows, seed=0):
    """`grade` is a category whose labels look like numbers and like a missing value."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "temp %": rng.uniform(-1, 1, rows),
            "lambda": rng.integers(1, 9, rows),
            "grade": rng.choice(["1", "02", "NA"], rows),
        }
    )


def create_served_model(api):
    """Train a model, and return its `id`, its `path`, and a downloaded copy as `local`."""
    frame = make_input_rows(300)
    offsets = frame.grade.map({"1": 0, "02": 1, "NA": 2})
    frame[TARGET] = frame["temp %"] ** 2 + frame["lambda"] / 4 + offsets
    content = frame.to_csv(index=False)
    dataset = api.json("POST", "/v1/datasets?types=grade:category", content=content)
    run = api.train(dataset, {"kind": "regression", "targets": [TARGET]}, **QUICK)
    path = f"/v1/models/{run['model_id']}"
    local = kan_engine.load_model(api.get(f"{path}/download").content)

    def predict_locally(rows):
        return local.predict(rows).columns[TARGET].tolist()

    return SimpleNamespace(
        id=run["model_id"], path=path, run=run, local=local, expected=predict_locally
    )
