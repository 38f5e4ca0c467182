"""Submit, follow, cancel and delete runs."""

from functools import partial
from typing import Annotated, Any

import orjson
from fastapi import Body, Header, Query, Request, Response
from pydantic import Field
from sqlalchemy.orm import Session
from starlette.concurrency import run_in_threadpool

from kan_engine.spec.base import InputError
from kan_engine.spec.metrics import StepMetrics
from kan_engine.spec.run import RunSpec
from kan_store import runs
from kan_store.tables import ACTIVE_STATUSES, Comparison, Dataset, Model, Run, Status
from service.context import Context, Ctx
from service.events import EventStream, read_steps
from service.jobs.costs import QUERY_SECONDS, Cost
from service.jobs.runner import run_job
from service.problems import Problem
from service.routing import QUERY_POLICY, create_router
from service.run_schemas import RunReply, RunRequest
from service.schemas import Id, Page, Pagination
from service.search import Search, filter_by_search
from service.submission import IdempotencyKey, create_idempotently, submit_runs
from service.watcher import WaitTimeout, wait_for_runs

router = create_router("runs")

MAX_STEPS_PAGE = 10_000
StepNumber = Annotated[int, Field(ge=0, lt=2**63)]

_EVENT_FIELDS = {name: {"type": "string"} for name in ("data", "event", "id")} | {
    "retry": {"type": "integer", "minimum": 0}
}
_EVENT_SCHEMA = {"itemSchema": {"type": "object", "properties": _EVENT_FIELDS}}
_EVENT_RESPONSES: Any = {200: {"content": {"text/event-stream": _EVENT_SCHEMA}}}
_EXAMPLES: Any = {
    "table": {"value": {"dataset_id": "ds_...", "task": {"kind": "regression", "targets": ["y"]}}},
    "trajectory": {
        "value": {
            "dataset_id": "ds_...",
            "task": {"kind": "ode", "time": "t", "states": ["x", "y"]},
            "network": {"layers": [{"kind": "add", "width": 10}, {"kind": "lean"}]},
        }
    },
    "pde": {
        "value": {
            "task": {
                "kind": "pde",
                "domain": {"t": [0, 1], "x": [-1, 1]},
                "fields": ["u"],
                "equations": ["diff(u, t) + u*diff(u, x) = 0.1*diff(u, x, 2)"],
                "conditions": [{"at": {"t": 0}, "equation": "u = -sin(pi*x)"}],
                "periodic": ["x"],
            }
        }
    },
}


@router.post("/runs", status_code=202)
async def create_run(
    body: Annotated[RunRequest, Body(openapi_examples=_EXAMPLES)],
    request: Request,
    ctx: Ctx,
    timeout: WaitTimeout,
    idempotency_key: IdempotencyKey = None,
) -> RunReply:
    """Queue a run. What can be refused from the dataset's columns is refused now."""

    def store_run() -> Run:
        with ctx.begin_transaction() as session:
            create_row = partial(_submit_run, ctx, session, body)
            return create_idempotently(ctx, session, idempotency_key, body, Run, create_row)

    run = await run_job(request, Cost(QUERY_SECONDS), store_run)
    return await _wait_and_describe(request, ctx, run, timeout)


@router.get("/runs", response_model=Page[RunReply])
@QUERY_POLICY
def list_runs(
    ctx: Ctx,
    pagination: Pagination,
    status: Status | None = None,
    dataset_id: Id | None = None,
    comparison_id: Id | None = None,
    parent_run_id: Annotated[Id | None, Query(description="List this run's folds.")] = None,
    search: Search = None,
) -> Page[Any]:
    """The workspace's runs, newest first. Folds are listed only by `parent_run_id`."""
    with ctx.open_session() as session:
        query = ctx.select_linked(session, Run, {Dataset: dataset_id, Comparison: comparison_id})
        if parent_run_id:
            query = query.where(Run.parent_run_id == ctx.get_owned(session, Run, parent_run_id).id)
        else:  # A condition on `parent_run_id` would lead SQLite to a worse index.
            query = query.where(Run.fold.is_(None))
        if status:
            query = query.where(Run.status == status)
        return pagination.fetch_page(session, filter_by_search(query, search))


@router.get("/runs/{run_id}")
async def get_run(run_id: str, request: Request, ctx: Ctx, timeout: WaitTimeout) -> RunReply:
    """A run, now or once it has ended."""
    run = await run_in_threadpool(ctx.get, Run, run_id)
    return await _wait_and_describe(request, ctx, run, timeout)


