"""Import and compile ahead of a run, so that neither counts against its time budget."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from kan_engine.fitting import fit
from kan_engine.kernels.laplace import sum_kernels
from kan_engine.networks.network import Network
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.network import AddSpec, NetworkSpec
from kan_engine.spec.pde import PdeTask
from kan_engine.spec.run import RunSpec
from kan_engine.spec.simulation import SimulationSpec
from kan_engine.spec.tables import TableTask
from kan_engine.verification import apply_cuda_check, verify_cuda_backend

_NETWORK = NetworkSpec(layers=(AddSpec(),))
_SHORT_RUN = {"network": _NETWORK, "training": {"max_steps": 6}}
_OPTIMIZERS = ("lm", "lbfgs", "adam")
_REGRESSION: dict[str, Any] = {"task": {"kind": "regression", "targets": ["u"]}} | _SHORT_RUN


def warm_up(spec: RunSpec | None = None) -> None:
    """Run the compiled loops once: those that this run needs, or those that most runs do.

    Numba compiles on a machine's first call, and then loads from its cache.
    """
    _warm_up_networks()
    # Few runs use Adam, so a machine's first start does not wait for its loops.
    if spec and _uses_mini_batches(spec):
        _warm_up_mini_batches()
    if spec is None or isinstance(spec.task, TableTask):
        _warm_up_tables()
    if spec is None or isinstance(spec.task, OdeTask):
        _warm_up_odes()
    if spec and isinstance(spec.task, OdeTask) and (spec.task.is_typed or spec.formula):
        _warm_up_typed_odes()
    if spec and isinstance(spec.task, OdeTask) and (spec.formula or spec.edits):
        _warm_up_ode_formulas()
    if spec and isinstance(spec.task, PdeTask):
        _warm_up_pdes()
    if spec is None or spec.formula or spec.edits:
        _warm_up_formulas()


def _uses_mini_batches(spec: RunSpec) -> bool:
    if spec.network and spec.network.has_convolutions:
        return True
    return isinstance(spec.task, TableTask) and spec.training.select_optimizer(1, 1) == "adam"


def compile_cpu_kernels() -> None:
    """Fill Numba's cache for every kind of run, as an image build should."""
    warm_up()
    _warm_up_mini_batches()
    _warm_up_typed_odes()
    _warm_up_ode_formulas()
    _warm_up_pdes()


def prepare_cuda() -> list[str]:
    """Compile and load what CUDA runs use. Return how the tuned path differs from the definition.

    If it differs at all, this process uses the definition from then on.
    """
    return list(verify_cuda_backend() or apply_cuda_check(_compare_fits_with_cpu))


def _compare_fits_with_cpu() -> Iterator[str]:
    """Whole fits also reach the graphs of L-BFGS and of ODE rollouts."""
    ode: dict[str, Any] = {
        "task": {"kind": "ode", "time": "t", "states": ["u"], "known": {"u": "k*cos(t)"}}
    }
    for (name, task), optimizer in product((("table", _REGRESSION), ("ODE", ode)), _OPTIMIZERS):
        training = {"optimizer": optimizer, "max_steps": 8, "dtype": "float64"}
        spec = task | {"network": _NETWORK, "training": training}
        cpu, cuda = (
            fit(_make_sine_table(8), spec | {"device": device}).model.card.metrics.train.rmse
            for device in ("cpu", "cuda")
        )
        if cpu is None or cuda is None or not math.isclose(cpu, cuda, rel_tol=0.01, abs_tol=1e-4):
            yield f"A {name} fit by {optimizer} has RMSE {cuda} on CUDA and {cpu} on the CPU."


def _make_sine_table(row_count: int) -> pd.DataFrame:
    t = np.linspace(0, 6, row_count)
    return pd.DataFrame({"t": t, "u": np.sin(t)})


@cache
def _warm_up_networks() -> None:
    x = torch.linspace(-1, 1, 12, dtype=torch.float64)[:, None]
    network = Network.build(_NETWORK, x, outputs=1)
    network.linearize(x.float(), network.weights)
    network.differentiate(x, network.weights)[1](x)


@cache
def _warm_up_mini_batches() -> None:
    x = torch.linspace(-1, 1, 12, dtype=torch.float32)[:, None]
    network = Network.build(_NETWORK, x, outputs=1)
    network.differentiate_weights(x, network.weights)[1](x)


@cache
def _warm_up_tables() -> None:
    sum_kernels(np.zeros((1, 1)), np.ones(1), np.zeros((1, 1)), np.ones((1, 1)))
    fit(_make_sine_table(12), _REGRESSION).model.predict({"t": [1.0]}, derivatives=True)


@cache
def _warm_up_odes() -> None:
    model = fit(
        _make_sine_table(12), {"task": {"kind": "ode", "time": "t", "states": ["u"]}} | _SHORT_RUN
    ).model
    model.simulate(SimulationSpec(initial={"u": 0.5}, times=[0.0, 1.0]))


@cache
def _warm_up_typed_odes() -> None:
    task = {"kind": "ode", "time": "t", "states": ["u"], "known": {"u": "k*cos(t)"}, "learned": []}
    fit(_make_sine_table(12), {"task": task})


@cache
def _warm_up_ode_formulas() -> None:
    table = _make_sine_table(40).assign(u=lambda frame: np.exp(-frame["t"] / 3))
    fit(
        table, {"task": {"kind": "ode", "time": "t", "states": ["u"]}, "formula": True} | _SHORT_RUN
    )


@cache
def _warm_up_pdes() -> None:
    task = {
        "kind": "pde",
        "domain": {"x": [0, 1]},
        "fields": ["u"],
        "equations": ["diff(u, x) = u"],
        "conditions": [{"at": {"x": 0}, "equation": "u = 1"}],
    }
    fit(None, {"task": task} | _SHORT_RUN)


@cache
def _warm_up_formulas() -> None:
    fit(_make_sine_table(120), _REGRESSION | {"formula": True})
