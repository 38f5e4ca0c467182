"""Upload, list, read and delete datasets."""

import hashlib
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import AliasPath, BaseModel, Field

from kan_engine.spec.base import InputError
from kan_engine.spec.columns import Column
from kan_store.tables import Dataset
from service.bodies import LimitedRequest
from service.context import Context, Ctx, get_context
from service.downloads import stream_download
from service.ingest.formats import detect_format
from service.ingest.options import ReadAs, ReadOptions
from service.ingest.sizing import MAX_BATCH_BYTES, measure_batch
from service.ingest.storage import DatasetMetadata, read_dataset_batches, write_parquet
from service.ingest.uploads import (
    build_csv_example,
    build_upload_openapi,
    parse_options,
    receive_upload,
)
from service.ingest.writing import MEDIA_TYPES, encode_csv, encode_json
from service.jobs.costs import PARSED_BYTES_PER_SECOND, QUERY_SECONDS, Cost
from service.jobs.runner import get_job_runner, run_job
from service.routing import QUERY_POLICY, RoutePolicy, create_router
from service.schemas import Name, Page, Pagination, ResponseModel
from service.search import Search, filter_by_search
from service.submission import IdempotencyKey, create_idempotently

router = create_router("datasets")

MAX_PAGE_CELLS = 1_000_000
MAX_PAGE_BYTES = 64 * 2**20

_MAX_THREAD_PAGE_CELLS = 20_000
_ENCODED_CELLS_PER_SECOND = 2e6
_STREAMED_FORMATS = ("csv", "json", "parquet", "arrow")
"""Their readers bound their own memory. Those of other formats may exhaust it, or crash."""
_ASSUMED_COMPRESSION_RATIO = 10
_EXAMPLE = "x,y\n" + "".join(f"{n / 4},{n * n / 16}\n" for n in range(20))


class UploadOptions(ReadOptions):
    name: Name | None = None
    """Default: the name of the file in the form."""


class DatasetReply(ResponseModel):
    """A table as it was read."""

    id: str
    name: str
    rows: int
    bytes: int
    """As stored, in Parquet."""
    columns: tuple[Column, ...] = Field(validation_alias=AliasPath("profile", "columns"))
    read_as: ReadAs
    notices: list[str]
    """What was skipped or changed, and what would stop a run."""
    created_at: datetime


class _UploadFingerprint(BaseModel):
    """What must be equal for an upload to repeat an earlier one with its `Idempotency-Key`."""

    metadata: DatasetMetadata
    content_digest: str | None


@router.post(
    "/datasets",
    status_code=201,
    response_model=DatasetReply,
    openapi_extra=build_upload_openapi(UploadOptions, build_csv_example(_EXAMPLE)),
)
@RoutePolicy(body="upload")
async def upload_dataset(
    request: Request, ctx: Ctx, idempotency_key: IdempotencyKey = None
) -> Dataset:
    """Upload a table, as the body or as the form field `file`. Its content shows its format."""
    # Invalid query parameters are rejected before the body is read.
    parse_options(UploadOptions, request.query_params.multi_items())
    async with receive_upload(request) as upload:
        options = parse_options(UploadOptions, upload.fields)
        parquet_path = upload.path.with_name("dataset.parquet")
        cost = _estimate_upload_cost(request, upload.path, options)
        try:
            metadata = await run_job(
                request, cost, write_parquet, upload.path, options, parquet_path
            )
        except MemoryError:
            raise InputError(
                "unreadable_file",
                "The file is damaged, or needs more memory to read than the server allows. A "
                "sheet counts up to its furthest cell. Save the table as CSV.",
            ) from None
        name = options.name or "".join(filter(str.isprintable, upload.name or ""))[-200:] or "table"
        return await run_in_threadpool(
            _store_dataset, ctx, name, parquet_path, metadata, idempotency_key
        )


def _estimate_upload_cost(request: Request, path: Path, options: ReadOptions) -> Cost:
    """Even a small file can expand, so a shared server reads none in its own process."""
    is_streamed = {detect_format(path), options.format or "csv"}.issubset(_STREAMED_FORMATS)
    size = path.stat().st_size * (1 if is_streamed else _ASSUMED_COMPRESSION_RATIO)
    is_isolated = get_job_runner(request).forwards_requests or not is_streamed
    return Cost(QUERY_SECONDS + size / PARSED_BYTES_PER_SECOND, is_isolated)


