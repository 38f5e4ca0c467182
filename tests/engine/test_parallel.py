"""Calls on a run's threads give the results, reports and checkpoints of a sequential loop."""

import threading
from contextlib import closing, contextmanager
from functools import partial

import pytest
import torch

from kan_engine import Network, NetworkSpec, Progress
from kan_engine.optim.lm import LevenbergMarquardt
from kan_engine.optim.loop import train
from kan_engine.optim.parallel import iterate_in_parallel
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.threads import get_pool_size, iterate_in_threads, limit_threads

X = torch.linspace(-1, 1, 40, dtype=torch.float64)[:, None]


@contextmanager
def use_threads(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        with limit_threads(parameters=0, rows=1000):
            yield
    finally:
        torch.set_num_threads(previous_count)


def train_seed(progress, seed):
    network = Network.build(
        NetworkSpec(layers=[{"kind": "add", "width": 2}, {"kind": "add"}]), X, 1, seed
    )
    objective = SquaredError(network, Rows(X, torch.sin(5 * X)))
    return train(objective, network.weights, LevenbergMarquardt(), progress, steps=4).weights


def run_seeds(thread_count, consumed_count=4, max_steps=None, **options):
    steps = []
    progress = Progress(lambda step: steps.append((step.step, step.train_loss)), **options)
    calls = [partial(train_seed, progress, seed) for seed in range(4)]
    with use_threads(thread_count), progress.limit_budget(steps=max_steps):
        with closing(iterate_in_parallel(progress, calls)) as results:
            weights = [next(results) for _ in range(consumed_count)]
        weights.append(train_seed(progress, seed=9))
    return torch.cat(weights).tolist(), steps


@pytest.mark.parametrize("options", [{}, {"consumed_count": 2}, {"max_steps": 10}])
def test_results_and_steps_do_not_depend_on_thread_count(options):
    assert run_seeds(3, **options) == run_seeds(1, **options)


@pytest.mark.parametrize(("first_count", "second_count"), [(3, 1), (1, 3), (3, 3)])
def test_checkpoint_resumes_on_any_thread_count(first_count, second_count):
    checkpoints = []
    weights, steps = run_seeds(first_count, on_checkpoint=checkpoints.append, checkpoint_seconds=0)
    resumed_weights, later_steps = run_seeds(second_count, resume=checkpoints[1])
    assert resumed_weights == weights
    assert 0 < len(later_steps) < len(steps)
    assert later_steps == steps[-len(later_steps) :]


def test_cancellation_reaches_every_call():
    assert run_seeds(3, canceled=lambda: True)[1] == []


def test_error_cancels_the_other_calls():
    progress = Progress()

    def wait_for_cancellation():
        while progress.stop_reason != "canceled":
            threading.Event().wait(0.001)

    with use_threads(2), pytest.raises(ZeroDivisionError):
        list(iterate_in_parallel(progress, [lambda: 1 / 0, wait_for_cancellation]))
    assert progress.stop_reason is None


def test_calls_overlap_and_each_uses_one_thread():
    barrier = threading.Barrier(2, timeout=30)

    def get_thread_counts():
        barrier.wait()
        return get_pool_size(), torch.get_num_threads()

    with use_threads(2):
        assert list(iterate_in_threads([get_thread_counts] * 2)) == [(1, 1)] * 2
