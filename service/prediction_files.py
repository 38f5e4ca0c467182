"""Predictions for an uploaded file, which is read in batches as the training file was."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import pyarrow as pa
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from kan_engine.data.columns.arrays import convert_to_strings
from kan_engine.data.columns.numbers import MISSING_MARKERS
from kan_engine.spec.base import ColumnName, InputError
from kan_engine.spec.card import ModelColumn
from kan_engine.spec.columns import Column
from service.ingest.limits import MAX_COLUMNS, check_column_count, compute_batch_size
from service.ingest.options import ReadOptions
from service.ingest.reading import ParsedTable, read_table
from service.ingest.source import ALL_COLUMNS, Batches
from service.ingest.uploads import parse_options, receive_upload
from service.ingest.writing import OutputFormat
from service.predicting import (
    BatchPredictor,
    get_input_columns,
    transpose_records,
)
from service.prediction_responses import negotiate_format, respond_with_batches

if TYPE_CHECKING:
    from kan_engine.models.base import Model

MIN_BATCH_CELLS = 2**20
"""The reader's batches are merged up to this many input values."""
MAX_SAMPLE_FILE_CELLS = 20_000_000
"""For a model whose samples span rows, the whole file is held in memory."""

Interval = Annotated[float, Field(gt=0, lt=1)]
KeptNames = Annotated[tuple[ColumnName, ...], Field(max_length=MAX_COLUMNS)]


class PredictOptions(ReadOptions):
    interval: Interval | None = None
    """A coverage such as 0.9, which adds `TARGET_lower` and `TARGET_upper`."""
    derivatives: bool = False
    """Whether to add the derivatives of each prediction by each number input."""
    output: OutputFormat | None = None
    """Default: what `Accept` asks for, else `json`."""
    keep: KeptNames = ()
    """A column to return before the predictions, or `*` for all. Repeat it for several."""


async def predict_upload(request: Request, model: Model) -> Response:
    """Predict for the file in the request's body. This runs in a job process."""
    get_input_columns(model)
    async with receive_upload(request) as upload:
        options = parse_options(PredictOptions, upload.fields)
        output_format = negotiate_format(request, options.output)
        return await run_in_threadpool(predict_file, model, upload.path, options, output_format)


def predict_file(
    model: Model, path: Path, options: PredictOptions, output_format: OutputFormat
) -> Response:
    inputs = get_input_columns(model)
    table = _read_inputs(path, options, inputs)
    kept_names = _resolve_kept_names(options.keep, [plan.name for plan in table.plans])
    predictor = BatchPredictor(
        model, options.interval, table.notices, derivatives=options.derivatives
    )

    def predict_parts() -> Batches:
        parts = _merge_batches(table.batches, compute_batch_size(len(table.plans), MIN_BATCH_CELLS))
        for part in [_concatenate_parts(parts)] if model.sample_column else parts:
            columns = {column.name: _convert_values(part[column.name], column) for column in inputs}
            batches = predictor.predict_columns(columns, len(part))
            yield from _prepend_columns(batches, {name: part[name] for name in kept_names})

    return respond_with_batches(predict_parts(), lambda: predictor.warnings, output_format)


def predict_records_keeping(
    model: Model,
    rows: Sequence[Mapping[str, Any]],
    keep: Sequence[str],
    interval: float | None,
    output_format: OutputFormat,
    *,
    derivatives: bool = False,
) -> Response:
    """Predict for JSON `rows`, and return the columns in `keep` with the predictions."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    kept_names = _resolve_kept_names(keep, names) if rows else []
    check_column_count(len(kept_names))
    predictor = BatchPredictor(model, interval, derivatives=derivatives)
    batches = predictor.predict_columns(transpose_records(model, rows), len(rows))
    kept = {name: _convert_json_values([row.get(name) for row in rows]) for name in kept_names}
    batches = _prepend_columns(batches, kept)
    return respond_with_batches(batches, lambda: predictor.warnings, output_format)


def _read_inputs(path: Path, options: PredictOptions, inputs: Sequence[ModelColumn]) -> ParsedTable:
    """Read the columns as the model's types, so that a category "1" stays that category."""
    # Only the model knows whether "NA" is a category, so markers are never inferred from the file.
    formats = [column.written_as for column in inputs if column.written_as]
    markers = tuple({marker: None for each in formats for marker in each.missing or ()})
    if options.missing is None:
        options = options.model_copy(update={"missing": markers})
    table = read_table(path, options, inputs, options.keep)
    names = {plan.name for plan in table.plans}
    if missing_names := [repr(column.name) for column in inputs if column.name not in names]:
        raise InputError(
            "missing_column",
            f"The model needs the column(s) {', '.join(missing_names)}, which the file lacks. "
            + " ".join(["Add them.", *table.notices[:3]]),
        )
    for plan in table.plans:
        Column(name=plan.name, type=plan.type, stray=plan.stray).check_values()
    return table


def _resolve_kept_names(keep: Sequence[str], names: Sequence[str]) -> list[str]:
    if ALL_COLUMNS in keep:
        return list(names)
    if unknown := set(keep).difference(names):
        raise InputError("unknown_column", f'"keep" names {min(unknown)!r}, which is no column.')
    return list(dict.fromkeys(keep))


def _prepend_columns(batches: Batches, kept: Mapping[str, pa.ChunkedArray]) -> Batches:
    """A kept column that has the name of a prediction, such as the target, gets `_observed`."""
    offset = 0
    for batch in batches:
        columns, predicted_names = {}, set(batch.schema.names)
        for name, values in kept.items():
            new_name = name
            while new_name in predicted_names or (new_name != name and new_name in kept):
                new_name += "_observed"
            columns[new_name] = values.slice(offset, len(batch)).combine_chunks()
        offset += len(batch)
        yield pa.RecordBatch.from_pydict(
            columns | dict(zip(batch.schema.names, batch.columns, strict=True))
        )


def _merge_batches(batches: Batches, min_rows: int) -> Iterator[pa.Table]:
    """Yield tables of at least `min_rows` rows, except for the last."""
    pending, row_count = list[pa.RecordBatch](), 0
    for batch in batches:
        if row_count >= min_rows:
            yield pa.Table.from_batches(pending)
            pending, row_count = [], 0
        pending.append(batch)
        row_count += len(batch)
    yield pa.Table.from_batches(pending)


def _concatenate_parts(parts: Iterator[pa.Table]) -> pa.Table:
    tables, cell_count = [], 0
    for part in parts:
        if (cell_count := cell_count + part.num_rows * part.num_columns) > MAX_SAMPLE_FILE_CELLS:
            raise InputError(
                "too_many_cells",
                f"This model reads a file whole, up to {MAX_SAMPLE_FILE_CELLS:,} cells. Send fewer "
                "samples in each request.",
            )
        tables.append(part)
    return pa.concat_tables(tables)


def _convert_values(values: pa.ChunkedArray, column: ModelColumn) -> Any:
    if column.is_numeric:
        return values.to_numpy()
    labels = values.to_pandas()
    unknown = set(labels.cat.categories) - set(column.categories or ())
    return labels.cat.remove_categories([n for n in unknown if n.lower() in MISSING_MARKERS])


def _convert_json_values(values: list[Any]) -> pa.ChunkedArray:
    """Values of mixed or nested types become text."""
    types = set(map(type, values)) - {type(None)}
    if types == {bool} or types <= {int, float}:
        with suppress(pa.ArrowInvalid, OverflowError):
            return pa.chunked_array([pa.array(values)])
    return pa.chunked_array([convert_to_strings(values)])
