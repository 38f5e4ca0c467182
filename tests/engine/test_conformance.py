"""Conformance tests for every registered basis and layer kind, in each dtype."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine import Network, NetworkSpec
from kan_engine.archive import pack_state, unpack_state
from kan_engine.backends.pytorch import TorchBackend
from kan_engine.kernels import float32
from kan_engine.models.file_format import read_function, write_function
from kan_engine.networks.function import Function
from kan_engine.networks.grid_extension import extend_grid
from kan_engine.nn.layers.registry import LAYERS
from kan_engine.spec.network import BASES
from tests.support.networks import TOLERANCES, assert_all_close, draw_inputs, network_specs


def with_torch_backend(network):
    """Return a copy of `network` that runs on the PyTorch reference backend."""
    reference = network.with_weights(network.weights)
    reference.backend = TorchBackend(network.layers, network.weights)
    return reference


@pytest.fixture(params=[(b, k, d) for b in BASES for k in LAYERS for d in TOLERANCES], ids=str)
def network(request):
    basis, kind, dtype = request.param
    spec = NetworkSpec(basis=basis, layers=[{"kind": kind, "width": 4}, {"kind": kind}])
    return Network.build(spec, draw_inputs(dtype), outputs=2)


def assert_derivatives_equal_autograd(network):
    weights = network.weights.detach()
    x = 1.5 * draw_inputs(weights.dtype, columns=network.input_count)  # Partly beyond the grid.
    expected = Function.linearize(network, x, weights)
    cotangent = draw_inputs(weights.dtype, columns=network.output_count)
    weight_gradient = torch.einsum("wor,ro->w", expected.weight_jacobian, cotangent)
    input_gradient = torch.einsum("ior,ro->ri", expected.input_jacobian, cotangent)
    for variant in (network, with_torch_backend(network)):
        assert_all_close(variant.linearize(x, weights), expected)
        values, pullback = variant.differentiate(x, weights)
        assert_all_close(
            (values, *pullback(cotangent)), (network(x).detach(), weight_gradient, input_gradient)
        )
        values, pullback = variant.differentiate_weights(x, weights)
        assert_all_close((values, pullback(cotangent)), (network(x).detach(), weight_gradient))


def test_derivatives_equal_autograd(network):
    assert_derivatives_equal_autograd(network)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("kind", LAYERS)
def test_convolution_derivatives_equal_autograd(kind, basis, dtype):
    convolution = {"kind": "conv", "filter": kind, "kernel": 2}
    last = {"kind": "lean"} if basis == "rbf" else convolution | {"kernel": 1}
    layers = [convolution | {"width": 2}, convolution | {"width": 3, "stride": 2}, last]
    spec = NetworkSpec(basis=basis, input_shape=(3, 6), layers=layers)
    network = Network.build(spec, draw_inputs(dtype, columns=18), outputs=2)
    assert len(network.weights) == spec.count_parameters(18, 2).parameters
    assert_derivatives_equal_autograd(network)


def test_single_row_matches_batch(network):
    x = 1.5 * draw_inputs(network.weights.dtype, rows=121)  # The last is alone in its block.
    values, *jacobians = network.linearize(x.flip(0), network.weights)
    expected = values[:1], *(jacobian[..., :1] for jacobian in jacobians)
    for rows in (x, x[-1:]):
        values, *jacobians = network.linearize(rows, network.weights)
        assert_all_close((values[-1:], *(jacobian[..., -1:] for jacobian in jacobians)), expected)


@settings(max_examples=30)
@given(network_specs())
def test_random_networks_match_parameter_count_and_autograd(spec):
    outputs = spec.layers[-1].width
    network = Network.build(spec, draw_inputs(), outputs)
    assert (
        sum(p.numel() for p in network.parameters()) == spec.count_parameters(3, outputs).parameters
    )
    assert_derivatives_equal_autograd(network)


@settings(max_examples=30)
@given(network_specs(), st.integers(1, 600))
def test_random_networks_float32_gradients_match_reference(spec, rows):
    # Each band width compiles its own kernel, so limit the grid size.
    spec = spec.model_copy(update={"grid": min(spec.grid, 6)})
    network = Network.build(spec, draw_inputs(torch.float32), spec.layers[-1].width)
    x = draw_inputs(torch.float32, rows)
    cotangent = draw_inputs(torch.float32, rows, network.output_count)
    actual, expected = (
        variant.differentiate_weights(x, network.weights)
        for variant in (network, with_torch_backend(network))
    )
    assert_all_close((actual[0], actual[1](cotangent)), (expected[0], expected[1](cotangent)))


@pytest.mark.parametrize("grid", [5, 40])
@pytest.mark.parametrize("basis", BASES)
@pytest.mark.slow
def test_wide_layer_gradients_match_reference_with_threads(basis, grid, monkeypatch):
    layers = [{"kind": "lean", "width": 64}, {"kind": "mult"}]
    x = draw_inputs(torch.float32, rows=600, columns=20)
    cotangent = draw_inputs(torch.float32, rows=600, columns=2)
    network = Network.build(NetworkSpec(basis=basis, grid=grid, layers=layers), x, 2)
    monkeypatch.setattr(float32, "MIN_COST_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    actual, expected = (
        variant.differentiate_weights(x, network.weights)
        for variant in (network, with_torch_backend(network))
    )
    assert_all_close((actual[0], actual[1](cotangent)), (expected[0], expected[1](cotangent)))


def test_gradient_at_zero_factor():
    x = draw_inputs(torch.float32)
    network = Network.build(NetworkSpec(layers=[{"kind": "lean", "multiplied": 3}]), x, 1)
    weights = network.weights.detach().index_fill(0, torch.arange(6), 0.0)
    actual, expected = (
        variant.differentiate_weights(x, weights)[1](x[:, :1])
        for variant in (network, with_torch_backend(network))
    )
    assert expected[:6].abs().min() > 0
    assert_all_close([actual], [expected])


def test_every_weight_affects_output(network):
    if network.spec.basis == "bspline":  # Initial hidden grids are wider than the data.
        network = extend_grid(network, 2, draw_inputs(network.weights.dtype))
    weight_jacobian = network.linearize(
        draw_inputs(network.weights.dtype), network.weights
    ).weight_jacobian
    assert weight_jacobian.abs().amax(dim=(1, 2)).min() > 0


def test_serialization_round_trip(network):
    x = draw_inputs(network.weights.dtype)
    loaded = read_function(unpack_state(pack_state(write_function(network))))
    assert torch.equal(loaded.evaluate(x), network.evaluate(x))


def test_nan_input_affects_only_its_row(network):
    x = draw_inputs(network.weights.dtype)
    x[7, 1] = torch.nan
    for variant in (network, with_torch_backend(network)):
        assert variant.evaluate(x).isnan().any(dim=1).nonzero().flatten().tolist() == [7]


def test_results_stay_on_network_device(network):
    x = draw_inputs(network.weights.dtype).to("meta")
    moved = Network.build(network.spec, x, network.output_count)
    values, pullback = moved.differentiate(x, moved.weights)
    actual = (
        *moved.linearize(x, moved.weights),
        *pullback(values),
        extend_grid(moved, 7, x).weights,
    )
    assert {tensor.device.type for tensor in actual} == {"meta"}


def test_grid_extension_preserves_outputs(network):
    x = draw_inputs(network.weights.dtype)
    finer = extend_grid(network, 20, x)
    assert finer.spec.grid == 20
    assert (finer.evaluate(x) - network.evaluate(x)).abs().max() < 0.05 * network.evaluate(x).std()


def test_nested_bspline_refinement_is_exact_with_empty_intervals():
    x = draw_inputs(rows=12)
    network = Network.build(NetworkSpec(basis="bspline", grid=3, layers=[{"kind": "lean"}]), x, 2)
    midpoints = (x[:-1] + x[1:]) / 2
    finer = extend_grid(network, 150, x)
    torch.testing.assert_close(
        finer.evaluate(midpoints), network.evaluate(midpoints), atol=1e-7, rtol=0
    )


def test_build_preserves_global_rng_state():
    before = torch.get_rng_state()
    Network.build(NetworkSpec(layers=[{"kind": "add"}]), draw_inputs(), 1)
    assert torch.equal(torch.get_rng_state(), before)


def test_dtype_conversion_of_copy_preserves_original():
    network = Network.build(NetworkSpec(layers=[{"kind": "add"}]), draw_inputs(), 1)
    expected = network.evaluate(draw_inputs())
    float32_network = network.with_weights(network.weights).float()
    assert torch.equal(network(draw_inputs()).float(), expected.float())
    assert_all_close([float32_network(draw_inputs(torch.float32)).detach()], [expected.float()])


def test_matrix_product_backend_equals_autograd(network, monkeypatch):
    monkeypatch.setattr("kan_engine.kernels.plan.MAX_WEIGHTS", 0)
    large = Network(network.spec, network.layers, network.weights.detach())
    assert large.backend.plan is None
    assert_derivatives_equal_autograd(large)
