"""The Triton kernels against the PyTorch definition: on a GPU, or else under the interpreter."""

import json
import math
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings

from kan_engine import Network, NetworkSpec, backends, verification
from kan_engine.backends.pytorch import TorchBackend
from tests.support.networks import assert_all_close, draw_inputs, network_specs

pytest.importorskip("triton")

from kan_engine.kernels.cuda import products
from kan_engine.kernels.cuda.features import FeatureKernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def use_cuda_backend():
    with patch.dict(backends.BACKENDS, cpu=backends.create_cuda_backend):
        yield


@settings(max_examples=15)
@given(network_specs())
def test_random_networks_match_definition(spec):
    x = draw_inputs(rows=20).to(DEVICE)
    network = Network.build(spec, x, spec.layers[-1].width)
    weights, x = network.weights.detach(), 1.5 * x  # Partly beyond the grids.
    cotangent = draw_inputs(rows=20, columns=network.output_count).to(DEVICE)
    results = []
    for backend in (network.backend, TorchBackend(network.layers, weights)):
        values, pullback = backend.differentiate(x, weights)
        results.append((values, *pullback(cotangent), *backend.linearize(x, weights)))
    assert network.backend.capturable
    assert_all_close(*results)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("basis", ["rbf", "bspline"])
def test_nonfinite_input_affects_only_its_row(basis):
    x = draw_inputs(rows=6).to(DEVICE)
    network = Network.build(NetworkSpec(basis=basis, layers=[{"kind": "add"}]), x, outputs=1)
    expected = network.evaluate(x)
    x[0, 0], x[1, 1], x[2, 2] = math.nan, math.inf, -math.inf
    values = network.evaluate(x)
    assert not values[:3].isfinite().any()
    assert torch.equal(values[3:], expected[3:])


def test_product_derivatives_are_exact_at_zero_factor():
    factors = torch.tensor([2.0, 0.0, 5.0], device=DEVICE).view(1, 3, 1, 1)
    product, others = products.multiply_factors(factors)
    assert (product.item(), others.flatten().tolist()) == (0, [0, 10, 0])


def test_wrong_input_count_is_rejected():
    x = draw_inputs().to(DEVICE)
    network = Network.build(NetworkSpec(layers=[{"kind": "add"}]), x, outputs=1)
    with pytest.raises(ValueError, match="3 inputs"):
        network.evaluate(x[:, :2])


def test_verification_detects_wrong_kernel():
    pull_back = FeatureKernels.pull_back
    with patch.object(FeatureKernels, "pull_back", lambda *args: 1.001 * pull_back(*args)):
        assert "derivatives" in next(verification.find_differences(DEVICE))


@pytest.mark.parametrize("outcome", [[["It differs."]], RuntimeError("No C compiler")])
def test_failed_verification_logs_and_selects_definition(outcome, caplog):
    with patch.object(verification, "find_differences", side_effect=outcome):
        [difference] = verification.verify_cuda_backend.__wrapped__()
    assert backends.BACKENDS["cuda"] is TorchBackend
    assert difference in caplog.text


def run_module(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_interpreted_benchmark_passes():
    assert "agree" in run_module("benchmarks.gpu", "--interpret")


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90():
    sizes = json.loads(run_module("tests.support.compile_kernels"))
    assert {"features_kernel", "products_kernel", "adam_kernel"} <= sizes.keys()
    assert all(size > 0 for variants in sizes.values() for size in variants)
