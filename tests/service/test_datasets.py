"""Datasets over HTTP: upload in each way, rows, download and deletion."""

import io
import resource
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from service.jobs.process import limit_process_memory
from tests.support.api import assert_problem
from tests.support.files import FRAME, build_workbook, build_zip, read_content, save_in_all_formats

FILES = save_in_all_formats(FRAME)
CURL_DEFAULT = "application/x-www-form-urlencoded"
TASK = {"kind": "regression", "targets": ["y"]}


def get_rows(api, dataset, **params):
    return api.json("GET", f"/v1/datasets/{dataset['id']}/rows", params=params)


@pytest.mark.parametrize("format", ["csv", "xlsx", "gzip", "parquet"])
def test_upload_as_body_or_form(api, format):
    raw = api.json("POST", "/v1/datasets?name=raw", content=FILES[format])
    form = api.upload(FILES[format], "Größe.dat")
    assert (raw["name"], form["name"], raw["rows"]) == ("raw", "Größe.dat", 5)
    assert raw["columns"] == form["columns"]
    assert [column["missing"] for column in raw["columns"]] == [0, 1, 0, 0]
    assert get_rows(api, form, limit=1, after=3) == {
        "data": [{"day": "2024-04-17T00:00:00", "Temp °C": None, "count": 4, "city": "New York"}],
        "has_more": True,
    }


def test_options_from_query_or_form(api):
    file = {"file": ("t.csv", b"a;b\n1.234;-999\n")}
    assert "decimal=comma" in assert_problem(
        api.post("/v1/datasets", files=file), 422, "ambiguous_numbers"
    )
    dataset = api.json("POST", "/v1/datasets?decimal=comma", files=file, data={"missing": "-999"})
    assert (dataset["read_as"]["decimal"], dataset["read_as"]["separator"]) == (",", ";")
    assert get_rows(api, dataset)["data"] == [{"a": 1234, "b": None}]


@pytest.mark.parametrize(
    ("request_parts", "code"),
    [
        ({"content": b""}, "empty_file"),
        ({"content": b"1,23,4", "headers": {"Content-Type": CURL_DEFAULT}}, "no_line_ends"),
        ({"files": {"table": b"a\n1\n"}}, "invalid_form"),
        (
            {"content": b"a\n1\n", "headers": {"Content-Type": "multipart/form-data"}},
            "invalid_form",
        ),
        ({"content": b"a\n1\n", "params": {"seperator": ";"}}, "invalid_request"),
        ({"content": b"a\n1\n", "params": {"encoding": "rot13"}}, "invalid_request"),
        ({"content": b"a\n1\n", "params": {"types": "b:text"}}, "unknown_column"),
        ({"content": build_zip(**{"xl/workbook.xml": "<"})}, "damaged_file"),
    ],
)
def test_invalid_upload_stores_nothing(api, request_parts, code):
    assert_problem(api.post("/v1/datasets", **request_parts), 422, code)
    assert api.json("GET", "/v1/datasets")["data"] == []


def test_oversized_sheet_is_rejected(api):
    corners = build_workbook(s=[{"A": 1}, *[{}] * 20_000, {"XFD": 1}])
    assert_problem(api.post("/v1/datasets", content=corners), 422)
    assert api.upload(FILES["xlsx"])["rows"] == 5


def test_expanding_parquet_is_rejected(api):
    cells = pa.DictionaryArray.from_arrays(np.zeros(200_000, np.int32), ["x" * 4096])
    pq.write_table(pa.table({"note": cells}), file := io.BytesIO(), store_schema=False)
    assert_problem(api.post("/v1/datasets", content=file.getvalue()), 422, "table_too_large")


def test_process_starts_where_memory_limit_is_refused(monkeypatch):
    setrlimit = Mock(side_effect=ValueError("current limit exceeds maximum limit"))  # As on macOS.
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    limit_process_memory()
    setrlimit.assert_called_once()


def test_search_by_name(api):
    api.upload(FILES["csv"], "spring.csv")
    dataset = api.upload(FILES["csv"], "autumn.csv")
    assert api.json("GET", "/v1/datasets?search=AUT")["data"] == [dataset]


def test_large_file_round_trips_with_paging(api):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60_000, 5)), columns=list("abcde"))
    dataset = api.upload(frame.assign(label=["u", "v", "w"] * 20_000))
    stored = pd.read_parquet(io.BytesIO(api.get(f"/v1/datasets/{dataset['id']}/download").content))
    assert stored[list("abcde")].equals(frame)
    assert stored.label.dtype == "category"
    page = get_rows(api, dataset, after=40_000, limit=20_000)
    assert ([row["a"] for row in page["data"]], page["has_more"]) == (
        frame.a[40_000:].tolist(),
        False,
    )
    assert get_rows(api, dataset, after=60_000) == {"data": [], "has_more": False}


def test_csv_download_escapes_formulas(api):
    dataset = api.upload(b"=name,y\n=1+1,-1\n@cmd,-2\n-5,3\nplain,4\n")
    text = api.get(f"/v1/datasets/{dataset['id']}/download?format=csv").text
    assert read_content(text).cells == {
        "'=name": ["'=1+1", "'@cmd", "-5", "plain"],
        "y": [-1, -2, 3, 4],
    }


@pytest.mark.parametrize("inputs", [{}, {"inputs": ["x"]}])
def test_stray_cell_rejects_run_at_submission(api, inputs):
    dataset = api.upload(b"x,z,y\n1,1,2\n2,2,4\noops,3,6\n4,1,8\n5,2,9\n6,3,9\n")
    assert get_rows(api, dataset)["data"][2]["x"] == "oops"
    reply = api.post("/v1/runs", json={"dataset_id": dataset["id"], "task": TASK | inputs})
    assert "'x' holds the text 'oops' in row 3" in assert_problem(
        reply, 422, "text_in_number_column"
    )


def test_nonfinite_cells_are_missing(api):
    dataset = api.upload(b"x,y\n,1\nNaN,2\n-inf,3\n1.5,4\n")
    assert (dataset["columns"][0]["missing"], dataset["columns"][0]["minimum"]) == (3, 1.5)
    assert "1 infinite" in dataset["notices"][0]
    assert [row["x"] for row in get_rows(api, dataset)["data"]] == [None, None, None, 1.5]


def test_idempotency_key_covers_content(api):
    options = {"content": FILES["csv"], "headers": {"Idempotency-Key": "once"}}
    first, second = (api.json("POST", "/v1/datasets", **options) for _ in range(2))
    assert [first] == [second] == api.json("GET", "/v1/datasets")["data"]
    headers = {"Idempotency-Key": "same-profile"}
    api.json("POST", "/v1/datasets", content="x,y\n1,3\n2,4\n", headers=headers)
    reply = api.post("/v1/datasets", content="x,y\n1,4\n2,3\n", headers=headers)
    assert_problem(reply, 422, "idempotency_key_reused")


def test_delete_removes_stored_file(api, server):
    dataset = api.upload(FILES["csv"])
    [file] = server.home.rglob(f"{dataset['id']}*")
    assert api.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    assert_problem(api.get(f"/v1/datasets/{dataset['id']}"), 404, "dataset_not_found")
    assert not file.exists()
