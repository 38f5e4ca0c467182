"""On PostgreSQL and Redis, every accepted run ends exactly once, whatever breaks."""

import signal
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from kan_store.tables import Model, Run
from tests.support.api import assert_problem
from tests.support.cluster import LONG, Cluster, find_training_child
from tests.support.deployment import Deployment, kill_process_tree
from tests.support.jobs import ENDLESS, NETWORK, QUICK, TASK, create_table
from tests.support.rows import fetch_rows
from tests.support.servers import Postgres, Redis
from tests.support.waiting import wait_until

LM = {"network": NETWORK, "training": {"optimizer": "lm", "max_steps": 60, "patience": 0}}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Postgres() as postgres, Redis() as redis:
        urls = {"database_url": postgres.create_database(), "broker_url": redis.url}
        with Cluster(tmp_path_factory.mktemp("faults"), batch_runs=8, **urls) as cluster:
            cluster.postgres, cluster.redis = postgres, redis
            cluster.store.migrate()
            cluster.worker, cluster.api_process = cluster.start("worker"), cluster.serve("api")
            cluster.connect()
            yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """The cluster, with one responsive worker, even if the previous test failed."""
    if shared_cluster.worker.poll() is not None:
        shared_cluster.worker = shared_cluster.start("worker")
    yield shared_cluster
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.resume()


def get_readiness(cluster):
    return httpx.get(f"{cluster.url}/readyz", timeout=60, verify=False)


@contextmanager
def limit_resource(process, resource, amount):
    before = process.rlimit(resource)
    process.rlimit(resource, (amount, before[1]))
    try:
        yield
    finally:
        process.rlimit(resource, before)


@contextmanager
def block_directory(directory):
    """Replace the directory with a file, which stops even root from writing below it."""
    moved = directory.rename(directory.with_name("moved"))
    directory.touch()
    try:
        yield
    finally:
        directory.unlink()
        moved.rename(directory)


