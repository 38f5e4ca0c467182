"""Backups and restores, between both databases and both kinds of file storage."""

import pytest

from kan_store import attempts
from kan_store.backup import create_backup, restore_backup
from kan_store.blobs import StorageError
from kan_store.tables import Dataset, Run, Workspace
from tests.support.deployment import Deployment, create_store
from tests.support.rows import add_dataset, add_runs, add_workspace, claim_run, fetch_rows


def test_backup_restores_into_postgresql_and_s3(store, tmp_path, postgres, s3):
    workspace_id = add_workspace(store, "lab")
    dataset = add_dataset(store, workspace_id, b"the rows")
    add_runs(store, workspace_id, 2, dataset_id=dataset.id)
    with store.database.write() as session:
        (run,) = attempts.claim_runs(session, "cpu", "worker", 600)
        attempts.fail_run(run, "a_code", "A reason.")
    claim_run(store)
    assert create_backup(store, tmp_path / "backup") == []

    urls = {"database_url": postgres.create_database(), "storage_url": s3.create_bucket()}
    restored = create_store(tmp_path / "new", **urls)
    assert restore_backup(tmp_path / "backup", restored) == []
    assert restored.blobs.get(fetch_rows(restored, Dataset)[0].blob) == b"the rows"
    before, after = fetch_rows(store, Run), fetch_rows(restored, Run)
    assert [(r.id, r.spec, r.created_at, r.error_detail) for r in before] == [
        (r.id, r.spec, r.created_at, r.error_detail) for r in after
    ]
    assert [run.status for run in after] == ["failed", "queued"]


def test_backup_and_restore_do_not_overwrite(tmp_path):
    store = create_store(tmp_path)
    add_workspace(store, "lab")
    create_backup(store, tmp_path / "backup")
    with pytest.raises(FileExistsError):
        create_backup(store, tmp_path / "backup")
    with pytest.raises(FileExistsError):
        restore_backup(tmp_path / "backup", store)
    assert len(fetch_rows(store, Workspace)) == 1


def test_missing_file_is_reported_and_the_rest_is_copied(tmp_path, storage_url):
    store = create_store(tmp_path, storage_url=storage_url)
    missing, intact = (add_dataset(store, add_workspace(store, "lab")) for _ in range(2))
    store.blobs.discard(missing.blob)
    assert create_backup(store, tmp_path / "backup") == [missing.blob]
    restored = create_store(tmp_path / "new")
    assert restore_backup(tmp_path / "backup", restored) == [missing.blob]
    assert [row.id for row in fetch_rows(restored, Dataset)] == [missing.id, intact.id]
    assert restored.blobs.get(intact.blob) == b"rows"


def test_backup_of_wrong_storage_fails_and_leaves_nothing(tmp_path):
    store = create_store(tmp_path)
    add_dataset(store, add_workspace(store, "lab"))
    misconfigured = Deployment(tmp_path, storage_url=str(tmp_path / "unmounted")).store
    with pytest.raises(StorageError):
        create_backup(misconfigured, tmp_path / "backups" / "today")
    assert not list((tmp_path / "backups").iterdir())


def test_dataset_deleted_during_backup_is_omitted(tmp_path, monkeypatch):
    store = create_store(tmp_path)
    dataset, stream = add_dataset(store, add_workspace(store, "lab")), store.blobs.stream

    def delete_and_stream(name):
        with store.database.write() as session:
            session.delete(session.get(Dataset, dataset.id))
        store.blobs.discard(name)
        return stream(name)

    monkeypatch.setattr(store.blobs, "stream", delete_and_stream)
    assert create_backup(store, tmp_path / "backup" / "home") == []
    assert not fetch_rows(create_store(tmp_path / "backup"), Dataset)
