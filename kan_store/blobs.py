"""Files in a directory or on S3. Their names come from the tables, never from a user."""

import logging
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, S3Store

from kan_store import s3
from kan_store.settings import Settings

log = logging.getLogger(__name__)


class StorageError(Exception):
    """Storage is full, denies access or cannot be reached."""


class MissingBlobError(StorageError):
    """Storage responds, but has no file of that name."""


class Blobs:
    """Every method raises `StorageError` when storage fails, unless it says otherwise."""

    def __init__(self, settings: Settings) -> None:
        url = urlsplit(settings.storage_url or "")
        self.directory: Path | None = None
        self._store: ObjectStore
        if url.scheme in ("", "file"):
            path = unquote(url.netloc + url.path) if url.scheme else settings.storage_url
            self.directory = Path(path or settings.get_home_path("files")).expanduser().resolve()
            with _translate_errors():
                self._store = LocalStore(self.directory, mkdir=True)
        else:
            with _translate_errors():
                self._store = s3.open_bucket(url.geturl(), settings.storage_timeout_seconds)

    def put(self, name: str, content: bytes | Path | IO[bytes]) -> None:
        """Store a file atomically and durably."""
        with _translate_errors():
            self._store.put(name, content, max_concurrency=s3.MAX_CONCURRENT_PARTS)
            if self.directory:
                sync_to_disk(self.directory / name)  # obstore leaves this to the operating system.

    def get(self, name: str) -> bytes:
        return bytes(self.view(name))

    def view(self, name: str) -> memoryview:
        """Return a file's content without a second copy."""
        with _translate_errors():
            return memoryview(self._store.get(name).bytes())

    def read_range(self, name: str, start: int, length: int) -> bytes:
        with _translate_errors():
            return bytes(self._store.get_range(name, start=start, length=length))

    def stream(self, name: str) -> Iterator[bytes]:
        """Return a file in chunks. A missing file raises here, before the first chunk."""
        with _translate_errors():
            chunks = self._store.get(name).stream(min_chunk_size=2**20)

        def read_chunks() -> Iterator[bytes]:
            with _translate_errors():
                yield from map(bytes, chunks)

        return read_chunks()

    def discard(self, name: str) -> None:
        """Delete a file that no row refers to. On failure it is left to the sweep."""
        try:
            with _translate_errors(), suppress(FileNotFoundError):
                self._store.delete(name)
        except StorageError as error:
            log.warning("could not delete a file", extra={"blob": name, "error": str(error)})

    def discard_partial_uploads(self, prefixes: Collection[str], idle_since: datetime) -> None:
        """Delete what killed writers left under `prefixes`, which `list_files` does not show."""
        if isinstance(self._store, S3Store):
            s3.abort_multipart_uploads(self._store, prefixes, idle_since)
        elif self.directory:
            for prefix in prefixes:
                for staging_file in self.directory.glob(f"{prefix}/*/*#*"):
                    with suppress(OSError):
                        if staging_file.stat().st_mtime < idle_since.timestamp():
                            staging_file.unlink()

    def list_files(self, prefix: str) -> Iterator[dict[str, datetime]]:
        """Yield batches of the file names under `prefix`, with their modification times."""
        with _translate_errors():
            for batch in self._store.list(prefix, chunk_size=500):
                yield {item["path"]: item["last_modified"] for item in batch}

    def check_writable(self) -> None:
        """Raise if a storage directory is read-only or full. S3 cannot be asked without a write."""
        if self.directory is None:
            return
        with _translate_errors():
            if not os.access(self.directory, os.W_OK):
                raise PermissionError(f"{self.directory} is not writable.")
            usage = shutil.disk_usage(self.directory)
            if usage.total and not usage.free:  # Some FUSE file systems report no sizes at all.
                raise OSError(f"The file system of {self.directory} is full.")


def sync_to_disk(file: Path) -> None:
    """Flush `file` and its directory entry."""
    for path in (file, file.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        error_class = MissingBlobError if isinstance(error, FileNotFoundError) else StorageError
        raise error_class(str(error).partition("\n")[0]) from error
