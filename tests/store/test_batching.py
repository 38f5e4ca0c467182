"""Which runs are claimed as one batch, and how a batch's members fail independently."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kan_engine.spec.run import RunSpec
from kan_store import attempts, batching, runs
from kan_store.tables import Comparison, Run
from tests.support.jobs import NETWORK, ODE_TASK, TASK
from tests.support.rows import add_workspace, claim_batch, fetch_rows
from worker.attempt import Attempt
from worker.messages import Failed

LM_SPEC = {"task": TASK, "network": NETWORK, "training": {"optimizer": "lm"}}


def add_comparison(store, workspace_name, seed_count, grids=(5,)):
    workspace_id = add_workspace(store, workspace_name)
    with store.database.write() as session:
        session.add(comparison := Comparison(workspace_id=workspace_id, spec={}))
        session.flush()
        columns = {"workspace_id": workspace_id, "comparison_id": comparison.id, "device": "cpu"}
        queued = [
            Run(spec=RunSpec(**LM_SPEC | {"network": NETWORK | {"grid": grid}}, seed=s), **columns)
            for grid in grids
            for s in range(seed_count)
        ]
        runs.enqueue_runs(session, queued)
    return queued


def drain_batches(store, max_run_count):
    return list(iter(lambda: claim_batch(store, max_run_count), []))


@pytest.mark.parametrize(
    ("spec", "columns", "expected"),
    [
        ({}, {}, True),
        ({}, {"comparison_id": None}, False),
        ({}, {"crashes": 1}, False),
        ({"network": None}, {}, False),
        ({"network": {"grid": 7}}, {}, False),
        ({"training": {"optimizer": "adam"}}, {}, False),
        ({"formula": True}, {}, False),
        ({"task": ODE_TASK}, {}, False),
    ],
)
def test_only_given_networks_under_lm_share_a_batch(spec, columns, expected):
    columns = {"comparison_id": "cmp", "crashes": 0} | columns
    first, second = (Run(spec=RunSpec(**LM_SPEC | spec, seed=s), **columns) for s in (0, 1))
    assert batching.can_share_batch(first, second) == expected


@pytest.mark.parametrize("column", ["comparison_id", "dataset_id", "parent_model_id"])
def test_runs_with_different_inputs_do_not_share_a_batch(column):
    columns = {"spec": RunSpec(**LM_SPEC), "comparison_id": "cmp", "crashes": 0}
    assert not batching.can_share_batch(Run(**columns), Run(**columns | {column: "other"}))


def test_batch_holds_seeds_of_one_network_up_to_the_limit(store):
    add_comparison(store, "lab", 5, grids=(3, 4))
    batches = drain_batches(store, 4)
    assert [[run.spec.seed for run in batch] for batch in batches] == [[0, 1, 2, 3], [4]] * 2
    assert [run.batch_run_count for run in fetch_rows(store, Run)] == [4, 4, 4, 4, 1] * 2


def test_concurrent_batch_claims_do_not_overlap(store):
    queued = add_comparison(store, "lab", 20, grids=(3, 4))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(drain_batches, [store] * 4, [3] * 4))
    claimed_ids = [run.id for batches in results for batch in batches for run in batch]
    assert sorted(claimed_ids) == [run.id for run in queued]


@settings(max_examples=6)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=3), st.integers(2, 4))
def test_workspace_leads_by_at_most_one_batch(store, seed_counts, max_run_count):
    queued = [run for i, n in enumerate(seed_counts) for run in add_comparison(store, str(i), n)]
    remaining, served = Counter(run.workspace_id for run in queued), Counter()
    for batch in drain_batches(store, max_run_count):
        workspace_id = batch[0].workspace_id
        assert served[workspace_id] == min(served[each] for each in +remaining)
        served[workspace_id] += len(batch)
        remaining[workspace_id] -= len(batch)
    assert not +remaining


def test_expired_batch_is_retried_one_run_at_a_time(store):
    add_comparison(store, "lab", 3)
    claim_batch(store, 3, lease_seconds=-1)
    with store.database.write() as session:
        attempts.reap_expired_leases(session, max_crashes=1)
    assert [len(batch) for batch in drain_batches(store, 3)] == [1, 1, 1]


def test_process_failure_in_batch_requeues_and_input_error_fails(store):
    add_comparison(store, "lab", 4)
    batch = claim_batch(store, 4)
    with store.database.write() as session:
        held = attempts.renew_leases(session, batch, 600)
        for run, code in zip(batch, ("out_of_memory", "internal_error", "bad_input"), strict=False):
            attempt = Attempt(run, store.settings)
            attempt.mark_failed(Failed(run_id=run.id, code=code, detail="A NUL: \x00"))
            attempt.write_reports(session, held[run.id])
    statuses = [run.status for run in fetch_rows(store, Run)]
    assert statuses == ["queued", "queued", "failed", "running"]


def test_canceling_a_comparison_does_not_deadlock_with_lease_renewal(store):
    def renew(batch):
        for _ in range(3):
            with store.database.write() as session:
                attempts.renew_leases(session, batch[::-1], 600)

    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            add_comparison(store, "lab", 16)
            renewal = pool.submit(renew, batch := claim_batch(store, 16))
            with store.database.write() as session:
                runs.cancel_runs(session, Run.comparison_id == batch[0].comparison_id)
            renewal.result()
    assert {run.status for run in fetch_rows(store, Run)} == {"canceled"}
