"""Read a network's edges, and its history of edits."""

from datetime import datetime
from typing import Annotated

from fastapi import Query

from kan_engine.spec.edges import MAX_LISTED_EDGES, Diagram
from kan_engine.spec.edits import Edit
from kan_engine.spec.expression import LIBRARY
from kan_engine.spec.formula import FunctionName
from kan_engine.spec.metrics import Metrics
from kan_store.tables import Model, Run
from service.context import Ctx
from service.model_cache import RequestedModel
from service.model_costs import estimate_model_cost
from service.routing import QUERY_POLICY, RoutePolicy, create_router
from service.schemas import Page, Pagination, ResponseModel

router = create_router("models")

EDGE_LISTING_SECONDS = 0.5


class Revision(ResponseModel):
    """One model in a line of parents."""

    id: str
    name: str | None
    run_id: str | None
    created_at: datetime
    edits: tuple[Edit, ...] | None
    """What made it from its parent. Null if its run is not on this server."""
    edges: int
    metrics: Metrics


@router.get("/models/{model_id}/edges")
@RoutePolicy(cost=estimate_model_cost(EDGE_LISTING_SECONDS))
def list_edges(
    loaded: RequestedModel,
    member: Annotated[int, Query(ge=0, description="Which network of an ensemble.")] = 0,
    suggestions: Annotated[int, Query(ge=0, le=len(LIBRARY), description="For each edge.")] = 3,
    functions: Annotated[
        list[FunctionName] | None, Query(description="Suggest only these.")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_LISTED_EDGES)] = MAX_LISTED_EDGES,
) -> Diagram:
    """The nodes and edges, with curves, importances and ranked symbolic suggestions."""
    from kan_engine.simplify import listing  # It loads torch, which starting the API does not.

    return listing.list_edges(
        loaded.model, member, suggestions=suggestions, functions=functions, limit=limit
    )


@router.get("/models/{model_id}/history")
@QUERY_POLICY
def get_history(model_id: str, ctx: Ctx, pagination: Pagination) -> Page[Revision]:
    """The model, then its parent and so on, as far back as they still exist."""
    revisions: list[Revision] = []
    with ctx.open_session() as session:
        next_id: str | None = ctx.get_owned(session, Model, model_id).id
        if pagination.after:
            next_id = ctx.get_owned(session, Model, pagination.after).parent_id
        while next_id and len(revisions) < pagination.limit:
            model = ctx.get_owned(session, Model, next_id)
            revisions.append(_build_revision(model, session.get(Run, model.run_id or "")))
            next_id = model.parent_id
    return Page(data=revisions, has_more=next_id is not None)


def _build_revision(model: Model, run: Run | None) -> Revision:
    return Revision(
        id=model.id,
        name=model.name,
        run_id=model.run_id,
        created_at=model.created_at,
        edits=run.spec.edits if run else None,
        edges=model.card.edges,
        metrics=model.card.metrics,
    )
