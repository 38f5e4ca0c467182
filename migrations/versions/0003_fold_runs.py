"""Add the runs that train the folds of a cross-validation."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # No batch mode here: on SQLite it drops the old table, which would cascade to `steps`.
    op.add_column("runs", sa.Column("parent_run_id", sa.String(), nullable=True))
    op.add_column("runs", sa.Column("fold", sa.BigInteger(), nullable=True))
    op.add_column("runs", sa.Column("fold_result", sa.JSON(none_as_null=True), nullable=True))
    op.create_index("ix_runs_parent_run_id_status", "runs", ["parent_run_id", "status"])
