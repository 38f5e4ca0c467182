"""Queries on the registry of workers. A worker is live until its lease expires."""

from sqlalchemy import Select, delete, select
from sqlalchemy.orm import Session

from kan_store.database import database_time
from kan_store.tables import Device, Worker


def select_live_workers() -> Select[Worker]:
    return select(Worker).where(Worker.lease > database_time())


def get_live_devices(session: Session) -> set[Device]:
    return set(session.scalars(select_live_workers().with_only_columns(Worker.device).distinct()))


def delete_expired_workers(session: Session) -> None:
    expired_ids = select(Worker.id).where(Worker.lease < database_time())
    unlocked_ids = expired_ids.with_for_update(skip_locked=True)
    session.execute(delete(Worker).where(Worker.id.in_(unlocked_ids)))
