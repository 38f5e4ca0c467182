"""KAN-ODEs recover known systems from the kinds of data that users bring."""

import numpy as np
import pandas as pd
import pytest
import torch

import kan_engine
from kan_engine.spec.simulation import RatesSpec
from tests.support.dynamics import (
    ADDITIVE,
    LINEAR,
    fit,
    integrate,
    make_spring_table,
    make_trajectory_table,
    simulate,
    spring,
)

TIMES = np.linspace(0, 8, 60)
SPRING = integrate(spring, [1.0, 0.0], TIMES)


def test_paper_lotka_volterra_network_forecasts_three_periods():
    times = np.arange(141) / 10
    expected = integrate(lambda _, u: [u[0] * (1.5 - u[1]), u[1] * (u[0] - 3)], [1, 1], times)
    network = {"layers": [{"kind": "add", "width": 10}, {"kind": "lean", "multiplied": 5}]}
    model = fit(make_trajectory_table(times[:36], expected[:36]), network=network, seed=3)
    squares = (simulate(model, expected[0], times) - expected) ** 2
    assert model.card.parameters == 240
    assert squares[:36].mean() < 1e-8
    assert squares[36:].mean() < 1e-6


def test_fit_is_invariant_to_units():
    frame = make_spring_table(noise=0.01)
    plain = simulate(fit(frame), [1.0, 0.0], TIMES)
    scaled = fit(frame.assign(x=frame.x * 1000, v=frame.v * 1000, t=frame.t * 3600))
    np.testing.assert_allclose(
        simulate(scaled, [1000.0, 0.0], TIMES * 3600) / 1000, plain, atol=2e-3
    )


@pytest.mark.slow
def test_noise_is_estimated_and_initial_state_is_fitted():
    times = np.linspace(0, 10, 150)
    expected = integrate(
        lambda _, u: [u[1], -u[0] + 0.8 * u[1] * (1 - u[0] ** 2)], [2.0, 0.0], times
    )
    frame = make_trajectory_table(times, expected, noise=np.array([0.03, 0.1]))
    frame.loc[0, "v"] = 0.3
    model = fit(frame)
    assert np.sqrt(np.mean((simulate(model, expected[0], times) - expected) ** 2)) < 0.06
    assert model.card.dynamics.noise == pytest.approx({"x": 0.03, "v": 0.1}, rel=0.2)
    assert model.card.metrics.train.rmse < 0.085


@pytest.mark.slow
def test_ragged_shuffled_asynchronous_trajectories():
    rng, parts = np.random.default_rng(0), []
    for name, start, first, count in (
        ("a", [1, 0], 0, 50),
        ("b", [0, 1], 100, 24),
        ("c", [-1, 1], 7, 80),
    ):
        times = first + np.sort(rng.uniform(0, 5, count))
        part = make_trajectory_table(times, integrate(spring, start, times), run=name)
        part.loc[::2, "x"], part.loc[1::2, "v"] = np.nan, np.nan
        parts.append(part)
    model = fit(pd.concat(parts).sample(frac=1, random_state=0), task={"series": "run"})
    np.testing.assert_allclose(simulate(model, [1.0, 0.0], TIMES), SPRING, atol=5e-3)


@pytest.mark.parametrize("interpolation", ["hold", "linear"])
def test_rates_depend_on_controls_constants_and_time(interpolation):
    times = np.arange(30) / 5

    def generate_trajectory(dose, seed):
        u, path = np.random.default_rng(seed).uniform(-1, 1, len(times)), [0.5]
        for k in range(len(times) - 1):
            ends = [u[k], u[k + (interpolation == "linear")]]

            def rate(t, x, ends=ends, span=times[k : k + 2]):
                return -x + np.interp(t, span, ends) + dose - 0.1 * t

            path.append(integrate(rate, path[-1:], times[k : k + 2])[-1, 0])
        return pd.DataFrame({"t": times, "x": path, "u": u, "dose": dose})

    task = {"series": "dose", "controls": ["u"], "constants": ["dose"], "time_dependent": True}
    frame = pd.concat(
        [generate_trajectory(dose, seed) for seed, dose in enumerate([0.0, 0.4, 1.0])]
    )
    model, new = (
        fit(frame, ["x"], task | {"interpolation": interpolation}, network=ADDITIVE),
        generate_trajectory(0.7, 9),
    )
    path = simulate(model, {"x": 0.5, "dose": 0.7}, times, controls={"u": list(new.u)})
    np.testing.assert_allclose(path[:, 0], new.x, atol=2e-3)


def test_hidden_state_is_learned_and_estimated_from_history():
    model = fit(make_spring_table(noise=0.002)[["t", "x"]], ["x"], {"hidden_states": 1})
    np.testing.assert_allclose(simulate(model, [1.0], TIMES)[:, 0], SPRING[:, 0], atol=0.02)
    other = integrate(spring, [0.0, -0.9], TIMES)[:, 0]
    history = {"times": list(TIMES[:10]), "states": {"x": [None, *other[1:10]]}}
    forecast = simulate(model, {}, TIMES[11:], history=history)
    np.testing.assert_allclose(forecast[:, 0], other[11:], atol=0.03)


