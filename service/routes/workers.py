"""The workers that are alive. All workspaces share them."""

from datetime import datetime
from typing import Any

from sqlalchemy import func, select

from kan_store import workers
from kan_store.tables import Device, Run
from service.context import Ctx
from service.routing import create_router
from service.schemas import Page, Pagination, ResponseModel

router = create_router("operations")


class WorkerReply(ResponseModel):
    id: str
    host: str
    device: Device
    slots: int
    """Training jobs that it can run at once. A GPU slot may train several seeds as one job."""
    running: int = 0
    """This workspace's runs on it. An operator key counts those of all workspaces."""
    created_at: datetime


@router.get("/workers", response_model=Page[WorkerReply])
def list_workers(ctx: Ctx, pagination: Pagination) -> Page[Any]:
    """Workers that have warmed up and are answering."""
    counts = select(Run.worker_id, func.count()).where(Run.status == "running")
    if not ctx.key.operator:
        counts = counts.where(Run.workspace_id == ctx.workspace_id)
    with ctx.open_session() as session:
        running = dict(session.execute(counts.group_by(Run.worker_id)).all())
        page = Page[WorkerReply].model_validate(
            pagination.fetch_page(session, workers.select_live_workers())
        )
    for worker in page.data:
        worker.running = running.get(worker.id, 0)
    return page
