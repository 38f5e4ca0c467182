"""The key that a server starts with."""

import logging

from sqlalchemy import select
from sqlalchemy.orm import Session

from kan_store import keys
from kan_store.store import Store
from kan_store.tables import Key

log = logging.getLogger(__name__)

MIN_KEY_LENGTH = 32
KEY_FILE = "key"


def adopt_key(store: Store) -> str | None:
    """Store `KANSMITH_API_KEY` as the first key if there is none. Return it if it is valid."""
    if store.settings.api_key is None:
        return None
    secret = store.settings.api_key.get_secret_value()
    with store.database.write() as session:
        workspace_id = _get_default_workspace_id(session)
        if len(secret) >= MIN_KEY_LENGTH and not session.scalar(select(Key.id).limit(1)):
            keys.add_key(session, workspace_id, secret, "write", "first", operator=True)
        if keys.find_key(session, secret):
            return secret
    log.warning(
        "KANSMITH_API_KEY is not a key of this server. It is adopted only as the first key, "
        f"and only with {MIN_KEY_LENGTH} characters or more."
    )
    return None


def has_keys(store: Store) -> bool:
    with store.database.read() as session:
        return session.scalar(select(Key.id).limit(1)) is not None


def ensure_local_key(store: Store) -> str:
    """Return the key in the home's key file, replacing it if it is missing or revoked."""
    file = store.settings.get_home_path(KEY_FILE)
    with store.database.write() as session:
        secret = file.read_text().strip() if file.exists() else ""
        if not keys.find_key(session, secret):
            secret, workspace_id = keys.generate_secret(), _get_default_workspace_id(session)
            keys.add_key(session, workspace_id, secret, "write", "local", operator=True)
            file.unlink(missing_ok=True)
            file.touch(mode=0o600, exist_ok=False)
            file.write_text(secret)
    return secret


def _get_default_workspace_id(session: Session) -> str:
    return keys.get_or_create_workspace(session, keys.DEFAULT_WORKSPACE).id
