"""Queue order and attempt fencing, on both databases."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine.spec.metrics import StepMetrics
from kan_store import attempts, runs
from kan_store.database import database_time
from kan_store.tables import Comparison, Run, Step, Worker
from tests.support.deployment import Deployment
from tests.support.rows import add_runs, add_workspace, claim_run, fetch_rows
from tests.support.waiting import wait_until
from worker.heartbeat import send_heartbeat


def drain_queue(store):
    return list(iter(lambda: claim_run(store), None))


def reap_runs(store, max_crashes=3):
    with store.database.write() as session:
        return attempts.reap_expired_leases(session, max_crashes)


def report_steps(store, claimed, *numbers):
    steps = [StepMetrics(step=n, stage="fit", seconds=0, train_loss=1) for n in numbers]
    with store.database.write() as session:
        if run := attempts.renew_leases(session, [claimed], -1).get(claimed.id):
            attempts.add_steps(session, run, steps)
    return run


def test_concurrent_claims_do_not_overlap(store):
    queued = add_runs(store, add_workspace(store, "lab"), 40)
    with ThreadPoolExecutor(4) as pool:
        claimed = [run for batch in pool.map(drain_queue, [store] * 4) for run in batch]
    assert sorted(run.id for run in claimed) == [run.id for run in queued]
    assert {run.attempt for run in claimed} == {1}


def test_comparison_delays_single_run_by_at_most_one_turn(store):
    busy, other = add_workspace(store, "busy"), add_workspace(store, "other")
    with store.database.write() as session:
        session.add(comparison := Comparison(workspace_id=busy, spec={}))
    add_runs(store, busy, 50, comparison_id=comparison.id)
    for workspace_id in (other, busy, other):
        claim_run(store)
        (single,) = add_runs(store, workspace_id)
        assert single.id in {claim_run(store).id, claim_run(store).id}


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)), max_size=6))
def test_workspaces_are_scheduled_round_robin_in_submission_order(store, batches):
    queued = [run for name, n in batches for run in add_runs(store, add_workspace(store, name), n)]
    remaining, served, order = (
        Counter(run.workspace_id for run in queued),
        Counter(),
        drain_queue(store),
    )
    for run in order:
        assert served[run.workspace_id] == min(served[w] for w in +remaining)
        served[run.workspace_id] += 1
        remaining[run.workspace_id] -= 1
    assert [r.id for r in sorted(order, key=lambda r: r.workspace_id)] == [
        r.id for r in sorted(queued, key=lambda r: r.workspace_id)
    ]


def test_stale_attempt_is_fenced_and_steps_are_not_duplicated(store):
    add_runs(store, add_workspace(store, "lab"))
    first = claim_run(store)
    report_steps(store, first, 1, 2, 3)
    reap_runs(store)
    second = claim_run(store)
    assert report_steps(store, first, 9) is None
    report_steps(store, second, 2, 3, 4)
    assert [step.step for step in fetch_rows(store, Step)] == [1, 2, 3, 4]


def test_unexpired_lease_is_not_reaped(store):
    add_runs(store, add_workspace(store, "lab"))
    claim_run(store)
    assert not reap_runs(store)


def test_run_fails_after_max_crashes(store):
    add_runs(store, add_workspace(store, "lab"))
    while claim_run(store, lease_seconds=-1):
        reap_runs(store)
    (run,) = fetch_rows(store, Run)
    assert (run.status, run.attempt, run.error_code) == ("failed", 3, "crashed")


def test_concurrent_cancel_and_finish_have_one_winner(store):
    def finish(claimed):
        with store.database.write() as session:
            if run := attempts.renew_leases(session, [claimed], 600).get(claimed.id):
                attempts.finish_run(run, "succeeded")
        return run is not None

    def cancel(claimed):
        with store.database.write() as session:
            runs.cancel_runs(session, Run.id == claimed.id)

    add_runs(store, add_workspace(store, "lab"), 20)
    with ThreadPoolExecutor(2) as pool:
        for number, claimed in enumerate(drain_queue(store)):
            actions = (finish, cancel) if number % 2 else (cancel, finish)
            results = {action: pool.submit(action, claimed) for action in actions}
            results[cancel].result()
            expected = "succeeded" if results[finish].result() else "canceled"
            assert fetch_rows(store, Run, Run.id == claimed.id)[0].status == expected


def test_auto_runs_are_reassigned_when_device_has_no_worker(store):
    workspace_id = add_workspace(store, "lab")
    for requested_device in ("auto", "cuda"):
        add_runs(store, workspace_id, spec={"device": requested_device}, device="cuda")
    cpu, gpu = (Worker(host="host", device=device, slots=1) for device in ("cpu", "cuda"))
    send_heartbeat(store, gpu)
    send_heartbeat(store, cpu)
    assert [run.device for run in fetch_rows(store, Run)] == ["cuda", "cuda"]
    with store.database.write() as session:
        session.get(Worker, gpu.id).lease = database_time() - 1
    send_heartbeat(store, cpu)
    assert [run.device for run in fetch_rows(store, Run)] == ["cpu", "cuda"]


def test_stalled_pipeline_transaction_is_terminated(postgres, tmp_path):
    url = postgres.create_database()
    store = Deployment(tmp_path, database_url=url).store
    store.migrate()
    add_runs(store, add_workspace(store, "lab"))
    claim_run(store, lease_seconds=-1)
    frozen = psycopg.connect(url, application_name="kansmith").pgconn
    frozen.enter_pipeline_mode()
    frozen.send_query_params(b"UPDATE runs SET step = 1", None)
    frozen.send_flush_request()
    frozen.flush()
    frozen.get_result()
    assert not reap_runs(store)
    short_lease_store = Deployment(tmp_path, database_url=url, lease_seconds=1).store
    wait_until(
        lambda: send_heartbeat(short_lease_store, Worker(host="host", device="cpu", slots=1)),
        interval=0.1,
    )
    (run,) = fetch_rows(store, Run)
    assert (run.status, run.step) == ("queued", 0)
