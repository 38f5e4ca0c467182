"""Every task's CUDA path matches the CPU, on a GPU if there is one and otherwise on `FakeGpu`."""

from contextlib import nullcontext

import pytest
import torch

import kan_engine
from benchmarks.gpu.checks import TASKS, TOLERANCE, compute_errors, generate_runs, make_table
from kan_engine.backends import BACKENDS
from kan_engine.warmup import prepare_cuda
from tests.support.fake_gpu import FakeGpu

pytest.importorskip("triton")


@pytest.fixture
def gpu():
    with nullcontext() if torch.cuda.is_available() else FakeGpu():
        yield


def test_gpu_rejects_numpy_and_cpu_tensors(gpu):
    device_tensor = torch.ones(2).to("cuda")
    assert (device_tensor * 2)[1:].device.type == "cuda"
    assert device_tensor.cpu().numpy().tolist() == [1, 1]
    with pytest.raises(TypeError, match="numpy"):
        device_tensor.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        device_tensor + torch.ones(2)


@pytest.mark.parametrize("spec", [pytest.param(spec, id=name) for name, spec in generate_runs()])
def test_cuda_run_matches_cpu(gpu, spec):
    cpu, cuda = compute_errors(spec)
    assert cuda == pytest.approx(cpu, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("task", "optimizer", "max_reads"),
    [("regression", "adam", 0.5), ("regression", "lm", 6), ("ode", "adam", 3), ("ode", "lm", 12)],
)
def test_host_reads_per_step_are_bounded(task, optimizer, max_reads):
    spec = {"task": TASKS[task], "network": {"layers": [{"kind": "add"}]}, "device": "cuda"}
    training = {"optimizer": optimizer, "max_steps": 40 if task == "ode" else 200}
    with FakeGpu() as gpu:
        model = kan_engine.fit(make_table(), spec | {"training": training}).model
    assert 0 < gpu.read_count <= max_reads * model.card.metrics.steps


@pytest.mark.slow
def test_worker_start_check_accepts_tuned_path(gpu, monkeypatch):
    monkeypatch.setattr("kan_engine.warmup.verify_cuda_backend", tuple)
    monkeypatch.setitem(BACKENDS, "cuda", BACKENDS["cuda"])  # Restored even if the check fails.
    assert prepare_cuda() == []
