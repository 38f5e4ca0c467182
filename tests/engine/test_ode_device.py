"""KAN-ODE rollouts, sensitivities and elimination on CUDA equal those on the CPU."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from kan_engine.dynamics import block_cholesky, rollout, shooting
from kan_engine.dynamics.block_cholesky import BlockCholesky
from kan_engine.kernels.tape import OPCODES
from kan_engine.optim.lbfgs import Lbfgs
from kan_engine.optim.loop import train
from kan_engine.optim.objective import LeadingWeightsPenalty, Ridge
from kan_engine.spec.expression import PRIMITIVES
from tests.support.fake_gpu import FakeGpu
from tests.support.shooting import TASKS, make_shooting_problem, make_vector_field


@pytest.fixture(autouse=True)
def gpu():
    with nullcontext() if torch.cuda.is_available() else FakeGpu():
        yield


def create_pair(task, dtype=torch.float64, lengths=(5, 2, 3), **options):
    """The same shooting problem on the CPU and on CUDA."""
    fields = (make_vector_field(**TASKS[task]).to(device, dtype) for device in ("cpu", "cuda"))
    return [make_shooting_problem(field, lengths=lengths, **options) for field in fields]


def assert_equal_to_cpu(actual, expected, tolerance=1e-9):
    assert actual.is_cuda
    torch.testing.assert_close(actual.cpu(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("task", TASKS)
def test_sensitivities_match_cpu_across_chunks(task, monkeypatch):
    monkeypatch.setattr(rollout, "DEVICE_CHUNK_ELEMENTS", 10_000)
    results = []
    for problem in create_pair(task):
        weights, starts = problem.split_unknowns(problem.initial_unknowns)
        points = problem.rollout.integrate(weights, starts, keep_stage_points=True).stage_points
        results.append(problem.rollout.compute_sensitivities(weights, points))
    assert_equal_to_cpu(results[1], results[0])


@pytest.mark.parametrize(
    ("task", "gradient", "continuity"),
    [
        ("network", "backprop", None),
        ("hybrid", "adjoint", 2.0),
        ("field", "backprop", 2.0),
        ("hybrid", "forward", 2.0),
    ],
)
def test_gradient_matches_cpu(task, gradient, continuity):
    cpu, cuda = create_pair(task, gradient=gradient, continuity=continuity)
    pairs = zip(
        cuda.compute_gradient(cuda.initial_unknowns),
        cpu.compute_gradient(cpu.initial_unknowns),
        strict=True,
    )
    for actual, expected in pairs:
        assert_equal_to_cpu(actual, expected)


@pytest.mark.parametrize("max_captured_work", [0, shooting.MAX_CAPTURED_COST])
def test_batch_gradient_matches_cpu(max_captured_work, monkeypatch):
    monkeypatch.setattr(shooting, "MAX_CAPTURED_COST", max_captured_work)
    (cpu, cuda), batch = create_pair("network"), torch.tensor([3, 1])
    assert cuda.capturable == bool(max_captured_work)
    actual = cuda.compute_gradient(cuda.initial_unknowns, batch.to("cuda"))
    for part, expected in zip(
        actual, cpu.compute_gradient(cpu.initial_unknowns, batch), strict=True
    ):
        assert_equal_to_cpu(part, expected)


@pytest.mark.parametrize(
    ("shift_dimensions", "options", "tolerance"),
    [
        (0, {"continuity": None}, 1e-8),
        (0, {"frozen": True}, 1e-8),
        (1, {"dtype": torch.float32}, 1e-3),
        (2, {}, 1e-8),
    ],
)
def test_lm_step_matches_cpu(shift_dimensions, options, tolerance, monkeypatch):
    monkeypatch.setattr(block_cholesky, "MAX_DENSE_ORDER", 4)
    results = []
    for problem in create_pair("hybrid", **options):
        unknowns = problem.initial_unknowns
        diagonal = torch.linspace(0.1, 0.2, problem.weight_count + 1).to(unknowns)
        shift = (diagonal[0], diagonal, diagonal.diag())[shift_dimensions]
        model = problem.linearize(unknowns)
        step = model.solve(shift, torch.linspace(0, 0.1, len(unknowns)).to(unknowns))
        results.append(
            torch.stack([model.half_gradient, step, model.apply_geodesic_acceleration(step)])
        )
    assert_equal_to_cpu(results[1], results[0], tolerance)
    if problem.has_free_starts:
        assert model.solve(-1e3 * diagonal[0], torch.zeros_like(unknowns)) is None


@pytest.mark.parametrize("block_count", [1, 2, 5, 12, 19])
def test_block_cholesky_solves_block_tridiagonal_system(block_count, monkeypatch):
    monkeypatch.setattr(block_cholesky, "MAX_DENSE_ORDER", 6)
    rng, indices = np.random.default_rng(block_count), np.arange(block_count)
    distances = np.subtract.outer(indices, indices)[:, None, :, None]
    factor = rng.normal(size=(block_count, 3, block_count, 3)) * np.isin(distances, [0, 1])
    factor, rhs = factor.reshape(3 * block_count, -1), rng.normal(size=(block_count, 3, 2))
    matrix = factor @ factor.T + np.eye(len(factor))
    blocks = matrix.reshape(block_count, 3, block_count, 3)
    subdiagonal = blocks[indices, :, indices - 1] * (indices > 0)[:, None, None]
    parts = (torch.tensor(part).to("cuda") for part in (blocks[indices, :, indices], subdiagonal))
    cholesky = BlockCholesky(*parts)
    actual = cholesky.solve_upper(cholesky.solve_lower(torch.tensor(rhs).to("cuda")))
    expected = np.linalg.solve(matrix, rhs.reshape(-1, 2))
    assert not cholesky.failed
    assert_equal_to_cpu(actual.flatten(0, 1), torch.tensor(expected))


def test_known_terms_match_cpu_for_every_operation():
    calls = (f"{name}(k*x + {1 if name == 'acosh' else 0})" for name in PRIMITIVES)
    rates = {"x": " + ".join(calls), "y": "-(x**k/y) - y**-2 + x**3", "z": "2"}
    known = make_vector_field(
        states=list(rates), known=rates, learned=[], guesses={"k": 0.7}
    ).known_rates
    assert set(known.tape.instructions[:, 0]) == set(OPCODES.values())
    x, weights = torch.linspace(0.1, 0.9, 12).double().view(4, 3), known.weights.detach()
    expected = known.linearize(x, weights)
    x, weights = x.to("cuda"), weights.to("cuda")
    assert_equal_to_cpu(known.evaluate(x, weights), expected.values)
    for actual, part in zip(known.linearize(x, weights), expected, strict=True):
        assert_equal_to_cpu(actual, part)


def test_graphed_lbfgs_matches_cpu(monkeypatch):
    monkeypatch.setattr("kan_engine.optim.lbfgs.MAX_HISTORY_LENGTH", 4)
    results = []
    for problem in create_pair("network", lengths=(2, 2)):
        penalty = LeadingWeightsPenalty(
            problem.weight_count, Ridge(problem.initial_unknowns.new_full((), 1e-3))
        )
        results.append(
            train(problem, problem.initial_unknowns, Lbfgs(), steps=7, penalty=penalty).weights
        )
    assert_equal_to_cpu(results[1], results[0], 1e-7)
