"""API keys. Only a digest is stored; a key is random enough to need no salt or slow hash."""

import hashlib
import secrets
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, object_session

from kan_store.tables import Access, Key, Workspace, utc_now

DEFAULT_WORKSPACE = "default"


def generate_secret() -> str:
    return f"ks_{secrets.token_hex(24)}"


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def add_key(
    session: Session,
    workspace_id: str,
    secret: str,
    access: Access,
    name: str | None = None,
    expires_at: datetime | None = None,
    *,
    issuer_id: str | None = None,
    operator: bool = False,
) -> Key:
    key = Key(
        workspace_id=workspace_id,
        digest=hash_secret(secret),
        access=access,
        name=name,
        expires_at=expires_at,
        issuer_id=issuer_id,
        operator=operator,
    )
    session.add(key)
    session.flush()
    return key


def find_key(session: Session, secret: str) -> Key | None:
    """Return the key with this secret, unless it has been revoked or has expired."""
    is_valid = Key.revoked_at.is_(None) & (Key.expires_at.is_(None) | (Key.expires_at > utc_now()))
    return session.scalar(select(Key).where(Key.digest == hash_secret(secret), is_valid))


def list_keys(session: Session) -> list[tuple[Key, str]]:
    """Return every key, with its workspace's name."""
    rows = session.execute(select(Key, Workspace.name).join(Workspace).order_by(Key.id))
    return [(key, workspace) for key, workspace in rows]


def revoke_key(key: Key) -> None:
    """Revoke `key` and, transitively, the sign-in links and browser keys that it issued."""
    session = object_session(key)
    assert session, f"key {key.id} is not attached to a session"
    pending = [key]
    while pending:
        issuer = pending.pop()
        issuer.revoked_at = issuer.revoked_at or utc_now()
        # A concurrent sign-in locks the issuer's row, so its new key is visible after this flush.
        session.flush()
        pending += session.scalars(select(Key).where(Key.issuer_id == issuer.id))


def get_or_create_workspace(session: Session, name: str) -> Workspace:
    """Return the workspace named `name`, creating it if it does not exist."""
    workspace = session.scalar(select(Workspace).where(Workspace.name == name))
    if workspace is None:
        workspace = Workspace(name=name)
        session.add(workspace)
        session.flush()
    return workspace
