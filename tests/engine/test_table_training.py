"""Training a given network on a table: scores, budgets, grids and parents."""

import numpy as np
import pandas as pd
import pytest
import torch

import kan_engine
from kan_engine import NetworkSpec, Progress
from kan_engine.export import export_model
from kan_engine.tasks.table import training
from tests.support.exports import RUNNERS
from tests.support.tables import (
    ADDITIVE,
    SMALL,
    compute_rmse,
    fit_regression,
    make_sine_table,
    raises_input_error,
)


@pytest.mark.parametrize(
    "layers", [[{"kind": "add"}], [{"kind": "add", "width": 1}, {"kind": "add"}]]
)
def test_smallest_rbf_networks_fit_sine(layers):
    frame = make_sine_table()
    frame = frame.assign(y=np.sin(np.pi * frame.a))[[*"ab"[: len(layers)], "y"]]
    assert compute_rmse(fit_regression(frame, {"layers": layers}), frame) < 0.03


def test_product_layer_fits_uncentered_product():
    frame = make_sine_table()
    frame = frame.assign(y=(frame.a + 2) * (frame.b + 3))
    assert (
        compute_rmse(fit_regression(frame, {"layers": [{"kind": "lean", "multiplied": 2}]}), frame)
        < 0.02
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("optimizer", "steps"), [("lm", 30), ("lbfgs", 80), ("adam", 500)])
def test_run_uses_given_network_optimizer_and_step_limit(optimizer, steps, dtype):
    seen, training = [], {"optimizer": optimizer, "max_steps": steps, "dtype": dtype}
    model = fit_regression(
        make_sine_table(), SMALL, training=training, progress=Progress(seen.append)
    )
    assert model.card.parameters == NetworkSpec(**SMALL).count_parameters(2, 1).parameters
    assert model.function.weights.dtype == getattr(torch, dtype)
    assert model.card.metrics.optimizer == optimizer
    assert model.card.metrics.steps == len(seen) <= steps
    assert any(step.held_out_loss for step in seen)
    assert compute_rmse(model, make_sine_table(seed=1)) < 0.1


def test_float32_adam_model_supports_export_edit_and_retraining():
    frame, training = make_sine_table(), {"optimizer": "adam", "max_steps": 300}
    model = fit_regression(frame, SMALL, training=training)
    assert model.function.weights.dtype == torch.float32
    for format, run in RUNNERS.items():
        exported = run(export_model(model, format).data, frame)["y"]
        np.testing.assert_allclose(exported, model.predict(frame).columns["y"], atol=1e-5)
    for further in ({}, {"edits": [{"kind": "extend_grid", "grid": 8}, {"kind": "retrain"}]}):
        child = fit_regression(frame, parent=model, training={"max_steps": 40}, **further)
        assert child.function.weights.dtype == torch.float64
        assert compute_rmse(child, frame) < compute_rmse(model, frame) / 2


@pytest.mark.parametrize("validation", [0.2, 0])
def test_overparameterized_network_does_not_overfit(validation):
    wide = {"layers": [{"kind": "add", "width": 8}, {"kind": "add"}]}
    model = fit_regression(make_sine_table(120, noise=0.2), wide, split={"validation": validation})
    assert compute_rmse(model, make_sine_table(seed=1)) < 0.1


def test_test_rows_do_not_affect_weights():
    frame = make_sine_table(noise=0.1).assign(part=["train"] * 200 + ["test"] * 40)
    spoiled = frame.assign(y=frame.y + 9 * (frame.part == "test"))
    spoiled.loc[200:, "a"] *= 5
    split = {"test": {"column": "part", "value": "test"}}
    model, other = (fit_regression(table, ADDITIVE, split=split) for table in (frame, spoiled))
    assert torch.equal(model.function.weights, other.function.weights)
    assert model.card.metrics.held_out_from == "test"
    assert model.card.metrics.held_out.rmse == pytest.approx(compute_rmse(model, frame[200:]))