def test_known_constants_are_within_standard_errors():
    task = {"known": {"x": "v", "v": "-stiffness*x - friction*v"}, "learned": []}
    card = fit(make_spring_table(noise=0.02), task=task).card
    assert (card.parameters, card.network) == (2, None)
    for name, expected in (("stiffness", 2.0), ("friction", 0.3)):
        constant = card.dynamics.constants[name]
        assert abs(constant.value - expected) < 3 * constant.standard_error < 0.05


def test_network_learns_residual_of_known_terms():
    path = integrate(lambda _, u: [u[1], -np.sin(u[0]) - 0.2 * u[1] ** 3], [2.5, 0.0], TIMES)
    model = fit(
        make_trajectory_table(TIMES, path),
        task={"known": {"x": "v", "v": "-sin(x)"}, "learned": ["v"]},
    )
    reloaded = kan_engine.load_model(model.to_bytes())
    (rates,) = reloaded.rates(RatesSpec(rows=[{"x": 0.5, "v": -1.0}])).rates
    assert rates == pytest.approx({"x": -1.0, "v": 0.2 - np.sin(0.5)}, abs=2e-3)


def test_known_terms_identify_hidden_state():
    times = np.linspace(0, 12, 40)
    path = integrate(lambda _, u: [1.2 * u[1] - 0.3 * u[0], -1.2 * u[1]], [0.0, 8.0], times)
    known = {"blood": "absorption*hidden_1 - clearance*blood", "hidden_1": "-absorption*hidden_1"}
    task = {"hidden_states": 1, "known": known, "learned": []}
    task["guesses"] = {"hidden_1": 5.0, "absorption": 2.0, "clearance": 0.1}
    actual = fit(
        make_trajectory_table(times, path[:, :1], ["blood"], 0.01), ["blood"], task
    ).card.dynamics
    assert actual.constants["absorption"].value == pytest.approx(1.2, rel=0.02)
    assert actual.hidden_starts["hidden_1"] == pytest.approx(8.0, rel=0.02)


@pytest.mark.parametrize("boundary", ["periodic", "insulated", "fixed"])
def test_field_source_and_diffusion_are_recovered(boundary):
    def rates(_, u):
        padded = np.pad(u, 1, "wrap" if boundary == "periodic" else "reflect")
        actual = 0.01 * np.diff(padded, 2) / 0.1**2 + u * (1 - u)
        return np.pad(actual[1:-1], 1) if boundary == "fixed" else actual

    times, names = np.linspace(0, 4, 15), [f"u{k}" for k in range(12)]
    path = integrate(rates, np.exp(-((np.arange(12) - 4) ** 2) / 4), times)
    model = fit(
        make_trajectory_table(times, path, names),
        names,
        {"field": {"spacing": 0.1, "boundary": boundary}},
    )
    rows = [dict.fromkeys(names, level) for level in (0.1, 0.5, 0.9)]
    source = [row["u5"] for row in model.rates(RatesSpec(rows=rows)).rates]
    assert source == pytest.approx([0.09, 0.25, 0.09], rel=0.01)
    assert model.card.dynamics.constants["diffusion"].value == pytest.approx(0.01, rel=0.01)


@pytest.mark.slow
def test_field_surrogate_interpolates_snapshots():
    times, names = np.linspace(0, 1, 6), [f"u{k}" for k in range(40)]
    path = np.sin(np.linspace(0, 6, 40) - 2 * times[:, None]) * np.exp(-times[:, None])
    network = {"layers": [{"kind": "add", "width": 4}, {"kind": "lean"}]}
    model = fit(
        make_trajectory_table(times, path, names), names, network=network, split={"validation": 0}
    )
    assert model.card.metrics.optimizer == "lbfgs"
    assert np.mean((simulate(model, path[0], times) - path) ** 2) < 2e-5


def test_stiff_network_trains_within_cost_budget():
    times = np.concatenate([[0], np.geomspace(1e-4, 5, 60)])
    path = integrate(lambda _, u: [-500 * (u[0] - u[1]), -u[1]], [0.0, 1.0], times, method="Radau")
    model = fit(make_trajectory_table(times, path), network=LINEAR)
    np.testing.assert_allclose(simulate(model, path[0], times), path, atol=0.01)


def test_finite_time_blowup_is_reported_as_diverged():
    times = np.linspace(0, 0.9, 40)
    model = fit(make_trajectory_table(times, 1 / (1 - times[:, None]), ["u"]), ["u"])
    np.testing.assert_allclose(simulate(model, [1.0], times)[:, 0], 1 / (1 - times), rtol=1e-3)
    reply = model.simulate(
        kan_engine.spec.simulation.SimulationSpec(initial={"u": 1}, times=range(50))
    )
    assert reply.status == "diverged"
    assert 1 <= len(reply.times) == len(reply.states["u"]) < 50


