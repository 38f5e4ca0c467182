"""Aliases: stable names for models, so that callers need no change after retraining."""

from datetime import datetime
from typing import Annotated

from fastapi import Path, Request
from pydantic import Field
from sqlalchemy.orm import Session

from kan_engine.spec.base import InputError, Spec
from kan_store.tables import Alias, Model
from service.context import Context, Ctx
from service.model_cache import get_model_cache
from service.problems import Problem
from service.routing import QUERY_POLICY, create_router
from service.schemas import Id, Page, Pagination, ResponseModel

router = create_router("aliases")

AliasName = Annotated[
    str, Path(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$", max_length=100, examples=["drag-model"])
]


class AliasRequest(Spec):
    model_id: Id = Field(examples=["model_18a2b3c4d5e6f7081a2b3c4d"])
    """Given another alias, this one points at that one's model as it is now."""


class AliasReply(ResponseModel):
    id: str
    name: str
    model_id: str
    created_at: datetime
    updated_at: datetime


@router.put("/aliases/{name}", response_model=AliasReply)
def set_alias(name: AliasName, body: AliasRequest, ctx: Ctx, request: Request) -> Alias:
    """Make an alias, or move it. Every API process follows within a second."""
    if name.startswith(f"{Model.prefix}_"):
        raise InputError("invalid_alias", 'Names that start with "model_" are ids. Choose another.')
    with ctx.begin_transaction() as session:
        model = ctx.get_owned(session, Model, body.model_id, lock=True)
        alias = session.scalar(ctx.select(Alias).where(Alias.name == name))
        alias = alias or Alias(workspace_id=ctx.workspace_id, name=name)
        alias.model_id = model.id
        session.add(alias)
    get_model_cache(request).invalidate_names()
    return alias


@router.get("/aliases")
@QUERY_POLICY
def list_aliases(ctx: Ctx, pagination: Pagination) -> Page[AliasReply]:
    """The workspace's aliases, newest first."""
    with ctx.open_session() as session:
        return pagination.fetch_page(session, ctx.select(Alias))


@router.get("/aliases/{name}", response_model=AliasReply)
def get_alias(name: AliasName, ctx: Ctx) -> Alias:
    """The model that an alias points at now."""
    with ctx.open_session() as session:
        return _get_alias(ctx, session, name)


@router.delete("/aliases/{name}", status_code=204)
def delete_alias(name: AliasName, ctx: Ctx, request: Request) -> None:
    """The model stays."""
    with ctx.begin_transaction() as session:
        session.delete(_get_alias(ctx, session, name))
    get_model_cache(request).invalidate_names()


def _get_alias(ctx: Context, session: Session, name: str) -> Alias:
    alias = session.scalar(ctx.select(Alias).where(Alias.name == name))
    if alias is None:
        raise Problem(404, "alias_not_found", f"This workspace has no alias {name!r}.")
    return alias
