"""Laplace kernels on top of a table's networks: the solver, the search and the stored model."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kan_engine
from kan_engine import Network, NetworkSpec, Progress
from kan_engine.export import export_model
from kan_engine.networks.ensemble import get_base_function
from kan_engine.networks.input_jacobian import compute_input_jacobian
from kan_engine.networks.local_correction import CorrectionWeights, LaplaceKernel, LocalCorrection
from kan_engine.optim import kernel_regression
from kan_engine.optim.kernel_regression import (
    KernelRegressionConfig,
    WeightedRows,
    solve_coefficients,
    tune_kernel,
)
from kan_engine.tasks.table import ensemble_search
from kan_engine.tasks.table import fit as table_fit
from tests.support.exports import RUNNERS, assert_same
from tests.support.tables import ADDITIVE, compute_rmse, fit_regression, make_sine_table

OFFSET_STD = 0.3
CORRECTED = {"max_centers": 1000}


def make_batch_table(row_count=200, seed=0):
    """Each of 30 batches has its own `a`, `c` and offset, which no smooth function follows."""
    a, c, offsets = np.random.default_rng(99).uniform(-1, 1, (3, 30))
    rng = np.random.default_rng(seed)
    batch, b = rng.integers(30, size=row_count), rng.uniform(-1, 1, row_count)
    y = a[batch] + b**2 + OFFSET_STD * 3**0.5 * offsets[batch] + 0.02 * rng.normal(size=row_count)
    return pd.DataFrame({"a": a[batch], "b": b, "c": c[batch], "y": y})


@pytest.fixture(scope="module")
def correct_given_networks():
    """Apply the correction to a given additive network, which trains in milliseconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_fit, "allows_correction", lambda _: True)
        yield


@pytest.fixture(scope="module")
def model(correct_given_networks):
    return fit_regression(make_batch_table(), ADDITIVE, training=CORRECTED)


def compute_kernel_matrix(x, scales):
    return np.exp(-np.abs(x[:, None] - x) @ scales)


@pytest.mark.parametrize("factor_count", [1, 2])
def test_block_solver_matches_dense_solve(monkeypatch, factor_count):
    config = KernelRegressionConfig(solver_block_rows=20, tolerance=1e-10, max_iterations=200)
    monkeypatch.setattr(kernel_regression, "CONFIG", config)
    x, y, factors = np.random.default_rng(0).uniform(size=(3, 70, 2))
    factors = np.where(factors < 0.1, 0, factors)[:, :factor_count]
    kernel = LaplaceKernel((3.0, 1.0), noise_ratio=0.1)
    solution = solve_coefficients(kernel, WeightedRows(x, y, factors), lambda: False)
    residuals = y - compute_kernel_matrix(x, kernel.scales) @ solution
    np.testing.assert_allclose(factors**2 * residuals, kernel.noise_ratio * solution, atol=1e-8)


def test_tuning_recovers_scales_and_noise():
    rng = np.random.default_rng(0)
    x, scales = rng.uniform(size=(500, 2)), np.array([10.0, 0.5])
    covariance = compute_kernel_matrix(x, scales) + 0.05 * np.eye(len(x))
    y = np.linalg.cholesky(covariance) @ rng.normal(size=(len(x), 4))
    kernel, _ = tune_kernel(WeightedRows(x, y, np.ones((500, 1))), LaplaceKernel((2.0, 2.0), 0.4))
    np.testing.assert_allclose([*kernel.scales, kernel.noise_ratio], [*scales, 0.05], rtol=0.4)


@given(st.integers(1, 3), st.integers(1, 2), st.sampled_from([1, 7, 600]))
def test_compiled_values_and_derivatives_match_definition(input_count, output_count, center_count):
    generator = torch.Generator().manual_seed(0)
    shapes = (output_count,), (input_count, center_count), (2, output_count, center_count)
    parts = CorrectionWeights(*(torch.randn(s, generator=generator).double() for s in shapes))
    x = torch.cat([parts.centers.T[:2], torch.randn(4, input_count, generator=generator)])
    kernels = [LaplaceKernel((scale,) * input_count, 1.0) for scale in (0.5, 30.0)]
    base = Network.build(NetworkSpec(**ADDITIVE), x, output_count)
    function = LocalCorrection(base, 0.7, kernels, parts)
    values, jacobian = compute_input_jacobian(function, x)
    expected = torch.autograd.functional.jacobian(lambda rows: function(rows).sum(dim=0), x)
    torch.testing.assert_close(function.evaluate(x), function(x).detach())
    np.testing.assert_allclose(values, function.evaluate(x))
    np.testing.assert_allclose(jacobian, expected.permute(2, 0, 1), atol=1e-9)


