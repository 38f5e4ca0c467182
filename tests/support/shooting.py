"""Small vector fields and multiple-shooting problems on ragged trajectories."""

import numpy as np
import torch

from kan_engine.data.ode_scaling import OdeScaling
from kan_engine.data.trajectories import Trajectories
from kan_engine.dynamics.meshing import make_mesh
from kan_engine.dynamics.rollout import Rollout
from kan_engine.dynamics.shooting import SampleTerms, ShootingObjective
from kan_engine.kernels.tableau import DORMAND_PRINCE
from kan_engine.networks.known_rates import KnownRates
from kan_engine.networks.network import Network
from kan_engine.networks.vector_field import FieldLayout, VectorField
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.network import NetworkSpec

NETWORK = NetworkSpec.model_validate({"layers": [{"kind": "add", "width": 3}, {"kind": "lean"}]})
TASKS = {
    "network": {"states": ["x", "y"], "controls": ["u"]},
    "hybrid": {"states": ["x", "y"], "controls": ["u"], "known": {"x": "-k*sin(y)*u"}}
    | {"learned": ["y"]},
    "field": {"states": ["a", "b", "c", "d"], "controls": ["u"]}
    | {"field": {"spacing": 2.0, "boundary": "fixed"}, "guesses": {"diffusion": 0.5}},
}


def make_vector_field(**task):
    """In units where nothing is scaled."""
    task = OdeTask(time="t", **task)
    count, (inputs, outputs) = len(task.variables), task.get_network_shape()
    scaling = OdeScaling(task.variables, len(task.all_states), np.zeros(count), np.ones(count), 1.0)
    x = torch.linspace(-1, 1, 9, dtype=torch.float64)[:, None].expand(-1, inputs)
    network = Network.build(NETWORK, x, outputs, seed=1) if outputs else None
    rates = task.build_known_rates()
    return VectorField(FieldLayout.from_task(task), network, rates and KnownRates(rates, scaling))


def make_ragged_trajectories(states, lengths=(7, 2, 5), seed=0):
    """Trajectories of different length and spacing, with a control and some cells missing."""
    rng, count = np.random.default_rng(seed), sum(lengths)
    values = np.where(rng.random((count, states)) < 0.2, np.nan, rng.normal(size=(count, states)))
    times, bounds = rng.uniform(0.05, 0.2, count).cumsum(), np.cumsum([0, *lengths])
    drives = rng.normal(size=(count, 1))
    return Trajectories(times, values, drives, bounds, 0, np.arange(count), np.zeros(states))


def make_shooting_problem(
    field, continuity=2.0, gradient="auto", substeps=1, frozen=False, lengths=(7, 2, 5)
):
    data, rng = make_ragged_trajectories(field.output_count, lengths), np.random.default_rng(1)
    steps = substeps * rng.integers(1, 4, len(data.durations))
    rollout = Rollout(field, DORMAND_PRINCE, make_mesh(data, 3, steps))
    terms = SampleTerms(
        rng.normal(size=data.values.shape) / 2, rng.uniform(1, 2, data.values.shape)
    )
    return ShootingObjective(
        rollout, data, terms, continuity, freeze_weights=frozen, gradient_method=gradient
    )
