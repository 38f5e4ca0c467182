"""A model's HTML report."""

from typing import Any

from fastapi.responses import HTMLResponse
from sqlalchemy.orm import Session

from kan_store.tables import Dataset, Model, Run
from service.context import Context, Ctx
from service.ingest.storage import open_dataset
from service.model_cache import RequestedModel
from service.model_costs import estimate_model_cost
from service.routes.plots import PLOT_SECONDS, Curves, DatasetChoice
from service.routing import RoutePolicy, create_router

router = create_router("pictures")


@router.get("/models/{model_id}/report", response_class=HTMLResponse)
@RoutePolicy(cost=estimate_model_cost(3 * PLOT_SECONDS))
def get_report(
    loaded: RequestedModel, ctx: Ctx, spec: Curves, dataset_id: DatasetChoice = None
) -> HTMLResponse:
    """One self-contained page: the equation, constants, figures, scores, data and request.

    A model whose dataset is not on this server gets no figure of its data.
    """
    from kan_engine.report.page import CONTENT_SECURITY_POLICY, ReportData, render_report

    with ctx.open_session() as session:
        row, data = ctx.get_owned(session, Model, loaded.id), None
        dataset_id = dataset_id or row.dataset_id
        dataset = ctx.get_owned(session, Dataset, dataset_id) if dataset_id else None
        request = _fetch_request(ctx, session, row)
    if dataset:
        split = row.split if dataset.id == row.dataset_id else None
        data = ReportData(open_dataset(ctx.store.blobs, dataset), dataset.profile, split)
    page = render_report(loaded.model, data, request, row.name, spec)
    # The page shares an origin with the dashboard, whose key the sandbox puts out of its reach.
    headers = {"Content-Security-Policy": f"{CONTENT_SECURITY_POLICY}; sandbox"}
    return HTMLResponse(page, headers=headers)


def _fetch_request(ctx: Context, session: Session, model: Model) -> dict[str, Any] | None:
    """Return the body of the `POST /v1/runs` that made `model`, unless its run was deleted."""
    from kan_engine.report.page import serialize_request

    if not (run := session.scalar(ctx.select(Run).where(Run.id == model.run_id))):
        return None
    ids = {"dataset_id": run.dataset_id, "parent_model_id": run.parent_model_id}
    return {name: id for name, id in ids.items() if id} | serialize_request(run.spec)
