"""Garbage collection: orphaned files, partial uploads, old idempotency records, expired keys."""

from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from itertools import batched
from pathlib import PurePosixPath
from time import sleep

from sqlalchemy import delete, select

from kan_store import ownership
from kan_store.blobs import StorageError
from kan_store.scratch import remove_abandoned_scratch
from kan_store.store import Store
from kan_store.tables import (
    ACTIVE_STATUSES,
    Dataset,
    IdempotencyRecord,
    Key,
    Model,
    Run,
    Workspace,
    utc_now,
)

IDEMPOTENCY_RETENTION = timedelta(days=1)


def sweep_store(store: Store) -> None:
    """Raise `StorageOwnerError`, with no file deleted, if the storage is another database's."""
    with store.database.write() as session:
        expiry = utc_now() - IDEMPOTENCY_RETENTION
        session.execute(delete(IdempotencyRecord).where(IdempotencyRecord.created_at < expiry))
        session.execute(delete(Key).where(Key.expires_at < utc_now()))
    store.queue.delete_delivered_messages()
    remove_abandoned_scratch()
    ownership.verify_ownership(store.database, store.blobs)
    with suppress(StorageError):  # Storage that is full must still be swept.
        ownership.claim_storage(store.database, store.blobs)  # Makes existing copies outdated.
    _delete_orphans(store)


def _delete_orphans(store: Store) -> None:
    """Look only under this database's workspaces, so that other files in a bucket are safe."""
    settings = store.settings
    with store.database.read() as session:
        workspace_ids = session.scalars(select(Workspace.id)).all()
    # A file is stored before the row that refers to it, so a recent one is not yet an orphan.
    cutoff = utc_now() - timedelta(seconds=settings.orphan_seconds)
    store.blobs.discard_partial_uploads(workspace_ids, idle_since=cutoff)
    candidates: list[str] = []
    for workspace_id in workspace_ids:
        for batch in store.blobs.list_files(workspace_id):
            old_names = [name for name, modified in batch.items() if modified < cutoff]
            candidates += _find_unreferenced(store, old_names)
    if candidates:
        # A file can be old just before its row commits: S3 dates a slow upload from its start, and
        # a worker holds its results during a database outage. So wait, and check again.
        sleep(min(settings.lease_seconds, settings.orphan_seconds))
    for names in batched(candidates, 500, strict=False):
        ownership.verify_ownership(store.database, store.blobs)
        for name in _find_unreferenced(store, names):
            store.blobs.discard(name)


def _find_unreferenced(store: Store, names: Collection[str]) -> set[str]:
    row_ids = [PurePosixPath(name).stem for name in names]
    with store.database.read() as session:
        is_in_use = Run.status.in_(ACTIVE_STATUSES) & Run.checkpoint.in_(names)
        referenced = set(session.scalars(select(Run.checkpoint).where(is_in_use)))
        for table in (Dataset, Model):
            query = select(table.id, table.workspace_id).where(table.id.in_(row_ids))
            for row_id, workspace_id in session.execute(query):
                referenced.add(table(id=row_id, workspace_id=workspace_id).blob)
    return {name for name in names if name not in referenced}
