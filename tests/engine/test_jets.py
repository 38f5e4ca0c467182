"""Jets by the definition against autograd, and by the compiled kernels against the definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine import NetworkSpec
from kan_engine.backends.jets import NumbaJetBackend, TorchJetBackend
from kan_engine.kernels.gram import compute_gram
from kan_engine.networks.network import Network
from kan_engine.nn.jets import JetSpace
from tests.support.networks import assert_all_close, draw_inputs, network_specs

MIXED_LAYERS = [
    {"kind": "mult", "width": 3},
    {"kind": "dense", "width": 3},
    {"kind": "lean", "width": 2},
    {"kind": "add", "width": 2},
]
multi_indices = st.tuples(*[st.integers(0, 4)] * 3).filter(lambda orders: sum(orders) <= 4)


def draw_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


def compute_jets_and_jacobian(backend, x, weights, seeds):
    jacobian = x.new_zeros(len(weights) + 1, 3 + len(seeds) * x.shape[2])
    backend.compute_jacobian(x, weights, seeds, jacobian, 3)
    return backend.evaluate(x, weights), jacobian


def test_definition_matches_nested_autograd():
    points = draw_inputs(rows=4).requires_grad_()
    network = Network.build(NetworkSpec(layers=MIXED_LAYERS), draw_inputs(), 2)
    space = JetSpace(3, [(2, 0, 2)])
    x = torch.zeros(len(space.channels), 3, 4, dtype=torch.float64)
    x[0] = points.detach().T
    x[space.channels.index((1, 0, 0)), 0] = x[space.channels.index((0, 0, 1)), 2] = 1
    seeds = torch.zeros(1, len(space.channels), 2, 4, dtype=torch.float64)
    seeds[0, -1, 1] = space.get_factorial((2, 0, 2))

    derivative = network(points)[:, 1]
    for axis in (0, 0, 2, 2):
        derivative = torch.autograd.grad(derivative.sum(), points, create_graph=True)[0][:, axis]
    [gradient] = torch.autograd.grad(derivative[2], network.weights)

    backend = TorchJetBackend(network.layers, space)
    jets, jacobian = compute_jets_and_jacobian(backend, x, network.weights.detach(), seeds)
    assert_all_close([4 * jets[-1, 1], jacobian[:-1, 3 + 2]], [derivative.detach(), gradient])


@settings(max_examples=15)
@given(network_specs(), st.lists(multi_indices, max_size=2))
def test_kernels_match_definition(spec, derivatives):
    network = Network.build(spec, draw_inputs(), spec.layers[-1].width)
    space, weights = JetSpace(3, derivatives), network.weights.detach()
    x = draw_normal(len(space.channels), 3, 37)
    seeds = draw_normal(2, len(space.channels), network.output_count, 37)
    actual, expected = (
        compute_jets_and_jacobian(backend(network.layers, space), x, weights, seeds)
        for backend in (NumbaJetBackend, TorchJetBackend)
    )
    assert_all_close(actual, expected)


def test_kernels_reject_small_jacobian():
    network = Network.build(NetworkSpec(layers=MIXED_LAYERS), draw_inputs(), 2)
    backend, weights = NumbaJetBackend(network.layers, JetSpace(3)), network.weights.detach()
    out = draw_normal(len(weights), 5)
    with pytest.raises(ValueError, match="out at least"):
        backend.compute_jacobian(draw_normal(1, 3, 5), weights, draw_normal(1, 1, 2, 5), out, 1)


@pytest.mark.parametrize("shape", [(1, 1), (33, 130), (70, 5)])
def test_gram_kernel_matches_matrix_product(shape):
    matrix = draw_normal(*shape)
    assert_all_close([torch.from_numpy(compute_gram(matrix.numpy()))], [matrix @ matrix.T])