def test_test_rows_do_not_affect_weights():
    frame = make_spring_table().assign(part=np.where(TIMES > 6, "test", "train"))
    spec = {"network": ADDITIVE, "split": {"test": {"column": "part", "value": "test"}}}
    clean, shifted = fit(frame, **spec), fit(frame.assign(x=frame.x + 5 * (TIMES > 6)), **spec)
    assert torch.equal(clean.function.weights, shifted.function.weights)
    held_out = shifted.card.metrics.held_out
    assert (shifted.card.metrics.held_out_from, held_out.rows) == ("test", (TIMES > 6).sum())
    assert held_out.columns["x"].rmse == pytest.approx(5, abs=1e-3)


def test_validation_score_precedes_polishing():
    times = np.linspace(0, 10, 50)
    turns = np.minimum(times, 8) + 5 * np.maximum(times - 8, 0)
    metrics = fit(make_trajectory_table(times, turns[:, None], ["u"]), ["u"]).card.metrics
    assert (metrics.held_out_from, metrics.polished) == ("validation", True)
    assert metrics.held_out.rmse > 4 > 1 > metrics.train.rmse


@pytest.mark.parametrize(
    "training",
    [
        {"optimizer": "lbfgs"},
        {"optimizer": "lbfgs", "gradient": "adjoint", "max_steps": 40},
        {"optimizer": "adam", "max_steps": 1500},
        {"dtype": "float32"},
    ],
    ids=str,
)
def test_every_optimizer_and_dtype_fits_oscillator(training):
    model = fit(make_spring_table(30), network=LINEAR, training=training)
    assert model.card.metrics.optimizer == training.get("optimizer", "lm")
    assert model.function.weights.dtype == getattr(torch, training.get("dtype", "float64"))
    np.testing.assert_allclose(simulate(model, [1.0, 0.0], TIMES), SPRING, atol=0.02)


def test_single_shooting_reports_simulation_mse():
    steps, frame = [], make_spring_table(20)
    spec = {"training": {"learning_rate": 0.02, "max_steps": 300}, "split": {"validation": 0}}
    model = fit(frame, network=LINEAR, progress=kan_engine.Progress(steps.append), **spec)
    error = np.mean((simulate(model, [1.0, 0.0], frame.t) - frame[["x", "v"]].to_numpy()) ** 2)
    assert [step.stage for step in steps] == ["path"] * 300
    assert min(step.train_loss for step in steps[9::10]) == pytest.approx(error, rel=0.01)
    assert error < steps[0].train_loss / 10


@pytest.mark.parametrize("training", [{"max_steps": 1}, {"max_steps": 25}])
def test_exhausted_budget_returns_model(training):
    metrics = fit(make_spring_table(noise=0.05), training=training).card.metrics
    assert metrics.stop_reason in training
    assert metrics.steps <= training.get("max_steps", 0)


def test_grid_extension_of_parent_reduces_error():
    times = np.linspace(0, 12, 80)
    starts = np.linspace(-3, 3, 5)
    paths = [integrate(lambda _, u: np.sin(3 * u) / 4 + 0.5, [start], times) for start in starts]
    frame = pd.concat(
        make_trajectory_table(times, path, ["u"], run=k) for k, path in enumerate(paths)
    )
    task, split = {"series": "run"}, {"seed": 1}
    coarse = fit(frame, ["u"], task, network=ADDITIVE, split=split)
    fine = fit(frame, ["u"], task, coarse, training={"grids": [30]}, split=split)
    assert fine.card.network.grid == 30
    assert fine.card.metrics.held_out is None  # The polished parent fitted those rows.
    assert fine.card.metrics.train.rmse < coarse.card.metrics.train.rmse / 100
    with pytest.raises(kan_engine.InputError, check=lambda error: error.code == "parent_mismatch"):
        fit(frame, ["u"], task | {"hidden_states": 1}, coarse)


def test_resumed_run_has_identical_weights():
    saved, frame = [], make_spring_table(noise=0.02)
    progress = kan_engine.Progress(on_checkpoint=saved.append, checkpoint_seconds=0)
    whole = fit(frame, network=ADDITIVE, progress=progress)
    resumed = fit(
        frame, network=ADDITIVE, progress=kan_engine.Progress(resume=saved[len(saved) // 2])
    )
    assert torch.equal(resumed.function.weights, whole.function.weights)


def test_long_recording_is_subsampled_then_polished():
    times = np.linspace(0, 8, 6000)
    model = fit(
        make_trajectory_table(times, integrate(spring, [1.0, 0.0], times), noise=0.1),
        network=LINEAR,
    )
    assert model.card.metrics.train.rows == 6000
    np.testing.assert_allclose(simulate(model, [1.0, 0.0], TIMES), SPRING, atol=0.015)
