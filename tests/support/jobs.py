"""Small tables, and runs on them of known length."""

import numpy as np
import pandas as pd

TASK = {"kind": "regression", "targets": ["y"]}
ODE_TASK = {"kind": "ode", "time": "t", "states": ["u"]}
NETWORK = {"layers": [{"kind": "add", "width": 2}, {"kind": "add"}]}


def create_table(rows=60):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, rows))
    return pd.DataFrame({"a": a, "b": b, "y": np.sin(2 * a) + b**2})


def create_trajectory():
    t = np.linspace(0, 4, 40)
    return pd.DataFrame({"t": t, "u": 3 * np.exp(-t / 2)})


def create_adam_settings(steps):
    """The settings of a run that nothing stops early."""
    training = {"optimizer": "adam", "max_steps": steps, "patience": 0, "max_seconds": 3600}
    return {"network": NETWORK, "training": training | {"learning_rate": 0.01}}


SHORT = {"network": NETWORK, "training": {"max_steps": 30}}
QUICK = create_adam_settings(20)
ENDLESS = create_adam_settings(100_000_000)
