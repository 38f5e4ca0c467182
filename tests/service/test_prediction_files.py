"""A file to predict for is read as the training file was."""

import numpy as np
import pandas as pd
import pytest

from tests.support.api import assert_problem
from tests.support.files import build_workbook, read_content

NETWORK = {"layers": [{"kind": "add"}]}
ROW = {"date": "2020-01-02T06:30", "length": 1.234, "humidity": 0.25}


@pytest.fixture(scope="module")
def api(module_api):
    return module_api


def train_model(api, **task):
    lines = [
        f"{n + 1:02}/01/2020;{n * 5 % 24}:30;{n % 7},5;{3 * n}%;{np.sin(n):.2f}".replace(".", ",")
        for n in range(28)
    ]
    content = "\n".join(["date;time;length;humidity;y", *lines])
    dataset = api.json("POST", "/v1/datasets?missing=-999", content=content)
    task |= {"kind": "regression", "targets": ["y"]}
    run = api.train(dataset, task, network=NETWORK, training={"max_steps": 3})
    return f"/v1/models/{run['model_id']}/predict"


@pytest.fixture(scope="module")
def path(api):
    return train_model(api)


def predict_values(api, path, **request):
    return [row["y"] for row in api.json("POST", path, **request)["predictions"]]


@pytest.mark.parametrize(
    "content",
    [
        "date;time;length;humidity\n02/01/2020;6:30;1,234;25%\n",
        "date,length,humidity\n2020-01-02 06:30,1.234,0.25\n",
        build_workbook(sheet=[list(ROW), list(ROW.values())]),
        pd.DataFrame([ROW]).to_parquet(),
    ],
    ids=["as training", "iso", "workbook", "parquet"],
)
def test_file_matches_json_row(api, path, content):
    expected = predict_values(api, path, json={"rows": [ROW]})
    assert predict_values(api, path, content=content) == expected


def test_json_row_written_as_in_training(api, path):
    row = {"date": "02/01/2020", "time": "6:30", "length": "1,234", "humidity": "25%"}
    expected = predict_values(api, path, json={"rows": [ROW]})
    assert predict_values(api, path, json={"rows": [row]}) == expected


def test_training_sentinel_is_missing(api, path):
    expected = predict_values(api, path, json={"rows": [ROW | {"length": None}]})
    content = pd.DataFrame([ROW | {"length": -999}]).to_csv(index=False)
    assert predict_values(api, path, content=content) == expected


def test_one_column_file_keeps_blank_lines_and_decimal_commas(api):
    path = train_model(api, inputs=["length"])
    rows = [{"length": value} for value in (None, 1.5, None, 2.25)]
    expected = predict_values(api, path, json={"rows": rows})
    assert predict_values(api, path, content="length\n\n1,5\n\n2,25\n\n") == expected


def test_keep_returns_columns_unchanged(api, path):
    frame = pd.DataFrame([ROW] * 2).assign(sample=["007", "010"], count=[1, 2], y=[0.5, 1.5])
    content = frame.to_csv(index=False)
    [row, _] = api.json("POST", f"{path}?keep=sample&keep=length", content=content)["predictions"]
    assert row == {"sample": "007", "length": 1.234, "y": row["y"]}
    cells = read_content(api.post(f"{path}?keep=*&output=parquet", content=content).content).cells
    assert list(cells) == [*ROW, "sample", "count", "y_observed", "y"]
    assert (cells["count"], cells["y_observed"]) == ([1, 2], [0.5, 1.5])
    assert_problem(api.post(f"{path}?keep=name", content=content), 422, "unknown_column")


def test_keep_applies_to_json_rows(api, path):
    rows = [ROW | {"id": "007", "count": 1}, ROW | {"id": 8}]
    reply = api.json("POST", path, json={"rows": rows, "keep": ["id", "count"]})
    assert [(row["id"], row["count"]) for row in reply["predictions"]] == [("007", 1), ("8", None)]
