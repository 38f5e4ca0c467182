"""Trajectories of known systems, and short ways to fit and simulate them."""

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp

import kan_engine
from kan_engine.spec.simulation import SimulationSpec

ADDITIVE = {"basis": "bspline", "grid": 3, "layers": [{"kind": "add"}]}
LINEAR = {"layers": [{"kind": "dense"}]}


def integrate(rates, start, times, **options):
    """(times, states), by SciPy."""
    options = {"method": "DOP853", "rtol": 1e-11, "atol": 1e-12} | options
    return solve_ivp(rates, (times[0], times[-1]), start, t_eval=times, **options).y.T


def spring(_, u):
    return [u[1], -2.0 * u[0] - 0.3 * u[1]]


def make_trajectory_table(times, path, names=("x", "v"), noise=0.0, seed=0, **columns):
    measured = path + noise * np.random.default_rng(seed).standard_normal(path.shape)
    return pd.DataFrame(measured, columns=list(names)).assign(t=times, **columns)


def make_spring_table(points=60, noise=0.0):
    times = np.linspace(0, 8, points)
    return make_trajectory_table(times, integrate(spring, [1.0, 0.0], times), noise=noise)


def fit(frame, states=("x", "v"), task=None, parent=None, progress=None, **spec):
    task = {"kind": "ode", "time": "t", "states": list(states)} | (task or {})
    return kan_engine.fit(frame, {"task": task} | spec, parent=parent, progress=progress).model


def simulate(model, initial, times, **request):
    """(times, measured states) of a simulation that must complete."""
    if not isinstance(initial, dict):
        initial = dict(zip(model.task.states, initial, strict=True))
    reply = model.simulate(SimulationSpec(initial=initial, times=list(times), **request))
    assert reply.status == "completed"
    return np.array([reply.states[name] for name in model.task.states]).T
