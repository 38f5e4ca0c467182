"""Routes for operators: liveness, readiness and Prometheus metrics."""

import logging

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kan_store import workers
from kan_store.store import Store
from service.auth import run_unauthenticated
from service.context import get_context
from service.problems import Problem
from service.schemas import ResponseModel

log = logging.getLogger(__name__)

router = APIRouter(tags=["operations"])


class Health(ResponseModel):
    status: str


class Readiness(Health):
    workers: int
    """Workers that have warmed up. Without one, runs are accepted and wait."""


@router.get("/healthz")
async def get_health() -> Health:
    """The process is alive."""
    return Health(status="alive")


@router.get("/readyz")
async def get_readiness(request: Request) -> Readiness:
    """The database, the broker and storage all answer."""
    return await run_unauthenticated(request, _check_readiness, request.app.state.store)


def _check_readiness(store: Store) -> Readiness:
    with store.database.read() as session:
        worker_count = len(session.scalars(workers.select_live_workers()).all())
    store.check_storage()
    try:
        store.queue.check_connection()
    except Exception as error:  # Each transport has exceptions of its own.
        log.error("the broker failed", extra={"error": type(error).__name__})
        raise Problem(503, "broker_unavailable", "The broker cannot be reached.") from None
    return Readiness(status="ready", workers=worker_count)


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_prometheus_metrics(request: Request) -> Response:
    """Server-wide metrics in Prometheus's text format. They need an operator key."""
    if not get_context(request).key.operator:
        raise Problem(
            403,
            "operator_key_required",
            "Metrics cover every workspace. Use a key from `kansmith keys create --operator`.",
        )
    registry = request.app.state.monitor.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
