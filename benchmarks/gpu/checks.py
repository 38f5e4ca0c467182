"""Check CUDA against the CPU for every layer, basis, optimiser and task."""

import itertools
import math
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import kan_engine
from kan_engine.backends import BACKENDS, create_cuda_backend
from kan_engine.nn.layers.registry import LAYERS
from kan_engine.spec.network import BASES
from kan_engine.verification import find_differences, verify_cuda_backend

type Json = dict[str, Any]

TOLERANCE = 1e-3
"""Relative, on the training error after a few steps, over which rounding differences grow."""


def make_table() -> pd.DataFrame:
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 80))
    t = np.linspace(0, 5, 80)
    path = {"t": t, "u": np.exp(-t / 4) * np.cos(t), "v": np.exp(-t / 4) * np.sin(t)}
    return pd.DataFrame({"a": a, "b": b, "y": a * np.sin(2 * b), "side": a * b > 0} | path)


TASKS = {
    "regression": {"kind": "regression", "targets": ["y"], "inputs": ["a", "b"]},
    "classification": {"kind": "classification", "target": "side", "inputs": ["a", "b"]},
    "ode": {"kind": "ode", "time": "t", "states": ["u", "v"]},
}
EDITS = ("sparsify", "prune", "retrain")


def generate_runs() -> Iterator[tuple[str, Json]]:
    """Every layer with every basis, and every optimiser with every task."""
    layers = (("regression", "lm", *pair) for pair in itertools.product(LAYERS, BASES))
    tasks = ((*pair, "lean", "rbf") for pair in itertools.product(TASKS, ("lm", "lbfgs", "adam")))
    for task, optimizer, kind, basis in dict.fromkeys([*layers, *tasks]):
        network = {"basis": basis, "layers": [{"kind": kind, "width": 3}, {"kind": kind}]}
        training = {"optimizer": optimizer, "max_steps": 8, "dtype": "float64"}
        name = f"{task} {optimizer} {kind} {basis}"
        yield name, {"task": TASKS[task], "network": network, "training": training}
    for task in TASKS:
        max_steps = 8 if task == "ode" else 30
        yield f"{task} default", {"task": TASKS[task], "training": {"max_steps": max_steps}}
    product = {"layers": [{"kind": "lean", "multiplied": 2}]}
    for name, more in {
        "float32 adam": {"training": {"optimizer": "adam", "max_steps": 30, "batch_size": 16}},
        "grids": {"training": {"max_steps": 30, "grids": [8]}},
        "formula": {"training": {"max_steps": 8}, "formula": {"expressions": {"y": "k*a*b"}}},
        "edits": {"training": {"max_steps": 30}, "edits": [{"kind": k} for k in EDITS]},
    }.items():
        yield f"regression {name}", {"task": TASKS["regression"], "network": product} | more


def compute_errors(spec: Json) -> tuple[float, float]:
    """The training error on the CPU and on CUDA, each read from the saved model."""
    errors, parent = [], None
    if "edits" in spec:
        parent = kan_engine.fit(make_table(), spec | {"edits": []}).model
        spec = spec | {"network": None}
    for device in ("cpu", "cuda"):
        model = kan_engine.fit(make_table(), spec | {"device": device}, parent=parent).model
        scores = kan_engine.load_model(model.to_bytes()).card.metrics.train
        errors.append(scores.log_loss or scores.rmse or math.nan)
    return errors[0], errors[1]


def check_device() -> str | None:
    """Return what differs, if anything does."""
    if differences := verify_cuda_backend():
        return " ".join(differences)
    differing = []
    for name, spec in generate_runs():
        cpu, cuda = compute_errors(spec)
        if not math.isclose(cpu, cuda, rel_tol=TOLERANCE):
            differing.append(name)
        print(f"  {name:<36} cpu {cpu:.6e}  cuda {cuda:.6e}", flush=True)
    return f"These runs differ between the devices: {', '.join(differing)}" if differing else None


def check_interpreted_kernels() -> str | None:
    """Run the CUDA backend on CPU tensors, under Triton's interpreter."""
    with patch.dict(BACKENDS, cpu=create_cuda_backend):
        differences = " ".join(find_differences(torch.device("cpu")))
    if not differences:
        print("The CUDA kernels agree with the PyTorch definition.")
    return differences or None