def _store_dataset(
    ctx: Context, name: str, parquet_path: Path, metadata: DatasetMetadata, key: str | None
) -> Dataset:
    dataset = Dataset(
        workspace_id=ctx.workspace_id,
        name=name,
        rows=metadata.profile.rows,
        bytes=parquet_path.stat().st_size,
        profile=metadata.profile,
        read_as=metadata.read_as.model_dump(mode="json"),
        notices=metadata.notices,
    )
    with parquet_path.open("rb") as file:
        digest = key and hashlib.file_digest(file, "sha256").hexdigest()
    fingerprint = _UploadFingerprint(metadata=metadata, content_digest=digest)
    ctx.store.blobs.put(dataset.blob, parquet_path)
    with ctx.begin_transaction() as session:
        stored = create_idempotently(ctx, session, key, fingerprint, Dataset, lambda: dataset)
        session.add(stored)
    return stored


@router.get("/datasets")
@QUERY_POLICY
def list_datasets(ctx: Ctx, pagination: Pagination, search: Search = None) -> Page[DatasetReply]:
    """The workspace's datasets, newest first."""
    with ctx.open_session() as session:
        return pagination.fetch_page(session, filter_by_search(ctx.select(Dataset), search))


@router.get("/datasets/{dataset_id}", response_model=DatasetReply)
@QUERY_POLICY
def get_dataset(dataset_id: str, ctx: Ctx) -> Dataset:
    """A dataset's columns, and how its file was read."""
    return ctx.get(Dataset, dataset_id)


async def _estimate_rows_cost(request: LimitedRequest) -> Cost:
    """Small pages of numbers are read in a thread. Text cells may have any length."""
    dataset = await _load_requested_dataset(request)
    row_count, columns = 100, dataset.profile.columns
    with suppress(KeyError, ValueError):  # The route rejects an invalid limit.
        row_count = min(max(int(request.query_params["limit"]), 0), dataset.rows)
    cell_count = min(row_count * len(columns), MAX_PAGE_CELLS)
    is_small = cell_count <= _MAX_THREAD_PAGE_CELLS and all(c.type != "text" for c in columns)
    return Cost(QUERY_SECONDS + cell_count / _ENCODED_CELLS_PER_SECOND, isolated=not is_small)


async def _estimate_download_cost(request: LimitedRequest) -> Cost | None:
    if request.query_params.get("format") != "csv":
        return None
    dataset = await _load_requested_dataset(request)
    cell_count = dataset.rows * len(dataset.profile.columns)
    return Cost(QUERY_SECONDS + cell_count / _ENCODED_CELLS_PER_SECOND, isolated=True)


async def _load_requested_dataset(request: Request) -> Dataset:
    dataset_id = request.path_params["dataset_id"]
    return await run_in_threadpool(get_context(request).get, Dataset, dataset_id)


@router.get("/datasets/{dataset_id}/rows", response_model=Page[dict[str, Any]])
@RoutePolicy(cost=_estimate_rows_cost)
def get_rows(
    dataset_id: str,
    ctx: Ctx,
    limit: Annotated[int, Query(ge=1)] = 100,
    after: Annotated[int, Query(ge=0, description="How many rows to skip.")] = 0,
) -> Response:
    """Rows as they are stored: at most a million cells or 64 MiB at once. Times are in UTC."""
    dataset = ctx.get(Dataset, dataset_id)
    limit = min(limit, MAX_PAGE_CELLS // len(dataset.profile.columns))
    batches, row_count, byte_count = [], 0, 0
    for batch in read_dataset_batches(ctx.store.blobs, dataset, after):
        batches.append(batch.slice(0, limit - row_count))
        row_count += len(batches[-1])
        byte_count += measure_batch(batches[-1])
        if row_count >= limit or byte_count > MAX_PAGE_BYTES - MAX_BATCH_BYTES:
            break
    has_more = orjson.dumps(after + row_count < dataset.rows)
    body = b'{"data":%b,"has_more":%b}' % (b"".join(encode_json(batches)), has_more)
    return Response(body, media_type=MEDIA_TYPES["json"])


@router.get("/datasets/{dataset_id}/download", response_class=Response)
@RoutePolicy(cost=_estimate_download_cost)
def download_dataset(
    dataset_id: str, ctx: Ctx, format: Literal["parquet", "csv"] = "parquet"
) -> Response:
    """The table as it was read."""
    dataset, blobs = ctx.get(Dataset, dataset_id), ctx.store.blobs
    if format == "csv":
        content = encode_csv(read_dataset_batches(blobs, dataset))
    else:
        content = blobs.stream(dataset.blob)
    return stream_download(content, MEDIA_TYPES[format], f"{dataset.id}.{format}")


@router.delete("/datasets/{dataset_id}", status_code=204)
def delete_dataset(dataset_id: str, ctx: Ctx) -> None:
    """Its runs and models stay."""
    with ctx.begin_transaction() as session:
        ctx.delete(session, Dataset, dataset_id)
