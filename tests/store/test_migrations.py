"""The migrations create exactly the tables that the code describes, and keep stored rows."""

from alembic import command
from sqlalchemy import MetaData, insert, text

from kan_engine.spec.run import RunSpec
from kan_store.database import create_alembic_config
from kan_store.tables import Base, Key, Run, Step, Worker, Workspace, utc_now
from tests.support.jobs import TASK
from tests.support.rows import add_workspace, claim_run, fetch_rows
from worker.heartbeat import send_heartbeat


def test_migrated_schema_matches_tables(store):
    with store.database.engine.connect() as connection:
        command.check(create_alembic_config(connection))


def test_repeated_migration_keeps_rows_and_time_zone(store):
    add_workspace(store, "lab")
    store.migrate()
    (workspace,) = fetch_rows(store, Workspace)
    assert workspace.created_at.utcoffset().total_seconds() == 0
    assert workspace.created_at <= utc_now()


def test_other_revision_is_not_current(store):
    assert store.database.is_current()
    with store.database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = 'other'"))
    assert not store.database.is_current()


def populate_revision_0001(connection):
    Base.metadata.drop_all(connection)
    connection.execute(text("DROP TABLE alembic_version"))
    command.upgrade(create_alembic_config(connection), "0001")
    (metadata := MetaData()).reflect(connection)

    def insert_row(table, **values):
        values |= {"created_at": utc_now(), "workspace_id": "ws"}
        known = {name: value for name, value in values.items() if name in metadata.tables[table].c}
        connection.execute(insert(metadata.tables[table]).values(known))

    insert_row("workspaces", id="ws", name="default")
    for index, name in enumerate(("local", "first", "sign-in link")):
        key = {"id": f"key_{index}", "digest": str(index), "name": name, "access": "write"}
        insert_row("keys", **key, expires_at=utc_now() if name == "sign-in link" else None)
    for turn, device in enumerate(("auto", "cuda")):
        spec = RunSpec(task=TASK, device=device).model_dump(mode="json")
        spec["split"]["test"] = {"column": "a", "value": "\x00"}
        state = {"status": "queued", "device": "cuda", "attempt": 0, "crashes": 0, "step": 1}
        insert_row("runs", id=f"run_{device}", spec=spec, turn=turn, **state)
    insert_row("steps", run_id="run_auto", step=1, stage="fit", seconds=0)


def test_revision_0001_with_nul_in_specs_is_migrated_and_scheduled(store):
    with store.database.engine.begin() as connection:
        populate_revision_0001(connection)
    store.migrate()
    keys = [(key.name, key.operator) for key in fetch_rows(store, Key)]
    assert keys == [("local", True), ("first", False)]
    assert len(fetch_rows(store, Step)) == 1
    assert send_heartbeat(store, Worker(host="host", device="cpu", slots=1))
    assert [run.device for run in fetch_rows(store, Run)] == ["cpu", "cuda"]
    assert claim_run(store).spec.split.test.value == "\x00"
