"""Losses, the noise model, and the selection of a likelihood from residuals."""

import numpy as np
import pytest
import torch

from kan_engine.losses.registry import LOSSES
from kan_engine.stats.covariance import compute_standard_errors
from kan_engine.stats.gaussian_process import GaussianProcess, Kernel
from kan_engine.stats.likelihood import Measurements, fit_by_reweighting, select_likelihood
from kan_engine.stats.noise import fit_noise_model


@pytest.mark.parametrize("name", LOSSES)
def test_weights_match_autograd_for_batched_scales_and_numpy(name):
    loss, scale = LOSSES[name], torch.tensor([[0.5], [3.0]], dtype=torch.float64)
    residuals = torch.linspace(-20, 20, 42, dtype=torch.float64).view(2, -1).requires_grad_()
    values = loss.compute_values(residuals, scale)
    (gradient,) = torch.autograd.grad(values.sum(), residuals)
    arrays = residuals.detach().numpy(), scale.numpy()
    torch.testing.assert_close(gradient, 2 * residuals * loss.compute_weights(residuals, scale))
    np.testing.assert_allclose(loss.compute_values(*arrays), values.detach())
    np.testing.assert_allclose(2 * arrays[0] * loss.compute_weights(*arrays), gradient)


@pytest.mark.parametrize(("kind", "power"), [("constant", 0), ("poisson", 0.5), ("relative", 1)])
@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_noise_model_is_recovered_despite_outliers(kind, power, unit):
    values = np.geomspace(1, 1000, 400)
    stds = 0.02 * values**power
    residuals = stds * np.random.default_rng(0).normal(size=400)
    residuals[::50] = 9 * values[::50]
    noise = fit_noise_model(values * unit, residuals * unit)
    assert noise.kind == kind
    np.testing.assert_allclose(noise.compute_std(values * unit), stds * unit, rtol=0.35)


def fit_line(x, y, **settings):
    def refit(weights):
        return np.polyval(np.polyfit(x, y, 1, w=weights / weights.max()), x)

    measurements = Measurements(y, inputs=x[:, None], parameter_count=2, **settings)
    return fit_by_reweighting(measurements, refit(np.ones(len(x))), refit)


@pytest.mark.parametrize("row_count", [8, 12, 30, 300])
def test_gaussian_noise_rarely_selects_robust_loss(row_count):
    x, rng = np.linspace(1, 10, row_count), np.random.default_rng(0)
    fits = [fit_line(x, 2 * x + 0.3 * rng.normal(size=row_count)) for _ in range(20)]
    assert sum(fit.loss.is_robust for fit in fits) <= 1


@pytest.mark.parametrize("std", [0, 0.1])
@pytest.mark.parametrize("row", [0, 5, 11])
def test_decimal_slip_is_listed_and_has_no_influence(std, row):
    x = np.linspace(1, 10, 12)
    y = 2 * x + std * np.random.default_rng(0).normal(size=12)
    y[row] *= 10
    fit = fit_line(x, y)
    assert [outlier.row for outlier in fit.build_summary(np.arange(12)).outliers] == [row + 1]
    np.testing.assert_allclose(fit.predicted, 2 * x, atol=2 * std + 1e-3)


def test_exact_data_has_no_outliers():
    x = np.linspace(0, 10, 50)
    assert not fit_line(x, x / 3).loss.is_robust


def test_peak_that_neighbors_confirm_is_no_outlier():
    x = np.linspace(0, 10, 200)
    y = 5 * np.exp(-((x - 4) ** 2) / 0.02) + 0.05 * np.random.default_rng(0).normal(size=200)
    assert not select_likelihood(Measurements(y, inputs=x[:, None]), np.zeros(200)).loss.is_robust


def test_collinear_parameters_have_infinite_standard_errors():
    x = np.linspace(-1, 1, 9)
    jacobian = np.stack([x, 1e6 * x, np.ones(9)])
    errors = compute_standard_errors(jacobian @ jacobian.T, variance=4.0)
    np.testing.assert_allclose(errors, [np.inf, np.inf, 2 / 3])


def test_gaussian_process_loo_residual_matches_prediction_after_removal():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    y = np.sin(2 * x[:, 0]) + 0.05 * rng.normal(size=60)
    kernel = Kernel.from_data(x, y)
    assert kernel.input_scales[0] > 10 * kernel.input_scales[1]
    process = GaussianProcess(kernel, x, y)
    residuals, stds = process.compute_loo_residuals()
    process.remove_row(7)
    assert y[7] - process.predict_means(x[7:8])[0] == pytest.approx(residuals[7])
    assert process.predict_stds(x[7:8])[0] == pytest.approx(stds[7], rel=1e-4)