def test_validation_scores_precede_polish():
    frame, split = make_sine_table(noise=0.1).assign(t=range(240)), {"time": "t"}
    polished = fit_regression(frame, ADDITIVE, split=split)
    plain = fit_regression(frame, ADDITIVE, split=split, training={"polish": False})
    assert (polished.card.metrics.polished, plain.card.metrics.polished) == (True, False)
    assert polished.card.metrics.held_out.rmse == pytest.approx(compute_rmse(plain, frame[192:]))
    assert compute_rmse(polished, frame[192:]) < compute_rmse(plain, frame[192:])


def test_intervals_reach_coverage_and_scale_with_noise():
    def table(seed):
        rng = np.random.default_rng(seed)
        a = rng.uniform(1, 5, 3000)
        return pd.DataFrame({"a": a, "y": a + 0.1 * a * rng.normal(size=3000)})

    new = table(1)
    bounds = fit_regression(table(0), ADDITIVE).predict(new, interval=0.9).columns
    covered = (bounds["y_lower"] <= new.y) & (new.y <= bounds["y_upper"])
    assert 0.87 < covered.mean() < 0.93
    widths = bounds["y_upper"] - bounds["y_lower"]
    assert widths[new.a > 4].mean() > 1.5 * widths[new.a < 2].mean()


def test_no_validation_rows_give_no_held_out_scores_or_intervals():
    model = fit_regression(make_sine_table(), ADDITIVE, split={"validation": 0})
    assert model.card.metrics.held_out is None
    with raises_input_error("no_intervals"):
        model.predict(make_sine_table(), interval=0.9)


def test_importance_matches_variance_fractions():
    frame = make_sine_table(1000).assign(idle=np.random.default_rng(5).normal(size=1000))
    importance = fit_regression(frame.assign(y=frame.a + 2 * frame.b), ADDITIVE).card.importance
    assert list(importance) == ["b", "a", "idle"]
    assert importance == pytest.approx({"b": 0.8, "a": 0.2, "idle": 0.0}, abs=0.03)


@pytest.mark.parametrize("basis", ["rbf", "bspline"])
def test_grid_extension_keeps_function_and_reverts_regression(basis):
    frame, network = make_sine_table(noise=0.05)[["a", "y"]], ADDITIVE | {"basis": basis, "grid": 3}
    frame = frame.assign(y=frame.y - make_sine_table().y + np.sin(6 * frame.a))
    models = [
        fit_regression(frame, network, training={"grids": [10, 50, 200][:steps]})
        for steps in (0, 1, 3)
    ]
    errors = [model.card.metrics.held_out.rmse for model in models]
    assert errors[0] > errors[1] >= errors[2]
    assert any("undone" in notice for notice in models[2].card.notices)
    line = pd.DataFrame({"a": np.linspace(-0.98, 0.98, 999)})
    assert compute_rmse(models[2], line.assign(y=np.sin(6 * line.a))) < 0.04


def test_warm_start_does_not_modify_parent():
    parent = fit_regression(make_sine_table(), ADDITIVE | {"grid": 3})
    stored = parent.to_bytes()
    child = fit_regression(
        make_sine_table(seed=2), parent=kan_engine.load_model(stored), training={"grids": [12]}
    )
    assert child.card.network.grid == 12
    assert (
        compute_rmse(child, make_sine_table(seed=1))
        < compute_rmse(parent, make_sine_table(seed=1)) / 10
    )
    with raises_input_error("parent_mismatch", "'b'"):
        fit_regression(make_sine_table().drop(columns="b"), parent=parent)
    assert parent.to_bytes() == stored


def test_large_table_trains_on_subsample_then_all_rows(monkeypatch):
    monkeypatch.setattr(training, "SAMPLE_ROWS", 120)
    model = fit_regression(make_sine_table(12_000, noise=0.5), ADDITIVE, training={"polish": False})
    # Twelve weights fitted to 120 such rows would miss by about 0.15.
    assert compute_rmse(model, make_sine_table(seed=1)) < 0.04
