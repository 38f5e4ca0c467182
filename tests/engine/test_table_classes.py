"""Classification, and the log loss behind it."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.metrics import log_loss

import kan_engine
from kan_engine import Network, NetworkSpec
from kan_engine.optim.log_loss import LogLoss
from kan_engine.optim.rows import Rows
from tests.support.tables import ADDITIVE, SMALL, make_sine_table, raises_input_error


def classify(frame, **spec):
    model = kan_engine.fit(frame, {"task": {"kind": "classification", "target": "y"}} | spec).model
    return kan_engine.load_model(model.to_bytes())


@pytest.mark.parametrize("classes", [2, 4])
def test_log_loss_value_and_gradients_match_autograd(classes):
    generator, outputs = torch.Generator().manual_seed(0), 1 if classes == 2 else classes
    x, scale = torch.rand(30, 4, generator=generator, dtype=torch.float64).split([3, 1], dim=1)
    labels = torch.arange(30) % classes
    network = Network.build(NetworkSpec(**SMALL), x, outputs)
    logits = torch.nn.functional.pad(network(x), (classes - outputs, 0))
    each = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    expected = (each * scale[:, 0] ** 2).mean()
    [gradient] = torch.autograd.grad(expected, network.weights)
    objective = LogLoss(network, Rows(x, torch.eye(classes).double()[labels, -outputs:], scale))
    weights = network.weights.detach()
    assert objective.compute_loss(weights) == pytest.approx(expected.item())
    torch.testing.assert_close(objective.compute_gradient(weights)[1], gradient)
    torch.testing.assert_close(2 * objective.linearize(weights).half_gradient, gradient)


@pytest.mark.parametrize("optimizer", ["lm", "adam"])
def test_probabilities_approach_true_values(optimizer):
    frame = make_sine_table(3000)
    chance = 1 / (1 + np.exp(-2 * frame.y.to_numpy()))
    frame["y"] = np.where(np.random.default_rng(1).random(3000) < chance, "yes", "no")
    model = classify(frame, network=ADDITIVE, training={"optimizer": optimizer, "max_steps": 1500})
    columns = model.predict(frame).columns
    assert np.abs(columns["y_probability_yes"] - chance).mean() < 0.04
    np.testing.assert_allclose(columns["y_probability_yes"] + columns["y_probability_no"], 1)
    np.testing.assert_array_equal(columns["y"] == "yes", columns["y_probability_yes"] > 0.5)
    with raises_input_error("no_intervals"):
        model.predict(frame, interval=0.9)


@pytest.mark.slow
def test_wine_classification_scores_match_scikit_learn():
    frame = load_wine(as_frame=True).frame.rename(columns={"target": "y"})
    frame["part"] = np.arange(len(frame)) % 3
    split = {"test": {"column": "part", "value": 0}}
    model, test = classify(frame, split=split, training={"max_steps": 250}), frame[frame.part == 0]
    columns, scores = model.predict(test).columns, model.card.metrics.held_out
    assert scores.accuracy == np.mean(columns["y"] == test.y) >= 0.95
    probabilities = np.stack([columns[f"y_probability_{name}"] for name in range(3)], axis=1)
    assert scores.log_loss == pytest.approx(log_loss(test.y, probabilities))


def test_many_classes_are_learned_by_adam():
    frame = make_sine_table(600)
    model = classify(frame.assign(y=(frame.a * 5).round()), training={"max_steps": 600})
    assert model.card.metrics.optimizer == "adam"
    assert model.card.metrics.held_out.accuracy > 0.85


@pytest.mark.parametrize("y", ["same", np.arange(240) / 7])
def test_invalid_class_count_is_rejected(y):
    with raises_input_error("invalid_classes"):
        classify(make_sine_table().assign(y=y))
