"""Model files and checkpoints do not depend on Python names or on the wording of a message."""

import pytest
import torch

from kan_engine import Progress, load_model
from kan_engine.archive import pack_state, unpack_state
from kan_engine.models.file_format import read_table_state
from tests.support.tables import ADDITIVE, fit_regression, make_sine_table, raises_input_error

NO_POLISH = {"polish": False, "max_steps": 3}


@pytest.mark.parametrize("has_notice", [True, False])
def test_format_1_parent_takes_leakage_flag_from_notices(has_notice):
    notice = "An earlier model in this line trained on the validation rows, so the held-out scores"
    parent = fit_regression(make_sine_table(), ADDITIVE, training=NO_POLISH).with_card(
        notices=(notice,) * has_notice
    )
    stored = unpack_state(parent.to_bytes())
    del stored["validation_leaked"], stored["provenance"]
    child = fit_regression(
        make_sine_table(), parent=load_model(pack_state(stored)), training=NO_POLISH
    )
    assert (child.card.metrics.held_out is None) is has_notice


def test_file_of_later_format_is_rejected():
    model = fit_regression(make_sine_table(), ADDITIVE, training=NO_POLISH)
    stored = unpack_state(model.to_bytes())
    assert stored["format"] == 2
    with raises_input_error("newer_model_format"):
        load_model(pack_state(stored | {"format": 3}))


def test_omitted_feature_keys_take_format_defaults():
    decoding = {"kind": "classes", "target": "y", "classes": [0, 1]}
    state = {"features": [{"name": "x", "column": "x"}], "decoding": decoding, "bands": []}
    [feature], _, _ = read_table_state(state)
    assert (feature.category, feature.is_missing_flag, feature.fill_value) == (None, False, 0.0)
    assert (feature.scaling.nonlinearity, feature.scaling.slope, feature.scaling.scale) == (
        "linear",
        1,
        1,
    )


@pytest.mark.parametrize("version", [{}, {"version": "other"}])
def test_checkpoint_of_other_version_restarts_run(version):
    def train(**options):
        steps = []
        model = fit_regression(
            make_sine_table(), ADDITIVE, progress=Progress(steps.append, **options)
        )
        return model.function.weights, len(steps)

    checkpoints = []
    expected_weights, step_count = train(on_checkpoint=checkpoints.append, checkpoint_seconds=0)
    stages = [
        stage | {"state": {"unknown": 1}} for stage in unpack_state(checkpoints[-1])["stages"]
    ]
    weights, resumed_step_count = train(resume=pack_state({"stages": stages} | version))
    assert torch.equal(weights, expected_weights)
    assert resumed_step_count == step_count
