"""A cross-validated run waits for its folds, which are queued, reaped and canceled as runs."""

from kan_store import attempts, runs
from kan_store.tables import Run
from tests.support.rows import add_runs, add_workspace, claim_run, fetch_rows

SPEC = {"split": {"folds": 2}}


def finish_attempt(store, claimed):
    with store.database.write() as session:
        for run in attempts.renew_leases(session, [claimed], 600).values():
            attempts.finish_run(run, "succeeded")


def test_run_is_claimed_after_its_last_fold_even_if_worker_dies(store):
    (run,) = add_runs(store, add_workspace(store, "lab"), spec=SPEC)
    first, abandoned = claim_run(store), claim_run(store, lease_seconds=-1)
    assert [(each.parent_run_id, each.fold) for each in (first, abandoned)] == [
        (run.id, 0),
        (run.id, 1),
    ]
    finish_attempt(store, first)
    assert claim_run(store) is None
    with store.database.write() as session:
        attempts.reap_expired_leases(session, max_crashes=3)
    retried = claim_run(store)
    assert (retried.id, retried.attempt) == (abandoned.id, 2)
    finish_attempt(store, abandoned)
    assert claim_run(store) is None
    finish_attempt(store, retried)
    assert claim_run(store).id == run.id


def test_cancel_and_delete_reach_only_own_folds(store):
    canceled, deleted, kept = add_runs(store, add_workspace(store, "lab"), 3, spec=SPEC)
    claim_run(store)
    with store.database.write() as session:
        runs.cancel_runs(session, Run.id == canceled.id)
        runs.delete_runs(session, Run.id == deleted.id)
    statuses = [(row.parent_run_id or row.id, row.status) for row in fetch_rows(store, Run)]
    assert sorted(statuses) == [(canceled.id, "canceled")] * 3 + [(kept.id, "queued")] * 3
