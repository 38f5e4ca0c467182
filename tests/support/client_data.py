"""Data with known answers, and settings that fit it quickly, for the SDK's and CLI's tests."""

import numpy as np
import pandas as pd
import pytest

from kansmith import KansmithError

ONE_LAYER = {"layers": [{"kind": "add"}]}
TABLE_SETTINGS = {"network": ONE_LAYER, "training": {"max_steps": 30}}
ODE_SETTINGS = {"network": ONE_LAYER, "training": {"max_steps": 60}}
DOSE_SETTINGS = {
    "time": "t",
    "series": "subject",
    "states": "C",
    "known": {"C": "-ke*C"},
    "learned": [],
    "events": {"column": "dose", "state": "C"},
    "per_series": "ke",
}
ELIMINATION_RATES = {"p": 0.2, "q": 0.3, "r": 0.25, "s": 0.36}
PDE_SETTINGS = {
    "domain": {"x": (0, 2)},
    "fields": "u",
    "equations": "diff(u, x, 2) = -u",
    "conditions": ["x=0: u = 0", "x=2: u = sin(2)"],
    "tolerance": 1e-3,
}


def raises_code(code):
    return pytest.raises(KansmithError, check=lambda error: error.code == code)


def compute_target(frame):
    return 3 * frame["a"] + frame["b"] ** 2


def make_table(rows=200):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (rows, 2)), columns=["a", "b"])
    return frame.assign(y=compute_target(frame))


def make_oscillator():
    t = np.arange(100) / 10
    return pd.DataFrame({"t": t, "x": np.cos(t), "v": -np.sin(t)})


def make_decay():
    t = np.linspace(0, 4, 40)
    y = 5 * np.exp(-0.7 * t) + np.random.default_rng(0).normal(0, 0.05, len(t))
    return pd.DataFrame({"t": t, "y": y, "y_sd": 0.05})


def make_subject(name, elimination_rate):
    """Doses of 10 at the times 0 and 4, with 1% noise."""
    t = np.arange(9.0)
    level = sum(10 * np.exp(-elimination_rate * (t - at)) * (t >= at) for at in (0, 4))
    noise = np.random.default_rng(ord(name)).normal(1, 0.01, len(t))
    dose = np.where(np.isin(t, (0, 4)), 10, np.nan)
    return pd.DataFrame({"subject": name, "t": t, "C": level * noise, "dose": dose})


def make_doses():
    return pd.concat([make_subject(*item) for item in ELIMINATION_RATES.items()], ignore_index=True)


def make_integrals(sample_count=20):
    """Samples of a function `a` and its integral `u`."""
    x, weights = np.linspace(0, 1, 12), np.random.default_rng(0).normal(size=(sample_count, 2))
    samples = [
        pd.DataFrame({"sample": index, "x": x, "a": p + 2 * q * x, "u": p * x + q * x**2})
        for index, (p, q) in enumerate(weights)
    ]
    return pd.concat(samples, ignore_index=True)
