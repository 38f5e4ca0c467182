"""Generated tables, and a short way to fit one."""

import numpy as np
import pandas as pd
import pytest

import kan_engine

SMALL = {"layers": [{"kind": "add", "width": 2}, {"kind": "add"}]}
ADDITIVE = {"layers": [{"kind": "add"}]}


def make_sine_table(rows=240, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(-1, 1, (2, rows))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) + b**2 + noise * rng.normal(size=rows)})


def fit_regression(frame, network=None, task=None, parent=None, progress=None, **spec):
    task = {"kind": "regression", "targets": ["y"]} | (task or {})
    spec = {"task": task, "network": network} | spec
    return kan_engine.fit(frame, spec, parent=parent, progress=progress).model


def compute_rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame).columns["y"] - frame.y) ** 2))


def raises_input_error(code, *named):
    """Expect an `InputError` with `code` whose detail contains each of the `named` values."""
    return pytest.raises(
        kan_engine.InputError,
        check=lambda error: error.code == code and all(name in error.detail for name in named),
    )
