"""Scores without leakage, intervals that keep the targets, and runs without a usable model."""

import numpy as np
import pandas as pd
import pytest

from kan_engine import load_model
from kan_engine.comparisons.analysis import is_cut_short, is_trained
from kan_engine.data.profile import profile_frame
from kan_engine.spec.run import RunSpec
from kan_engine.spec.training import TrainingSpec
from kan_engine.tasks.table.dataset import compute_split
from tests.support.tables import (
    ADDITIVE,
    SMALL,
    fit_regression,
    make_sine_table,
    raises_input_error,
)

TASK = {"kind": "regression", "targets": ["y"]}
TEST_SPLIT = {"test": 0.2}


def resolve_spec(frame, **split):
    return RunSpec(task=TASK, split=split).resolve_columns(profile_frame(frame))


def count_straddling_values(frame, spec, name):
    parts = [set(frame[name].iloc[rows]) for rows in compute_split(frame, spec)]
    return sum(map(len, parts)) - len(set.union(*parts))


@pytest.mark.parametrize("name", ["subject", "Patient ID", "participantId"])
def test_default_split_keeps_subjects_together(name):
    frame = make_sine_table().assign(**{name: np.arange(240) // 8})
    assert count_straddling_values(frame, resolve_spec(frame, test=0.2), name) == 0
    assert count_straddling_values(frame, resolve_spec(frame, auto_group=False), name) > 0


def test_default_split_keeps_duplicates_together_and_stored_split_is_unchanged():
    frame = pd.concat([make_sine_table(100), make_sine_table(100)[:60]], ignore_index=True)
    spec = resolve_spec(frame, test=0.2)
    assert count_straddling_values(frame, spec, "a") == 0
    stored = spec.model_copy(update={"split": RunSpec(task=TASK).split})
    expected = np.sort(np.random.default_rng(0).permutation(160)[:32])
    np.testing.assert_array_equal(compute_split(frame, stored).validation, expected)


def test_few_discrete_rows_are_not_grouped():
    frame = pd.concat([make_sine_table(12)] * 20, ignore_index=True)
    assert count_straddling_values(frame, resolve_spec(frame), "a") == 12


@pytest.mark.parametrize(
    ("parent_spec", "frame", "split", "expected"),
    [
        ({}, make_sine_table(), {}, None),
        ({}, make_sine_table(), TEST_SPLIT, None),
        ({}, pd.concat([make_sine_table(seed=1), make_sine_table()[::3]]), {}, None),
        ({}, make_sine_table(seed=1), {}, "validation"),
        ({"training": {"polish": False}}, make_sine_table(), {}, "validation"),
        ({"training": {"polish": False}}, make_sine_table(), {"seed": 1}, None),
        ({"split": TEST_SPLIT}, make_sine_table(), TEST_SPLIT, "test"),
    ],
)
def test_child_reports_no_score_from_rows_that_parent_fitted(parent_spec, frame, split, expected):
    parent = load_model(fit_regression(make_sine_table(), ADDITIVE, **parent_spec).to_bytes())
    metrics = fit_regression(
        frame, parent=parent, split=split, training={"max_steps": 3}
    ).card.metrics
    assert (metrics.held_out_from, metrics.held_out is None) == (expected, expected is None)


def test_leakage_is_tracked_through_run_on_other_rows():
    model = fit_regression(make_sine_table(), ADDITIVE)
    for frame in (make_sine_table(seed=1), make_sine_table()):
        model = fit_regression(frame, parent=model, training={"max_steps": 3, "polish": False})
    assert model.card.metrics.held_out is None


def test_interval_does_not_overwrite_target():
    frame = make_sine_table(noise=0.1).assign(y_upper=lambda frame: frame.y + 50)
    model = fit_regression(frame, ADDITIVE, task={"targets": ["y", "y_upper"]})
    prediction, expected = model.predict(frame, interval=0.9), model.predict(frame).columns
    columns = prediction.columns
    np.testing.assert_array_equal(columns["y_upper"], expected["y_upper"])
    assert len(columns) == 6
    assert (columns["y_interval_upper"] > columns["y"]).all()
    assert "renamed_bounds" in [diagnostic.code for diagnostic in prediction.diagnostics]


def test_run_without_steps_fails():
    with raises_input_error("no_usable_model", "max_seconds"):
        fit_regression(make_sine_table(), training={"max_seconds": 1e-6})


def test_comparison_distinguishes_cut_short_and_untrained_runs():
    training = TrainingSpec(max_steps=10)
    metrics = fit_regression(make_sine_table(), SMALL, training=training).card.metrics
    assert (is_cut_short(metrics, training), is_trained(metrics)) == (True, True)
    assert not is_cut_short(metrics, TrainingSpec())
    assert not is_trained(metrics.model_copy(update={"steps": 1, "stop_reason": "max_seconds"}))


def test_intervals_do_not_narrow_on_rows_that_parent_fitted():
    frame = make_sine_table(60, noise=0.2)
    parent = fit_regression(frame, SMALL)
    child = fit_regression(frame, parent=parent, training={"max_steps": 3})
    bounds = [model.predict(frame, interval=0.9).columns for model in (parent, child)]
    parent_width, child_width = ((each["y_upper"] - each["y_lower"]).mean() for each in bounds)
    assert child_width >= 0.99 * parent_width
