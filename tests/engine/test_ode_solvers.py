"""Rollouts, their three gradients and the elimination of starts, against independent results."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.arrays import as_array
from kan_engine.dynamics.meshing import count_steps, make_mesh
from kan_engine.dynamics.rollout import Rollout
from kan_engine.dynamics.solver import IntegrationSchedule, Solver
from kan_engine.kernels.ode import Mesh
from kan_engine.kernels.tableau import DORMAND_PRINCE, RK4
from kan_engine.networks.vector_field import VectorField
from tests.support.dynamics import integrate
from tests.support.shooting import (
    TASKS,
    make_ragged_trajectories,
    make_shooting_problem,
    make_vector_field,
)


def build_known_field(**known):
    return make_vector_field(states=list(known), known=known, learned=[])


def compute_finite_differences(function, at, step=1e-6):
    moves = step * torch.eye(len(at), dtype=at.dtype)
    return torch.stack([function(at + move) - function(at - move) for move in moves]) / (2 * step)


@pytest.fixture(params=TASKS)
def field(request):
    return make_vector_field(**TASKS[request.param])


@pytest.mark.parametrize("tableau", [RK4, DORMAND_PRINCE], ids=["rk4", "dormand_prince"])
def test_convergence_order(tableau):
    field, errors = build_known_field(u="-u*cos(u)"), []
    expected = integrate(lambda _, u: -u * np.cos(u), [1.0], [0, 2], rtol=1e-13, atol=1e-14)[-1, 0]
    for steps in (32, 64):
        mesh = Mesh(np.array([0, 1]), np.array([0, steps]), np.array([2.0]), np.zeros((1, 2, 0)))
        start = torch.ones(1, 1, dtype=torch.float64)
        errors.append(
            abs(Rollout(field, tableau, mesh).integrate(field.weights, start)[0].item() - expected)
        )
    assert np.log2(errors[0] / errors[1]) == pytest.approx(tableau.order, abs=0.3)


def test_field_jacobians_match_autograd(field):
    x = torch.randn(
        3, field.input_count, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    weights = field.weights.detach()
    by_x, by_weights = torch.autograd.functional.jacobian(field.forward, (x, weights))
    actual = field.linearize(x, weights)
    torch.testing.assert_close(actual.values, field.forward(x, weights))
    torch.testing.assert_close(actual.weight_jacobian, by_weights.permute(2, 1, 0))
    torch.testing.assert_close(actual.input_jacobian, by_x.sum(dim=2).permute(2, 1, 0))


def test_compiled_rollout_matches_torch(field, monkeypatch):
    shooting = make_shooting_problem(field)
    arguments = *shooting.split_unknowns(shooting.initial_unknowns), True
    compiled = shooting.rollout.integrate(*arguments)
    monkeypatch.setattr(VectorField, "compile_field", lambda *_: None)
    torch.testing.assert_close(
        compiled, shooting.rollout.integrate(*arguments), rtol=1e-12, atol=1e-12
    )


@pytest.mark.parametrize(
    ("task", "continuity"), [("network", None), ("hybrid", 2.0), ("field", 2.0)]
)
@pytest.mark.slow
def test_forward_sensitivities_backpropagation_and_the_adjoint_agree(task, continuity):
    field = make_vector_field(**TASKS[task])
    shootings = [
        make_shooting_problem(field, continuity, name, 5)
        for name in ("forward", "backprop", "adjoint")
    ]
    at = shootings[0].initial_unknowns
    (loss, forward), (_, backprop), (_, adjoint) = (s.compute_gradient(at) for s in shootings)
    direction = torch.randn(len(at), dtype=at.dtype, generator=torch.Generator().manual_seed(0))
    loss_difference = shootings[0].compute_loss(at + 1e-6 * direction) - shootings[0].compute_loss(
        at - 1e-6 * direction
    )
    assert float(forward @ direction) == pytest.approx(loss_difference / 2e-6, rel=1e-6)
    assert float(loss) == pytest.approx(shootings[0].compute_loss(at))
    torch.testing.assert_close(backprop, forward, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(adjoint, forward, rtol=1e-5, atol=1e-5)


def test_adjoint_stores_no_stage_points(monkeypatch):
    kept, run = [], Rollout.integrate
    monkeypatch.setattr(Rollout, "integrate", lambda *a: kept.append(run(*a)) or kept[-1])
    shooting = make_shooting_problem(
        make_vector_field(**TASKS["network"]), gradient="adjoint", substeps=3
    )
    shooting.compute_gradient(shooting.initial_unknowns)
    assert [rolled.stage_points.numel() for rolled in kept] == [0]


def test_batch_gradients_average_to_full_gradient():
    shooting = make_shooting_problem(make_vector_field(**TASKS["network"]))
    parts = [
        shooting.compute_gradient(shooting.initial_unknowns, torch.tensor([k]))
        for k in range(shooting.row_count)
    ]
    for part, whole in zip(
        zip(*parts, strict=True), shooting.compute_gradient(shooting.initial_unknowns), strict=True
    ):
        torch.testing.assert_close(torch.stack(part).mean(dim=0), whole)


def test_schur_complement_solves_full_system():
    shooting = make_shooting_problem(make_vector_field(**TASKS["hybrid"]))
    at = shooting.initial_unknowns
    jacobian, penalty_half_gradient = (
        compute_finite_differences(shooting.compute_residuals, at),
        torch.linspace(0, 0.1, len(at)).double(),
    )
    matrix = jacobian @ jacobian.T + 0.01 * torch.eye(len(at))
    expected = -torch.linalg.solve(
        matrix, jacobian @ shooting.compute_residuals(at) + penalty_half_gradient
    )
    actual = shooting.linearize(at).solve(torch.tensor(0.01).double(), penalty_half_gradient)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)


@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.integers(1, 50))
def test_segments_cover_every_interval_and_never_cross_trajectories(lengths, longest):
    data = make_ragged_trajectories(1, lengths)
    segments = make_mesh(data, longest, np.ones(len(data.durations), np.int64)).segment_offsets
    assert np.diff(segments).min() >= 1
    assert np.diff(segments).max() <= longest
    assert set(np.cumsum([0, *lengths]) - np.arange(len(lengths) + 1)) <= set(segments)


def test_step_count_is_stable_for_fast_mode_at_equilibrium():
    data = make_ragged_trajectories(1)
    field = make_vector_field(states=["x"], controls=["u"], known={"x": "-200*x"}, learned=[])
    steps = count_steps(field, RK4, data, np.zeros((len(data), 1)), 1e-4)
    assert (200 * data.durations / steps).max() < 2.8


@given(st.integers(0, 1000))
def test_dense_output_matches_scipy_at_any_times(seed):
    rng, field = np.random.default_rng(seed), build_known_field(x="y", y="-sin(x) - 0.1*y")
    times, start = np.sort(rng.uniform(0, 10, 30)), rng.normal(size=2)
    actual = Solver(field, 1e-9).solve(
        start, IntegrationSchedule.from_intervals(times, np.zeros((29, 2, 0)))
    )
    expected = integrate(lambda _, u: [u[1], -np.sin(u[0]) - 0.1 * u[1]], start, times)
    np.testing.assert_allclose(actual.path, expected, atol=1e-5)


def test_uncompiled_field_matches_compiled(monkeypatch):
    field, data = make_vector_field(**TASKS["network"]), make_ragged_trajectories(2, (6,))
    schedule = IntegrationSchedule.from_intervals(data.times, data.interval_inputs)
    compiled = Solver(field, 1e-10).solve(np.ones(2), schedule).path
    monkeypatch.setattr(VectorField, "compile_field", lambda *_: None)
    np.testing.assert_allclose(
        Solver(field, 1e-10).solve(np.ones(2), schedule).path, compiled, atol=1e-7
    )
    rates = as_array(
        field.evaluate(torch.tensor([[1.0, 1.0, data.exogenous_inputs[0, 0]]]).double())
    )[0]
    assert np.sign(compiled[1] - 1).tolist() == np.sign(rates).tolist()


def test_stiff_simulation_completes_within_budget():
    times, solver = (
        np.linspace(0, 20, 5),
        Solver(build_known_field(x="-1e6*(x - y)", y="-y/10"), 1e-7, 1e8),
    )
    actual = solver.solve(
        np.array([0.0, 1.0]), IntegrationSchedule.from_intervals(times, np.zeros((4, 2, 0)))
    )
    assert actual.status == "completed"
    np.testing.assert_allclose(
        actual.path[1:], np.exp(-times[1:, None] / 10).repeat(2, 1), rtol=1e-4
    )


@pytest.mark.parametrize(("rate", "reached"), [("u**2", 4), ("-sqrt(u) - 1", 3)])
def test_divergence_returns_partial_path(rate, reached):
    times = np.arange(8) * 0.3
    actual = Solver(build_known_field(u=rate), 1e-8).solve(
        np.ones(1), IntegrationSchedule.from_intervals(times, np.zeros((7, 2, 0)))
    )
    assert (actual.status, len(actual.path)) == ("diverged", reached)
    assert np.isfinite(actual.path).all()


def test_exhausted_budget_returns_step_limit():
    schedule = IntegrationSchedule.from_intervals(np.arange(1000.0) * 10, np.zeros((999, 2, 0)))
    actual = Solver(build_known_field(x="y", y="-x"), 1e-8, cost_budget=1e6).solve(
        np.ones(2), schedule
    )
    assert actual.status == "step_limit"
    assert 1 < len(actual.path) < 1000
