"""Comparisons of networks or of typed equations, fanned out as ordinary runs on one split."""

import csv
import io
from typing import Annotated, Any

import pyarrow as pa
from fastapi import Body, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field
from sqlalchemy.orm import Session

from kan_engine.comparisons.equations import plan_equation_runs
from kan_engine.comparisons.lineup import plan_runs
from kan_engine.spec.base import InputError, Spec
from kan_engine.spec.columns import EMPTY_PROFILE, Profile
from kan_engine.spec.comparison import ComparisonSpec, LineupSpec, Ranking
from kan_engine.spec.run import RunSpec
from kan_store import runs
from kan_store.tables import Comparison, Dataset, Run
from service.comparisons import ComparisonReply, StoredComparison, describe_comparison, group_runs
from service.context import Context, Ctx
from service.ingest.writing import escape_formulas
from service.jobs.costs import QUERY_SECONDS, Cost
from service.jobs.runner import run_job
from service.routing import QUERY_POLICY, create_router
from service.schemas import Id, Name, Page, Pagination
from service.search import Search, filter_by_search
from service.submission import IdempotencyKey, create_idempotently, submit_runs
from service.watcher import WaitTimeout, wait_for_runs

MAX_RUNS = 2_000
MAX_THREADED_RUNS = 100
SECONDS_PER_RUN = 0.001

router = create_router("comparisons")


class ComparisonRequest(ComparisonSpec):
    dataset_id: Id | None = None
    """Required, except for a PDE."""
    name: Name | None = None


class StoredRunsRequest(Spec):
    run_ids: tuple[Id, ...] = Field(min_length=1, max_length=MAX_RUNS)
    name: Name | None = None


_BASIC_EXAMPLE = {"dataset_id": "DATASET_ID", "task": {"kind": "regression", "targets": ["y"]}}
_EXAMPLES = [
    _BASIC_EXAMPLE,
    _BASIC_EXAMPLE | {"lineup": {"match": "parameters"}, "seeds": 5},
    _BASIC_EXAMPLE | {"lineup": {"kinds": ["mult", "lean"], "widths": [2, 4, 8], "grids": [3, 5]}},
    _BASIC_EXAMPLE
    | {
        "equations": {
            "line": {"expressions": {"y": "a*x"}},
            "power": {"expressions": {"y": "a*x**n"}},
        }
    },
]


@router.post("/comparisons", status_code=202)
async def create_comparison(
    request: Request,
    ctx: Ctx,
    body: Annotated[ComparisonRequest, Body(examples=_EXAMPLES)],
    timeout: WaitTimeout,
    idempotency_key: IdempotencyKey = None,
) -> ComparisonReply:
    """Train each network with each seed, under the same optimiser and budget, or rank equations."""
    cost = _estimate_cost(_count_runs(body))
    comparison_id = await run_job(request, cost, _create_comparison, ctx, body, idempotency_key)
    return await _wait_and_describe(request, ctx, comparison_id, timeout)


@router.post("/comparisons/from-runs", status_code=201)
async def compare_runs(
    request: Request, ctx: Ctx, body: StoredRunsRequest, idempotency_key: IdempotencyKey = None
) -> ComparisonReply:
    """Compare stored runs that share a dataset, task and split. Trains nothing."""
    cost = _estimate_cost(len(body.run_ids))
    comparison_id = await run_job(request, cost, _group_stored_runs, ctx, body, idempotency_key)
    return await _wait_and_describe(request, ctx, comparison_id, timeout=0)


@router.get("/comparisons")
@QUERY_POLICY
def list_comparisons(
    ctx: Ctx, pagination: Pagination, search: Search = None
) -> Page[ComparisonReply]:
    """The workspace's comparisons, newest first. A page ends early after 2,000 runs."""
    replies, run_count = list[ComparisonReply](), 0
    with ctx.open_session() as session:
        page = pagination.fetch_page(session, filter_by_search(ctx.select(Comparison), search))
        for row in page.data:
            if run_count >= MAX_RUNS:
                break
            replies.append(describe_comparison(ctx, session, row))
            run_count += sum(replies[-1].runs.values())
    return Page(data=replies, has_more=page.has_more or len(replies) < len(page.data))


@router.get("/comparisons/{comparison_id}")
async def get_comparison(
    request: Request, ctx: Ctx, comparison_id: str, timeout: WaitTimeout
) -> ComparisonReply:
    """Results fill in as runs end."""
    return await _wait_and_describe(request, ctx, comparison_id, timeout)


