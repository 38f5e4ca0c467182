"""Columns as people have them, in training and in prediction."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.cells import UNSEEN_CODE, read_cells
from kan_engine.data.profile import profile_frame
from kan_engine.spec.columns import Column
from kan_engine.tasks.table.preprocessing import (
    fit_deskewed_scaling,
    fit_log_scaling,
    fit_uncentered_target_scaling,
)
from tests.support.tables import (
    ADDITIVE,
    SMALL,
    compute_rmse,
    fit_regression,
    make_sine_table,
    raises_input_error,
)

EFFECTS = {"red": 0.0, "green": 2.0, "blue": -1.0}


@pytest.fixture(scope="module")
def messy():
    frame, rng = make_sine_table(300, noise=0.02), np.random.default_rng(1)
    colour = rng.choice(list(EFFECTS), 300)
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.uniform(0, 240, 300), unit="h")
    dose = np.where(rng.random(300) < 0.2, np.nan, rng.random(300))
    daily = np.sin(2 * np.pi * (when.hour + when.minute / 60) / 24)
    y = frame.y + [EFFECTS[c] for c in colour] + daily + np.nan_to_num(dose, nan=3.0)
    return frame.assign(
        colour=pd.Categorical(colour),
        when=when,
        dose=dose,
        sample_id=np.arange(300),
        batch=7.0,
        remark=[f"note {number}" for number in range(300)],
        y=y,
    )


@pytest.fixture(scope="module")
def model(messy):
    return kan_engine.load_model(fit_regression(messy[:250], ADDITIVE).to_bytes())


def test_model_uses_categories_datetimes_and_missing_flags(model, messy):
    assert compute_rmse(model, messy[250:]) < 0.04


def test_unusable_columns_are_skipped_and_reported(model):
    assert model.card.task.inputs == ("a", "b", "colour", "when", "dose")
    for name in ("sample_id", "batch", "remark", "dose"):
        assert any(repr(name) in notice for notice in model.card.notices)


def test_network_shape_follows_from_profile(model, messy):
    shape = model.card.task.get_network_shape(profile_frame(messy[:250]))
    assert shape == (model.function.input_count, model.function.output_count)


def test_columns_are_matched_by_name_in_a_frame_or_in_lists(model, messy):
    rows = messy.head(20)
    lists = {name: rows[name].tolist() for name in rows.columns[::-1]}
    lists["when"] = [time.isoformat() for time in rows.when]
    lists["dose"] = [None if np.isnan(dose) else str(dose) for dose in rows.dose]
    expected = model.predict(rows).columns["y"]
    np.testing.assert_allclose(model.predict(lists).columns["y"], expected, atol=1e-8)


def test_missing_column_or_text_cell_is_reported(model, messy):
    with raises_input_error("missing_column", "colour"):
        model.predict(messy.drop(columns="colour"))
    with raises_input_error("text_in_number_column", "'b'", "'high'", "row 2"):
        model.predict(messy.head(2).assign(b=[0.5, "high"]))
    with raises_input_error("text_in_datetime_column", "'when'", "'soon'", "row 1"):
        model.predict(messy.head(1).assign(when="soon"))


@pytest.mark.parametrize(
    ("change", "words"),
    [({"b": 3.0}, "outside"), ({"colour": "mauve"}, "never saw"), ({"a": np.inf}, "blank")],
)
def test_out_of_distribution_input_gives_prediction_and_warning(model, messy, change, words):
    assert model.predict(messy[:250]).warnings == []
    prediction = model.predict(messy.head(3).assign(**change))
    [warning] = prediction.warnings
    assert np.isfinite(prediction.columns["y"]).all()
    assert repr(*change) in warning
    assert words in warning


def test_predict_is_stateless_and_thread_safe(model, messy):
    stored, many = model.to_bytes(), messy.sample(10_000, replace=True, random_state=0)
    with ThreadPoolExecutor(3) as threads:
        one, *rest = (p.columns["y"] for p in threads.map(model.predict, [many[-1:], many, many]))
    np.testing.assert_array_equal(*rest)
    np.testing.assert_allclose(one, rest[0][-1:], atol=1e-12)
    assert model.predict(many[:0]).columns["y"].shape == (0,)
    assert model.to_bytes() == stored


def test_missing_infinite_and_constant_inputs_keep_loss_finite():
    frame = make_sine_table().assign(c=1.0)
    frame.loc[0, "a"], frame.loc[1, "b"] = np.inf, np.nan
    frame.loc[2:3, "y"] = [np.nan, -np.inf]
    model = fit_regression(frame, ADDITIVE, task={"inputs": ["a", "b", "c"]})
    assert compute_rmse(model, make_sine_table(seed=1).assign(c=1.0)) < 0.05
    assert "2 row(s) without a target were left out." in model.card.notices


@pytest.mark.parametrize(
    ("change", "task", "expected"),
    [
        (
            {"a": ["oops" if row == 4 else str(row) for row in range(240)]},
            {},
            ("text_in_number_column", "'oops'", "row 5"),
        ),
        ({"a": 1.0, "b": np.nan}, {}, ("no_inputs", "'a'", "'b'")),
        ({"y": ["yes", "no"] * 120}, {}, ("not_a_number_column",)),
        ({}, {"inputs": ["a", "y"]}, ("repeated_column",)),
        ({}, {"weight": "b"}, ("negative_weight",)),
        ({}, {"exclude": ["A"]}, ("unknown_column", "'A'")),
    ],
)
def test_invalid_table_is_rejected_with_error_code(change, task, expected):
    with raises_input_error(*expected):
        fit_regression(make_sine_table().assign(**change), task=task)


def test_missing_target_cells_are_masked():
    frame = make_sine_table()
    frame = frame.assign(z=(1e6 * frame.a).where(frame.b > 0))
    predicted = fit_regression(frame, ADDITIVE, task={"targets": ["y", "z"]}).predict(frame).columns
    np.testing.assert_allclose(predicted["y"], frame.y, atol=0.08)
    np.testing.assert_allclose(predicted["z"][frame.b > 0], frame.z.dropna(), atol=1e4)


def test_row_weights_give_the_weighted_mean():
    frame = make_sine_table(100)
    both = pd.concat([frame.assign(w=3.0), frame.assign(w=1.0, y=frame.y + 0.4)])
    model = fit_regression(both, ADDITIVE, task={"weight": "w"})
    assert compute_rmse(model, frame.assign(y=frame.y + 0.1)) < 0.03


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_fit_is_invariant_to_column_units(unit):
    model = fit_regression(make_sine_table() * unit, SMALL, training={"max_steps": 40})
    assert compute_rmse(model, make_sine_table(seed=1) * unit) < 0.01 * unit


@given(
    scaler=st.sampled_from([fit_deskewed_scaling, fit_log_scaling, fit_uncentered_target_scaling]),
    sign=st.sampled_from([-1e6, -1.0, 1e-6]),
    shift=st.floats(-2, 2),
    spread=st.floats(0, 3),
)
def test_scaling_is_invertible_and_finite_out_of_range(scaler, sign, shift, spread):
    values = sign * (np.random.default_rng(0).lognormal(0, spread, 50) + shift)
    scaling = scaler(values)
    undone = scaling.invert_values(scaling.transform_values(values))
    np.testing.assert_allclose(undone, values, atol=1e-9 * np.abs(values).max())
    assert np.isfinite(scaling.transform_values(np.array([-1e9, 0.0, 1e9]))).all()


def test_category_matches_across_value_representations():
    column = Column(name="c", type="category", categories=("1", "True", "a", "A"))
    cells = read_cells({"c": [1.0, "1.0", True, "true", "A", "b", None]}, [column])
    np.testing.assert_array_equal(cells[:, 0], [0, 0, 1, 1, 3, UNSEEN_CODE, np.nan])
