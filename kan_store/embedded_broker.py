"""Celery's SQLAlchemy transport on a SQLite file, made cheap enough to poll often."""

import sqlite3
from contextlib import closing
from functools import cached_property
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy

_SELECT_VISIBLE_MESSAGE = """
    SELECT 1 FROM kombu_message JOIN kombu_queue ON kombu_queue.id = queue_id
    WHERE visible = 1 AND name = ? LIMIT 1
"""


class Channel(sqlalchemy.Channel):
    @cached_property
    def _reader(self) -> sqlite3.Connection:
        return sqlite3.connect(self.session.bind.url.database, check_same_thread=False)

    def _get(self, queue: str) -> Any:  # type: ignore[override]
        # The transport's own poll takes the write lock and a millisecond, even on an empty queue.
        if not self._reader.execute(_SELECT_VISIBLE_MESSAGE, (queue,)).fetchall():
            raise Empty
        return super()._get(queue)


class Transport(sqlalchemy.Transport):
    Channel = Channel
    polling_interval = 0.01


def enable_write_ahead_log(file: Path) -> None:
    """Let readers proceed during a write."""
    with closing(sqlite3.connect(file, timeout=30)) as broker:
        broker.execute("PRAGMA journal_mode = WAL")


def delete_delivered_messages(file: Path) -> None:
    """The transport itself never deletes a message."""
    with closing(sqlite3.connect(file, timeout=30)) as broker, broker:
        broker.execute("DELETE FROM kombu_message WHERE visible = 0")
