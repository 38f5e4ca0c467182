"""A model parses its inputs as they were parsed for training."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.data.cells import read_cells
from kan_engine.data.profile import parse_frame, profile_frame
from kan_engine.estimators import KANRegressor
from kan_engine.spec.columns import Column
from kan_engine.spec.tables import RegressionTask

SETTINGS = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 3}}


@pytest.fixture(scope="module")
def frame():
    indices = range(28)
    return pd.DataFrame(
        {
            "date": [f"{n + 1:02}/01/2020" for n in indices],
            "time": [f"{n * 5 % 24:02}:30" for n in indices],
            "length": [f"{n % 7},{10 + n}" for n in indices],
            "price": [f"${n % 5},57" for n in indices],
            "humidity": [f"{3 * n}%" for n in indices],
            "y": np.sin(indices),
        }
    )


def get_unix_time(*fields):
    return datetime(*fields, tzinfo=UTC).timestamp()


def parse_input(training_cells, cells):
    columns = profile_frame(pd.DataFrame({"x": training_cells})).columns
    return read_cells({"x": cells}, columns)[:, 0].tolist()


def test_predict_accepts_training_frame(frame):
    fitted = kan_engine.fit(frame, {"task": {"kind": "regression", "targets": ["y"]}} | SETTINGS)
    model = kan_engine.load_model(fitted.model.to_bytes())
    expected = model.predict(parse_frame(frame)).columns["y"]
    np.testing.assert_array_equal(model.predict(frame).columns["y"], expected)
    # Alone, 02/01/2020 is ambiguous.
    np.testing.assert_allclose(model.predict(frame[1:2].to_dict("list")).columns["y"], expected[1])


def test_estimator_accepts_training_frame(frame):
    inputs = frame.drop(columns="y")
    estimator = KANRegressor(**SETTINGS).fit(inputs, frame.y)
    np.testing.assert_allclose(estimator.predict(inputs[:3]), estimator.predict(inputs)[:3])


@pytest.mark.parametrize(
    ("training_cells", "cells", "expected"),
    [
        (["0,5"], ["1,234"], [1.234]),
        (["0.5"], ["1,234"], [1234]),
        (["0,5"], ["1.234"], [1.234]),
        (["0,5", "2.000"], ["1.234"], [1234]),
        (["0,5"], ["1,234.5"], [1234.5]),
        (["0,5"], [1.234, "6,10", 7], [1.234, 6.1, 7]),
        (["10%", "900%"], ["25%"], [0.25]),
        ([0.1, 0.9], ["25%"], [0.25]),
        ([10, 90], ["25%"], [25]),
        (["01:30.0"], ["02:00"], [120]),
        (["01:30:00"], ["02:00"], [7200]),
        (["01/13/2020"], ["02/01/2020"], [get_unix_time(2020, 2, 1)]),
        (["01/13/2020"], ["13/01/2020"], [get_unix_time(2020, 1, 13)]),
        (["2020-01-01"], ["2024", "2024-01", "20240101"], [get_unix_time(2024, 1, 1)] * 3),
        (
            ["2020-01-01"],
            ["20240101T050000Z", "2024-01-01T06+01:00", "2024-01-01 05"],
            [get_unix_time(2024, 1, 1, 5)] * 3,
        ),
    ],
)
def test_training_format_resolves_ambiguous_cells(training_cells, cells, expected):
    assert parse_input(training_cells, cells) == expected


def test_column_without_recorded_format_reads_percentage_points():
    column = Column(name="x", type="number", minimum=0.1, maximum=0.9)
    assert read_cells({"x": ["0.5%"]}, [column]).item() == 0.5


def test_time_column_is_optional(frame):
    columns = [profile_frame(frame).get_column("date")]
    separate = read_cells({"date": ["02/01/2020"], "time": ["5:30 pm"]}, columns)
    combined = read_cells({"date": ["2020-01-02T17:30"]}, columns)
    assert separate.item() == combined.item() == get_unix_time(2020, 1, 2, 17, 30)


@pytest.mark.parametrize(
    ("training_cell", "cells", "code"),
    [
        (1.5, [1, "high"], "text_in_number_column"),
        (1.5, [{"a": 1}], "text_in_number_column"),
        (1.5, [[1], [1, 2]], "text_in_number_column"),
        (1.5, [datetime(2020, 1, 1)], "wrong_column_type"),
        (1.5, ["1,234"], "ambiguous_numbers"),
        (1.5, [[1], [2]], "ragged_columns"),
        (1.5, "6,10", "ragged_columns"),
        ("2020-01-01", [1.5], "text_in_datetime_column"),
        ("2020-01-01", ["01/02/2020"], "ambiguous_dates"),
    ],
)
def test_invalid_input_is_rejected(training_cell, cells, code):
    with pytest.raises(kan_engine.InputError) as raised:
        parse_input([training_cell], cells)
    assert raised.value.code == code


@pytest.mark.parametrize(("target", "skipped"), [("y", "time"), ("time", "date")])
def test_default_inputs_include_time_of_day_once(frame, target, skipped):
    task = RegressionTask(targets=[target]).resolve_columns(profile_frame(frame))
    assert list(task.skipped) == [skipped]


def test_formula_reads_timestamp_as_unix_seconds():
    hours = np.arange(120)
    frame = pd.DataFrame({"t": pd.to_datetime(hours, unit="h"), "y": 2 + 3.6 * hours})
    task = {"kind": "regression", "targets": ["y"]}
    spec = {"task": task, "formula": {"expressions": {"y": "a + b*t"}}} | SETTINGS
    model = kan_engine.fit(frame, spec).formula_model
    assert model.card.formula.constants["b"].value == pytest.approx(0.001)
    assert model.predict({"t": ["1970-01-01 00:16:40"]}).columns["y"] == pytest.approx(3)
