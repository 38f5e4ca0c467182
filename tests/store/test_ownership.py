"""A second database on the same file storage cannot delete the first one's files."""

import shutil
import time

import psycopg
import pytest

from kan_store.backup import create_backup, restore_backup
from kan_store.ownership import StorageOwnerError, claim_storage, ensure_ownership
from kan_store.sweep import sweep_store
from kan_store.tables import Workspace
from tests.support.deployment import Deployment, create_store
from tests.support.rows import add_dataset, add_workspace


def open_second_store(directory, **settings):
    store = Deployment(directory, orphan_seconds=0.001, **settings).store
    store.migrate()
    return store


def assert_locked_out(second, owner):
    dataset = add_dataset(owner, add_workspace(owner, "lab"))
    time.sleep(0.02)
    with pytest.raises(StorageOwnerError):
        ensure_ownership(second.database, second.blobs)
    with pytest.raises(StorageOwnerError):
        sweep_store(second)
    assert owner.blobs.get(dataset.blob)
    owner.check_storage()


def test_restore_into_storage_of_live_database_is_rejected(tmp_path, storage_url):
    live = create_store(tmp_path, storage_url=storage_url)
    add_workspace(live, "lab")
    create_backup(live, tmp_path / "backup" / "home")
    target = open_second_store(tmp_path / "target", storage_url=storage_url)
    with pytest.raises(StorageOwnerError):
        restore_backup(tmp_path / "backup" / "home", target)
    assert_locked_out(open_second_store(tmp_path / "backup", storage_url=storage_url), live)


def test_copy_of_sqlite_file_is_locked_out(tmp_path):
    live = create_store(tmp_path / "live")
    add_workspace(live, "lab")
    shutil.copytree(tmp_path / "live", tmp_path / "copy")
    copy = open_second_store(tmp_path / "copy", storage_url=str(live.blobs.directory))
    assert_locked_out(copy, live)


def test_copy_of_postgresql_database_is_locked_out(tmp_path, postgres):
    url = postgres.create_database()
    live = create_store(tmp_path, database_url=url)
    add_workspace(live, "lab")
    live.database.engine.dispose()
    name = url.rpartition("/")[2]
    with psycopg.connect(postgres.create_database(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    assert_locked_out(open_second_store(tmp_path, database_url=f"{url}_copy"), live)


def test_older_snapshot_at_same_path_is_locked_out(tmp_path):
    live = create_store(tmp_path)
    live.database.engine.dispose()
    snapshot = live.database.sqlite_file.read_bytes()
    sweep_store(live)
    live.database.engine.dispose()
    live.database.sqlite_file.write_bytes(snapshot)
    with pytest.raises(StorageOwnerError):
        sweep_store(live)


def test_moved_home_keeps_its_storage(tmp_path):
    create_store(tmp_path / "old").database.engine.dispose()
    (tmp_path / "old").rename(tmp_path / "new")
    Deployment(tmp_path / "new").store.check_storage()


def test_no_sweep_deletes_files_during_a_long_restore(tmp_path, monkeypatch):
    settings = {"storage_url": str(tmp_path / "files")}
    retired = create_store(tmp_path / "retired", orphan_seconds=0.001, **settings)
    source = create_store(tmp_path / "source")
    dataset = add_dataset(source, add_workspace(source, "lab"))
    with retired.database.write() as session, source.database.read() as source_session:
        session.merge(source_session.get(Workspace, dataset.workspace_id))
    create_backup(source, tmp_path / "backup")
    target = open_second_store(tmp_path / "target", **settings)
    claim_storage(target.database, target.blobs)
    sweeper, put = open_second_store(tmp_path / "target", **settings), target.blobs.put

    def put_and_sweep(name, content):
        put(name, content)
        time.sleep(0.02)
        sweep_store(sweeper)
        with pytest.raises(StorageOwnerError):
            sweep_store(retired)

    monkeypatch.setattr(target.blobs, "put", put_and_sweep)
    restore_backup(tmp_path / "backup", target)
    assert target.blobs.get(dataset.blob) == b"rows"


@pytest.mark.slow
def test_worker_refuses_foreign_storage_until_it_is_claimed(tmp_path):
    owner = create_store(tmp_path / "owner")
    second = Deployment(tmp_path / "second", storage_url=str(owner.blobs.directory))
    second.store.migrate()
    result = second.run("worker")
    assert result.returncode == 1
    assert "kansmith claim-storage" in result.stderr
    assert second.run("claim-storage").returncode == 0
    assert_locked_out(owner, second.store)
