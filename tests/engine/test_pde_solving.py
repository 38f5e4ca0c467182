"""Solutions of PDEs against exact ones, and what the card says of them."""

import numpy as np
import pandas as pd
import pytest
import torch

import kan_engine
from kan_engine import InputError, Progress
from kan_engine.export import export_model
from kan_engine.networks.network import Network
from kan_engine.tasks.pde.architectures import DeepArchitecture, SeparableArchitecture
from kan_engine.tasks.pde.residuals import compute_residuals
from tests.support.exports import RUNNERS, assert_same
from tests.support.fake_gpu import FakeGpu
from tests.support.networks import draw_inputs
from tests.support.pdes import HEAT, make_task

TINY = {"grid": 3, "layers": [{"kind": "lean", "width": 2, "multiplied": 2}, {"kind": "add"}]}
RNG_SEED = 0


def solve(task, frame=None, parent=None, progress=None, **spec):
    return kan_engine.fit(frame, {"task": task} | spec, parent=parent, progress=progress).model


def sample_points(task, row_count=500):
    rng = np.random.default_rng(RNG_SEED)
    return {name: rng.uniform(*limits, row_count) for name, limits in task["domain"].items()}


def compute_error(model, task, **solutions):
    points = sample_points(task)
    predicted = model.predict(points).columns
    expected = {name: solution(**points) for name, solution in solutions.items()}
    return max(np.sqrt(np.mean((predicted[n] - u) ** 2)) / u.std() for n, u in expected.items())


def compute_heat_solution(t, x):
    return np.exp(-0.1 * np.pi**2 * t) * np.sin(np.pi * x)


@pytest.fixture
def short_race(monkeypatch):
    monkeypatch.setattr(DeepArchitecture, "race_rounds", 1)
    monkeypatch.setattr(SeparableArchitecture, "race_rounds", 4)


@pytest.mark.parametrize(
    ("task", "solutions"),
    [
        pytest.param(
            make_task(
                {"x": [0, 2e-4]},
                ["3e-9*diff(w, x, 4) = 0.5"],
                [
                    *(({"x": 0}, text) for text in ("w = 0", "diff(w, x) = 0")),
                    *(({"x": 2e-4}, f"diff(w, x, {order}) = 0") for order in (2, 3)),
                ],
                ["w"],
            ),
            {"w": lambda x: 0.5 / 3e-9 / 24 * x**2 * (x**2 - 8e-4 * x + 24e-8)},
            id="cantilever_in_si_units",
        ),
        pytest.param(
            make_task(
                {"x": [1000, 1002]},
                ["q = -40*diff(T, x)", "diff(q, x) = 1e6"],
                [({"x": 1000}, "q = 0"), ({"x": 1002}, "q = 500*(T - 293)")],
                ["T", "q"],
            ),
            {"T": lambda x: 4293 + 12500 * (4 - (x - 1000) ** 2), "q": lambda x: 1e6 * (x - 1000)},
            id="system_with_robin_condition",
        ),
        pytest.param(
            make_task(
                {"t": [0, 0.5], "x": [0, 1]},
                ["diff(u, t) + diff(u, x) = 0"],
                [({"t": 0.5}, "u = cos(2*pi*x)")],
                periodic=["x"],
            ),
            {"u": lambda t, x: -np.cos(2 * np.pi * (x - t))},
            id="periodic_with_terminal_condition",
        ),
        pytest.param(
            make_task({"t": [0, 9]}, ["diff(u, t) = u*(1 - u/1000)"], [({"t": 0}, "u = 10")]),
            {"u": lambda t: 1000 / (1 + 99 * np.exp(-t))},
            id="nonlinear_growth_beyond_initial_scale",
        ),
    ],
)
def test_solution_matches_exact_one(task, solutions):
    model = solve(task | {"tolerance": 1e-4})
    assert model.card.pde.converged
    assert model.card.notices == ()
    assert compute_error(model, task, **solutions) < 3e-4


def test_error_estimate_and_continuation():
    rough = solve(HEAT, network=TINY, training={"max_steps": 12})
    finer = solve(HEAT, parent=rough, training={"max_steps": 24})
    errors = [compute_error(each, HEAT, u=compute_heat_solution) for each in (rough, finer)]
    assert errors[1] < errors[0]
    for model, error in zip((rough, finer), errors, strict=True):
        assert error / 4 < model.card.pde.error_estimate < 10 * error


