"""Edited networks, structural edits, attribution, sparsity and function matching."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine.archive import pack_state, unpack_state
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.models.file_format import read_function, write_function
from kan_engine.networks.edited_network import LEARNED, call_library_function
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.simplify.attribution import compute_attribution
from kan_engine.simplify.composition import compose_expressions
from kan_engine.simplify.draft import EditableNetwork
from kan_engine.simplify.matching import match_functions
from kan_engine.simplify.sparsity import SparsityPenalty
from kan_engine.simplify.widening import widen_layer
from kan_engine.spec.expression import LIBRARY, Variable
from kan_engine.spec.network import NetworkSpec
from tests.support.edited_networks import (
    HIDDEN_LAYERS,
    ROWS,
    fix_random_edges,
    make_editable_network,
    make_randomly_edited_network,
)

BASES = pytest.mark.parametrize("basis", ["rbf", "bspline"])
KINDS = pytest.mark.parametrize("hidden", HIDDEN_LAYERS, ids=lambda layer: layer["kind"])


def compute_outputs(editable):
    return editable.build_network().evaluate(editable.x)


def remove_edge(editable, layer_index, source, target):
    masks = editable.make_empty_masks()
    masks[layer_index][source, target] = True
    editable.remove_edges(masks)


@BASES
@KINDS
def test_edited_network_derivatives_match_autograd(basis, hidden):
    network = make_randomly_edited_network(basis, hidden, seed=1).build_network()
    actual = network.linearize(ROWS[:9], network.weights)
    jacobians = torch.autograd.functional.jacobian(network, (ROWS[:9], network.weights.detach()))
    torch.testing.assert_close(actual.input_jacobian, jacobians[0].sum(dim=2).permute(2, 1, 0))
    torch.testing.assert_close(actual.weight_jacobian, jacobians[1].permute(2, 1, 0))


@BASES
@KINDS
def test_masked_backend_matches_reference(basis, hidden):
    editable = make_editable_network(basis, [hidden, {"kind": "add"}])
    remove_edge(editable, 0, 3, 1)
    network, cotangent = editable.build_network(), torch.ones(9, 2, dtype=torch.float64)
    expected, actual = (
        f(network, ROWS[:9], network.weights)
        for f in (Function.differentiate, type(network).differentiate)
    )
    torch.testing.assert_close(
        (actual[0], *actual[1](cotangent)), (expected[0], *expected[1](cotangent))
    )
    weight_jacobian = network.linearize(ROWS[:9], network.weights).weight_jacobian
    torch.testing.assert_close(
        weight_jacobian.sum(dim=(1, 2)),
        network.differentiate(ROWS[:9], network.weights)[1](cotangent)[0],
    )


@settings(max_examples=15)
@given(st.sampled_from(["rbf", "bspline"]), st.sampled_from(HIDDEN_LAYERS), st.integers(0, 999))
def test_edited_weights_affect_output_and_round_trip(basis, hidden, seed):
    network = make_randomly_edited_network(basis, hidden, seed).build_network()
    effects = network.linearize(ROWS, network.weights).weight_jacobian.abs().amax(dim=(1, 2))
    assert effects.all() or basis == "bspline"  # Some grid intervals may contain no row.
    loaded = read_function(unpack_state(pack_state(write_function(network))))
    assert torch.equal(loaded.evaluate(ROWS), network.evaluate(ROWS))


@pytest.mark.parametrize(
    "layer",
    [{"kind": "lean", "multiplied": count} for count in range(5)]
    + [{"kind": "mult", "additive": 1, "order": order} for order in (2, 3, 4)],
    ids=str,
)
def test_composed_expressions_match_network(layer):
    editable = make_editable_network("rbf", [layer | {"width": 4}, layer])
    fix_random_edges(editable, seed=0)
    remove_edge(editable, 0, 0, 1)
    remove_edge(editable, 1, 3, 0)
    columns = dict(zip("abcd", ROWS.T, strict=True))
    formulas = compose_expressions(editable.build_network(), [Variable(name) for name in columns])
    values = torch.stack([evaluate_expression(formula, columns) for formula in formulas], dim=1)
    torch.testing.assert_close(values, compute_outputs(editable), rtol=1e-9, atol=1e-9)


@BASES
@pytest.mark.parametrize("constant_sources", [(0,), (3,), (0, 1), (0, 1, 2), (0, 3)], ids=str)
def test_removing_constant_edges_preserves_outputs(basis, constant_sources):
    editable = make_editable_network(basis, [{"kind": "lean", "multiplied": 3}], outputs=1)
    masks = editable.make_empty_masks()
    for source in constant_sources:
        editable.layers[0].fix_edge(source, 0, "linear", (1, 0, 0, 2.5))
        masks[0][source] = True
    before = compute_outputs(editable)
    editable.remove_edges(masks)
    assert editable.edge_count == 4 - len(constant_sources)
    torch.testing.assert_close(compute_outputs(editable), before, rtol=0, atol=1e-5)


@KINDS
def test_removing_node_gives_smaller_unedited_network(hidden):
    editable = make_editable_network("bspline", [hidden, {"kind": "lean", "multiplied": 3}])
    for target in range(2):
        editable.layers[1].fix_edge(1, target, "linear", (1, 0, 0, -1.5))
    before = compute_outputs(editable)
    remove_edge(editable, 1, 1, slice(None))
    network = editable.build_network()
    assert type(network) is Network
    assert (network.spec.layers[0].width, network.spec.layers[1].multiplied) == (3, 2)
    assert len(network.weights) == network.spec.count_parameters(4, 2).parameters
    torch.testing.assert_close(compute_outputs(editable), before)


@BASES
@KINDS
def test_constant_network_is_finite_after_grid_extension(basis, hidden):
    editable = make_editable_network(basis, [hidden, {"kind": "add"}])
    remove_edge(editable, 0, slice(None), slice(None))
    before = compute_outputs(editable)
    editable.extend_grid(12)
    assert editable.edge_count == 0
    assert len(editable.build_network().weights) == 2
    assert before.isfinite().all()
    torch.testing.assert_close(compute_outputs(editable), before)


@KINDS
@pytest.mark.parametrize("multiplied", [0, 3, 4])
def test_widening_preserves_outputs_and_adds_trainable_edges(hidden, multiplied):
    editable = make_editable_network(
        "bspline", [hidden, {"kind": "lean", "multiplied": multiplied}]
    )
    before, edge_count = compute_outputs(editable), editable.edge_count
    widen_layer(editable, 0, 2, add_products=False, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute_outputs(editable), before, rtol=0, atol=1e-6)
    assert editable.edge_count == edge_count + 2 * (4 + 2)
    assert (editable.compute_layer_inputs(1).std(dim=0) > 1e-3).all()


def test_freed_edge_preserves_curve_on_finer_grid():
    editable = make_editable_network("bspline", [{"kind": "add"}])
    editable.layers[0].fix_edge(2, 1, "sin", (2, 0.3, 1, 0))
    before = compute_outputs(editable)
    editable.extend_grid(20)
    editable.layers[0].free_edge(2, 1, editable.x)
    assert len(editable.find_edges(LEARNED)) == 8
    torch.testing.assert_close(compute_outputs(editable), before, rtol=0, atol=1e-4)


def test_linear_dense_layer_converts_to_linear_edges():
    spec = NetworkSpec(
        layers=[{"kind": "dense", "width": 3, "activation": "none"}, {"kind": "add"}]
    )
    network = Network.build(spec, ROWS, 1)
    network = network.with_weights(network.weights + 0.1)
    editable = EditableNetwork(network, ROWS)
    torch.testing.assert_close(compute_outputs(editable), network.evaluate(ROWS))
    assert len(editable.build_network().weights) == len(network.weights)


def test_importance_is_fraction_of_output_std():
    editable = make_editable_network("rbf", [{"kind": "lean", "multiplied": 2}], outputs=1)
    for source, (c, d) in enumerate([(0, 50), (0.06, 0), (4, 9), (0, 0)]):
        editable.layers[0].fix_edge(source, 0, "linear", (1, 0, c, d))
    terms = ROWS * torch.tensor([0, 3, 4, 0])
    [attribution] = compute_attribution(editable.build_network(), ROWS)
    torch.testing.assert_close(
        attribution.edge_importance[:, 0], terms.std(dim=0) / terms.sum(dim=1).std()
    )
    torch.testing.assert_close(attribution.quantiles[[0, -1]], torch.stack(ROWS.aminmax(dim=0)))


def test_penalty_is_l1_plus_entropy():
    editable = make_editable_network("rbf", [{"kind": "add"}], outputs=1)
    for source in range(4):
        editable.layers[0].fix_edge(source, 0, "linear", (1, 0, source + 1, 7))
    magnitudes = np.abs(ROWS.numpy() - ROWS.numpy().mean(axis=0)).mean(axis=0) * [1, 2, 3, 4]
    fractions = magnitudes / magnitudes.sum()
    network = editable.build_network()
    loss = SparsityPenalty(network, ROWS, l1=0.3, entropy=0.7).compute_loss(
        network.weights.detach()
    )
    assert loss == pytest.approx(
        0.3 * magnitudes.sum() - 0.7 * fractions @ np.log(fractions), rel=1e-5
    )


@KINDS
def test_penalty_gradient_and_positive_semidefinite_hessian(hidden):
    network = make_randomly_edited_network("rbf", hidden, seed=2).build_network()
    penalty, weights = SparsityPenalty(network, ROWS, 1.0, 2.0), network.weights.detach()
    step = 1e-7 * torch.randn(len(weights), generator=torch.Generator().manual_seed(0)).double()
    change = penalty.compute_loss(weights + step) - penalty.compute_loss(weights - step)
    assert change == pytest.approx(
        float(4 * penalty.compute_half_gradient(weights) @ step), rel=1e-4
    )
    assert torch.linalg.eigvalsh(penalty.compute_half_hessian(weights)).min() > -1e-9


def test_library_functions_match_own_curves():
    x = torch.linspace(-3, 5, 65, dtype=torch.float64)
    arguments = {"acosh": x / 3 + 2.1, "abs": x - 1.1, "sign": x - 1.1, "sinc": x + 0.01}
    curves = [
        2 - 3 * call_library_function(name, arguments.get(name, x / 10 + 0.4)) for name in LIBRARY
    ]
    curve_matches = match_functions(x.expand(len(curves), -1), torch.stack(curves))
    errors = {
        name: next(1 - match.r2 for match in matches if match.function == name)
        for name, matches in zip(LIBRARY, curve_matches, strict=True)
    }
    assert {name: error for name, error in errors.items() if error > 1e-5} == {}


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("sin", -4, 9),
        ("square", -1, 3),
        ("exp", -1, 2),
        ("log", 1e-3, 9),
        ("sqrt", 0, 4),
        ("linear", 0, 1),
        ("inverse", 0.2, 5),
        ("tanh", -3, 4),
    ],
)
def test_best_match_recovers_function_and_constants(name, low, high):
    x = torch.linspace(low, high, 65, dtype=torch.float64)
    y = 0.5 * call_library_function(name, x) - 4
    [[best, *_]] = match_functions(1e6 + 300 * x[None], y[None])
    a, b, c, d = best.constants
    assert best.function == name
    assert (c * call_library_function(name, a * (1e6 + 300 * x) + b) + d - y).std() < 0.01 * y.std()


def test_matches_exclude_poles_and_constant_curves():
    x = torch.linspace(-1, 1, 65, dtype=torch.float64)
    flat = torch.full_like(x, 1e9)
    pole_matches, *constant_matches = match_functions(
        torch.stack([x, flat, x]), torch.stack([1 / (x - 0.01), x, flat])
    )
    assert constant_matches == [[], []]
    fine = torch.linspace(-1, 1, 100_001, dtype=torch.float64)
    for match in pole_matches:
        a, b, c, _ = match.constants
        assert (
            float((c * call_library_function(match.function, a * fine + b)).abs().max()) < 1000
        ), match
        assert math.isfinite(match.r2)
