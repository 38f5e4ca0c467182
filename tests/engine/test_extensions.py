"""A new task, loss or transform is one file and one registry line."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

import kan_engine
from kan_engine.data.transforms.registry import TRANSFORMS
from kan_engine.export import export_model
from kan_engine.losses.registry import LOSSES
from kan_engine.models.loading import MODEL_CLASSES
from kan_engine.simplify.listing import list_edges
from kan_engine.spec.card import ModelCard
from kan_engine.spec.simulation import SimulationSpec
from kan_engine.spec.task import TASK_SPECS
from kan_engine.tasks.registry import TASKS, register_task
from tests.engine.extensions.geman_mcclure_loss import GemanMcClureLoss
from tests.engine.extensions.recurrence_task import RecurrenceTask
from tests.engine.extensions.sqrt_transform import SqrtTransform
from tests.support.exports import RUNNERS, assert_same
from tests.support.tables import (
    ADDITIVE,
    compute_rmse,
    fit_regression,
    make_sine_table,
    raises_input_error,
)

RECURRENCE = {"task": {"kind": "recurrence", "column": "x"}, "network": ADDITIVE}


@pytest.fixture(scope="module", autouse=True)
def register_extensions():
    with (
        patch.dict(TASKS),
        patch.dict(TASK_SPECS),
        patch.dict(MODEL_CLASSES),
        patch.dict(LOSSES),
        patch.dict(TRANSFORMS),
    ):
        register_task(RecurrenceTask())
        LOSSES["geman_mcclure"] = GemanMcClureLoss()
        TRANSFORMS["sqrt"] = SqrtTransform()
        yield
    for document_class in (kan_engine.RunSpec, ModelCard):
        document_class.model_rebuild(force=True)


@pytest.fixture(scope="module")
def logistic_map():
    values = [0.3]
    for _ in range(100):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    return pd.DataFrame({"x": values})


def reload_model(model):
    return kan_engine.load_model(model.to_bytes())


def test_new_task_trains_saves_and_predicts(logistic_map):
    model = kan_engine.fit(logistic_map, RECURRENCE).model
    loaded = reload_model(model)
    assert loaded.card == model.card
    assert loaded.predict({"x": [0.2, 0.5]}).columns["next"] == pytest.approx(
        [0.624, 0.975], abs=0.03
    )


def test_new_task_rejects_capabilities_that_it_lacks(logistic_map):
    model = kan_engine.fit(logistic_map, RECURRENCE).model
    with raises_input_error("wrong_model_kind", "recurrence"):
        model.simulate(SimulationSpec(initial={"x": 0.5}, times=[0, 1]))
    with raises_input_error("wrong_model_kind", "recurrence"):
        export_model(model, "onnx")
    with raises_input_error("no_edges"):
        list_edges(model)
    with raises_input_error("invalid_formula"):
        kan_engine.fit(logistic_map, RECURRENCE | {"formula": True})
    with raises_input_error("invalid_edit"):
        spec = {"task": RECURRENCE["task"], "edits": [{"kind": "prune"}]}
        kan_engine.fit(logistic_map, spec, parent=model.with_card(network=model.function.spec))


def test_unknown_task_kind_is_rejected():
    with pytest.raises(ValidationError) as raised:
        kan_engine.RunSpec(task={"kind": "clustering"})
    assert raised.value.errors()[0]["type"] == "union_tag_invalid"


def test_new_loss_trains_saves_and_predicts():
    frame = make_sine_table(noise=0.02)
    frame.loc[::20, "y"] += 5
    model = reload_model(fit_regression(frame, ADDITIVE, training={"loss": "geman_mcclure"}))
    assert model.card.likelihoods["y"].loss == "geman_mcclure"
    assert compute_rmse(model, make_sine_table(seed=1)) < 0.03


def test_new_transform_is_selected_saved_exported_and_shown():
    rng = np.random.default_rng(0)
    root = np.linspace(0.05, 1, 80)
    frame = pd.DataFrame({"x": root**2, "y": 3 * root + 0.2 * rng.normal(size=80)})
    model = reload_model(fit_regression(frame, training={"max_parameters": 20}))
    assert model.encoding.features[0].scaling.nonlinearity == "sqrt"
    assert compute_rmse(model, frame) < 0.25
    assert list_edges(model).inputs[0].reads.startswith("sqrt(x")
    rows = pd.DataFrame({"x": [-1.0, 0.0, 0.4]})
    for export_format, run in RUNNERS.items():
        exported = export_model(model, export_format).data
        assert_same(run(exported, rows), model.predict(rows).columns)
    spec = {"task": model.card.task, "edits": [{"kind": "symbolify", "functions": ["linear"]}]}
    formula_model = kan_engine.fit(frame, spec, parent=model).formula_model
    assert "sqrt(" in formula_model.card.formula.expressions["y"]
