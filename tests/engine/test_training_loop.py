"""The one training loop, under each optimiser."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kan_engine import Network, NetworkSpec, Progress, fit
from kan_engine.optim import squared_error
from kan_engine.optim.adam import Adam
from kan_engine.optim.lbfgs import Lbfgs
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.loop import train
from kan_engine.optim.objective import Ridge
from kan_engine.optim.quadratic import LeastSquares
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError

OPTIMIZERS = {"lm": LevenbergMarquardt, "lbfgs": Lbfgs, "adam": lambda: Adam(batch_size=32)}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
TWO_LAYERS = [{"kind": "add", "width": 3}, {"kind": "lean"}]


def build_problem(
    layers=TWO_LAYERS, rows=100, noise=0.0, has_validation=False, dtype=torch.float64
):
    draws = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (2 * rows, 3))).to(dtype)
    x = draws[:, :2]
    data = Rows(x, torch.sin(2 * x[:, :1]) + x[:, :1] * x[:, 1:] + noise * draws[:, 2:])
    network = Network.build(NetworkSpec(layers=layers), x, 1)
    validation = data.take(slice(rows, None)) if has_validation else None
    return SquaredError(network, data.take(slice(rows)), validation), network.weights


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    ("name", "steps", "bound"), [("lm", 60, 1e-5), ("lbfgs", 300, 1e-3), ("adam", 1500, 1e-2)]
)
def test_each_optimizer_fits_smooth_function(name, steps, bound, dtype):
    objective, weights = build_problem(dtype=dtype)
    outcome = train(objective, weights, OPTIMIZERS[name](), steps=steps)
    assert objective.compute_loss(outcome.weights) == pytest.approx(outcome.loss, rel=1e-3)
    assert outcome.loss < bound
    assert outcome.weights.dtype == dtype


@pytest.mark.parametrize("optimizer", [LevenbergMarquardt, Lbfgs])
@pytest.mark.parametrize("rows", [8, 100], ids=["dual", "primal"])
def test_linear_problem_converges_to_ridge_solution(optimizer, rows):
    objective, weights = build_problem([{"kind": "add"}], rows)
    design = objective.function.layers[0].features(objective.train.x).flatten(1).numpy()
    normal = design.T @ design / rows + 1e-3 * np.eye(12)
    expected = np.linalg.solve(normal, design.T @ objective.train.y.numpy()[:, 0] / rows)
    ridge = Ridge(weights.new_tensor(1e-3))
    outcome = train(objective, weights, optimizer(), steps=500, penalty=ridge, tolerance=1e-15)
    assert outcome.stop_reason == "converged"
    np.testing.assert_allclose(outcome.weights, expected, atol=1e-5)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 2))
def test_damped_step_solves_primal_and_dual_equations(weights, count, rank):
    rng = np.random.default_rng([weights, count])
    jacobian, residuals = rng.normal(size=(weights, count)), rng.normal(size=count)
    pull, diagonal = rng.normal(size=weights), rng.uniform(0.1, 1, weights)
    shift = [np.array(0.3), diagonal, np.diag(diagonal) + 0.1][rank]
    matrix = jacobian @ jacobian.T / count + (shift if rank == 2 else np.eye(weights) * shift)
    model = LeastSquares(torch.from_numpy(jacobian), torch.from_numpy(residuals))
    step = model.solve(torch.from_numpy(shift), torch.from_numpy(pull)).numpy()
    np.testing.assert_allclose(matrix @ step, -(jacobian @ residuals / count + pull), atol=1e-10)


def test_chunked_objective_matches_unchunked(monkeypatch):
    objective, weights = build_problem(rows=300)
    weights = weights.detach()
    whole, gradient = objective.linearize(weights), objective.compute_gradient(weights)
    monkeypatch.setattr(squared_error, "MAX_JACOBIAN_ELEMENTS", 1000)
    monkeypatch.setattr("kan_engine.backends.base.Backend.chunk_rows", 70)
    torch.testing.assert_close(objective.linearize(weights).hessian, whole.hessian)
    torch.testing.assert_close(objective.linearize(weights).half_gradient, gradient[1] / 2)
    torch.testing.assert_close(objective.compute_gradient(weights), gradient)


def test_adam_matches_reference_update():
    objective, weights = build_problem()
    reference = weights.detach().clone()
    mean, square = torch.zeros_like(reference), torch.zeros_like(reference)
    for step in range(1, 21):
        gradient = objective.compute_gradient(reference)[1]
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        size = (square / (1 - 0.999**step)).sqrt() + 1e-8
        reference = reference - 1e-3 * mean / (1 - 0.9**step) / size
    torch.testing.assert_close(train(objective, weights, Adam(1e-3), steps=20).weights, reference)


def test_early_stopping_returns_best_validation_weights():
    objective, weights = build_problem(rows=40, noise=0.5, has_validation=True)
    seen = []
    outcome = train(
        objective, weights, LevenbergMarquardt(), Progress(seen.append), steps=500, patience=5
    )
    assert outcome.stop_reason == "early_stop"
    best = min(seen, key=lambda step: step.held_out_loss)
    assert objective.compute_validation_loss(outcome.weights) == best.held_out_loss
    assert len(seen) == best.step + 5


@each_optimizer
def test_step_budget_spans_stages(optimizer):
    objective, weights = build_problem()
    seen = []
    progress = Progress(seen.append)
    with progress.limit_budget(steps=17):
        first = train(objective, weights, optimizer(), progress, steps=12)
        second = train(objective, first.weights, optimizer(), progress, steps=12)
    assert (first.step_count, second.step_count, second.stop_reason) == (12, 5, "max_steps")
    assert [step.step for step in seen] == list(range(1, 18))


def test_stop_reason_is_reported():
    objective, weights = build_problem()
    late = Progress()
    with late.limit_budget(seconds=0):
        assert train(objective, weights, Lbfgs(), late, steps=9).stop_reason == "max_seconds"
    canceled = Progress(canceled=lambda: canceled.step >= 3)
    assert train(objective, weights, Lbfgs(), canceled, steps=9)[3:] == (3, "canceled")
    assert (
        train(objective, weights, LevenbergMarquardt(), steps=99, target_loss=1e-2).stop_reason
        == "converged"
    )


def test_diverged_stage_returns_best_finite_weights():
    objective, weights = build_problem(dtype=torch.float32)
    outcome = train(objective, weights, Adam(learning_rate=1e30), steps=100)
    assert outcome.stop_reason == "diverged"
    assert torch.equal(outcome.weights, weights)


@each_optimizer
def test_resumed_run_matches_uninterrupted_run(optimizer):
    def run(**options):
        (objective, weights), seen = build_problem(), []
        progress, shared = Progress(seen.append, **options), optimizer()
        for stage in ("coarse", "fine"):
            weights = train(objective, weights, shared, progress, steps=25, stage=stage).weights
        return weights, [(step.step, step.stage, step.train_loss) for step in seen]

    checkpoints = []
    weights, steps = run(on_checkpoint=checkpoints.append, checkpoint_seconds=0)
    for checkpoint in checkpoints[:: len(checkpoints) // 5]:
        resumed, later = run(resume=checkpoint)
        assert torch.equal(resumed, weights)
        assert len(later) < len(steps)
        assert later == steps[len(steps) - len(later) :]


def test_small_fit_restores_thread_count():
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 400))
    frame = pd.DataFrame({"a": a, "b": b, "y": np.sin(3 * a * b)})
    spec = {"task": {"kind": "regression", "targets": ["y"]}, "training": {"max_steps": 40}}
    weights = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        weights.append(fit(frame, spec).model.function.weights)
        assert torch.get_num_threads() == threads
    assert torch.equal(*weights)
