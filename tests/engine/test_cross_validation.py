"""Folds partition the rows, pooled scores are exact, and no fold's model sees its rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_engine
from kan_engine.data.folds import assign_row_folds, assign_trajectory_folds
from kan_engine.spec.base import InputError
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.training import SplitSpec
from kan_engine.validation import scoring
from tests.support import jobs, operators

LINE = {"task": jobs.TASK, "formula": {"expressions": {"y": "m*x + c"}}}
SQUARED = {"task": jobs.TASK | {"noise": "constant"}, "training": {"loss": "squared"}}
DECAY = {"kind": "ode", "time": "t", "states": ["u"], "known": {"u": "-k*u"}, "learned": []}
CLASSIFIER = {"task": {"kind": "classification", "target": "label"}} | jobs.QUICK


def create_line(rows=12):
    x = np.linspace(0, 1, rows)
    return pd.DataFrame({"x": x, "y": 2 * x + np.random.default_rng(0).normal(0, 0.1, rows)})


def create_decays(series_count):
    series, times = np.repeat(np.arange(series_count), 12), np.tile(np.arange(12.0), series_count)
    values = (1 + series) * np.exp(-times / 5) + np.random.default_rng(0).normal(
        0, 0.01, len(times)
    )
    return pd.DataFrame({"series": series, "t": times, "u": values})


def raises_code(code):
    return pytest.raises(InputError, check=lambda error: error.code == code)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 9), min_size=6, max_size=40), st.integers(2, 5), st.booleans())
def test_folds_keep_groups_whole_and_never_train_on_later_rows(values, fold_count, is_time):
    frame, rows = pd.DataFrame({"key": values}), np.arange(len(values))
    spec = SplitSpec(folds=fold_count, **{"time" if is_time else "group": "key"})
    if len(set(values)) < fold_count + is_time:
        with raises_code("too_many_folds"):
            assign_row_folds(frame, spec, rows)
        return
    folds, keys = assign_row_folds(frame, spec, rows), np.array(values)
    splits = [folds.split_fold(fold) for fold in range(fold_count)]
    for training, scored in splits:
        assert len(training) * len(scored) > 0
        assert not set(keys[training]) & set(keys[scored])
        assert not is_time or keys[training].max() < keys[scored].min()
    always_trained = splits[0][0] if is_time else []
    assert sorted([*always_trained, *np.concatenate([s for _, s in splits])]) == list(rows)


def test_random_folds_are_stratified_and_keep_duplicates_together():
    frame = pd.DataFrame({"x": np.tile(np.arange(40), 2)})
    classes, spec = (frame["x"] < 8).to_numpy(), SplitSpec(folds=4, auto_group=True)
    indices = assign_row_folds(frame, spec, np.arange(80), classes, ["x"]).indices
    np.testing.assert_array_equal(indices[:40], indices[40:])
    assert list(np.bincount(indices[classes])) == [4] * 4
    assert list(np.bincount(indices)) == [20] * 4


@pytest.mark.parametrize(("series_count", "method"), [(2, "time"), (4, "group")])
def test_trajectories_are_held_out_whole_or_forecast(series_count, method):
    frame = create_decays(series_count).sample(frac=1, random_state=0, ignore_index=True)
    task = DECAY | {"series": "series"}
    folds = assign_trajectory_folds(
        frame, OdeTask(**task), SplitSpec(folds=3), np.arange(len(frame))
    )
    for fold in range(3):
        training, scored = (frame.iloc[rows] for rows in folds.split_fold(fold))
        if method == "time":
            assert training["t"].max() < scored["t"].min()
        else:
            assert set(training["series"]).isdisjoint(scored["series"])
    metrics = kan_engine.fit(frame, {"task": task, "split": {"folds": 3}}).model.card.metrics
    assert (metrics.held_out_from, metrics.cross_validation.method) == ("folds", method)
    assert 0.005 < metrics.held_out.rmse < 0.03


def test_leave_one_out_matches_press_statistic():
    frame = create_line()
    model = kan_engine.fit(frame, LINE | SQUARED | {"split": {"folds": 12}}).model
    design = np.vander(frame["x"], 2)
    hat = design @ np.linalg.pinv(design)
    errors = (frame["y"] - hat @ frame["y"]) / (1 - hat.diagonal())
    scores = model.card.metrics.held_out
    assert (scores.rows, model.card.metrics.train.rows) == (12, 12)
    assert scores.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert scores.mae == pytest.approx(np.mean(np.abs(errors)))
    assert scores.r2 == pytest.approx(1 - np.mean(errors**2) / np.var(frame["y"]))
    np.testing.assert_allclose(model.predict(frame).columns["y"], hat @ frame["y"], atol=1e-6)
    assert kan_engine.load_model(model.to_bytes()).card == model.card


def test_test_rows_stay_out_of_folds():
    frame = create_line(20).assign(part=["train"] * 15 + ["test"] * 5)
    frame.loc[15:, "y"] += 100
    split = {"folds": 3, "test": {"column": "part", "value": "test"}}
    metrics = kan_engine.fit(frame, LINE | {"split": split}).model.card.metrics
    assert (metrics.held_out_from, metrics.cross_validation.rows) == ("test", 15)
    assert metrics.cross_validation.rmse < 0.3 < 99 < metrics.held_out.rmse


def test_folds_are_refused_on_too_few_rows_and_on_rows_of_parent():
    frame, spec = jobs.create_table(30), {"task": jobs.TASK} | jobs.QUICK
    with raises_code("too_many_folds"):
        kan_engine.fit(frame, spec | {"split": {"folds": 31}})
    parent = kan_engine.fit(frame, spec).model
    with raises_code("folds_seen_by_parent"):
        kan_engine.fit(frame, {"task": jobs.TASK, "split": {"folds": 2}}, parent=parent)


def test_batched_weighted_scores_equal_direct_scores(monkeypatch):
    frame = create_line(30).assign(w=np.arange(30.0))
    model = kan_engine.fit(frame, LINE | {"task": jobs.TASK | {"weight": "w"}}).model
    other = frame.assign(y=(frame["y"] + 1).mask(frame.index < 9))
    whole = kan_engine.score_model(model, other)
    monkeypatch.setattr(scoring, "MAX_BATCH_CELLS", 21)
    batched = kan_engine.score_model(model, other, after=12, limit=5)
    errors = (other["y"] - model.predict(other).columns["y"])[9:]
    assert whole.scores.rows == batched.scores.rows == 21
    assert whole.scores.rmse == pytest.approx(
        np.sqrt(np.average(errors**2, weights=other["w"][9:]))
    )
    assert dict(batched.scores.columns["y"]) == pytest.approx(dict(whole.scores.columns["y"]))
    assert list(batched.residuals["row"]) == [13, 14, 15, 16, 17]
    np.testing.assert_allclose(batched.residuals["y_residual"], errors.loc[12:16])
    assert scoring.TRAINING_ROWS_WARNING not in whole.warnings
    assert scoring.TRAINING_ROWS_WARNING in kan_engine.score_model(model, frame).warnings
    with raises_code("too_few_rows"):
        kan_engine.score_model(model, frame.assign(y=np.nan))


def test_classifier_scores_match_card_and_count_unknown_class_as_wrong():
    frame = jobs.create_table().assign(label=lambda table: np.where(table.pop("y") > 0.3, "a", "b"))
    model = kan_engine.fit(frame, CLASSIFIER | {"split": {"folds": 2}}).model
    metrics, scores = model.card.metrics, kan_engine.score_model(model, frame).scores
    assert (metrics.held_out.rows, metrics.train.rows) == (60, 60)
    assert scores.accuracy == pytest.approx(metrics.train.accuracy)
    assert scores.log_loss == pytest.approx(metrics.train.log_loss)
    assert kan_engine.score_model(model, frame.assign(label="c")).scores.accuracy == 0


def test_ode_residuals_follow_table_rows():
    frame = create_decays(2)
    model = kan_engine.fit(frame, {"task": DECAY | {"series": "series"}}).model
    frame.loc[17, "u"] += 1
    shuffled = frame.sample(frac=1, random_state=0)
    scores, residuals, _ = kan_engine.score_model(model, shuffled)
    assert shuffled.index[residuals["u_residual"].abs().argmax()] == 17
    assert scores.rows == 22
    assert scores.rmse == pytest.approx(np.sqrt(1 / 22), rel=0.05)


def test_operator_folds_hold_out_whole_samples():
    frame = operators.make_antiderivatives(30)
    spec = {"task": operators.TASK, "split": {"folds": 2}, "training": {"max_steps": 5}}
    model = kan_engine.fit(frame, spec).model
    validation = model.card.metrics.cross_validation
    assert (validation.method, validation.rows) == ("group", len(frame))
    assert validation.r2 > 0.99
    assert 'alt="Samples"' in kan_engine.build_report(model, frame)
