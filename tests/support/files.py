"""One small table, saved in each way that the service reads."""

import bz2
import gzip
import io
import json
import lzma
import tempfile
import zipfile
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from service.ingest.options import ReadOptions
from service.ingest.storage import write_parquet

CELLS = {
    "day": [datetime(2024, month, 13 + month) for month in range(1, 6)],
    "Temp °C": [20.5, -0.25, 1234.5, None, 7.0],
    "count": [1200, 25, 31000, 4, 5],
    "city": ["Zürich", "Köln", "Zürich", "New York", "Köln"],
}
FRAME = pd.DataFrame(CELLS)


def read_content(content, **options):
    """Return what an upload of `content` (bytes or text) would store."""
    with tempfile.TemporaryDirectory() as directory:
        upload, target = Path(directory, "upload"), Path(directory, "stored")
        upload.write_bytes(content.encode() if isinstance(content, str) else content)
        stored = write_parquet(upload, ReadOptions(**options), target)
        cells = pq.read_table(target).to_pydict()
    return SimpleNamespace(cells=cells, column=stored.profile.get_column, **dict(stored))


def build_workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def build_arrow(table, writer=pa.ipc.new_stream):
    with writer(file := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return file.getvalue()


def build_zip(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def save_in_all_formats(frame):
    """Return the bytes of `frame` in each format, keyed by a description."""

    def to_csv_text(**options):
        return frame.to_csv(index=False, **options)

    def to_json_text(**options):
        return frame.to_json(date_format="iso", double_precision=15, **options)

    cells = frame.astype(object).where(frame.notna(), None)
    rows = [list(frame), *cells.to_numpy().tolist()]
    table = pa.Table.from_pandas(frame)
    files = {
        "csv": to_csv_text(),
        "tsv": to_csv_text(sep="\t"),
        "pipes": to_csv_text(sep="|"),
        "quoted": to_csv_text(quoting=1),
        "space after comma": to_csv_text(quoting=2).replace(",", ", "),
        "single spaces": to_csv_text(sep=" ", na_rep="NA"),
        "aligned": to_csv_text(sep="\t", na_rep="?").replace("\t", "    "),
        "european windows": to_csv_text(sep=";", decimal=",", lineterminator="\r\n").encode(
            "cp1252"
        ),
        "old mac": to_csv_text(lineterminator="\r"),
        "byte-order mark": to_csv_text().encode("utf-8-sig"),
        "utf-16": to_csv_text(sep="\t").encode("utf-16"),
        "gzip": gzip.compress(to_csv_text().encode()),
        "bzip2": bz2.compress(to_csv_text().encode()),
        "xz": lzma.compress(to_csv_text().encode()),
        "zip": build_zip(table=to_csv_text()),
        "xlsx": build_workbook(data=rows),
        "parquet": frame.set_axis(frame.index[::-1].tolist()).to_parquet(),
        "arrow stream": build_arrow(table),
        "arrow file": build_arrow(table, pa.ipc.new_file),
        "json records": to_json_text(orient="records", indent=2),
        "json lines": to_json_text(orient="records", lines=True),
        "json split": to_json_text(orient="split"),
        "json by column": to_json_text(orient="columns"),
        "json by index": to_json_text(orient="index"),
        "json lists": json.dumps(cells.to_dict("list"), default=str),
        "json under a key": f'{{"total": 5, "items": {to_json_text(orient="records")}}}',
    }
    return {name: f.encode() if isinstance(f, str) else f for name, f in files.items()}
