"""Workbooks, Parquet and Arrow keep their values, and no format expands without bound."""

import gzip
import io
import zipfile
from datetime import date, datetime, time
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kan_engine.spec.base import InputError
from service.ingest import columnar, limits, sizing
from tests.support.files import build_arrow, build_workbook, build_zip, read_content

LONG_TEXT = "x" * 1000
REPEATED_TEXT = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), [LONG_TEXT])


def build_parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def build_formatted_workbook(values, number_format):
    workbook = openpyxl.Workbook()
    workbook.active.append(["x"])
    for row_number, value in enumerate(values, 2):
        workbook.active.cell(row_number, 1, value).number_format = number_format
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def build_shared_string_workbook():
    """Excel stores a repeated string once."""
    archive = zipfile.ZipFile(io.BytesIO(build_workbook(sheet=[["x"]])))
    members = {name: archive.read(name) for name in archive.namelist()}
    rows = '<row><c t="s"><v>0</v></c></row>' * 5000
    members["xl/worksheets/sheet1.xml"] = f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
    members["xl/sharedStrings.xml"] = f"<sst><si><t>{LONG_TEXT}</t></si></sst>"
    return build_zip(**members)


def build_compressed_arrow():
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    table = pa.table({"x": np.zeros(200_000)})
    return build_arrow(table, lambda *arguments: pa.ipc.new_stream(*arguments, options=options))


EXPANDING_FILES = {
    "gzip": lambda: gzip.compress(b"x\n" + b"0\n" * 600_000),
    "zip": lambda: build_zip(table=b"x\n" + b"0\n" * 600_000),
    "padded csv": lambda: ",".join(f"c{n}" for n in range(200)) + "\n" + "note\n" * 2000,
    "sparse json": lambda: "".join(f'{{"k{n}": 1}}\n' for n in range(900)),
    "shared strings": build_shared_string_workbook,
    "parquet numbers": lambda: build_parquet({"x": np.zeros(400_000)}),
    "parquet dictionary": lambda: build_parquet({"x": REPEATED_TEXT}, store_schema=False),
    "parquet prefixes": lambda: build_parquet(
        {"x": REPEATED_TEXT.cast(pa.string())},
        use_dictionary=False,
        column_encoding="DELTA_BYTE_ARRAY",
    ),
    "parquet list": lambda: build_parquet({"x": [[LONG_TEXT] * 5000]}),
    "arrow compressed": build_compressed_arrow,
    "arrow dictionary": lambda: build_arrow(pa.table({"x": REPEATED_TEXT})),
    "arrow nulls": lambda: build_arrow(pa.table({"x": pa.nulls(10**9)})),
    "arrow runs": lambda: build_arrow(
        pa.table({"x": pa.RunEndEncodedArray.from_arrays([10**9], [1.5])})
    ),
}


@pytest.mark.parametrize("name", EXPANDING_FILES)
def test_decoded_size_limit(monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_DECODED_BYTES", 1_000_000)
    with pytest.raises(InputError) as raised:
        read_content(EXPANDING_FILES[name](), separator="comma")
    assert raised.value.code == "table_too_large"


def test_batches_are_split_by_decoded_size(monkeypatch):
    monkeypatch.setattr(sizing, "MAX_BATCH_BYTES", 100_000)
    batches = list(sizing.split_batch(pa.record_batch({"x": REPEATED_TEXT})))
    assert sum(map(len, batches)) == len(REPEATED_TEXT)
    assert max(batch["x"].dictionary_decode().nbytes for batch in batches) <= 100_000


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        (pd.RangeIndex(2000, 2010, 5, name="year"), {"year": [2000, 2005]}),
        (pd.Index([0.5, 2.0], name="t"), {"t": [0.5, 2]}),
        (pd.date_range("2024", periods=2), {"index": [datetime(2024, 1, 1), datetime(2024, 1, 2)]}),
        (
            pd.period_range("2024", periods=2, freq="Q"),
            {"index": [datetime(2024, 1, 1), datetime(2024, 4, 1)]},
        ),
        (pd.RangeIndex(2), {}),
        (pd.Index([7, 3]), {}),
    ],
)
def test_pandas_index_becomes_column_unless_row_numbers(index, expected):
    frame = pd.DataFrame({"y": [1.5, 2.5]}, index)
    for content in (frame.to_parquet(), build_arrow(pa.Table.from_pandas(frame))):
        assert read_content(content).cells == {"y": [1.5, 2.5]} | expected


def test_parquet_types_keep_values():
    columns = {
        "decimal": [Decimal("1.250"), Decimal("2.000")],
        "code": ["01234", "99999"],
        "number_text": ["1,5", "2,5"],
        "single": pa.array([-999.9, 2], pa.float32()),
        "small_unsigned": pa.array([1, 2**60 + 1], pa.uint64()),
        "date": [date(2024, 1, 1), date(2024, 1, 2)],
        "time": [time(0, 1, 30), time(12)],
    }
    assert read_content(build_parquet(columns), missing=["-999.9"]).cells == {
        "decimal": [1.25, 2],
        "code": ["01234", "99999"],
        "number_text": [1.5, 2.5],
        "single": [None, 2],
        "small_unsigned": [1, 2**60 + 1],
        "date": [datetime(2024, 1, 1, 0, 1, 30), datetime(2024, 1, 2, 12)],
        "time": [90, 43_200],
    }


def test_uint64_above_int64_in_late_batch(monkeypatch):
    monkeypatch.setattr(columnar, "_BATCH_CELLS", 1)
    values = [1] * 1500 + [2**64 - 1]
    table = read_content(build_parquet({"x": pa.array(values, pa.uint64())}))
    assert table.cells["x"] == list(map(float, values))


def test_percentages_are_equal_in_workbook_and_csv():
    workbook = build_formatted_workbook([0.25, 0.123], "0.0%")
    assert read_content(workbook).cells == read_content("x\n25%\n12.3%\n").cells


@pytest.mark.parametrize("number_format", ["h:mm:ss", "[h]:mm:ss"])
def test_sheet_times_past_24_hours_are_seconds(number_format):
    days = [70.5, 2, 1.625, 1, 0.5, 0]
    table = read_content(build_formatted_workbook(days, number_format))
    assert table.cells["x"] == [86_400 * value for value in days]


def test_sheet_dates_in_1900_remain_dates():
    dates = [datetime(1900, 1, 2), datetime(1900, 6, 1)]
    assert read_content(build_formatted_workbook(dates, "yyyy-mm-dd")).cells["x"] == dates


def test_formulas_without_saved_values_get_notice():
    rows = [["x", "y"], [1, "=A2*2"], [2, "=A3*2"], [3, 6]]
    table = read_content(build_workbook(cover=[], data=rows), sheet="data")
    assert table.cells["y"] == [None, None, 6]
    assert any("B2" in notice for notice in table.notices)
