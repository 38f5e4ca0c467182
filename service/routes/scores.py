"""Score a stored model on a dataset, with its residuals by row."""

from collections.abc import Iterator
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal

import orjson
import pyarrow as pa
from fastapi import Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from kan_engine.spec.base import Spec
from kan_engine.spec.metrics import Scores
from kan_store.tables import Dataset, Model
from service.bodies import LimitedRequest
from service.context import Ctx, get_context
from service.downloads import stream_download
from service.ingest.writing import MEDIA_TYPES, write_batches
from service.jobs.channel import convert_spool_errors, create_spool
from service.jobs.costs import Cost
from service.model_cache import RequestedModel, resolve_model
from service.model_costs import MIN_ROW_WORK, WORK_PER_SECOND
from service.routes.plots import DatasetChoice, open_plotted_dataset
from service.routing import RoutePolicy, create_router
from service.schemas import Id
from service.validation import validate_document

if TYPE_CHECKING:
    import pandas as pd

router = create_router("scores")

MAX_PAGE_CELLS = 1_000_000
MIN_SCORING_SECONDS = 0.1


class ScoresRequest(Spec):
    """The rows to score, and the page of their residuals to return."""

    dataset_id: Id | None = None
    """Default: the one that the model was trained on."""
    limit: int = Field(default=10_000, ge=0)
    """The most rows of residuals. A page holds at most a million values."""
    after: int = Field(default=0, ge=0, lt=2**53)
    """How many rows of residuals to skip. The scores always cover all rows."""


class ScoresReply(Scores):
    """The scores, and one entry of `predictions` and `residuals` for each row of the page."""

    predictions: list[dict[str, float | str | None]]
    residuals: list[dict[str, float | None]]
    """Observed minus predicted. For a classifier, 1 minus the observed class's probability."""
    has_more: bool
    warnings: list[str]


async def _estimate_cost(request: LimitedRequest) -> Cost:
    """The work grows with the dataset's rows."""
    ctx, summary = get_context(request), await resolve_model(request)
    dataset_id = request.query_params.get("dataset_id")
    if request.method == "POST":
        dataset_id = validate_document(ScoresRequest, await request.json()).dataset_id
    if not dataset_id:
        dataset_id = (await run_in_threadpool(ctx.get, Model, summary.id)).dataset_id
    row_count = (await run_in_threadpool(ctx.get, Dataset, dataset_id)).rows if dataset_id else 0
    work = row_count * max(summary.parameters, MIN_ROW_WORK)
    return Cost(MIN_SCORING_SECONDS + work / WORK_PER_SECOND, isolated=True)


@router.post("/models/{model_id}/scores", response_model=ScoresReply)
@RoutePolicy(read_only=True, cost=_estimate_cost)
def score_model(body: ScoresRequest, loaded: RequestedModel, ctx: Ctx) -> Response:
    """Score the model on a dataset. An ODE is simulated from each trajectory's first samples."""
    from kan_engine.validation import scoring

    file, _ = open_plotted_dataset(ctx, loaded.id, body.dataset_id)
    limit = min(body.limit, MAX_PAGE_CELLS // (2 * loaded.model.output_count))
    scores, page, warnings = scoring.score_model(loaded.model, file, after=body.after, limit=limit)
    document = scores.model_dump() | {
        "predictions": _list_records(page, "_predicted"),
        "residuals": _list_records(page, "_residual"),
        "has_more": body.after + len(page) < file.metadata.num_rows,
        "warnings": warnings,
    }
    return Response(orjson.dumps(document), media_type=MEDIA_TYPES["json"])


@router.get("/models/{model_id}/residuals", response_class=Response)
@RoutePolicy(cost=_estimate_cost)
def download_residuals(
    loaded: RequestedModel,
    ctx: Ctx,
    dataset_id: DatasetChoice = None,
    format: Literal["csv", "parquet"] = "csv",
) -> Response:
    """A file of every row: `row`, `NAME_observed`, `NAME_predicted` and `NAME_residual`."""
    from kan_engine.validation.scoring import ResidualScanner

    scanner = ResidualScanner(loaded.model, open_plotted_dataset(ctx, loaded.id, dataset_id)[0])
    spool = create_spool()
    with convert_spool_errors():
        write_batches(map(_convert_frame, scanner.iter_residuals()), format, spool)
    return stream_download(
        _read_spool(spool), MEDIA_TYPES[format], f"{loaded.id}.residuals.{format}"
    )


def _list_records(page: pd.DataFrame, suffix: str) -> list[dict[Any, Any]]:
    """Return the columns that end in `suffix` as rows, keyed by target."""
    names = {name: name.removesuffix(suffix) for name in page.columns if name.endswith(suffix)}
    return page[list(names)].rename(columns=names).to_dict("records")


def _convert_frame(frame: pd.DataFrame) -> pa.RecordBatch:
    """Fix the type of class labels, which a batch of blank cells would leave undetermined."""
    arrays = [
        pa.array(column, None if column.dtype.kind in "fi" else pa.string(), from_pandas=True)
        for _, column in frame.items()
    ]
    return pa.RecordBatch.from_arrays(arrays, list(frame.columns))


def _read_spool(spool: IO[bytes]) -> Iterator[bytes]:
    with spool:
        spool.seek(0)
        yield from iter(partial(spool.read, 2**20), b"")
