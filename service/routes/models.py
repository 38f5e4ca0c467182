"""List, describe, download, upload, export and delete models."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import model_validator
from sqlalchemy import select

from kan_engine.spec.base import Spec
from kan_engine.spec.card import ModelCard
from kan_engine.spec.export import ExportFormat
from kan_store.tables import Alias, Dataset, Model, Run
from service.context import Context, Ctx
from service.downloads import stream_download
from service.ingest.uploads import build_upload_openapi, parse_options, receive_upload
from service.jobs.costs import estimate_fixed_cost
from service.model_cache import RequestedModel, deserialize_model, get_model_cache
from service.model_costs import estimate_model_cost
from service.problems import Problem
from service.routing import QUERY_POLICY, RoutePolicy, create_router
from service.schemas import Id, Name, Page, Pagination
from service.search import Search, filter_by_search

router = create_router("models")

UPLOAD_SECONDS = 0.05
EXPORT_SECONDS = 0.2


class ModelReply(ModelCard):
    """A model's card, and where the model came from."""

    id: str
    name: str | None
    bytes: int
    run_id: str | None
    """Null for an uploaded model."""
    dataset_id: str | None
    parent_id: str | None
    created_at: datetime

    @model_validator(mode="before")
    @classmethod
    def _convert_row(cls, row: Any) -> Any:
        if not isinstance(row, Model):
            return row
        row_fields = cls.model_fields.keys() - ModelCard.model_fields.keys()
        return dict(row.card) | {name: getattr(row, name) for name in row_fields}


class ModelUpload(Spec):
    name: Name | None = None


@router.get("/models")
@QUERY_POLICY
def list_models(
    ctx: Ctx,
    pagination: Pagination,
    dataset_id: Annotated[Id | None, Query()] = None,
    run_id: Annotated[Id | None, Query()] = None,
    search: Search = None,
) -> Page[ModelReply]:
    """The workspace's models, newest first."""
    with ctx.open_session() as session:
        query = ctx.select_linked(session, Model, {Dataset: dataset_id, Run: run_id})
        return pagination.fetch_page(session, filter_by_search(query, search))


@router.post(
    "/models",
    status_code=201,
    response_model=ModelReply,
    openapi_extra=build_upload_openapi(ModelUpload),
)
@RoutePolicy(body="rows", cost=estimate_fixed_cost(UPLOAD_SECONDS))
async def upload_model(request: Request, ctx: Ctx) -> Model:
    """Upload a model file, as the body or as the form field `file`."""
    async with receive_upload(request) as upload:
        name = parse_options(ModelUpload, upload.fields).name
        return await run_in_threadpool(lambda: _store_model(ctx, name, upload.path.read_bytes()))


def _store_model(ctx: Context, name: str | None, content: bytes) -> Model:
    card = deserialize_model(content).card
    model = Model(workspace_id=ctx.workspace_id, name=name, bytes=len(content), card=card)
    ctx.store.blobs.put(model.blob, content)
    with ctx.begin_transaction() as session:
        session.add(model)
    return model


@router.get("/models/{model_id}", response_model=ModelReply)
def get_model(model_id: str, ctx: Ctx) -> Model:
    """Here and in every route of a model, an alias may stand for the id."""
    return ctx.get(Model, model_id)


@router.get("/models/{model_id}/download", response_class=Response)
def download_model(model_id: str, ctx: Ctx) -> Response:
    """One safetensors file, which `kan_engine.load_model` opens."""
    model = ctx.get(Model, model_id)
    content = ctx.store.blobs.stream(model.blob)
    return stream_download(content, "application/octet-stream", f"{model.id}.safetensors")


@router.get("/models/{model_id}/export", response_class=Response)
@RoutePolicy(cost=estimate_model_cost(EXPORT_SECONDS))
def export_model(loaded: RequestedModel, format: ExportFormat) -> Response:
    """An ONNX file, or a Python module that needs only NumPy. Each takes the user's own columns."""
    from kan_engine import export  # It loads ONNX, which serving does not need.

    exported = export.export_model(loaded.model, format)
    return stream_download(
        iter([exported.data]), exported.media_type, f"{loaded.id}{exported.suffix}"
    )


@router.delete("/models/{model_id}", status_code=204)
def delete_model(model_id: str, ctx: Ctx, request: Request) -> None:
    """Refused while an alias points at it, since callers would break."""
    with ctx.begin_transaction() as session:
        id = ctx.get_owned(session, Model, model_id, lock=True).id
        if alias := session.scalar(select(Alias.name).where(Alias.model_id == id).limit(1)):
            raise Problem(
                409, "model_in_use", f"The alias {alias!r} points at this model. Move or delete it."
            )
        ctx.delete(session, Model, id)
    get_model_cache(request).invalidate_names()
