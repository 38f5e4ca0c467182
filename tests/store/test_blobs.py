"""File storage in a directory and on S3: transfers, timeouts, readiness and the sweep."""

import threading
import time
from contextlib import suppress
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pytest

from kan_store import sweep
from kan_store.blobs import MissingBlobError, StorageError
from kan_store.ownership import MARKER_NAME
from kan_store.settings import Settings
from kan_store.store import Store
from kan_store.tables import Dataset, utc_now
from tests.support.deployment import Deployment, create_store
from tests.support.rows import add_dataset, add_runs, add_workspace, list_blobs


def test_round_trip_whole_by_range_and_streamed(tmp_path, storage_url):
    blobs = create_store(tmp_path, storage_url=storage_url).blobs
    content = bytes(range(256)) * 10_000
    blobs.put("a/b", content)
    assert blobs.get("a/b") == b"".join(blobs.stream("a/b")) == content
    assert blobs.read_range("a/b", 250, 10) == content[250:260]
    blobs.discard("a/b")
    blobs.discard("a/b")
    with pytest.raises(MissingBlobError):
        blobs.get("a/b")


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_http_endpoint_needs_no_other_setting(tmp_path, s3, monkeypatch, variable):
    monkeypatch.delenv("AWS_ALLOW_HTTP", raising=False)
    monkeypatch.delenv("AWS_ENDPOINT")
    monkeypatch.setenv(variable, s3.environment["AWS_ENDPOINT"])
    assert create_store(tmp_path, storage_url=s3.create_bucket()).blobs.get(MARKER_NAME)


def test_http_storage_url_is_rejected(tmp_path, s3):
    with pytest.raises(ValueError, match="AWS_ENDPOINT"):
        create_store(tmp_path, storage_url=f"{s3.environment['AWS_ENDPOINT']}/bucket")


class SlowS3Handler(BaseHTTPRequestHandler):
    """Sends 30 bytes in 1.5 s. For a key that ends in `stalled`, it stops after the first byte."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "30")
        self.end_headers()
        with suppress(OSError):
            for _ in range(30):
                self.wfile.write(b"x")
                time.sleep(60 if self.path.endswith("stalled") else 0.05)


def test_s3_timeout_applies_to_stalls_and_not_to_whole_transfers(tmp_path, s3, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), SlowS3Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_TIMEOUT", "1s")  # Shortens obstore's 30 s for a whole transfer.
        settings = {"storage_url": "s3://bucket", "storage_timeout_seconds": 1}
        blobs = Deployment(tmp_path, **settings).store.blobs
        assert blobs.get("slow") == b"x" * 30
        with pytest.raises(StorageError):
            list(blobs.stream("stalled"))
        server.shutdown()


def test_readiness_check_writes_nothing_and_needs_the_marker(tmp_path, storage_url):
    store = create_store(tmp_path, storage_url=storage_url)
    files_before = list(store.blobs.list_files(""))
    store.check_storage()
    assert list(store.blobs.list_files("")) == files_before
    store.blobs.discard(MARKER_NAME)  # As when a volume is not mounted.
    with pytest.raises(StorageError):
        store.check_storage()


def test_sweep_deletes_only_old_orphans(tmp_path, storage_url):
    store = create_store(tmp_path, storage_url=storage_url)
    workspace_id = add_workspace(store, "lab")
    checkpoint = f"{workspace_id}/checkpoints/live"
    referenced = {add_dataset(store, workspace_id).blob, checkpoint}
    add_runs(store, workspace_id, checkpoint=checkpoint)
    orphans = {f"{workspace_id}/models/model_0.safetensors", f"{workspace_id}/checkpoints/dead"}
    for name in (*orphans, checkpoint, "ws_unknown/datasets/ds_0.parquet"):
        store.blobs.put(name, b"content")
    sweep.sweep_store(store)
    assert list_blobs(store, workspace_id) == referenced | orphans
    time.sleep(0.02)
    sweep.sweep_store(create_store(tmp_path, storage_url=storage_url, orphan_seconds=0.001))
    assert list_blobs(store, workspace_id) == referenced
    assert list_blobs(store, "ws_unknown")


def test_sweep_keeps_old_file_whose_row_commits_meanwhile(tmp_path, monkeypatch):
    store = create_store(tmp_path, orphan_seconds=0.001)
    dataset = add_dataset(store, add_workspace(store, "lab"))
    with store.database.write() as session:
        session.delete(session.get(Dataset, dataset.id))

    def commit_row(_):
        with store.database.write() as session:
            session.merge(dataset)

    time.sleep(0.02)
    monkeypatch.setattr(sweep, "sleep", commit_row)
    sweep.sweep_store(store)
    assert store.blobs.get(dataset.blob)


def test_sweep_deletes_staging_file_of_killed_writer(tmp_path):
    store = create_store(tmp_path, orphan_seconds=0.001)
    complete_file = store.blobs.directory / add_dataset(store, add_workspace(store, "lab")).blob
    complete_file.with_name("ds_0.parquet#1").write_bytes(b"partial")
    time.sleep(0.02)
    sweep.sweep_store(store)
    assert list(complete_file.parent.iterdir()) == [complete_file]


def test_only_idle_multipart_uploads_of_own_workspaces_are_aborted(tmp_path, s3):
    url = s3.create_bucket()
    blobs, (bucket, root) = create_store(tmp_path, storage_url=url).blobs, url.split("/")[2:]
    client = boto3.client("s3", "us-east-1", endpoint_url=s3.environment["AWS_ENDPOINT"])
    own_key, foreign_key = f"{root}/ws_1/datasets/a", f"{root}/ws_10/datasets/a"
    for key in (own_key, foreign_key):
        upload_id = client.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        client.upload_part(Bucket=bucket, Key=key, UploadId=upload_id, PartNumber=1, Body=b"part")
    for offset_seconds, expected in ((-60, {own_key, foreign_key}), (60, {foreign_key})):
        blobs.discard_partial_uploads(["ws_1"], utc_now() + timedelta(seconds=offset_seconds))
        uploads = client.list_multipart_uploads(Bucket=bucket)["Uploads"]
        assert {upload["Key"] for upload in uploads} == expected


def test_store_opens_while_storage_is_unavailable(tmp_path):
    (tmp_path / "files").touch()
    store = Store(Settings(home=tmp_path))
    with pytest.raises(StorageError):
        store.blobs.get("name")