def test_batch_offsets_are_learned(model):
    assert compute_rmse(model, make_batch_table(seed=1)) < OFFSET_STD / 3
    assert model.card.parameters == len(model.function.weights)


def test_held_out_score_and_interval_exclude_memorized_rows(model):
    new = make_batch_table(1000, seed=1)
    assert model.card.metrics.held_out.rmse > 0.7 * compute_rmse(model, new)
    columns = model.predict(new, interval=0.9).columns
    assert new.y.between(columns["y_lower"], columns["y_upper"]).mean() > 0.8


@pytest.mark.parametrize("format", RUNNERS)
def test_stored_and_exported_models_predict_the_same(model, format):
    new, loaded = make_batch_table(30, seed=1), kan_engine.load_model(model.to_bytes())
    assert loaded.function.kernels == model.function.kernels
    exported = export_model(loaded, format).data
    assert_same(RUNNERS[format](exported, new), model.predict(new).columns)


@pytest.mark.parametrize(
    ("edits", "is_corrected"),
    [([], True), ([{"kind": "remove_input", "column": "c"}], False)],
)
def test_descendant_refits_or_drops_correction(model, edits, is_corrected):
    child = fit_regression(make_batch_table(seed=2), parent=model, edits=edits, training=CORRECTED)
    assert isinstance(child.function, LocalCorrection) == is_corrected
    assert (compute_rmse(child, make_batch_table(seed=1)) < OFFSET_STD / 2) == is_corrected


@pytest.mark.usefixtures("correct_given_networks")
def test_limits_bound_correction():
    frame = make_batch_table()
    assert isinstance(fit_regression(frame, ADDITIVE).function, Network)
    assert (
        fit_regression(frame, ADDITIVE, training={"max_centers": 120}).function.center_count <= 120
    )
    assert (
        fit_regression(
            frame, ADDITIVE, training=CORRECTED | {"max_parameters": 700}
        ).card.parameters
        <= 700
    )


def test_descendant_stores_no_rows_by_default(model):
    assert isinstance(fit_regression(make_batch_table(), parent=model).function, Network)


def test_centers_are_not_verbatim_rows(model):
    rows = model.encoding.encode_columns(make_batch_table())
    assert not np.isin(rows, model.function.split_weights()[1].centers.detach()).any()


@pytest.mark.usefixtures("correct_given_networks")
@pytest.mark.parametrize("seed", range(3))
def test_smooth_law_gets_no_correction(seed):
    frame = make_sine_table(400, noise=0.05, seed=seed)
    function = fit_regression(frame, ADDITIVE | {"grid": 8}, training=CORRECTED).function
    assert get_base_function(function) is function


@pytest.mark.usefixtures("correct_given_networks")
@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_learns_checkerboard(class_count):
    frame = make_sine_table(900)
    frame["y"] = (np.floor(1.5 * frame.a) + np.floor(1.5 * frame.b)) % class_count
    spec = {
        "task": {"kind": "classification", "target": "y"},
        "network": ADDITIVE,
        "training": CORRECTED,
    }
    predicted = kan_engine.fit(frame[:600], spec).model.predict(frame[600:]).columns["y"]
    assert np.mean(predicted == frame.y[600:]) > 0.85


def test_default_search_gives_same_model_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(ensemble_search, "MEMBER_CONFIGS", ensemble_search.MEMBER_CONFIGS[:3])
    monkeypatch.setattr(
        ensemble_search, "CONFIG", ensemble_search.EnsembleSearchConfig(max_trials=4)
    )

    def fit_weights(thread_count, **options):
        previous_count = torch.get_num_threads()
        torch.set_num_threads(thread_count)
        try:
            model = fit_regression(
                make_batch_table(100), training=CORRECTED, progress=Progress(**options)
            )
        finally:
            torch.set_num_threads(previous_count)
        return model.function.weights.tolist(), model.card.metrics.steps

    checkpoints = []
    expected = fit_weights(2, on_checkpoint=checkpoints.append, checkpoint_seconds=0.1)
    assert fit_weights(1, resume=checkpoints[len(checkpoints) // 3]) == expected
