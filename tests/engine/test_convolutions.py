"""Convolutional layers: their patches, and a model's whole life with them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.convolutions import CHANNEL_COUNT, DIGITS_NETWORK, make_spectra
from kan_engine import InputError, Network, NetworkSpec, fit, load_model
from kan_engine.comparisons.lineup import format_network_label, plan_runs
from kan_engine.data.profile import profile_frame
from kan_engine.export import export_model
from kan_engine.simplify.listing import list_edges
from kan_engine.spec.comparison import ComparisonSpec
from service.plots.network_layout import compute_layout
from tests.support.exports import RUNNERS
from tests.support.networks import draw_inputs

TASK = {"kind": "regression", "targets": ["height"]}
LAYERS = [
    {"kind": "conv", "width": 2, "kernel": 9},
    {"kind": "conv", "width": 2, "kernel": 5, "stride": 2},
]


def make_spec(**settings):
    network = {"input_shape": [CHANNEL_COUNT], "layers": [*LAYERS, {"kind": "conv", "kernel": 1}]}
    return {
        "task": TASK,
        "network": network,
        "training": {"max_steps": 500},
    } | settings


@pytest.fixture(scope="module")
def spectra():
    return make_spectra(200, seed=0).assign(channel_0=0.0)


@pytest.fixture(scope="module")
def model(spectra):
    return fit(spectra, make_spec()).model


def test_dense_filter_equals_torch_convolution():
    layers = [{"kind": "conv", "filter": "dense", "width": 2, "stride": 2}, {"kind": "add"}]
    x = draw_inputs(columns=35)
    network = Network.build(NetworkSpec(input_shape=(5, 7), layers=layers), x, 1)
    layer, weights = network.split_weights()[0]
    matrix = layer.edge_layer.reshape_weights(weights)
    expected = torch.conv2d(x.view(-1, 1, 5, 7), matrix[:-1].T.view(2, 1, 3, 3), matrix[-1], 2)
    torch.testing.assert_close(layer(x, weights), expected.tanh().permute(0, 2, 3, 1).flatten(1))


@given(st.integers(9, 40), st.integers(3, 5), st.integers(1, 2))
def test_patches_cover_every_input(length, kernel, stride):
    layers = [{"kind": "conv", "kernel": kernel, "stride": stride}]
    spec = NetworkSpec(input_shape=(length,), layers=layers)
    indices = Network.build(spec, draw_inputs(rows=5, columns=length), 1).layers[0].patch_indices
    assert indices.shape == ((length - kernel) // stride + 1, kernel)
    assert indices.unique().tolist() == list(range(length))


def test_filter_is_counted_once():
    counts = NetworkSpec(**DIGITS_NETWORK).count_parameters(64, 10)
    assert [layer.edges for layer in counts.layers] == [9 * 6, 9 * 6 * 8, 2 * 2 * 8 * 10]


def test_model_finds_peak_at_new_positions(model):
    fresh = make_spectra(100, seed=1)
    errors = model.predict(fresh).columns["height"] - fresh["height"]
    assert np.sqrt(np.mean(errors**2)) < 0.5 * fresh["height"].std()


def test_constant_column_keeps_its_position(model):
    assert model.card.task.inputs[0] == "channel_0"
    assert len({feature.scaling for feature in model.encoding.features}) == 1


def test_stored_and_exported_models_agree(model, spectra):
    expected = model.predict(spectra).columns["height"]
    np.testing.assert_array_equal(
        load_model(model.to_bytes()).predict(spectra).columns["height"], expected
    )
    for name, run_export in RUNNERS.items():
        actual = run_export(export_model(model, name).data, spectra)["height"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_listing_has_one_node_for_each_channel(model):
    diagram = list_edges(model)
    assert [len(diagram.inputs), *(len(layer.nodes) for layer in diagram.layers)] == [1, 2, 2, 1]
    assert {(edge.source, edge.position) for edge in diagram.layers[1].edges} == {
        (channel, position) for channel in range(2) for position in range(5)
    }
    assert len(compute_layout(diagram).edge_paths) == 2 + 4 + 2


def test_training_continues_on_finer_grid(model, spectra):
    spec = {"task": model.card.task, "training": {"max_steps": 40, "grids": [7]}}
    child = fit(spectra, spec, parent=model).model
    assert child.card.metrics.optimizer == "adam"
    assert child.card.metrics.train.rmse < 1.5 * model.card.metrics.train.rmse


def test_comparison_gives_every_network_the_same_inputs(spectra):
    networks = [{"layers": [{"kind": "add"}]}, {"input_shape": [CHANNEL_COUNT]}]
    spec = ComparisonSpec(task=TASK, networks=networks, seeds=1)
    [plain], [convolutional] = plan_runs(spec, profile_frame(spectra))
    assert len(plain.task.inputs) == CHANNEL_COUNT
    assert plain.task == convolutional.task
    assert plain.training.optimizer == "adam"
    assert format_network_label(convolutional.network, CHANNEL_COUNT, 1).startswith("ConvKAN")


def test_edits_are_refused(model, spectra):
    with pytest.raises(InputError) as raised:
        fit(spectra, {"task": model.card.task, "edits": [{"kind": "prune"}]}, parent=model)
    assert raised.value.code == "invalid_edit"


@pytest.mark.parametrize(
    "network",
    [
        {"layers": [{"kind": "conv"}]},
        {"input_shape": [9, 9], "layers": [{"kind": "conv"}]},
        {"input_shape": [50, 2], "layers": [{"kind": "conv"}]},
        {"input_shape": [100], "layers": [{"kind": "add", "width": 9}, {"kind": "conv"}]},
        {"input_shape": [100], "layers": [{"kind": "conv", "pool": False}]},
    ],
)
def test_invalid_network_is_refused(network, spectra):
    with pytest.raises(InputError) as raised:
        fit(spectra, make_spec(network=network))
    assert raised.value.code == "invalid_network"
