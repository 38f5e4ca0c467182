"""Layers and bases against scalar reference implementations and SciPy."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import BSpline as SciPySpline

from kan_engine import Network, NetworkSpec
from kan_engine.nn.bases.bspline import BSpline

X = torch.tensor([[0.3, -1.2, 0.8, 2.0], [-0.5, 0.1, 1.5, -0.7]], dtype=torch.float64)


def compute_reference_edge(x, weights):
    *coefficients, silu_weight = weights
    spacing = 2 / (len(coefficients) - 1)
    gaussians = (
        weight * math.exp(-((math.tanh(x) - (-1 + i * spacing)) ** 2) / (2 * spacing**2))
        for i, weight in enumerate(coefficients)
    )
    return sum(gaussians) + silu_weight * x / (1 + math.exp(-x))


def evaluate_single_layer(layer, outputs):
    """Return the outputs for the first row, and the reference edge values phi[sum][input]."""
    network = Network.build(NetworkSpec(grid=4, layers=[layer]), X, outputs, seed=1)
    coefficients = network.weights.view(4, 5, -1).tolist()
    phi = [
        [
            compute_reference_edge(X[0, j].item(), [feature[s] for feature in coefficients[j]])
            for j in range(4)
        ]
        for s in range(len(coefficients[0][0]))
    ]
    return network(X)[0].tolist(), phi


def test_add_layer_sums_edges():
    outputs, phi = evaluate_single_layer({"kind": "add"}, 3)
    assert outputs == pytest.approx([sum(row) for row in phi], abs=1e-14)


@pytest.mark.parametrize("multiplied", range(5))
def test_lean_layer_multiplies_leading_edges(multiplied):
    outputs, phi = evaluate_single_layer({"kind": "lean", "multiplied": multiplied}, 3)
    products = [math.prod(row[:multiplied]) if multiplied else 0 for row in phi]
    expected = [product + sum(row[multiplied:]) for product, row in zip(products, phi, strict=True)]
    assert outputs == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize(("additive", "order"), [(0, 2), (1, 2), (1, 3), (2, 4), (3, 2)])
def test_mult_layer_multiplies_adjacent_sums(additive, order):
    outputs, phi = evaluate_single_layer({"kind": "mult", "additive": additive, "order": order}, 3)
    sums = [sum(row) for row in phi]
    groups = [math.prod(sums[start : start + order]) for start in range(additive, len(sums), order)]
    assert outputs == pytest.approx(sums[:additive] + groups, abs=1e-14)


def test_dense_network_matches_tanh_perceptron():
    spec = NetworkSpec(layers=[{"kind": "dense", "width": 3}, {"kind": "dense"}])
    network = Network.build(spec, X, 2)
    first, second = np.split(network.weights.detach().numpy(), [15])
    first, second = first.reshape(5, 3), second.reshape(4, 2)
    expected = np.tanh(X.numpy() @ first[:4] + first[4]) @ second[:3] + second[3]
    np.testing.assert_allclose(network(X).detach(), expected, atol=1e-14)


@given(st.integers(2, 30), st.integers(1, 7), st.floats(-1, 1))
def test_bspline_values_and_derivatives_match_scipy(grid, degree, z):
    basis = BSpline(NetworkSpec(basis="bspline", grid=grid, degree=degree))
    knots = np.arange(-degree, grid + degree + 1) * 2 / grid - 1
    splines = SciPySpline(knots, np.eye(grid + degree), degree)
    point = torch.tensor(z, dtype=torch.float64)
    np.testing.assert_allclose(basis(point), splines(z), atol=1e-12)
    if degree > 1:  # A linear spline is not differentiable at a knot.
        np.testing.assert_allclose(basis.compute_derivatives(point), splines(z, nu=1), atol=1e-10)


def test_bspline_extrapolates_linearly():
    basis = BSpline(NetworkSpec(basis="bspline"))
    end, outside = torch.tensor([[-1.0, 1.0], [-4.0, 4.0]], dtype=torch.float64)
    line = basis(end) + basis.compute_derivatives(end) * (outside - end)[:, None]
    torch.testing.assert_close(basis(outside), line)


def test_bspline_grid_adapts_to_input_range():
    x = torch.tensor([[2.0, -30.0], [4.0, 10.0]], dtype=torch.float64)
    network = Network.build(NetworkSpec(basis="bspline", layers=[{"kind": "add"}]), x, 1)
    assert network.layers[0].features.normalize_inputs(x).tolist() == [[-1, -1], [1, 1]]
