"""Add batched runs, operator keys, key issuers and the storage owner."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _upgrade_runs()
    _upgrade_keys()
    storage_owner = op.create_table(
        "storage_owner",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_storage_owner"),
    )
    op.bulk_insert(storage_owner, [{"id": f"db_{secrets.token_hex(12)}", "generation": 0}])


def _upgrade_runs() -> None:
    # No batch mode here: on SQLite it drops the old table, which would cascade to `steps`.
    op.add_column(
        "runs", sa.Column("batch_run_count", sa.BigInteger(), nullable=False, server_default="1")
    )
    op.add_column(
        "runs", sa.Column("any_device", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    runs = sa.table(
        "runs",
        sa.column("id"),
        sa.column("status"),
        sa.column("spec", sa.JSON()),
        sa.column("any_device", sa.Boolean()),
    )
    # Specs are parsed in Python, because PostgreSQL's JSON operators reject an escaped NUL.
    active = sa.select(runs.c.id, runs.c.spec).where(runs.c.status.in_(("queued", "running")))
    for run_id, spec in op.get_bind().execute(active).all():
        if spec["device"] == "auto":
            op.execute(runs.update().where(runs.c.id == run_id).values(any_device=True))


def _upgrade_keys() -> None:
    with op.batch_alter_table("keys") as batch:
        batch.add_column(sa.Column("issuer_id", sa.String(), nullable=True))
        batch.add_column(
            sa.Column("operator", sa.Boolean(), nullable=False, server_default=sa.false())
        )
        batch.create_foreign_key(
            "fk_keys_issuer_id", "keys", ["issuer_id"], ["id"], ondelete="SET NULL"
        )
        batch.create_index("ix_keys_issuer_id", ["issuer_id"])
    keys = sa.table(
        "keys",
        sa.column("id"),
        sa.column("name"),
        sa.column("expires_at"),
        sa.column("operator", sa.Boolean()),
    )
    # A pending sign-in link has no recorded issuer, so revoking its key could not revoke it.
    op.execute(keys.delete().where(keys.c.name == "sign-in link", keys.c.expires_at.is_not(None)))
    # Only the oldest key is known to come from the operator: any client can choose a key's name.
    oldest_id = op.get_bind().scalar(sa.select(sa.func.min(keys.c.id)))
    is_initial_key = (keys.c.id == oldest_id) & keys.c.name.in_(("first", "local"))
    op.execute(keys.update().where(is_initial_key).values(operator=True))
