"""The database, file storage and queue that the API and the workers share."""

from functools import cached_property

from kan_store import ownership
from kan_store.blobs import Blobs
from kan_store.database import Database
from kan_store.queue import Queue
from kan_store.settings import Settings


class Store:
    """Constructing one opens no connection and migrates nothing."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.queue = Queue(settings)

    @cached_property
    def blobs(self) -> Blobs:
        """Opened on first use, so that a process can start while storage is unavailable."""
        return Blobs(self.settings)

    def migrate(self) -> None:
        self.database.migrate()
        self.queue.declare_queues()

    def check_storage(self) -> None:
        """Raise `StorageError` unless storage responds and belongs to the database. Read-only."""
        ownership.verify_ownership(self.database, self.blobs)
        self.blobs.check_writable()
