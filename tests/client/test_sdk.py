"""The SDK against the real server and worker."""

import io
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

import kan_engine
from kansmith import (
    KansmithWarning,
    RequestRefused,
    RunCanceled,
    RunFailed,
    WaitTimeout,
    dataframes,
    resources,
)
from kansmith.summaries import format_interval
from tests.support.client_data import (
    ODE_SETTINGS,
    ONE_LAYER,
    TABLE_SETTINGS,
    compute_target,
    make_oscillator,
    make_table,
    raises_code,
)
from tests.support.jobs import ENDLESS

pytestmark = pytest.mark.filterwarnings("ignore::kansmith.KansmithWarning")


def test_import_loads_no_heavy_modules():
    code = "import sys, kansmith.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"numpy", "pandas", "pyarrow", "sympy", "torch", "kan_engine", "kan_store", "service"}
    assert "kansmith.client" in loaded
    assert not heavy & set(loaded)


def test_predict_keeps_index_and_matches_columns_by_name(table_model):
    frame = make_table(7)[["b", "a"]].set_axis(list("gfedcba")).assign(unsendable=object())
    predicted = table_model.predict(frame)
    assert list(predicted.index) == list("gfedcba")
    assert predicted["y"].to_numpy() == pytest.approx(compute_target(frame).to_numpy(), abs=0.05)


def test_predict_returns_kept_columns(table_model):
    frame = make_table(3).assign(sample=["p", "q", "r"])
    assert list(table_model.predict(frame, keep="sample")["sample"]) == ["p", "q", "r"]
    assert list(table_model.predict(frame, keep="*")) == ["a", "b", "y_observed", "sample", "y"]
    rows = frame.to_dict("records")
    assert table_model.predict_rows(rows, keep="sample").predictions[0]["sample"] == "p"


def test_json_and_arrow_requests_agree(table_model):
    many = make_table(dataframes.MAX_JSON_CELLS)
    few = table_model.predict(many[:3], interval=0.5)
    pd.testing.assert_frame_equal(few, table_model.predict(many, interval=0.5)[:3])
    with_missing = table_model.predict(many[:3].assign(a=[np.nan, np.inf, many.a[2]]))
    assert with_missing.y[2] == pytest.approx(few.y[2])


