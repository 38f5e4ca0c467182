"""The table is located among titles, units and totals, and no row of data is lost to them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.ingest.options import ReadOptions
from tests.support.files import build_workbook, read_content

BODY = "0,1.5,7\n1,2.5,8\n2,3.5,9\n"
TABLE = "t,x,y\n" + BODY
CELLS = {"t": [0, 1, 2], "x": [1.5, 2.5, 3.5], "y": [7, 8, 9]}
DECORATED_TABLES = {
    "title": "Run 12, cooled\n\n" + TABLE,
    "padded title": "Results,,\n,,\n" + TABLE,
    "details": "Operator:,Ann\nRate:,100\n" + TABLE,
    "comments": "# time, place, and more\n# 2024\n" + TABLE,
    "comment among rows": TABLE.replace("1,2.5", "# paused, twice, here\n1,2.5"),
    "commented names": "# t,x,y\n" + BODY,
    "declared separator": "sep=,\n" + TABLE,
    "groups above names": "Time,Position,\n" + TABLE,
    "repeated groups": "Time,Position,Position\n" + TABLE,
    "units": "t,x,y\ns,m/s,kg\n" + BODY,
    "one unit": "t,x,y\n,[m],\n" + BODY,
    "descriptions and units": "t,x,y\nclock,left probe,right probe\ns,m,m\n" + BODY,
    "rule": "t,x,y\n---,---,---\n" + BODY,
    "blank rows": "\n\nt,x,y\n\n" + BODY.replace("\n", "\n \n,,\n"),
    "trailing separators": TABLE.replace("\n", ",\n"),
    "trailing separators in data": "t,x,y\n" + BODY.replace("\n", ",\n"),
    "trailing separator in names": "t,x,y,\n" + BODY,
    "total": TABLE + "Total,7.5,24\n",
    "note": TABLE + "\nSource: the lab\n",
    "percent comments": "% Model,plate\n% Version,6.1\n% t,x,y\n" + BODY,
    "text settings": "Sample,steel,A\n" + TABLE,
    "channel settings": "Samples,3,3,\nUnit,N,V,\nStart,0,0,\nStep,1,1,\nEnd,,,\n" + TABLE,
    "numeric settings": "1024,0.5,3\n" + TABLE,
    "end-of-header line": "t,x,y\nEnd Comments\n" + BODY,
    "settings beside names": "t,x,y,Start,Step,\nIndex,Volt,Volt,-2e-3,1e-4,\n" + BODY,
    "settings beside data": "t,x,y,,Mass,2.5\n0,1.5,7,,Rig,B\n1,2.5,8,,,\n2,3.5,9,,,\n",
    "doubled line ends": ("t,x,y\ns,m,kg\n" + BODY).replace("\n", "\r\r\n"),
    "repeated header": TABLE.replace("1,2.5", "t,x,y\n1,2.5"),
    "segments": TABLE.replace("1,2.5", "\nSegment,2\nSamples,2,2,\nt,x,y\n1,2.5"),
    "trailer": TABLE + "Loop time,4.7\nSteps,5000\nDone\n",
    "second table": TABLE + "\nu,v,w\n5,6,7\n",
    "fence": f"```csv\n{TABLE}```\n",
}


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("name", DECORATED_TABLES)
def test_table_is_located_in_delimited_text(name, separator):
    assert read_content(DECORATED_TABLES[name].replace(",", separator)).cells == CELLS


@pytest.mark.parametrize(
    "text",
    [
        "# t x y\n" + BODY.replace(",", " "),
        "% made by MATLAB\n% t x y\n" + BODY.replace(",", " "),
        "Run 12 of the cooled rig\n   t     x\ty\n" + BODY.replace(",", "   ") + "end of the run\n",
        "| t | x | y |\n|---|---|---|\n|0|1.5|7|\n|1|2.5|8|\n|2|3.5|9|\n",
        "Model: y = b1 + b2\n b1 = 4 2.2\n b2 = 1 0.5\nData: t x y\n" + BODY.replace(",", " "),
        'A "quote that never closes\n\nt x y\n' + BODY.replace(",", " "),
        '@ xaxis label "t"\n@ s0 legend "x"\n@ s1 legend "y"\n' + BODY.replace(",", " "),
        "# Column 1: t\n# Column 2: x\n# Column 3: y\n" + BODY.replace(",", " "),
        "# t x y\n# s m kg\n0 (1.5 7)\n1 (2.5 8)\n2 (3.5 9)\n",
        "t x y\n0 1,5 7\n1 2,5 8\n2 3,5 9\n",
    ],
)
def test_table_is_located_in_aligned_text(text):
    assert read_content(text).cells == CELLS


def test_table_is_located_in_sheet():
    rows = [[None, *row] for row in zip(*CELLS.values(), strict=True)]
    names, units, total = [None, *CELLS], [None, "s", "m", "kg"], [None, "Mean", 2.5, 8]
    table = read_content(build_workbook(s=[["Cooling"], [], names, units, *rows, [], total]))
    assert table.cells == CELLS
    read_as = table.read_as
    assert (read_as.skip_rows, read_as.header, read_as.units_rows, read_as.footer_rows) == (
        2,
        True,
        1,
        1,
    )
    assert all(any(word in n for n in table.notices) for word in ("Cooling", "kg", "Mean"))


def test_long_preamble_is_skipped():
    table = read_content("Gain,5\n" * 200 + "\n" + TABLE + BODY * 9)
    assert (list(table.cells), table.profile.rows, table.read_as.skip_rows) == ([*CELLS], 30, 201)


@pytest.mark.parametrize("name", DECORATED_TABLES)
def test_layout_round_trips_through_read_as(name):
    read_as = read_content(DECORATED_TABLES[name]).read_as
    options = read_as.model_dump(include=set(ReadOptions.model_fields))
    assert read_content(DECORATED_TABLES[name], **options).cells == CELLS


def test_preamble_longer_than_first_sample_is_skipped():
    preamble = "".join(f"Setting {number}: on\n" for number in range(700))
    assert read_content(preamble + TABLE).cells == CELLS


def test_notice_gives_skip_rows_for_second_table():
    text = DECORATED_TABLES["second table"]
    skip_rows = re.search(r"skip_rows=(\d+)", " ".join(read_content(text).notices))[1]
    assert read_content(text, skip_rows=skip_rows).cells == {"u": [5], "v": [6], "w": [7]}


@pytest.mark.parametrize("options", [{}, {"short_rows": "pad"}])
def test_surplus_names_are_not_attached_to_aligned_columns(options):
    table = read_content("Result y x\n1 5\n2 6\n3 7\n", **options)
    assert list(table.cells) == ["column_1", "column_2"]


def test_layout_options_override_detection():
    assert list(read_content(BODY, header=True).cells) == ["0", "1.5", "7"]
    assert read_content(TABLE, header=False).cells["column_1"] == ["t", "0", "1", "2"]
    assert read_content("a,b,c\n9,9,9\n" + TABLE, skip_rows=2).cells == CELLS
    assert read_content("skipped\n" * 400 + TABLE, skip_rows=400).cells == CELLS
    assert read_content(TABLE, units_rows=1, footer_rows=1).cells["t"] == [1]
    assert read_content(DECORATED_TABLES["total"], footer_rows=0).column("t").stray.value == "Total"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (BODY, ["column_1", "column_2", "column_3"]),
        ("1,2,3\n4,5,6\n7,8,9\n", ["column_1", "column_2", "column_3"]),
        ("red,1.5\nblue,2.5\nred,3.5\n", ["column_1", "column_2"]),
        (",,7\n1,2.5,8\n2,3.5,9\n", ["column_1", "column_2", "column_3"]),
        ("a,a,a_2\n" + BODY, ["a", "a_2_", "a_2"]),
        (",x,y\n" + BODY, ["column_1", "x", "y"]),
        ("t,m,s\n" + BODY, ["t", "m", "s"]),
        ("#,x,y\n" + BODY, ["#", "x", "y"]),
        ("% fat,x,y\n" + BODY, ["% fat", "x", "y"]),
        ("# of runs,x,y\n" + BODY, ["# of runs", "x", "y"]),
        ("a,b\n#DIV/0!,#DIV/0!\n1,3\n2,4\n", ["a", "b"]),
        ("a,b,c\nred,1,2\nblue,2,3\ndark green,,\n", ["a", "b", "c"]),
        ("Time (s)   Temp (C)\n0   1.5\n1   2.5\n2   3.5\n", ["Time (s)", "Temp (C)"]),
        ("0,1,2\n" + BODY.replace("1.5", "9.5"), ["0", "1", "2"]),
        ("t,2023,2024\n" + BODY, ["t", "2023", "2024"]),
        (
            "name,400,410,420\na,0.1,0.2,0.3\nb,0.2,0.1,0.4\nc,0.3,0.5,0.1\n",
            ["name", "400", "410", "420"],
        ),
        ('"x" "y"\n"1" 1.5 7\n"2" 2.5 8\n"3" 3.5 9\n', ["column_1", "x", "y"]),
        ('t,"Temp\n(C)", y \n' + BODY, ["t", "Temp (C)", "y"]),
        ("colour,size\nred,big\nblue,small\nred,big\n", ["colour", "size"]),
        ("flow rate\n1.5\n2.5\n3.5\n", ["flow rate"]),
        ("city\nNew York\nLas Vegas\nSan Jose\n", ["city"]),
        ("when\n2024-01-01 10:00\n2024-01-02 10:00\n2024-01-03 10:00\n", ["when"]),
        ("name,y\nfirst,oops\nsecond,1\nthird,2\n", ["name", "y"]),
        ("x,y\nNA,NA\n1,2\n3,4\n", ["x", "y"]),
        ("colour,y\n#ff0000,1\n#00ff00,2\n#0000ff,3\n", ["colour", "y"]),
        ("Sample,steel\nstrain,stress\n0,1\n1,2\n2,3\n", ["strain", "stress"]),
        ("t\tx\tComment\n\t1,5\n\t2,5\thit\n\t3,5\n", ["t", "x", "Comment"]),
        ("Time (s) Temp (C)\n0 1.5\n1 2.5\n2 3.5\n", ["Time (s)", "Temp (C)"]),
        ("# Probe 0\n# Time\n0 1.5\n1 2.5\n2 3.5\n", ["column_1", "column_2"]),
        ("# results of run\n" + BODY.replace(",", " "), ["column_1", "column_2", "column_3"]),
        ("Rate,5,,0,1.5\n,,,1,2.5\n,,,2,3.5\n", ["column_4", "column_5"]),
        ("x,y\n1,2\nn.d.,oops\n3,4\n", ["x", "y"]),
        ("@user,y\n@ann,1\n@bob,2\n7,3\n", ["@user", "y"]),
        ("% Nodes,3\n% x,T\n0,5\n1,6\n2,7\n", ["x", "T"]),
        ("kind,y\nmean,1\nsum,2\nmean,3\n", ["kind", "y"]),
        ("kind,y\nmin,1\nmax,2\nmean,3\n", ["kind", "y"]),
    ],
)
def test_header_detection_keeps_all_rows(text, names):
    table = read_content(text)
    assert (list(table.cells), table.profile.rows) == (names, 3)


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["red", "dark blue", "NA", "m", ""]),
            st.floats(-1e6, 1e6) | st.none(),
            st.integers(-5, 5),
        ),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from(",;\t|"),
    st.permutations(range(3)),
)
def test_plain_table_round_trips(rows, separator, order):
    rows = [("red", 0.5, 1), *rows][::-1]
    lines = [[("a", "b", "c")[index] for index in order]]
    lines += [["" if row[index] is None else str(row[index]) for index in order] for row in rows]
    cells = read_content("\n".join(map(separator.join, lines))).cells
    actual = list(zip(cells["a"], cells["b"], cells["c"], strict=True))
    assert actual == [(label or None, number, integer) for label, number, integer in rows]


@given(
    st.lists(
        st.tuples(*[st.sampled_from(["1.5", "7", "-2", "", "n.d.", "<0.5"])] * 3), max_size=30
    ),
    st.sampled_from(["", "Run 12\n\n"]),
)
def test_stray_cells_never_displace_header(rows, title):
    rows = [("0", "1", "2.5"), *filter(any, rows), ("3", "4", "5")]
    table = read_content(title + "\n".join(map(",".join, [("a", "b", "c"), *rows])))
    assert (list(table.cells), table.profile.rows) == (["a", "b", "c"], len(rows))