@router.get("/runs/{run_id}/metrics", response_model=Page[StepMetrics])
@QUERY_POLICY
def list_steps(
    run_id: str,
    ctx: Ctx,
    limit: Annotated[int, Query(ge=1, le=MAX_STEPS_PAGE)] = MAX_STEPS_PAGE,
    after: Annotated[StepNumber, Query(description="The last step of the page before.")] = 0,
) -> Response:
    """The loss at each step. Past step 10,000, every 10th is kept; past 100,000, every 100th."""
    with ctx.open_session() as session:
        steps, has_more = read_steps(session, ctx.get_owned(session, Run, run_id).id, after, limit)
    content = orjson.dumps({"data": steps, "has_more": has_more})
    return Response(content, media_type="application/json")


@router.get("/runs/{run_id}/events", response_class=Response, responses=_EVENT_RESPONSES)
async def stream_events(
    run_id: str,
    request: Request,
    last_event_id: Annotated[StepNumber, Header(description="Resume after this step.")] = 0,
) -> Response:
    """Server-sent events: `step`, `status` with the run when that changes, and `end` with the run.

    A stream that closes without `end` was cut off: ask again with `Last-Event-ID`.
    """
    return EventStream(request, run_id, last_event_id)


@router.post("/runs/{run_id}/cancel", response_model=RunReply)
def cancel_run(run_id: str, ctx: Ctx) -> Run:
    """Cancel a run and its folds. One that has already ended stays as it is."""
    with ctx.begin_transaction() as session:
        run = ctx.get_owned(session, Run, run_id, lock=True)
        _check_not_fold(run)
        runs.cancel_runs(session, Run.id == run.id)
        return run


@router.delete("/runs/{run_id}", status_code=204)
def delete_run(run_id: str, ctx: Ctx) -> None:
    """Delete a run and its steps, and stop it if it has not ended. Its models are kept."""
    with ctx.begin_transaction() as session:
        run = ctx.get_owned(session, Run, run_id, lock=True)
        _check_not_fold(run)
        if run.comparison_id:
            detail = f"The run is part of comparison {run.comparison_id}. Delete that instead."
            raise Problem(409, "run_in_use", detail)
        runs.delete_runs(session, Run.id == run.id)


def _check_not_fold(run: Run) -> None:
    if run.parent_run_id:
        detail = f"The run is a fold of {run.parent_run_id}. Cancel or delete that instead."
        raise Problem(409, "run_in_use", detail)


def _submit_run(ctx: Context, session: Session, body: RunRequest) -> Run:
    given = body.model_fields_set & RunSpec.model_fields.keys()
    fields = {name: value for name, value in body if name in given and value is not None}
    parent, dataset_id = None, body.dataset_id
    if body.parent_model_id is not None:
        parent = ctx.get_owned(session, Model, body.parent_model_id)
        dataset_id = dataset_id or parent.dataset_id
        fields = _inherit_fields(parent, dataset_id) | fields
    if not dataset_id and ("task" not in fields or RunSpec(**fields).requires_dataset):
        reason = " The parent model has none on this server." if parent else ""
        raise InputError("invalid_request", f'Give a "dataset_id".{reason}')
    # Locked in the order in which deleting a dataset locks them.
    dataset = ctx.get_owned(session, Dataset, dataset_id, lock=True) if dataset_id else None
    if parent:
        ctx.get_owned(session, Model, parent.id, lock=True)
    if "task" not in fields:
        example = '{"kind": "regression", "targets": ["y"]}'
        raise InputError("invalid_request", f'Give a "task", such as {example}.')
    return submit_runs(ctx, session, dataset, [RunSpec(**fields)], name=body.name, parent=parent)[0]


def _inherit_fields(parent: Model, dataset_id: str | None) -> dict[str, Any]:
    """The parent's task, and on the same rows its split, so that its test rows stay unseen."""
    fields: dict[str, Any] = {"task": parent.card.task}
    if parent.split and dataset_id == parent.dataset_id:
        fields["split"] = parent.split.freeze_defaults().model_copy(update={"folds": None})
    return fields


async def _wait_and_describe(request: Request, ctx: Context, run: Run, timeout: float) -> RunReply:
    if timeout and run.status in ACTIVE_STATUSES:
        await wait_for_runs(request, [run.id], timeout)
        run = await run_in_threadpool(ctx.get, Run, run.id)
    return RunReply.model_validate(run)
