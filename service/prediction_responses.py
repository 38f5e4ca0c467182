"""Encode predictions as JSON, CSV, Arrow or Parquet, in bounded memory."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, TYPE_CHECKING

import orjson
import pyarrow as pa
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from service.ingest.writing import MEDIA_TYPES, OutputFormat, encode_json, write_batches
from service.jobs.channel import convert_spool_errors, create_spool
from service.predicting import (
    DERIVATIVES_FIELD,
    BatchPredictor,
    Columns,
    check_output_size,
    convert_derivatives,
    count_outputs,
)
from service.problems import Problem

if TYPE_CHECKING:
    from kan_engine.models.base import Model, Prediction

WARNINGS_HEADER = "Kansmith-Warnings"
MAX_JSON_CELLS = 100_000_000
MAX_JSON_BYTES = 8 * 2**30
"""JSON repeats the column names in every row, so a count of cells does not bound its size."""
MAX_FILE_CELLS = 1_000_000_000

_MAX_UNBATCHED_CELLS = 100_000
_MAX_HEADER_BYTES = 3000
_MAX_HEADER_WARNINGS = 30
_CHUNK_BYTES = 4 * 2**20


def negotiate_format(request: Request, requested: OutputFormat | None) -> OutputFormat:
    """Return `requested`, else the format that `Accept` names, else JSON."""
    accept = request.headers.get("accept", "")
    accepted = (name for name, media_type in MEDIA_TYPES.items() if media_type in accept)
    return requested or next(accepted, "json")


def respond_for_columns(
    model: Model,
    columns: Columns,
    interval: float | None,
    output_format: OutputFormat = "json",
    *,
    derivatives: bool = False,
) -> Response:
    """Predict for equally long `columns`."""
    row_count = len(next(iter(columns.values()), ()))
    output_count = count_outputs(model, interval, derivatives)
    if output_format == "json" and row_count * output_count <= _MAX_UNBATCHED_CELLS:
        return _build_json_response(
            model.predict(columns, interval=interval, derivatives=derivatives)
        )
    check_output_size(row_count * output_count, _get_max_cells(output_format))
    predictor = BatchPredictor(model, interval, derivatives=derivatives)
    batches = predictor.predict_columns(columns, row_count)
    return respond_with_batches(batches, lambda: predictor.warnings, output_format)


def respond_with_batches(
    batches: Iterable[pa.RecordBatch],
    get_warnings: Callable[[], list[str]],
    output_format: OutputFormat,
) -> Response:
    """Write all `batches` to a temporary file first, so an error in the last sets the status."""
    batches = _limit_cells(batches, _get_max_cells(output_format))
    file, headers = create_spool(), {}
    try:
        with convert_spool_errors():
            if output_format == "json":
                _write_json_rows(batches, file)
                file.write(b',"warnings":%b}' % orjson.dumps(get_warnings()))
            else:
                write_batches(map(_flatten_derivatives, batches), output_format, file)
                headers[WARNINGS_HEADER] = _format_warnings_header(get_warnings())
    except BaseException:
        file.close()
        raise
    headers["Content-Length"] = str(size := file.tell())
    media_type = MEDIA_TYPES[output_format]
    if size <= _CHUNK_BYTES:
        return Response(b"".join(_read_chunks(file)), headers=headers, media_type=media_type)
    return StreamingResponse(_read_chunks(file), headers=headers, media_type=media_type)


def _build_json_response(prediction: Prediction) -> Response:
    rows = zip(*(column.tolist() for column in prediction.columns.values()), strict=True)
    records = [dict(zip(prediction.columns, row, strict=True)) for row in rows]
    document: dict[str, object] = {"predictions": records}
    if prediction.derivatives is not None:
        document["derivatives"] = convert_derivatives(prediction.derivatives, len(records)).tolist()
    content = orjson.dumps(document | {"warnings": prediction.warnings})
    return Response(content, media_type=MEDIA_TYPES["json"])


def _write_json_rows(batches: Iterable[pa.RecordBatch], file: IO[bytes]) -> None:
    """Write `predictions`, then any `derivatives`, which wait in a second temporary file."""
    with create_spool() as pending:

        def remove_derivatives(batch: pa.RecordBatch) -> pa.RecordBatch:
            if DERIVATIVES_FIELD not in batch.schema.names:
                return batch
            if not pending.tell():
                pending.write(b',"derivatives":[')
            elif len(batch):
                pending.write(b",")
            chunks = encode_json([pa.RecordBatch.from_struct_array(batch[DERIVATIVES_FIELD])])
            pending.write(b"".join(chunks)[1:-1])
            _check_json_size(file.tell() + pending.tell())
            return batch.drop_columns([DERIVATIVES_FIELD])

        for chunk in chain([b'{"predictions":'], encode_json(map(remove_derivatives, batches))):
            file.write(chunk)
            _check_json_size(file.tell())
        if pending.tell():
            pending.write(b"]")
            file.writelines(_read_chunks(pending))


def _flatten_derivatives(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Give each derivative a column of its own, such as `d(y)/d(x)`."""
    if DERIVATIVES_FIELD not in batch.schema.names:
        return batch
    nested, batch = batch[DERIVATIVES_FIELD], batch.drop_columns([DERIVATIVES_FIELD])
    names, columns = batch.schema.names, batch.columns
    for output, struct in zip(nested.type.names, nested.flatten(), strict=True):
        names += [f"d({output})/d({name})" for name in struct.type.names]
        columns += struct.flatten()
    return pa.RecordBatch.from_arrays(columns, names)


def _get_max_cells(output_format: OutputFormat) -> int:
    return MAX_JSON_CELLS if output_format == "json" else MAX_FILE_CELLS


def _check_json_size(size: int) -> None:
    if size > MAX_JSON_BYTES:
        detail = f"The JSON would take more than {MAX_JSON_BYTES:,} bytes. Ask for output=parquet."
        raise Problem(413, "response_too_large", detail)


def _limit_cells(batches: Iterable[pa.RecordBatch], max_cells: int) -> Iterator[pa.RecordBatch]:
    cell_count = 0
    for batch in batches:
        cell_count += batch.num_rows * _flatten_derivatives(batch).num_columns
        check_output_size(cell_count, max_cells)
        yield batch


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _format_warnings_header(warnings: list[str]) -> str:
    """Return a JSON list in ASCII, truncated to a size that proxies accept."""
    included = warnings[:_MAX_HEADER_WARNINGS]
    while True:
        omitted_count = len(warnings) - len(included)
        summary = [f"And {omitted_count:,} more."] if omitted_count else []
        header = json.dumps(included + summary).replace("\x7f", "\\u007f")
        if len(header) <= _MAX_HEADER_BYTES:
            return header
        included.pop()
