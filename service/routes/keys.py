"""Create, list and revoke the keys of the caller's workspace."""

from datetime import datetime
from typing import Any

from fastapi import Request

from kan_engine.spec.base import Spec
from kan_store import keys
from kan_store.tables import Access, Key
from service.context import Ctx
from service.routing import QUERY_POLICY, create_router
from service.schemas import Name, Page, Pagination, ResponseModel

router = create_router("keys")


class KeyRequest(Spec):
    name: Name | None = None
    access: Access = "write"
    """A `read` key can look and predict, and changes nothing."""


class KeyReply(ResponseModel):
    id: str
    name: str | None
    access: Access
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewKey(KeyReply):
    key: str
    """Shown this once."""


@router.post("/keys", status_code=201)
def create_key(request: KeyRequest, ctx: Ctx) -> NewKey:
    """Make another key to this workspace. It expires with the caller's, if that does."""
    secret = keys.generate_secret()
    with ctx.begin_transaction() as session:
        key = keys.add_key(
            session, ctx.workspace_id, secret, request.access, request.name, ctx.key.expires_at
        )
    return NewKey(key=secret, **dict(KeyReply.model_validate(key)))


@router.get("/keys", response_model=Page[KeyReply])
@QUERY_POLICY
def list_keys(ctx: Ctx, pagination: Pagination) -> Page[Any]:
    """The workspace's keys, revoked ones included, without their secrets."""
    with ctx.open_session() as session:
        return pagination.fetch_page(session, ctx.select(Key))


@router.delete("/keys/{key_id}", status_code=204)
def revoke_key(key_id: str, ctx: Ctx, request: Request) -> None:
    """Revoke a key, its sign-in links and their browser keys, within a second everywhere."""
    with ctx.begin_transaction() as session:
        keys.revoke_key(ctx.get_owned(session, Key, key_id))
    request.app.state.authenticator.invalidate_cache()
