"""Operator learning through the library."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.operator.components import Truncation, compute_components
from kan_engine.data.operator.samples import iter_patterns
from kan_engine.export import export_model
from kan_engine.export.operator import list_sensor_names
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.optim.progress import Progress
from kan_engine.spec.base import InputError
from kan_engine.spec.network import NetworkSpec
from kan_engine.tasks.operator.objective import ProjectedBranch
from tests.support.exports import RUNNERS
from tests.support.fake_gpu import FakeGpu
from tests.support.operators import (
    GRID,
    TASK,
    make_antiderivatives,
    make_heat_solutions,
    measure_error,
)

HEAT_TASK = TASK | {"coordinates": ["t", "x"], "inputs": ["source"], "targets": ["u", "q"]}
SMALL_TASK = TASK | {"input_components": 3, "output_components": 6}
SMALL_NETWORK = {"layers": [{"kind": "add", "width": 6}, {"kind": "add"}]}


def fit_model(frame, task=TASK, *, max_steps=20, parent=None, progress=None, training=(), **spec):
    spec |= {"task": task, "training": {"max_steps": max_steps, **dict(training)}}
    return kan_engine.fit(frame, spec, parent=parent, progress=progress).model


def assert_refused(code, function, *arguments, **options):
    with pytest.raises(InputError) as error:
        function(*arguments, **options)
    assert error.value.code == code


def make_nonlinear_frame(sample_count=60, seed=0):
    frame = make_antiderivatives(sample_count, seed=seed)
    return frame.assign(u=frame.u + frame.u**2)


@pytest.fixture(scope="module")
def linear_model():
    return kan_engine.load_model(fit_model(make_antiderivatives()).to_bytes())


@pytest.fixture(scope="module")
def heat_model():
    return kan_engine.load_model(fit_model(make_heat_solutions(), HEAT_TASK).to_bytes())


@pytest.fixture(scope="module")
def nonlinear_model():
    model = fit_model(make_nonlinear_frame(), SMALL_TASK, max_steps=300, network=SMALL_NETWORK)
    return kan_engine.load_model(model.to_bytes())


def test_linear_operator_is_exact_without_network(linear_model):
    assert linear_model.card.operator.is_linear
    assert linear_model.card.metrics.held_out.rows == 8 * len(GRID)
    assert measure_error(linear_model, make_antiderivatives(5, seed=1)) < 1e-6


def test_predicts_at_new_points_in_any_row_order(linear_model):
    queries = make_antiderivatives(5, np.array([0.123, 0.77]), seed=1).assign(a=np.nan)
    frame = pd.concat([make_antiderivatives(5, seed=1), queries]).sample(frac=1, random_state=0)
    assert measure_error(linear_model, frame) < 1e-5
    assert linear_model.predict(frame).warnings == []


def test_input_function_on_other_points_is_interpolated(linear_model):
    frame = make_antiderivatives(5, np.linspace(0, 1, 37), seed=1)
    assert measure_error(linear_model, frame) < 1e-4
    assert [each.code for each in linear_model.predict(frame).diagnostics] == [
        "interpolated_function"
    ]


@pytest.mark.parametrize("query", ["x < 0.6", "x < 0.2 or x > 0.7", "x == 0"])
def test_partial_input_function_is_refused(linear_model, query):
    frame = make_antiderivatives(2).query(query)
    assert_refused("input_function_not_covered", linear_model.predict, frame)


def test_unfamiliar_input_function_is_reported(linear_model):
    frame = make_antiderivatives(1).assign(a=np.sin(40 * GRID))
    assert [each.code for each in linear_model.predict(frame).diagnostics] == ["novel_function"]


def test_two_coordinates_with_scalar_input_and_two_targets(heat_model):
    frame = make_heat_solutions(4, t=np.array([0.33, 0.7]), seed=1)
    assert heat_model.card.operator.sensors == {"a": 12}
    assert max(measure_error(heat_model, frame, name) for name in "uq") < 1e-3
    assert_refused("input_varies_within_sample", heat_model.predict, frame.assign(source=frame.x))


def test_samples_on_different_points():
    points = np.random.default_rng(0).uniform(size=(50, 30))
    model = fit_model(make_antiderivatives(50, points).sample(frac=1, random_state=0))
    assert measure_error(model, make_antiderivatives(5, seed=1)) < 0.02


def test_noise_in_targets_is_averaged_out():
    frame = make_antiderivatives(100)
    frame["u"] += 0.1 * frame.u.std() * np.random.default_rng(0).normal(size=len(frame))
    assert measure_error(fit_model(frame), make_antiderivatives(10, seed=1)) < 0.04


def test_noise_components_are_dropped():
    values = make_antiderivatives(100).u.to_numpy().reshape(100, -1)
    noisy = values + 1e-3 * np.random.default_rng(0).normal(size=values.shape)
    truncation = Truncation(1e-6, 40, drops_noise=True)
    assert len(compute_components(noisy, truncation).variances) == 3
    assert len(compute_components(noisy.cumsum(axis=1), truncation).variances) == len(GRID)


def test_uninformative_input_trains_stably_and_is_reported():
    steps = []
    model = fit_model(
        make_antiderivatives(20).assign(a=0.0), max_steps=30, progress=Progress(steps.append)
    )
    assert max(step.train_loss for step in steps) < 10
    assert len(model.card.notices) == 1


def test_network_improves_on_linear_map(nonlinear_model):
    frame = make_nonlinear_frame(20, seed=1)
    linear_only = nonlinear_model.with_card()
    linear_only.operator = nonlinear_model.operator._replace(correction=None)
    assert measure_error(nonlinear_model, frame) < 0.8 * measure_error(linear_only, frame)
    assert nonlinear_model.card.operator.symmetries == ()


@pytest.mark.parametrize("is_homogeneous", [True, False])
def test_translation_symmetry_is_used_only_where_it_holds(is_homogeneous):
    x = np.arange(12) * np.pi / 6
    a = np.random.default_rng(0).normal(size=(80, 2)) @ [np.sin(x), np.cos(x)]
    u = np.roll(a, 1, axis=1) * (1 if is_homogeneous else 1 + np.arange(12) / 12) + 0.05 * a**2
    rows = {"sample": np.arange(80).repeat(12), "x": np.tile(x, 80), "a": a.ravel(), "u": u.ravel()}
    model = fit_model(pd.DataFrame(rows), SMALL_TASK, network=SMALL_NETWORK)
    assert model.card.operator.symmetries == (("translation in x",) if is_homogeneous else ())


@pytest.mark.parametrize(
    ("kind", "basis", "optimizer"),
    [
        ("add", "bspline", "lm"),
        ("mult", "rbf", "lbfgs"),
        ("lean", "bspline", "adam"),
        ("dense", "rbf", "auto"),
    ],
)
def test_every_layer_kind_trains_as_branch_and_trunk(kind, basis, optimizer):
    network = {"basis": basis, "layers": [{"kind": kind, "width": 4}, {"kind": kind}]}
    steps = []
    model = fit_model(
        make_nonlinear_frame(20),
        SMALL_TASK | {"trunk": network},
        max_steps=50,
        network=network,
        training={"optimizer": optimizer},
        progress=Progress(steps.append),
    )
    losses = [step.train_loss for step in steps if step.stage == "train"]
    assert losses[-1] < losses[0]
    assert {
        layer.kind
        for each in (model.card.network, model.card.operator.trunk)
        for layer in each.layers
    } == {kind}


def test_projected_branch_jacobian_matches_autograd():
    generator = torch.Generator().manual_seed(0)
    features, factors = (
        torch.randn(shape, generator=generator).double() for shape in ((5, 2), (3, 4, 4))
    )
    function = ProjectedBranch(Network.build(NetworkSpec(**SMALL_NETWORK), features, 4), factors)
    x = torch.cat([features, torch.tensor([[0.0], [2], [1], [2], [0]])], dim=1)
    weights, cotangent = function.weights.detach(), factors.flatten()[:20].view(5, 4)
    expected = Function.differentiate(function, x, weights)[1](cotangent)[0]
    torch.testing.assert_close(function.differentiate_weights(x, weights)[1](cotangent), expected)
    jacobian = function.linearize(x, weights).weight_jacobian
    torch.testing.assert_close(torch.einsum("wor,ro->w", jacobian, cotangent), expected)


def test_resumed_run_equals_uninterrupted_run():
    checkpoints, frame = [], make_nonlinear_frame(20)
    options = {"max_steps": 80, "network": SMALL_NETWORK}
    progress = Progress(on_checkpoint=checkpoints.append, checkpoint_seconds=0)
    expected = fit_model(frame, SMALL_TASK, progress=progress, **options)
    resumed = fit_model(
        frame, SMALL_TASK, progress=Progress(resume=checkpoints[len(checkpoints) // 2]), **options
    )
    torch.testing.assert_close(resumed.function.weights, expected.function.weights)


def test_continues_from_parent(nonlinear_model):
    frame = make_nonlinear_frame(60, seed=2)
    child = fit_model(frame, SMALL_TASK, max_steps=150, parent=nonlinear_model)
    assert measure_error(child, frame) < measure_error(nonlinear_model, frame)
    assert_refused("parent_mismatch", fit_model, frame, TASK, parent=nonlinear_model)


def test_cuda_path_matches_cpu():
    pytest.importorskip("triton")
    frame = make_nonlinear_frame(20)
    options = {"network": SMALL_NETWORK, "training": {"dtype": "float64"}}
    expected = fit_model(frame, SMALL_TASK, **options)
    with FakeGpu() as gpu:
        actual = fit_model(frame, SMALL_TASK, device="cuda", **options)
    assert gpu.upload_count > 0
    assert measure_error(actual, frame) == pytest.approx(measure_error(expected, frame), rel=0.02)


@pytest.mark.parametrize("format", RUNNERS)
@pytest.mark.parametrize("name", ["heat_model", "nonlinear_model"])
def test_export_matches_predict(request, name, format):
    model = request.getfixturevalue(name)
    frame = make_heat_solutions(1) if name == "heat_model" else make_antiderivatives(1)
    sensors = dict(zip(list_sensor_names(model)["a"], frame.a, strict=False))
    actual = RUNNERS[format](export_model(model, format).data, frame.assign(**sensors))
    for target, expected in model.predict(frame).columns.items():
        np.testing.assert_allclose(actual[target], expected, atol=1e-9)


def test_invalid_data_and_settings_are_refused():
    frame = make_antiderivatives()
    marked = {"test": {"column": "part", "value": 1}}
    assert_refused(
        "split_within_sample", fit_model, frame.assign(part=frame.index % 2), split=marked
    )
    assert_refused("too_few_samples", fit_model, frame.assign(sample=1))
    assert_refused("constant_coordinate", fit_model, frame.assign(x=0.5))
    assert_refused("unsupported_setting", fit_model, frame, training={"loss": "cauchy"})
    assert_refused(
        "input_function_not_covered", fit_model, frame.assign(a=frame.a.where(frame["sample"] > 0))
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(-9, 9)), min_size=1))
def test_patterns_hold_mean_of_each_cell(rows):
    frame = pd.DataFrame(rows, columns=["sample", "key", "value"])
    patterns = iter_patterns(*frame.to_numpy().T[:2], frame["value"].to_numpy(float))
    actual = {
        (sample, key): value
        for pattern in patterns
        for sample, values in zip(pattern.samples, pattern.values, strict=True)
        for key, value in zip(pattern.keys, values, strict=True)
    }
    assert actual == pytest.approx(frame.groupby(["sample", "key"])["value"].mean().to_dict())
