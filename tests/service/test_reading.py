"""Every format gives the same table, and an unreadable file raises a specific error."""

import csv
import io
import json
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Cell
from service.ingest import json_records, reading, text_body
from service.ingest.options import ReadOptions
from tests.support.files import (
    CELLS,
    FRAME,
    build_arrow,
    build_workbook,
    build_zip,
    read_content,
    save_in_all_formats,
)

FILES = save_in_all_formats(FRAME)
PROSE = """Notes on the rig

We heated the sample to 300 K and waited, as before, until it settled.
The second run failed after 12 minutes belocation the pump stopped.
Nothing else was changed on that day.
"""
SCRIPT = """import numpy as np

rate = 0.5
count = 40
times = np.linspace(0, 4, count)
print(np.exp(-rate * times))
"""


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small files take the chunking and spilling paths."""
    monkeypatch.setattr(text_body, "_CHUNK_CHARACTERS", 1)
    monkeypatch.setattr(reading, "_MAX_BUFFERED_BYTES", 50_000)


@pytest.mark.parametrize("format", FILES)
def test_formats_give_equal_tables(format):
    table = read_content(FILES[format])
    assert table.cells == CELLS
    assert [c.type for c in table.profile.columns] == ["datetime", "number", "number", "category"]


@pytest.mark.parametrize("format", FILES)
def test_read_as_round_trips_as_options(format):
    options = read_content(FILES[format]).read_as.model_dump(include=set(ReadOptions.model_fields))
    assert read_content(FILES[format], **options).cells == CELLS


@pytest.mark.parametrize("format", [name for name in FILES if "json" in name])
def test_json_is_independent_of_chunk_size(monkeypatch, format):
    for size in (1, 2, 7, 50, 97):
        monkeypatch.setattr(json_records, "_CHUNK_CHARACTERS", size)
        assert read_content(FILES[format]).cells == CELLS


def test_floats_round_trip_through_text():
    bits = np.random.default_rng(0).integers(0, 2**64, 4000, dtype=np.uint64)
    numbers = [number for number in bits.view(np.float64).tolist() if np.isfinite(number)]
    frame = pd.DataFrame({"x": numbers, "n": 2**62 + 1})
    for text in (
        frame.to_csv(index=False),
        frame.to_csv(index=False, sep=";", decimal=","),
        json.dumps(frame.to_dict("records")),
    ):
        assert read_content(text).cells == frame.to_dict("list")


def test_late_fraction_makes_column_float(small_chunks):
    table = read_content("x,y\n" + "".join(f"{n},1\n" for n in range(30_000)) + "1.5,1\n")
    assert table.cells["x"] == [*range(30_000), 1.5]
    assert (table.column("x").maximum, table.column("y").distinct) == (29_999, 1)


def test_late_cells_affect_type_and_notation(small_chunks):
    table = read_content("x;y;z\n" + "1;1,250;\n" * 9000 + "oops;0,5;red\n")
    assert table.column("x").stray == Cell(row=9001, value="oops")
    assert table.cells["x"][-2:] == ["1", "oops"]
    assert (table.cells["y"][0], table.column("z").categories) == (1.25, ("red",))


@pytest.mark.parametrize("rows", range(4090, 4104, 3))
def test_footer_is_found_across_chunks(small_chunks, rows):
    table = read_content("x,y\n" + "1,2\n" * (rows + 300) + "Total,9\nSource: the lab\n")
    assert (table.profile.rows, table.read_as.footer_rows) == (rows + 300, 2)


def test_na_labels_are_kept():
    table = read_content("region,y\nNA,1\nNone,2\nEU,3\n,4\n?,5\n")
    assert table.cells["region"] == ["NA", "None", "EU", None, None]


def test_na_in_number_column_marks_missing_labels():
    text = "sex,mass\nmale,1.5\nNA,NA\nfemale,2\n"
    table = read_content(text)
    assert table.cells["sex"] == ["male", None, "female"]
    assert "'sex' has 'NA' read as missing" in table.notices[0]
    assert read_content(text, missing=[""]).cells == {
        "sex": ["male", "NA", "female"],
        "mass": [1.5, None, 2],
    }


def test_numeric_sentinel_matches_by_value():
    assert read_content("x,y\n-999.00,-999\n1.5,2\n", missing=["-999"]).cells == {
        "x": [None, 1.5],
        "y": [None, 2],
    }


def test_types_option_overrides_inference():
    table = read_content(
        "zip,doors\n01234,2\n99999,5more\n01234,4\n", types=["zip:category", "doors:text"]
    )
    assert table.cells == {"zip": ["01234", "99999", "01234"], "doors": ["2", "5more", "4"]}
    assert table.column("zip").categories == ("01234", "99999")


@pytest.mark.parametrize(
    ("content", "option", "value", "expected"),
    [
        ("a;b\n1.234;2\n", "decimal", "point", 1.234),
        ("a;b\n1.234;2\n", "decimal", "comma", 1234),
        ('a,b\n"1,234",2\n', "decimal", "point", 1234),
        ('a,b\n1.234,"2,5"\n', "decimal", "point", 1.234),
        (build_workbook(s=[["a"], ["1,234"], [2.5]]), "decimal", "comma", 1.234),
        ("a,b\n01/02/2024,2\n", "dates", "day_first", pd.Timestamp("2024-02-01")),
        ("a,b\n01/02/2024,2\n", "dates", "month_first", pd.Timestamp("2024-01-02")),
        ("a\n1,5\n2,25\n", "separator", "semicolon", 1.5),
        ("a,b,c\n1,2\n3,4,5\n", "short_rows", "pad", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_file_error_names_resolving_option(content, option, value, expected):
    with pytest.raises(InputError, match=option):
        read_content(content)
    assert read_content(content, **{option: value}).cells["a"][0] == expected


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("−3 µm", "utf-8"), ("Größe", "utf-8"), ("año m²", "cp1252"), ("Δp", "utf-16")],
)
def test_encoding_detection(text, encoding):
    assert list(read_content(f"{text},y\n1,2\n".encode(encoding)).cells) == [text, "y"]


def test_encoding_option():
    content = "Масса,y\n1,2\n".encode("cp1251")
    assert "encoding=cp1251" in read_content(content).notices[0]
    assert list(read_content(content, encoding="cp1251").cells) == ["Масса", "y"]


def test_sheet_selection():
    book = build_workbook(
        cover=[["Results"], ["by the lab"]], one=[["a"], [1], [2]], two=[["b"], [3], [4]]
    )
    assert (read_content(book).cells, read_content(book).read_as.sheets) == (
        {"a": [1, 2]},
        ("cover", "one", "two"),
    )
    assert (
        read_content(book, sheet="two").cells
        == read_content(book, sheet="3").cells
        == {"b": [3, 4]}
    )
    with pytest.raises(InputError, match="'cover', 'one', 'two'"):
        read_content(book, sheet="three")


def test_nested_and_sparse_json_records():
    lines = '{"a": {"b": 1}, "ok": true}\n' * 1500 + '{"c": 2.5}\n'
    cells = read_content(lines).cells
    assert [(name, cells[name][0], cells[name][-1]) for name in cells] == [
        ("a.b", 1, None),
        ("ok", "true", None),
        ("c", None, 2.5),
    ]


def test_typed_columns_keep_values():
    table = pa.table(
        {
            "single": pa.array([0.1], pa.float32()),
            "decimal": [Decimal("1.250")],
            "duration": pa.array([1500], pa.duration("ms")),
            "code": pa.array([7]).dictionary_encode(),
            "list": [[1, 2]],
        }
    )
    expected = [float(np.float32(0.1)), 1.25, 1.5, "7", "[1, 2]"]
    assert [cells[0] for cells in read_content(build_arrow(table)).cells.values()] == expected


@given(st.lists(st.text('ab ,;"\n#', max_size=6), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_quoted_text_round_trips(small_chunks, texts, separator):
    texts = [f"<{text}>" for text in texts] * 300
    writer = csv.writer(file := io.StringIO(), delimiter=separator)
    writer.writerows([("n", "text"), *enumerate(texts)])
    assert read_content(file.getvalue()).cells == {"n": list(range(len(texts))), "text": texts}


@pytest.mark.parametrize(
    ("content", "code", "location"),
    [
        (" \n\n", "empty_table", ""),
        ("a,b\n", "empty_table", ""),
        ("a,b\n\n\n", "empty_table", ""),
        ("[]", "empty_table", ""),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "ragged_rows", "Line 3 has 3"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "ragged_rows", "Line 1 has 2 name"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n", "ragged_rows", "Line 3 has 2"),
        ('a,b\n1,x\n2,"y\n3,z\n', "unclosed_quote", "Line 3"),
        ('[{"a": 1},\n{"a": 2]', "invalid_json", "line 2"),
        ('[{"a": 1},', "invalid_json", "brackets"),
        ("[" * 5000, "invalid_json", "1,024"),
        ("[" * 500_000, "invalid_json", "1,024"),
        ('{"a":' * 1025 + "1" + "}" * 1025, "invalid_json", "1,024"),
        (build_zip(**{"word/document.xml": "<"}), "unsupported_format", "document"),
        (PROSE, "no_table", ""),
        (SCRIPT, "no_table", ""),
        (b"%PDF-1.7", "unsupported_format", "PDF"),
        (bytes(range(1, 128)) * 9, "undecodable_text", ""),
        (build_zip(a="x\n1", b="x\n2"), "unsupported_format", "2 files"),
        (FILES["gzip"][:-9], "damaged_file", "gzip"),
        (FILES["parquet"][:-9], "damaged_file", "Parquet"),
        (FILES["xlsx"][:-99], "damaged_file", "zip"),
        (
            build_arrow(pa.table({"t": pa.array([2**62], pa.timestamp("us"))})),
            "date_out_of_range",
            "'t'",
        ),
        (",".join(["1"] * 10_001), "too_many_columns", "10,001"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_unreadable_file_error(content, code, location):
    with pytest.raises(InputError, match=location or None) as raised:
        read_content(content)
    assert raised.value.code == code


@settings(max_examples=150)
@given(st.sampled_from(sorted(set(FILES) - {"xlsx"})), st.data())
def test_corrupted_file_raises_only_input_error(format, data):
    content = bytearray(FILES[format])
    start = data.draw(st.integers(0, len(content) - 1))
    content[start : start + data.draw(st.integers(0, 20))] = data.draw(st.binary(max_size=4))
    with suppress(InputError):
        table = read_content(bytes(content))
        assert {len(cells) for cells in table.cells.values()} == {table.profile.rows}
