"""Splits keep what they promise on each side."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.data.splits import split_rows
from kan_engine.spec.training import SplitSpec
from tests.support.tables import raises_input_error


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"site": rng.integers(0, 12, rows), "day": rng.integers(0, 40, rows)})


def split(frame, classes=None, **spec):
    return split_rows(frame, SplitSpec(**spec), np.arange(len(frame)), classes)


@given(
    rows=st.integers(2, 200),
    validation=st.floats(0, 0.9),
    group=st.sampled_from([None, "site"]),
    time=st.sampled_from([None, "day"]),
    seed=st.integers(0, 9),
)
def test_split_is_partition_with_nonempty_training_set(rows, validation, group, time, seed):
    frame = table(rows, seed)
    sides = split(frame, validation=validation, group=group, time=time, seed=seed)
    assert sorted(np.concatenate(sides)) == list(range(rows))
    assert len(sides.train)
    if group:
        assert not set(frame.site[sides.train]) & set(frame.site[sides.validation])


def test_time_split_holds_out_latest_rows_and_keeps_ties():
    frame = table(400)
    train, validation, test = (frame.day[rows] for rows in split(frame, time="day", test=0.25))
    assert train.max() < validation.min() <= validation.max() < test.min()
    assert len(test) == pytest.approx(100, abs=10)


def test_split_is_stratified_and_keeps_singleton_class_in_training():
    classes = np.repeat([0, 1, 2], [200, 20, 1])
    sides = split(table(221), classes)
    assert np.bincount(classes[sides.validation]).tolist() == [40, 4]


@pytest.mark.parametrize(
    ("cells", "value"),
    [(["a", "test"], "test"), ([0, 1], 1), ([0, 1], "1"), (["0", "1"], 1), ([False, True], "True")],
)
def test_marked_rows_are_the_test_rows(cells, value):
    sides = split(pd.DataFrame({"part": cells * 10}), test={"column": "part", "value": value})
    assert sides.test.tolist() == list(range(1, 20, 2))


def test_unmatched_test_marker_is_rejected():
    with raises_input_error("empty_split"):
        split(table(50), test={"column": "site", "value": 99})


def test_split_depends_only_on_seed():
    first, again, other = (split(table(50), seed=seed).validation.tolist() for seed in (1, 1, 2))
    assert first == again != other
