"""Messages between the API and a job process: pickles over a Unix socket."""

import io
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

from starlette.types import Scope

from kan_store.blobs import StorageError
from kan_store.store import Store

MAX_COPIED_BYTES = 256 * 2**10


class ForwardedRequest(NamedTuple):
    scope: Scope
    body: bytes | Path


class ForwardedResponse(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: IO[bytes]
    size: int


class WarmUp:
    """Asks a job process to import the engine and load the newest model."""


def create_spool() -> IO[bytes]:
    """Return a buffer that moves to an unnamed file when it grows, so no crash leaves it behind."""
    return SpooledTemporaryFile(MAX_COPIED_BYTES)


@contextmanager
def convert_spool_errors() -> Iterator[None]:
    """Report a full temporary directory as a storage failure."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"scratch space: {error}") from error


class Channel:
    """A `Store` in a message becomes the receiver's own, and a large spool goes as a descriptor.

    A spool must be positioned at its end when sent, and arrives positioned at its start.
    """

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def send(self, message: object) -> None:
        pickler = _Pickler(buffer := io.BytesIO())
        pickler.dump(message)
        self._connection.send_bytes(buffer.getbuffer())
        for descriptor in pickler.descriptors:
            send_handle(self._connection, descriptor, 0)

    def receive(self, store: Store | None = None) -> Any:
        """Raises `EOFError` once the other end has closed."""
        return _Unpickler(self._connection, store).load()

    def close(self) -> None:
        self._connection.close()


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def persistent_id(self, value: object) -> str | bytes | None:
        if isinstance(value, Store):
            return "store"
        if not isinstance(value, SpooledTemporaryFile):
            return None
        size = value.tell()
        value.seek(0)
        if size <= MAX_COPIED_BYTES:
            return value.read()
        value.flush()
        self.descriptors.append(value.fileno())
        return "file"


class _Unpickler(pickle.Unpickler):
    def __init__(self, connection: Connection, store: Store | None) -> None:
        super().__init__(io.BytesIO(connection.recv_bytes()))
        self._connection, self._store = connection, store

    def persistent_load(self, reference: str | bytes) -> object:
        if isinstance(reference, bytes):
            return io.BytesIO(reference)
        if reference == "store":
            return self._store
        file = os.fdopen(recv_handle(self._connection), "rb")
        file.seek(0)
        return file
