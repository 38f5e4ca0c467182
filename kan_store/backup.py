"""Back up a live deployment to a directory, and restore it. The backup is an embedded home.

Rows are copied through SQLAlchemy and files through `Blobs`, so a backup also moves a deployment
between SQLite and PostgreSQL, or between a directory and S3.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import insert, select, update
from sqlalchemy.orm import Session

from kan_store import ownership, runs
from kan_store.blobs import MissingBlobError, sync_to_disk
from kan_store.database import DATABASE_FILE, Database
from kan_store.scratch import create_scratch_directory, remove_abandoned_scratch
from kan_store.settings import Settings
from kan_store.store import Store
from kan_store.tables import Base, Dataset, Model, Run, StorageOwner, Worker, Workspace


def create_backup(store: Store, output_directory: Path) -> list[str]:
    """Write a backup to `output_directory`, which appears only when the backup is complete.

    Returns:
        The names of the files that rows refer to but storage lacks. Those rows are kept.
    """
    if output_directory.exists():
        raise FileExistsError(f"{output_directory} exists. Name a new directory.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned_scratch(output_directory.parent)
    with (
        create_scratch_directory(output_directory.parent) as staging_directory,
        # SQLite needs a local disk, and the output may be on a network file system.
        create_scratch_directory() as database_directory,
    ):
        with _open_database(database_directory) as backup, backup.write() as session:
            _copy_rows(store.database, session)
            missing_blobs = _download_files(store, session, staging_directory / "files")
        shutil.copyfile(database_directory / DATABASE_FILE, staging_directory / DATABASE_FILE)
        sync_to_disk(staging_directory / DATABASE_FILE)
        staging_directory.rename(output_directory)
    return missing_blobs


def restore_backup(backup_directory: Path, store: Store) -> list[str]:
    """Load a backup into an empty database. If that fails, the database stays empty.

    Returns:
        The names of the files that rows refer to but the backup lacks. Those rows are kept.
    """
    if not (backup_directory / DATABASE_FILE).is_file():
        raise FileNotFoundError(f"{backup_directory} is not a backup: it has no {DATABASE_FILE}.")
    with store.database.read() as session:
        _require_empty_database(session)
    # No sweep can delete the files before their rows exist: a former owner's sweep stops at the
    # marker, and this database's looks only under workspaces, which commit with the rows.
    ownership.ensure_ownership(store.database, store.blobs)
    missing_blobs = []
    with create_scratch_directory() as database_directory:
        # An older backup has to be migrated, and the original must not change.
        shutil.copyfile(backup_directory / DATABASE_FILE, database_directory / DATABASE_FILE)
        with _open_database(database_directory) as backup:
            with backup.read() as session:
                rows = _list_rows_with_files(session)
            for row in rows:
                if (file := backup_directory / "files" / row.blob).exists():
                    store.blobs.put(row.blob, file)
                else:
                    missing_blobs.append(row.blob)
            with store.database.write() as session:
                _require_empty_database(session)
                _copy_rows(backup, session)
    return missing_blobs


@contextmanager
def _open_database(directory: Path) -> Iterator[Database]:
    """Yield a migrated SQLite database. Closing it merges the write-ahead log into its file."""
    database = Database(Settings(home=directory, database_url=None))
    try:
        database.migrate()
        yield database
    finally:
        database.engine.dispose()


def _require_empty_database(session: Session) -> None:
    if session.scalar(select(Workspace.id).limit(1)):
        raise FileExistsError("The database is in use. Restore into a new one.")


def _copy_rows(source: Database, target: Session) -> None:
    """Copy a consistent snapshot of the rows. Active runs will restart from their first step."""
    with source.open_snapshot() as connection:
        for table in Base.metadata.sorted_tables:
            if table not in (Worker.__table__, StorageOwner.__table__):
                # Ids sort by time, so a model comes after its parent and a key after its issuer.
                rows = connection.execute(select(table).order_by(*table.primary_key))
                for batch in rows.mappings().partitions(1000):
                    target.execute(insert(table), list(map(dict, batch)))
    requeued = {"status": "queued", "lease": None, "worker_id": None}
    target.execute(update(Run).where(Run.status == "running").values(requeued))
    target.execute(update(Run).where(Run.status == "queued").values(checkpoint=None))


def _download_files(store: Store, backup: Session, output_directory: Path) -> list[str]:
    """Copy the files that the rows in `backup` refer to, and return the names of missing ones."""
    rows, missing_blobs = _list_rows_with_files(backup), []
    for row in rows:
        try:
            chunks = store.blobs.stream(row.blob)
        except MissingBlobError:
            with store.database.read() as live:
                if live.get(type(row), row.id):
                    missing_blobs.append(row.blob)
                else:
                    _replay_deletion(backup, row)
            continue
        path = output_directory / row.blob
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.writelines(chunks)
        sync_to_disk(path)
    if rows and len(missing_blobs) == len(rows):  # The storage URL may be wrong.
        ownership.verify_ownership(store.database, store.blobs)
    return missing_blobs


def _list_rows_with_files(session: Session) -> list[Dataset | Model]:
    """Return transient rows that hold only the ids from which `blob` is derived."""
    return [
        table(id=row_id, workspace_id=workspace_id)
        for table in (Dataset, Model)
        for row_id, workspace_id in session.execute(select(table.id, table.workspace_id))
    ]


def _replay_deletion(session: Session, row: Dataset | Model) -> None:
    """Apply to the backup a deletion that happened after the snapshot."""
    runs.cancel_runs(session, (Run.dataset_id == row.id) | (Run.parent_model_id == row.id))
    session.delete(session.get(type(row), row.id))
