"""Sign-in links. A link holds a single-use ticket, which a browser exchanges for its own key.

The ticket is in the URL's fragment, which browsers send to no server or proxy.
"""

from datetime import datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Header, Request
from sqlalchemy import delete
from sqlalchemy.orm import Session

from kan_store import keys
from kan_store.database import Database
from kan_store.tables import Key, utc_now
from service.auth import run_unauthenticated
from service.context import Ctx
from service.problems import Problem
from service.routing import RoutePolicy, create_router
from service.schemas import ResponseModel

LINK_LIFETIME = timedelta(minutes=15)
BROWSER_KEY_LIFETIME = timedelta(days=30)

router = create_router("keys")
public_router = APIRouter(include_in_schema=False)


class Link(ResponseModel):
    path: str
    """Append it to the server's address."""
    expires_at: datetime


class BrowserKey(ResponseModel):
    id: str
    key: str


def create_link(session: Session, key: Key) -> Link:
    ticket = keys.generate_secret().removeprefix("ks_")
    row = _issue_key(session, key, _derive_secret(ticket), "sign-in link", LINK_LIFETIME)
    assert row.expires_at
    return Link(path=f"/#ticket={ticket}", expires_at=row.expires_at)


@router.post("/sign-in-links", status_code=201)
@RoutePolicy(read_only=True)
def create_sign_in_link(ctx: Ctx) -> Link:
    """A link to the dashboard that works once, for 15 minutes. It does not hold your key."""
    if ctx.key.expires_at:
        raise Problem(403, "expiring_key", "A link would outlast this key. Use a permanent key.")
    with ctx.begin_transaction() as session:
        return create_link(session, ctx.key)


@public_router.post("/sign-in", status_code=201)
async def sign_in(ticket: Annotated[str, Header()], request: Request) -> BrowserKey:
    database = request.app.state.store.database
    return await run_unauthenticated(request, _redeem_ticket, database, ticket)


def _redeem_ticket(database: Database, ticket: str) -> BrowserKey:
    secret = keys.generate_secret()
    with database.read() as session:
        ticket_row = keys.find_key(session, _derive_secret(ticket))
    if ticket_row:
        with database.write() as session:
            # The lock orders this against a revocation, which then finds the new key.
            issuer = session.get(Key, ticket_row.issuer_id or "", with_for_update=True)
            # Of two browsers that race with one link, only one deletes it.
            redeem = delete(Key).where(Key.id == ticket_row.id).returning(Key.id)
            if issuer and not issuer.revoked_at and session.scalar(redeem):
                key = _issue_key(session, issuer, secret, "dashboard", BROWSER_KEY_LIFETIME)
                return BrowserKey(id=key.id, key=secret)
    raise Problem(401, "invalid_ticket", "This sign-in link has been used, revoked or has expired.")


def _issue_key(session: Session, issuer: Key, secret: str, name: str, lifetime: timedelta) -> Key:
    """Add a key with the workspace and access of `issuer`, which is revoked together with it."""
    expires_at = utc_now() + lifetime
    return keys.add_key(
        session, issuer.workspace_id, secret, issuer.access, name, expires_at, issuer_id=issuer.id
    )


def _derive_secret(ticket: str) -> str:
    """No header can hold a line break, so a ticket never passes for an API key."""
    return f"ticket\n{ticket}"
