"""`kansmith serve` with nothing else installed: its first start, its kills and its commands."""

import json
import signal
import stat
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from kan_store.initial_key import adopt_key, ensure_local_key, has_keys
from kan_store.tables import Key
from tests.support.api import Api
from tests.support.cluster import Cluster, find_training_child
from tests.support.deployment import Deployment, kill_process_tree
from tests.support.jobs import TASK, create_table
from tests.support.rows import fetch_rows
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    environment = {"TMPDIR": str(tmp_path_factory.mktemp("scratch"))}
    with Cluster(tmp_path_factory.mktemp("embedded"), environment=environment) as cluster:
        for name in ("service", "worker", "migrations"):
            (cluster.directory / f"{name}.py").write_text("raise SystemExit('a file of the user')")
        cluster.api_process = cluster.serve()
        cluster.connect()
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    if shared_cluster.api_process.poll() is not None:
        shared_cluster.api_process = shared_cluster.serve()
    return shared_cluster


@pytest.mark.slow
def test_first_start_creates_private_key_and_binds_loopback(cluster):
    assert stat.S_IMODE((cluster.home / "key").stat().st_mode) == 0o600
    assert stat.S_IMODE(cluster.home.stat().st_mode) == 0o700
    assert Api(cluster.url, cluster.key).get("/v1/runs").is_success
    assert {each.laddr.ip for each in cluster.api_process.net_connections()} == {"127.0.0.1"}
    assert str(cluster.home / "key") in cluster.log.read_text()
    for file in (cluster.log, *cluster.home.glob("kansmith.db*")):
        assert cluster.key.encode() not in file.read_bytes()


@pytest.mark.slow
def test_celery_process_does_not_load_torch(cluster):
    worker = find_training_child(cluster.api_process).parent()
    assert not [each.path for each in worker.memory_maps() if "torch" in each.path]


@pytest.mark.slow
def test_run_survives_kill_of_child_and_then_of_worker(cluster):
    run, child = cluster.start_and_suspend_run(cluster.api_process)
    worker = child.parent()
    child.kill()
    wait_until(
        lambda: cluster.fetch_run(run).status == "queued" or cluster.fetch_run(run).attempt > 1
    )
    worker.kill()
    cluster.assert_ends_once(run)


def start_partial_upload(cluster):
    connection = HTTPConnection("127.0.0.1", cluster.port)
    headers = {"Authorization": f"Bearer {cluster.key}", "Content-Length": "1000000"}
    connection.request("POST", "/v1/datasets", b"a,b\n1,2\n", headers)
    return connection


@pytest.mark.slow
def test_kill_of_all_processes_keeps_runs_and_key_and_leaves_no_scratch(cluster):
    (run, _), key = cluster.start_and_suspend_run(cluster.api_process), cluster.key
    queued = cluster.submit()
    with closing(start_partial_upload(cluster)):
        (upload_file,) = wait_until(
            lambda: list(Path(cluster.environment["TMPDIR"]).rglob("upload"))
        )
        kill_process_tree(cluster.api_process)
    assert upload_file.exists()
    cluster.api_process = cluster.serve()
    assert not upload_file.exists()
    cluster.assert_ends_once(run)
    cluster.assert_ends_once(queued)
    assert cluster.key == key


@pytest.mark.slow
def test_logs_are_json_with_ids_and_without_user_data(cluster):
    frame = create_table().assign(secret_column="a secret value")
    reply = cluster.api.post(
        "/v1/runs", json={"dataset_id": cluster.api.upload(frame)["id"], "task": TASK, "seed": -1}
    )
    run = cluster.assert_ends_once(cluster.submit())
    wait_until(lambda: cluster.has_logged("run succeeded", run))
    text = cluster.log.read_text()
    lines = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    (request,) = (line for line in lines if line.get("request_id") == reply.headers["x-request-id"])
    assert (request["route"], request["status"]) == ("/v1/runs", 422)
    about_run = {line["message"]: line for line in lines if line.get("run_id") == run["id"]}
    assert about_run["run queued"]["request_id"]
    assert "secret" not in text
    assert cluster.api.key not in text


@pytest.mark.slow
def test_cli_creates_lists_and_revokes_keys(cluster):
    created = cluster.run("keys", "create", "--workspace", "lab", "--read-only", "--name", "viewer")
    viewer = Api(cluster.url, created.stdout.strip())
    (key,) = viewer.json("GET", "/v1/keys")["data"]
    assert f"{key['id']}\tlab\tread\tviewer" in cluster.run("keys", "list").stdout
    assert cluster.run("keys", "revoke", key["id"]).returncode == 0
    wait_until(lambda: viewer.get("/v1/keys").status_code == 401)


@pytest.mark.slow
def test_operator_flag_is_set_only_on_request_and_on_the_first_key(cluster):
    assert cluster.run("keys", "create", "--operator", "--name", "prometheus").returncode == 0
    assert {key.name for key in fetch_rows(cluster.store, Key, Key.operator)} == {
        "local",
        "prometheus",
    }


@pytest.mark.slow
def test_restored_live_backup_gives_same_predictions(cluster, tmp_path):
    run, rows = cluster.assert_ends_once(cluster.submit()), [{"a": 0.1, "b": 0.2}]
    assert cluster.run("backup", str(tmp_path / "backup")).returncode == 0
    with Deployment(tmp_path / "new") as new:
        assert new.run("restore", str(tmp_path / "backup")).returncode == 0
        new.serve("api")
        api = Api(new.url, cluster.api.key)
        assert api.refresh(run) == run
        assert api.predict(run["model_id"], rows) == cluster.api.predict(run["model_id"], rows)


@pytest.mark.slow
def test_port_conflict_is_reported(cluster):
    result = cluster.run("serve", "--port", str(cluster.port))
    assert result.returncode == 1
    assert "--port" in result.stderr


@pytest.mark.slow
def test_sigterm_closes_streams_requeues_run_and_leaves_no_process(cluster):
    run, _ = cluster.start_and_suspend_run(cluster.api_process)
    processes = cluster.api_process.children(recursive=True)
    with cluster.api.stream("GET", f"/v1/runs/{run['id']}/events") as stream:
        lines = stream.iter_lines()
        assert next(lines) == "event: status"
        cluster.api_process.send_signal(signal.SIGTERM)
        assert "event: end" not in list(lines)
    assert cluster.api_process.wait() == 0
    assert cluster.fetch_run(run).status == "queued"
    assert not [each for each in processes if each.is_running()]


@pytest.mark.slow
def test_gpu_worker_exits_without_gpu(tmp_path):
    deployment = Deployment(tmp_path)
    deployment.store.migrate()
    result = deployment.run("worker", "--gpus", "99")
    assert result.returncode == 3
    assert "no CUDA device" in result.stderr


@pytest.mark.slow
def test_worker_rejects_unmigrated_database(tmp_path):
    assert "kansmith migrate" in Deployment(tmp_path).run("worker").stderr


@pytest.mark.parametrize(("secret", "adopted"), [("k" * 32, True), ("k" * 31, False)])
def test_configured_key_is_adopted_only_if_first_and_long_enough(tmp_path, secret, adopted):
    store = Deployment(tmp_path, api_key=secret).store
    store.migrate()
    assert bool(adopt_key(store)) == has_keys(store) == adopted
    ensure_local_key(store)
    assert adopt_key(Deployment(tmp_path, api_key="other" * 8).store) is None
