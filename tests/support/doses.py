"""Oral dosing with a closed-form solution, as NONMEM-style tables."""

import numpy as np
import pandas as pd

from tests.support.dynamics import fit

CONSTANTS = {"ka": 1.2, "V": 30.0, "ke": 0.15}
DOSES = {0: 100, 12: 150}
TIMES = np.array([0.25, 0.5, 1, 2, 4, 7, 11, 12.5, 14, 18, 24, 30])
ORAL_TASK = {
    "hidden_states": ["gut"],
    "known": {"gut": "-ka*gut", "C": "ka*gut/V - ke*C"},
    "learned": [],
    "events": [{"column": "amount", "state": "gut"}],
    "initial": {"C": 0},
}


def compute_concentrations(times, doses=DOSES, **changes):
    ka, volume, ke = (CONSTANTS | changes).values()
    ages = (np.asarray(times, float)[:, None] - np.array(list(doses))).clip(min=0)
    curves = ka / volume / (ka - ke) * (np.exp(-ke * ages) - np.exp(-ka * ages))
    return curves @ np.array(list(doses.values()))


def make_dose_table(noise=0.0, seed=0, times=TIMES, **changes):
    errors = noise * np.random.default_rng(seed).standard_normal(len(times))
    measured = pd.DataFrame({"t": times, "C": compute_concentrations(times, **changes) + errors})
    doses = pd.DataFrame({"t": list(DOSES), "amount": list(DOSES.values())})
    return pd.concat([doses, measured]).sort_values("t", kind="stable")


def fit_oral_doses(frame, task=None, **spec):
    return fit(frame, ["C"], ORAL_TASK | (task or {}), **spec)


def list_dose_events(doses):
    return [{"time": time, "amount": amount} for time, amount in doses.items()]
