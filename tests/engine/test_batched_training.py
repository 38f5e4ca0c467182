"""A member of a device batch trains exactly as the same network does alone on the host."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

import kan_engine
from benchmarks.gpu.checks import TASKS, make_table
from kan_engine import Network, NetworkSpec, Progress, backends
from kan_engine.losses.registry import LOSSES
from kan_engine.optim import batched_lm, batched_quadratic, squared_error
from kan_engine.optim.adam import Adam
from kan_engine.optim.batched_lm import BatchedLevenbergMarquardt
from kan_engine.optim.graphed_adam import GraphedAdam
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.lm_program import LmProgram
from kan_engine.optim.lockstep import run_batched, run_in_lockstep
from kan_engine.optim.log_loss import LogLoss
from kan_engine.optim.loop import train
from kan_engine.optim.prior import EdgePrior
from kan_engine.optim.robust_error import RobustError
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.tasks.table import budget, ensemble_search
from tests.support.kernel_definitions import replace_kernels
from tests.support.networks import draw_inputs

pytest.importorskip("triton")

X = draw_inputs(rows=90)
Y = torch.stack([(2 * X[:, 0] * X[:, 1]).sin(), X[:, 2] ** 2], dim=1)


@pytest.fixture
def batch_sizes():
    """The member count of each device run."""
    sizes, run = [], LmProgram.run
    batched_lm._programs.clear()
    with patch.object(LmProgram, "run", lambda self, m: sizes.append(len(m)) or run(self, m)):
        yield sizes


def use_cuda_backend():
    return patch.dict(backends.BACKENDS, cpu=backends.create_cuda_backend)


def train_member(optimizer, seed, *, basis="rbf", kind="lean", loss=SquaredError, **options):
    row_count, steps = options.get("row_count", 70), options.get("steps", 20)
    spec = NetworkSpec(basis=basis, grid=3, layers=[{"kind": kind, "width": 3}, {"kind": kind}])
    network = Network.build(spec, X, outputs=2, seed=seed)
    y = torch.nn.functional.one_hot(Y.argmax(dim=1)).double() if loss is LogLoss else Y
    rows = Rows(X, y, 1 + X[:, :1].abs(), Y.new_tensor([[0.1, 0.2]]) * (1 + seed))
    objective = loss(network, rows.take(slice(row_count)), rows.take(slice(70, None)))
    penalty = EdgePrior.from_network(network, 1e-4) if options.get("prior") else None
    return train(objective, network.weights, optimizer(), steps=steps + seed, penalty=penalty)


def assert_batch_equals_host(seed_count, **options):
    expected = [train_member(LevenbergMarquardt, seed, **options) for seed in range(seed_count)]
    member = partial(train_member, BatchedLevenbergMarquardt, **options)
    with use_cuda_backend():
        actual = run_in_lockstep([partial(member, seed) for seed in range(seed_count)])
    for outcome, reference in zip(actual, expected, strict=True):
        assert (outcome.step_count, outcome.stop_reason) == (
            reference.step_count,
            reference.stop_reason,
        )
        assert outcome.validation_loss == pytest.approx(reference.validation_loss, rel=1e-4)
        torch.testing.assert_close(outcome.weights, reference.weights, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("basis", ["rbf", "bspline"])
@pytest.mark.slow
def test_members_match_host_with_interpreted_kernels(basis, batch_sizes):
    assert_batch_equals_host(3, basis=basis, steps=2)
    assert batch_sizes == [3]


@pytest.mark.parametrize(
    "options",
    [
        {"basis": "bspline", "kind": "mult", "prior": True},
        {"basis": "bspline", "kind": "add"},
        {"kind": "dense"},
        {"loss": LogLoss, "prior": True},
        {"row_count": 12, "steps": 4},  # Fewer residuals than weights: the dual equations.
    ],
    ids=str,
)
def test_members_match_host(options, batch_sizes):
    with replace_kernels():
        assert_batch_equals_host(5, **options)
    assert batch_sizes[0] == 5


def test_cached_program_is_not_shared_between_losses_or_scales():
    with replace_kernels():
        for name in ("huber", "cauchy"):
            assert_batch_equals_host(2, loss=partial(RobustError, LOSSES[name]), steps=5)


@pytest.mark.parametrize("seed_count", [1, 2])
def test_chunked_jacobian_matches_host(seed_count, monkeypatch):
    monkeypatch.setattr(squared_error, "MAX_JACOBIAN_ELEMENTS", 1)
    monkeypatch.setattr(batched_quadratic, "MAX_JACOBIAN_SIZE", 1)
    monkeypatch.setattr(batched_quadratic, "GRAM_SLICE_LENGTH", 7)
    monkeypatch.setattr(batched_quadratic, "MAX_SLICED_SIZE", 100)
    batched_lm._programs.clear()
    with replace_kernels():
        assert_batch_equals_host(seed_count, prior=True, steps=5)


@pytest.mark.parametrize("batch_size", [8, 256])
def test_graphed_adam_matches_host(batch_size):
    expected = train_member(partial(Adam, batch_size=batch_size), 0, steps=35)
    with use_cuda_backend(), replace_kernels():
        actual = train_member(partial(GraphedAdam, batch_size=batch_size), 0, steps=35)
    torch.testing.assert_close(actual.weights, expected.weights)


def test_lockstep_results_match_sequential_results(batch_sizes):
    network = {"basis": "bspline", "layers": [{"kind": "add", "width": 2}, {"kind": "lean"}]}
    spec = {"task": TASKS["regression"], "network": network, "training": {"max_steps": 30}}

    def fit_seed(seed):
        steps = []
        progress = Progress(steps.append, canceled=lambda: seed == 1 and len(steps) >= 3)
        return kan_engine.fit(make_table(), spec | {"seed": seed}, progress=progress).model

    expected = [fit_seed(seed).card.metrics for seed in range(3)]
    with use_cuda_backend(), replace_kernels():
        models = run_in_lockstep([partial(fit_seed, seed) for seed in range(3)])
    assert max(batch_sizes) == 3
    assert (expected[1].stop_reason, expected[1].steps) == ("canceled", 3)
    for model, metrics in zip(models, expected, strict=True):
        assert model.card.metrics.steps == metrics.steps
        assert model.card.metrics.train.rmse == pytest.approx(metrics.train.rmse, rel=0.02)


@pytest.mark.slow
def test_search_trains_seeds_as_batch_and_resumes(batch_sizes, monkeypatch):
    monkeypatch.setattr(budget, "CPU_COSTS", budget.GPU_COSTS)
    config = ensemble_search.EnsembleSearchConfig(max_trials=1)
    monkeypatch.setattr(ensemble_search, "CONFIG", config)
    spec, checkpoints = {"task": TASKS["classification"]}, []
    with use_cuda_backend(), replace_kernels():
        progress = Progress(on_checkpoint=checkpoints.append, checkpoint_seconds=0.05)
        first = kan_engine.fit(make_table(), spec, progress=progress).model
        first_run_count = len(batch_sizes)
        resumed = kan_engine.fit(
            make_table(), spec, progress=Progress(resume=checkpoints[-1])
        ).model
    assert batch_sizes[0] == budget.GPU_COSTS.seed_count
    assert len(batch_sizes) < 2 * first_run_count
    assert first.card.metrics.held_out.accuracy > 0.8
    torch.testing.assert_close(resumed.function.weights, first.function.weights, atol=1e-2, rtol=0)


def test_batch_error_is_raised_only_in_failing_call():
    completed = []

    def invert_all(values):
        completed.extend([1 / value for value in values])

    with pytest.raises(ZeroDivisionError):
        run_in_lockstep([partial(run_batched, invert_all, [value]) for value in (2, 0, 4)])
    assert completed == [0.5, 0.25]