def test_run_resumes_from_checkpoint_after_child_is_killed(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    checkpoint = cluster.store.blobs.directory / cluster.fetch_run(run).checkpoint
    child.kill()
    assert cluster.assert_ends_once(run)["attempt"] >= 2
    assert cluster.has_logged("resuming from a checkpoint", run)
    wait_until(lambda: not checkpoint.exists())


@pytest.mark.slow
def test_killed_worker_leaves_no_child_and_run_is_requeued(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    cluster.worker.kill()
    child.resume()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    cluster.worker = cluster.start("worker")
    assert cluster.assert_ends_once(run)["attempt"] >= 2


@pytest.mark.slow
def test_worker_resumed_after_lease_expiry_is_fenced(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    stale_worker = cluster.worker
    stale_worker.suspend()
    child.resume()
    cluster.worker = cluster.start("worker")
    finished = cluster.assert_ends_once(run)
    stale_worker.resume()
    wait_until(lambda: len(cluster.api.json("GET", "/v1/workers")["data"]) == 2)
    wait_until(lambda: cluster.has_logged("run canceled or taken over", run), interval=0.1)
    stale_worker.terminate()
    assert stale_worker.wait() == 0
    assert cluster.assert_ends_once(run) == finished


@pytest.mark.slow
def test_sigterm_requeues_run_without_counting_a_crash(cluster):
    run, _ = cluster.start_and_suspend_run(cluster.worker)
    cluster.worker.send_signal(signal.SIGTERM)
    assert cluster.worker.wait() == 0
    assert (cluster.fetch_run(run).status, cluster.fetch_run(run).crashes) == ("queued", 0)
    assert not cluster.api.json("GET", "/v1/workers")["data"]
    cluster.worker = cluster.start("worker")
    cluster.assert_ends_once(run)


@pytest.mark.slow
def test_runs_survive_kill_of_api_and_then_of_all_processes(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    later = [cluster.submit(), cluster.submit()]
    kill_process_tree(cluster.api_process)
    child.resume()
    wait_until(lambda: cluster.fetch_run(later[0]).checkpoint, interval=0.005)
    kill_process_tree(cluster.worker)
    for daemon in (cluster.redis, cluster.postgres):
        daemon.kill()
        daemon.start()
    cluster.worker, cluster.api_process = cluster.start("worker"), cluster.serve("api")
    for each in (run, *later):
        cluster.assert_ends_once(each)


def test_runs_survive_redis_flush(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    queued = [cluster.submit(QUICK) for _ in range(3)]
    with cluster.redis.create_client() as client:
        client.flushall()
    child.resume()
    cluster.assert_ends_once(run)
    assert {cluster.api.wait(each)["status"] for each in queued} == {"succeeded"}
    cluster.api.train(cluster.dataset, TASK, **QUICK)


def test_runs_are_accepted_and_trained_while_redis_is_down(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    cluster.redis.kill()
    try:
        child.resume()
        cluster.assert_ends_once(run)
        assert_problem(get_readiness(cluster), 503, "broker_unavailable")
        cluster.assert_ends_once(cluster.submit())
    finally:
        cluster.redis.start()
    with cluster.redis.create_client() as client:
        wait_until(lambda: any(each["cmd"] == "brpop" for each in client.client_list()))
    assert get_readiness(cluster).is_success


def test_run_survives_postgresql_restart(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    cluster.postgres.stop()
    try:
        child.resume()
        assert_problem(get_readiness(cluster), 503, "database_unavailable")
        assert_problem(cluster.api.get("/v1/runs"), 503, "database_unavailable")
    finally:
        cluster.postgres.start()
    cluster.assert_ends_once(run)


def test_duplicate_messages_create_one_model(cluster):
    run = cluster.submit()
    cluster.store.queue.notify_workers("cpu", 5)
    finished = cluster.assert_ends_once(run)
    cluster.store.queue.notify_workers("cpu", 5)
    cluster.api.train(cluster.dataset, TASK, **QUICK)
    assert cluster.assert_ends_once(run) == finished


def test_cancel_before_result_is_committed_leaves_no_model(cluster):
    files = set(cluster.get_blob_directory("models").iterdir())
    (child := find_training_child(cluster.worker)).suspend()
    run = cluster.submit(QUICK)
    wait_until(lambda: cluster.fetch_run(run).status == "running")
    cluster.worker.suspend()
    child.resume()
    wait_until(lambda: set(cluster.get_blob_directory("models").iterdir()) - files)
    canceled = cluster.api.json("POST", f"/v1/runs/{run['id']}/cancel")
    cluster.worker.resume()
    cluster.api.train(cluster.dataset, TASK, **QUICK)
    assert canceled["status"] == "canceled"
    assert cluster.api.refresh(run) == canceled
    assert not fetch_rows(cluster.store, Model, Model.run_id == run["id"])


def test_run_survives_short_storage_outage(cluster):
    run, child = cluster.start_and_suspend_run(cluster.worker)
    with block_directory(cluster.store.blobs.directory):
        assert_problem(get_readiness(cluster), 503, "storage_unavailable")
        upload = cluster.api.post("/v1/datasets", content=create_table().to_csv())
        assert_problem(upload, 503, "storage_unavailable")
        child.resume()
        wait_until(lambda: cluster.has_logged("waiting for storage", run), interval=0.1)
    cluster.assert_ends_once(run)
    assert len(cluster.api.json("GET", "/v1/datasets")["data"]) == 1


@pytest.mark.slow
def test_full_storage_fails_run_with_storage_unavailable(cluster):
    with limit_resource(find_training_child(cluster.worker), psutil.RLIMIT_FSIZE, 100):
        run = cluster.api.wait(cluster.submit(QUICK))
    assert (run["status"], run["error"]["code"]) == ("failed", "storage_unavailable")
    assert not fetch_rows(cluster.store, Model, Model.run_id == run["id"])
    cluster.api.train(cluster.dataset, TASK, **QUICK)


@pytest.mark.slow
def test_out_of_memory_fails_only_that_run(cluster):
    wide = {"layers": [{"kind": "add", "width": 1000}] * 2 + [{"kind": "add"}]}
    child = find_training_child(cluster.worker)
    with limit_resource(child, psutil.RLIMIT_AS, child.memory_info().vms + 2**25):
        run = cluster.api.wait(cluster.submit(QUICK | {"network": wide}))
    assert (run["status"], run["error"]["code"]) == ("failed", "out_of_memory")
    assert "narrower" in run["error"]["detail"]
    cluster.assert_ends_once(cluster.submit())


@pytest.mark.slow
def test_api_on_external_services_needs_no_writable_home(cluster, tmp_path):
    (tmp_path / "home").touch()
    settings = cluster.settings | {"home": tmp_path / "home"}
    with Deployment(tmp_path, **settings, storage_url=cluster.store.blobs.directory) as deployment:
        deployment.serve("api")
        assert get_readiness(deployment).is_success


def start_frozen_batch(cluster, seed_count):
    """Return the runs of a comparison once they are claimed, and their suspended child."""
    cluster.api.train(cluster.dataset, TASK, **QUICK)
    child = find_training_child(cluster.worker)
    wait_until(lambda: child.status() == psutil.STATUS_SLEEPING)  # It has reported `Ready`.
    child.suspend()
    body = {"task": TASK, "networks": [NETWORK], "seeds": seed_count, "training": LM["training"]}
    body["dataset_id"] = cluster.dataset["id"]
    comparison = cluster.api.json("POST", "/v1/comparisons", json=body)
    runs = [{"id": run_id, "status": "queued"} for run_id in comparison["results"][0]["run_ids"]]
    wait_until(lambda: cluster.fetch_run(runs[0]).status == "running")
    assert {cluster.fetch_run(run).batch_run_count for run in runs} == {seed_count}
    return runs, child


def test_batch_members_match_solo_runs_when_one_is_canceled(cluster):
    (first, canceled, last), child = start_frozen_batch(cluster, 3)
    cluster.api.json("POST", f"/v1/runs/{canceled['id']}/cancel")
    wait_until(lambda: cluster.has_logged("run canceled or taken over", canceled))
    child.resume()
    for run, seed in ((first, 0), (last, 2)):
        assert cluster.assert_ends_once(run, LM | {"seed": seed})["attempt"] == 1
    assert (cluster.fetch_run(canceled).status, cluster.fetch_run(canceled).step) == ("canceled", 0)
    assert not fetch_rows(cluster.store, Model, Model.run_id == canceled["id"])
    assert child.is_running()


@pytest.mark.slow
def test_killed_batch_keeps_finished_runs_and_retries_the_rest_alone(cluster):
    runs, child = start_frozen_batch(cluster, 6)
    model_files = set(cluster.get_blob_directory("models").iterdir())
    child.resume()
    # The first run's report is in the pipe by the time the second run stores its model.
    wait_until(
        lambda: len(set(cluster.get_blob_directory("models").iterdir()) - model_files) > 1,
        60,
        0.001,
    )
    child.kill()
    for seed, run in enumerate(runs):
        cluster.assert_ends_once(run, LM | {"seed": seed})
    rows = fetch_rows(cluster.store, Run, Run.id.in_([run["id"] for run in runs]))
    assert {(row.attempt, row.batch_run_count) for row in rows} == {(1, 6), (2, 1)}


@pytest.fixture(scope="module")
def low_limit_cluster(shared_cluster):
    """The cluster with a worker of low limits. Its tests come last."""
    shared_cluster.worker.terminate()
    shared_cluster.worker.wait()
    limits = {"MAX_CRASHES": 2, "MAX_RUN_SECONDS": 1, "LEASE_SECONDS": 4, "CHECKPOINT_SECONDS": 600}
    environment = {f"KANSMITH_{name}": str(value) for name, value in limits.items()}
    shared_cluster.worker = shared_cluster.start("worker", **environment, KANSMITH_WARM_UP="true")
    return shared_cluster


@pytest.mark.slow
def test_run_fails_after_max_crashes_of_its_child(low_limit_cluster):
    run = low_limit_cluster.submit(ENDLESS)
    for attempt in (1, 2):
        wait_until(lambda attempt=attempt: low_limit_cluster.fetch_run(run).attempt == attempt)
        find_training_child(low_limit_cluster.worker).kill()
    run = low_limit_cluster.api.wait(run)
    assert (run["status"], run["attempt"], run["error"]["code"]) == ("failed", 2, "crashed")
    assert "SIGKILL" in run["error"]["detail"]
    low_limit_cluster.api.train(low_limit_cluster.dataset, TASK, **QUICK)


@pytest.mark.slow
def test_hung_run_times_out_and_its_child_is_killed(low_limit_cluster):
    run = low_limit_cluster.submit(ENDLESS)
    wait_until(lambda: low_limit_cluster.fetch_run(run).step)
    (child := find_training_child(low_limit_cluster.worker)).suspend()
    assert low_limit_cluster.api.wait(run)["error"]["code"] == "run_too_long"
    wait_until(lambda: not child.is_running())


@pytest.mark.slow
def test_fold_resumes_after_its_training_process_is_killed(cluster):
    settings = LONG | {"split": {"folds": 2}}
    expected = cluster.api.train(cluster.dataset, TASK, **settings)["metrics"]
    run = cluster.submit(settings)
    is_checkpointed = (Run.parent_run_id == run["id"], Run.checkpoint.is_not(None))
    (fold,) = wait_until(lambda: fetch_rows(cluster.store, Run, *is_checkpointed), interval=0.005)
    find_training_child(cluster.worker).kill()
    run = cluster.api.wait(run)
    assert run["metrics"]["cross_validation"] == expected["cross_validation"]
    assert run["attempt"] == 1
    assert cluster.fetch_run({"id": fold.id}).attempt > 1
    assert len(fetch_rows(cluster.store, Model, Model.run_id.in_([run["id"], fold.id]))) == 1