def test_all_input_types_give_same_prediction(table_model, tmp_path):
    frame = pd.DataFrame({"a": [0.5], "b": [0.25]})
    frame.to_csv(file := tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    row = {"a": 0.5, "b": 0.25}
    inputs = [
        frame.iloc[0],
        frame,
        row,
        [row],
        io.BytesIO(file.read_bytes()),
        frame.to_dict("list"),
        frame.to_numpy(),
        pa.table(frame),
        file,
    ]
    expected = table_model.predict_rows([row]).predictions[0]["y"]
    assert [table_model.predict(data)["y"][0] for data in inputs] == pytest.approx([expected] * 9)


@settings(max_examples=10)
@given(rows=st.integers(1, 20), chunk_bytes=st.integers(64, 400))
def test_chunk_size_does_not_change_predictions(table_model, monkeypatch, rows, chunk_bytes):
    monkeypatch.setattr(dataframes, "CHUNK_BYTES", chunk_bytes)
    frame = make_table(rows)
    expected = kan_engine.load_model(table_model.download()).predict(frame).columns["y"]
    assert table_model.predict(frame)["y"].to_numpy() == pytest.approx(expected)


def test_error_in_later_chunk_reports_row_offset(table_model, monkeypatch):
    monkeypatch.setattr(dataframes, "CHUNK_BYTES", 1)
    with pytest.raises(RequestRefused, match=r"'oops'.*Add 2 to"):
        table_model.predict(pd.DataFrame({"a": [0.1, 0.2, "oops"], "b": 0.0}))


def test_extrapolation_warning_points_at_caller(table_model):
    with pytest.warns(KansmithWarning, match="'b'") as caught:
        bounds = table_model.predict({"a": 0, "b": 3}, interval=0.5)
    assert caught[0].filename == __file__
    assert bounds["y_lower"][0] <= bounds["y"][0] <= bounds["y_upper"][0]


def test_arrays_with_unused_column_fit_and_predict(client):
    x = np.column_stack([np.ones(200), make_table()[["a", "b"]]])
    model = client.fit(x, make_table()["y"].to_numpy(), **TABLE_SETTINGS).wait()
    assert model.predict(x)["y"].to_numpy() == pytest.approx(make_table()["y"].to_numpy(), abs=0.05)


def test_array_with_wrong_width_is_rejected(table_model):
    with raises_code("wrong_shape"):
        table_model.predict(make_table().to_numpy())


def test_categorical_target_implies_classification(client):
    frame = make_table()[["a"]].assign(side=lambda f: np.where(f["a"] > 0, "right", "left"))
    model = client.fit(frame, target="side", **TABLE_SETTINGS).wait()
    assert list(model.predict({"a": [-0.8, 0.8]})["side"]) == ["left", "right"]


def test_numeric_categoricals_are_preserved(client):
    frame = make_table().assign(gear=pd.Categorical([3, 1, 2, 1] * 50))
    frame["y"], frame["bin"] = frame["gear"].astype(int) % 2, pd.cut(frame["a"], [-1, 0, 1])
    model = client.fit(frame, frame.columns[2:3], inputs="gear", **TABLE_SETTINGS).wait()
    assert client.datasets.get(model.dataset_id).columns[-1].categories == ["(-1, 0]", "(0, 1]"]
    assert model.columns[0].categories == ["1", "2", "3"]
    assert model.predict(frame)["y"].to_numpy() == pytest.approx(frame["y"].to_numpy(), abs=0.01)


def test_target_array_does_not_overwrite_input_y(client):
    task = client.fit(
        make_table()[["a", "y"]], make_table()["b"].to_numpy(), **TABLE_SETTINGS
    ).spec.task
    assert (task.inputs, task.targets) == (["a", "y"], ["y_"])


def test_fit_accepts_read_options(client):
    run = client.fit(
        make_table().to_csv(index=False, sep="|").encode(), "y", separator="|", **TABLE_SETTINGS
    )
    assert client.datasets.get(run.dataset_id).read_as.separator == "|"


def test_named_index_is_uploaded_as_column(client):
    dataset = client.upload(make_oscillator().set_index("t"))
    pd.testing.assert_frame_equal(dataset.head(100), make_oscillator())


def test_upload_accepts_read_options(client):
    dataset = client.upload(
        b"zip,y\n1001,2\n1002,-999\n", missing="-999", types={"zip": "category"}
    )
    assert [(c.type, c.missing) for c in dataset.columns] == [("category", 0), ("number", 1)]


def test_ode_simulation_matches_exact_solution(ode_model):
    path = ode_model.simulate({"x": 1, "v": np.float32(0)}, np.arange(5)).frame()
    assert path["x"].to_numpy() == pytest.approx(np.cos(path.index), abs=0.05)
    starts = pd.DataFrame({"x": [1, 0], "v": [0, 1]})
    ends = [path.states["x"][-1] for path in ode_model.simulate_many(starts, [0, 1])]
    assert ends == pytest.approx([np.cos(1), np.sin(1)], abs=0.05)
    assert ode_model.rates(starts).to_numpy() == pytest.approx(
        np.array([[0, -1], [1, 0]]), abs=0.05
    )


def test_simulation_accepts_timestamps_and_control_frames(client):
    times = pd.date_range("2024-01-01", periods=30, freq="h", unit="ns")
    tank = pd.DataFrame({"at": times, "inflow": np.sin(np.arange(30) / 3)})
    tank["level"] = 3 - 3 * np.cos(np.arange(30) / 3)
    model = client.fit(tank, time="at", states="level", controls="inflow", **ODE_SETTINGS).wait()
    path = model.simulate({"level": 0}, times.to_numpy(), controls=tank[["inflow"]]).frame()
    assert list(path.index.tz_localize(None)) == list(times)
    assert path["level"].to_numpy() == pytest.approx(tank["level"].to_numpy(), abs=0.3)
    assert "2024-01-01 00:00 to 2024-01-02 05:00" in model._repr_html_()


def test_sympy_symbols_use_column_names(formula_run, table_run):
    flow, n = sympy.Symbol("flow rate"), sympy.Symbol("N")
    assert float(formula_run.formula().sympy()["y"].subs({flow: 2, n: 5})) == pytest.approx(31)
    assert table_run.formula() is None


def test_rejected_request_and_failed_run_raise_different_errors(client):
    with pytest.raises(RequestRefused, check=lambda error: error.code == "unknown_column"):
        client.fit(make_table(), target="Y")
    run = client.fit(make_oscillator(), time="t", states="x", constants="v")
    with pytest.raises(RunFailed) as failed:
        run.wait()
    assert failed.value.run.status == "failed"
    assert run.error.detail in str(failed.value)


def test_wait_timeout_leaves_run_running(client, capsys):
    run = client.fit(make_table(), target="y", **ENDLESS)
    try:
        next(event for event in run.events() if event.kind == "step")
        with pytest.raises(WaitTimeout, match=run.id):
            run.refresh().wait(timeout=0, progress=True)
        assert run.refresh().status == "running"
    finally:
        run.cancel()
    assert "loss" in capsys.readouterr().err
    with pytest.raises(RunCanceled):
        run.wait()


def test_events_yield_each_step_once(table_run):
    *steps, end = table_run.events()
    assert [event.data for event in steps] == table_run.steps() != []
    assert (end.kind, end.data.status) == ("end", "succeeded")


def test_events_keep_unicode_line_separators_in_column_names(client):
    name = "a\u2028b\x85c"
    run = client.fit(make_table().rename(columns={"a": name}), "y", **TABLE_SETTINGS)
    *_, end = run.events()
    assert end.data.spec.task.inputs == [name, "b"]


def test_formula_model_refits_its_constants_to_new_data(formula_run):
    frame = make_table().assign(y=lambda f: 5 * f.a - 2 * f.b**2)
    frame = frame.rename(columns={"a": "flow rate", "b": "N"})
    refitted = formula_run.formula_model().fit(frame, **TABLE_SETTINGS).wait().formula()
    assert {name: c.value for name, c in refitted.constants.items()} == pytest.approx(
        {"p": 5, "q": -2}
    )


def test_refit_keeps_bounds_and_trains_no_network(client):
    frame = make_table().assign(y=lambda f: 3 * f.a + 1)
    typed = {"expressions": {"y": "slope*a + offset"}}
    model = client.fit(frame, "y", formula=typed, bounds={"offset": (1, 1)}).wait()
    run = model.fit(frame.assign(y=frame.y + 1))
    assert run.wait().formula().constants["offset"].value == 1
    assert run.network_model() is None
    freed = model.fit(frame.assign(y=frame.y + 1), bounds={"offset": (1.5, None)}).wait()
    assert freed.formula().constants["offset"].value == pytest.approx(2)


def test_network_continues_on_new_data_or_on_named_target(table_model):
    run = table_model.fit(make_table(50), training={"max_steps": 2})
    assert run.parent_model_id == table_model.id
    assert run.dataset_id != table_model.dataset_id
    assert table_model.fit("y", training={"max_steps": 2}).dataset_id == table_model.dataset_id


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (10001, 10004, "10001 to 10004"),
        (1.00001, 1.00004, "1.00001 to 1.00004"),
        (0, 1 / 3, "0 to 0.3333"),
    ],
)
def test_interval_keeps_its_ends_distinct(low, high, expected):
    assert format_interval(low, high) == expected


def test_repeated_fit_with_idempotency_key_creates_one_run(client):
    first, again = (
        client.fit(make_table(), "y", idempotency_key="nightly", **TABLE_SETTINGS) for _ in "12"
    )
    assert first == again
    assert first.dataset_id == again.dataset_id


def test_list_follows_pagination(client, monkeypatch):
    created_ids = [client.upload(b"x,y\n1,2\n").id for _ in range(3)]
    monkeypatch.setattr(resources, "PAGE_SIZE", 2)
    assert [dataset.id for dataset in client.datasets.list(3)] == created_ids[::-1]


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_notebook_html_escapes_user_text(client):
    name = "<script>alert(1)</script>"
    dataset = client.upload(make_table().rename(columns={"y": name}), name=name)
    run = dataset.fit(name, **TABLE_SETTINGS)
    comparison = dataset.compare(name, networks=[ONE_LAYER], seeds=1, training={"max_steps": 5})
    for resource in (dataset, run.wait(), run, comparison.wait()):
        page = ParsedHtml(resource._repr_html_())
        assert name in page.text
        assert page.tags <= {"div", "b", "table", "tr", "th", "td", "p"}