def test_trivial_solution_is_not_converged():
    """A small network meets the condition and then decays to 0, where the residual vanishes."""
    conditions = [({"t": 0}, "u = 1"), ({"t": 0}, "diff(u, t) = 0")]
    task = make_task({"t": [0, 60]}, ["diff(u, t, 2) + u = 0"], conditions)
    network = {"layers": [{"kind": "add", "width": 2}, {"kind": "add"}]}
    model = solve(task, network=network, training={"max_steps": 40})
    assert compute_error(model, task, u=lambda t: np.cos(t)) > 0.5
    assert not model.card.pde.converged
    assert len(model.card.notices) == 1
    assert [each.code for each in model.predict({"t": [1.0]}).diagnostics] == ["not_converged"]


@pytest.mark.usefixtures("short_race")
def test_time_windows_are_stored_exported_and_differentiated():
    conditions = [({"t": 0}, "u = 1"), ({"t": 0}, "diff(u, t) = 0")]
    task = make_task({"t": [0, 110]}, ["diff(u, t, 2) + u = 0"], conditions, tolerance=1e-3)
    model = kan_engine.load_model(solve(task).to_bytes())
    assert model.card.pde.windows
    assert model.card.pde.converged
    assert compute_error(model, task, u=lambda t: np.cos(t)) < 2e-3
    points = sample_points(task, 50)
    prediction = model.predict(points, derivatives=True)
    np.testing.assert_allclose(prediction.derivatives["u"]["t"], -np.sin(points["t"]), atol=5e-3)
    assert np.abs(compute_residuals(model, points["t"][:, None])).max() < 1e-2
    for format, run_export in RUNNERS.items():
        assert_same(run_export(export_model(model, format).data, points), prediction.columns)


@pytest.mark.usefixtures("short_race")
def test_inverse_problem_matches_least_squares_despite_outlier():
    rng, t = np.random.default_rng(RNG_SEED), np.linspace(0, 400, 80)
    frame = pd.DataFrame({"t": t, "u": 5 * np.exp(-0.005 * t) + rng.normal(0, 0.02, len(t))})
    frame.loc[30, "u"] += 2
    model = solve(make_task({"t": [0, 400]}, ["diff(u, t) = -k*u"], []), frame)
    jacobian = np.exp(-0.005 * t) * [np.ones_like(t), -5 * t]
    expected_error = 0.02 * np.linalg.inv(jacobian @ jacobian.T)[1, 1] ** 0.5
    estimate = model.card.pde.constants["k"]
    assert estimate.standard_error == pytest.approx(expected_error, rel=0.3)
    assert abs(estimate.value - 0.005) < 3 * expected_error
    assert [outlier.row for outlier in model.card.likelihoods["u"].outliers] == [31]
    assert model.card.pde.converged


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_first_order_optimizer_lowers_loss(optimizer):
    steps = []
    training = {"optimizer": optimizer, "max_steps": 20}
    solve(HEAT, network=TINY, training=training, progress=Progress(on_step=steps.append))
    assert steps[-1].train_loss < steps[0].train_loss


def test_resumed_run_gives_same_weights():
    checkpoints, spec = [], {"network": TINY, "training": {"max_steps": 20}}
    progress = Progress(on_checkpoint=checkpoints.append, checkpoint_seconds=0)
    expected, steps = solve(HEAT, progress=progress, **spec), []
    resumed = solve(HEAT, progress=Progress(steps.append, resume=checkpoints[11]), **spec)
    assert 0 < len(steps) < 12
    assert torch.equal(resumed.function.weights, expected.function.weights)


def test_cuda_matches_cpu():
    frame = pd.DataFrame(sample_points(HEAT, 30))
    frame["u"] = compute_heat_solution(**frame)
    task = HEAT | {"equations": ["diff(u, t) = k*diff(u, x, 2)"]}
    spec = {"network": TINY, "training": {"max_steps": 1}}
    for arguments in ((HEAT,), (task, frame)):
        expected = solve(*arguments, **spec)
        with FakeGpu():
            actual = solve(*arguments, device="cuda", **spec)
        torch.testing.assert_close(actual.function.weights, expected.function.weights)


def test_undefined_equation_is_refused():
    with pytest.raises(InputError) as error:
        solve(HEAT | {"equations": ["diff(u, t) = diff(u, x, 2) + log(x - 2)"]})
    assert error.value.code == "nonfinite_equation"


@pytest.mark.parametrize("architecture", [DeepArchitecture(None, np.inf), SeparableArchitecture()])
def test_growth_preserves_function(architecture):
    x = draw_inputs().tanh()
    network = architecture.build_network(x, 2, seed=0)
    grown = architecture.grow_network(network, x, 1.4, seed=1)
    assert isinstance(grown, Network)
    assert len(grown.weights) > 1.5 * len(network.weights)
    torch.testing.assert_close(grown.evaluate(x), network.evaluate(x), atol=1e-3, rtol=0)
