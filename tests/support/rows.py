"""Rows inserted directly into a store, for tests that need no training."""

from sqlalchemy import select

from kan_engine.spec.columns import Profile
from kan_engine.spec.run import RunSpec
from kan_store import attempts, keys, runs
from kan_store.tables import Dataset, Run
from tests.support.jobs import TASK


def add_workspace(store, name):
    with store.database.write() as session:
        return keys.get_or_create_workspace(session, name).id


def add_runs(store, workspace_id, count=1, spec=None, **columns):
    columns = {"spec": RunSpec(task=TASK, **spec or {}), "device": "cpu"} | columns
    created = [Run(workspace_id=workspace_id, **columns) for _ in range(count)]
    with store.database.write() as session:
        runs.enqueue_runs(session, created)
    return created


def add_dataset(store, workspace_id, content=b"rows"):
    metadata = {"profile": Profile(rows=0, columns=()), "read_as": {}, "notices": []}
    dataset = Dataset(workspace_id=workspace_id, name="table", rows=0, bytes=0, **metadata)
    store.blobs.put(dataset.blob, content)
    with store.database.write() as session:
        session.add(dataset)
    return dataset


def claim_batch(store, max_run_count, device="cpu", lease_seconds=600):
    with store.database.write() as session:
        return attempts.claim_runs(session, device, "worker", lease_seconds, max_run_count)


def claim_run(store, **options):
    return next(iter(claim_batch(store, max_run_count=1, **options)), None)


def fetch_rows(store, table, *conditions):
    with store.database.read() as session:
        return session.scalars(
            select(table).where(*conditions).order_by(*table.__table__.primary_key)
        ).all()


def list_blobs(store, prefix):
    return {name for batch in store.blobs.list_files(prefix) for name in batch}