@router.get(
    "/comparisons/{comparison_id}/results.csv",
    response_class=Response,
    responses={200: {"content": {"text/csv": {}}}},
)
@QUERY_POLICY
def download_comparison(ctx: Ctx, comparison_id: str) -> Response:
    """One row a network or equation."""
    comparison = _read_comparison(ctx, comparison_id)
    fields = ("label", "kind", "parameters", "edges", "bytes", "seconds", "pareto")
    rows = [
        {name: getattr(result, name) for name in (*fields, "succeeded", "failed", "model_id")}
        | {f"held_out_{comparison.metric}_{name}": value for name, value in result.held_out}
        | {f"train_{comparison.metric}_median": result.train.median}
        for result in comparison.results
    ]
    if comparison.ranking:
        rows = _add_ranking_columns(rows, comparison.ranking)
    writer = csv.DictWriter(text := io.StringIO(), rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return Response(text.getvalue(), media_type="text/csv")


@router.post("/comparisons/{comparison_id}/cancel")
@QUERY_POLICY
def cancel_comparison(ctx: Ctx, comparison_id: str) -> ComparisonReply:
    """Cancel the runs that it started. Finished ones keep their results."""
    with ctx.begin_transaction() as session:
        ctx.get_owned(session, Comparison, comparison_id)
        runs.cancel_runs(session, Run.comparison_id == comparison_id)
    return _read_comparison(ctx, comparison_id)


@router.delete("/comparisons/{comparison_id}", status_code=204)
@QUERY_POLICY
def delete_comparison(ctx: Ctx, comparison_id: str) -> None:
    """Cancel its unfinished runs and forget it. Its runs and models stay."""
    with ctx.begin_transaction() as session:
        comparison = ctx.get_owned(session, Comparison, comparison_id, lock=True)
        runs.cancel_runs(session, Run.comparison_id == comparison_id)
        session.delete(comparison)


def _add_ranking_columns(rows: list[dict[str, Any]], ranking: Ranking) -> list[dict[str, Any]]:
    """Labels are the user's text, so they are escaped for spreadsheets."""
    names = ("delta", "weight", "aicc", "aic", "bic", "log_likelihood", "reduced_chi_square")
    ranks = {each.label: dict(each) | dict(each.statistics) for each in ranking.equations}
    labels = escape_formulas(pa.array([row["label"] for row in rows])).to_pylist()
    return [
        row | {"label": label} | {name: ranks.get(row["label"], {}).get(name) for name in names}
        for row, label in zip(rows, labels, strict=True)
    ]


def _count_runs(body: ComparisonRequest) -> int:
    if body.equations:
        return len(body.equations)
    lineup = body.lineup or LineupSpec()
    size_count = len(lineup.parameters or lineup.widths) * len(lineup.grids)
    network_count = len(body.networks) or len(lineup.kinds) * size_count
    return network_count * (body.seeds if isinstance(body.seeds, int) else len(body.seeds))


def _plan_specs(body: ComparisonRequest, profile: Profile) -> list[RunSpec]:
    if body.equations:
        return [*plan_equation_runs(body, profile).values()]
    return [spec for seeds in plan_runs(body, profile) for spec in seeds]


def _estimate_cost(run_count: int) -> Cost:
    return Cost(run_count * SECONDS_PER_RUN, isolated=run_count > MAX_THREADED_RUNS)


def _create_comparison(ctx: Context, body: ComparisonRequest, idempotency_key: str | None) -> str:
    """Store the comparison and queue its runs. Returns its id."""
    with ctx.begin_transaction() as session:

        def create_row() -> Comparison:
            dataset = _lock_dataset(ctx, session, body.dataset_id)
            if dataset is None and RunSpec(task=body.task).requires_dataset:
                raise InputError("invalid_request", 'Give a "dataset_id".')
            specs = _plan_specs(body, dataset.profile if dataset else EMPTY_PROFILE)
            if len(specs) > MAX_RUNS:
                raise InputError(
                    "comparison_too_large",
                    f"This makes {len(specs):,} runs, and the limit is {MAX_RUNS:,}. Use fewer "
                    "networks or seeds.",
                )
            comparison = _build_row(ctx, body.name, dataset)
            session.add(comparison)
            session.flush()
            queued = submit_runs(
                ctx, session, dataset, specs, name=body.name, comparison_id=comparison.id
            )
            comparison.spec = group_runs(queued, dataset, [*body.equations]).model_dump(mode="json")
            return comparison

        return create_idempotently(ctx, session, idempotency_key, body, Comparison, create_row).id


def _group_stored_runs(ctx: Context, body: StoredRunsRequest, idempotency_key: str | None) -> str:
    """Store a comparison of existing runs. Returns its id."""
    with ctx.begin_transaction() as session:

        def create_row() -> Comparison:
            stored = [ctx.get_owned(session, Run, id) for id in dict.fromkeys(body.run_ids)]
            if stored[0].dataset_id is None and stored[0].spec.columns:
                raise InputError(
                    "not_comparable",
                    f"The dataset of run {stored[0].id} was deleted, so it cannot be shown that "
                    "these runs were scored on the same rows.",
                )
            dataset = _lock_dataset(ctx, session, stored[0].dataset_id)
            comparison = _build_row(ctx, body.name, dataset)
            comparison.spec = group_runs(stored, dataset).model_dump(mode="json")
            session.add(comparison)
            return comparison

        return create_idempotently(ctx, session, idempotency_key, body, Comparison, create_row).id


async def _wait_and_describe(
    request: Request, ctx: Context, comparison_id: str, timeout: float
) -> ComparisonReply:
    if timeout:
        comparison = await run_in_threadpool(ctx.get, Comparison, comparison_id)
        await wait_for_runs(
            request, StoredComparison.model_validate(comparison.spec).run_ids, timeout
        )
    return await run_job(request, Cost(QUERY_SECONDS), _read_comparison, ctx, comparison_id)


def _lock_dataset(ctx: Context, session: Session, dataset_id: str | None) -> Dataset | None:
    return ctx.get_owned(session, Dataset, dataset_id, lock=True) if dataset_id else None


def _build_row(ctx: Context, name: str | None, dataset: Dataset | None) -> Comparison:
    dataset_id = dataset and dataset.id
    return Comparison(workspace_id=ctx.workspace_id, name=name, dataset_id=dataset_id, spec={})


def _read_comparison(ctx: Context, comparison_id: str) -> ComparisonReply:
    with ctx.open_session() as session:
        return describe_comparison(ctx, session, ctx.get_owned(session, Comparison, comparison_id))
