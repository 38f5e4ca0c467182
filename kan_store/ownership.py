"""File storage belongs to exactly one database, which a marker file in the storage names.

The sweep deletes files that the database does not refer to, so a second database with the same
workspaces would delete the first one's files. Each field of the marker detects one kind of copy.
"""

import os

from pydantic import BaseModel, ValidationError
from sqlalchemy import select, text, update
from sqlalchemy.orm import Session

from kan_store.blobs import Blobs, MissingBlobError, StorageError
from kan_store.database import Database
from kan_store.tables import StorageOwner

MARKER_NAME = "owner.json"

_POSTGRESQL_LOCATION = text("""
    SELECT system_identifier || '/' || oid FROM pg_control_system(), pg_database
    WHERE datname = current_database()
""")


class StorageOwnerError(StorageError):
    """The storage does not belong to this database."""


class Marker(BaseModel):
    database_id: str
    """Differs for an unrelated database, and for one that `kansmith restore` has filled."""
    location: str
    """Differs for a copy made with `pg_dump` or `cp`. Host names and failovers do not change it."""
    generation: int
    """Is lower in an earlier state of the same database, such as a restored disk snapshot."""


def ensure_ownership(database: Database, blobs: Blobs) -> None:
    """Claim the storage if it has no marker, and raise `StorageOwnerError` if it has another's."""
    if marker := _read_marker(blobs):
        _verify_marker(marker, database, blobs)
    else:
        claim_storage(database, blobs)


def verify_ownership(database: Database, blobs: Blobs) -> None:
    """Raise `StorageOwnerError` unless the marker names `database`. Writes nothing."""
    marker = _read_marker(blobs)
    if marker is None:
        raise StorageOwnerError(
            f"The file storage has no {MARKER_NAME}. Check KANSMITH_STORAGE_URL, and that its "
            "volume is mounted."
        )
    _verify_marker(marker, database, blobs)


def claim_storage(database: Database, blobs: Blobs) -> None:
    """Write a marker of the next generation, replacing any owner."""
    # The database first: a crash in between must not leave the marker ahead of it.
    with database.write() as session:
        session.execute(update(StorageOwner).values(generation=StorageOwner.generation + 1))
        marker = _describe_database(session, database, blobs)
    blobs.put(MARKER_NAME, marker.model_dump_json().encode())


def _read_marker(blobs: Blobs) -> Marker | None:
    try:
        return Marker.model_validate_json(blobs.get(MARKER_NAME))
    except MissingBlobError:
        return None
    except ValidationError:
        raise _create_error(f"has an unreadable {MARKER_NAME}") from None


def _verify_marker(marker: Marker, database: Database, blobs: Blobs) -> None:
    """`marker` must be read first, because another process may advance the generation."""
    with database.read() as session:
        expected = _describe_database(session, database, blobs)
    if marker.database_id != expected.database_id:
        raise _create_error("belongs to another database")
    if marker.location != expected.location:
        raise _create_error("belongs to another copy of this database")
    if marker.generation > expected.generation:
        raise _create_error("belongs to a more recent state of this database")


def _describe_database(session: Session, database: Database, blobs: Blobs) -> Marker:
    owner = session.scalars(select(StorageOwner)).one()
    if database.sqlite_file is None:
        location = session.scalars(_POSTGRESQL_LOCATION).one()
    elif blobs.directory and blobs.directory.is_relative_to(database.sqlite_file.parent):
        # Relative, so that a home can be moved or copied together with its files.
        location = os.path.relpath(database.sqlite_file, blobs.directory)
    else:
        location = str(database.sqlite_file)
    return Marker(database_id=owner.id, location=location, generation=owner.generation)


def _create_error(reason: str) -> StorageOwnerError:
    return StorageOwnerError(
        f"The file storage {reason}, and two databases would delete each other's files. Give this "
        "database its own KANSMITH_STORAGE_URL. If it replaces the other one for good, run "
        "`kansmith claim-storage`; files that it does not refer to are then deleted."
    )
