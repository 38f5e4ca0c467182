"""A new basis takes one class and one line in `BASES`."""

import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import ValidationError

import kan_engine
from kan_engine.export import export_model
from kan_engine.nn.bases.base import Basis
from kan_engine.spec.network import BASES, BasisKind, NetworkSpec
from kan_engine.spec.simulation import SimulationSpec
from tests.support.exports import RUNNERS, assert_same
from tests.support.tables import ADDITIVE, compute_rmse, fit_regression, make_sine_table

NETWORK = ADDITIVE | {"basis": "cosines", "grid": 8}


class Cosines(Basis):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("frequencies", torch.arange(self.size).double(), persistent=False)

    def forward(self, z):
        return ((z[..., None] + 1.5) * self.frequencies).cos()

    def compute_derivatives(self, z):
        return -self.frequencies * ((z[..., None] + 1.5) * self.frequencies).sin()

    def export(self, z):
        return z.graph.apply("cos", (z + 1.5) * self.frequencies)


@pytest.fixture(autouse=True)
def register_basis(monkeypatch):
    monkeypatch.setitem(BASES, "cosines", BasisKind(("grid",), "none"))


def test_table_fit_count_save_and_export():
    frame = make_sine_table()
    model = kan_engine.load_model(
        fit_regression(frame, NETWORK, training={"max_steps": 20}).to_bytes()
    )
    assert model.card.parameters == NetworkSpec(**NETWORK).count_parameters(2, 1).parameters == 18
    assert compute_rmse(model, frame) < 0.01
    for format, run in RUNNERS.items():
        assert_same(run(export_model(model, format).data, frame), model.predict(frame).columns)


def test_ode_fit():
    times = np.linspace(0, 3, 30)
    spec = {"task": {"kind": "ode", "time": "t", "states": ["u"]}, "network": NETWORK}
    model = kan_engine.fit(pd.DataFrame({"t": times, "u": np.exp(-times)}), spec).model
    trajectory = model.simulate(SimulationSpec(initial={"u": 0.8}, times=[0, 1]))
    assert trajectory.states["u"][1] == pytest.approx(0.8 / np.e, rel=1e-2)


def test_unknown_basis_error_lists_registered_bases():
    with pytest.raises(ValidationError) as raised:
        NetworkSpec(basis="sines")
    [error] = raised.value.errors()
    assert (error["type"], error["loc"]) == ("value_error", ("basis",))
    assert all(name in error["msg"] for name in ("sines", *BASES))
