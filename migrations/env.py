"""Run the migrations on the connection that `kan_store.database.create_alembic_config` receives."""

from alembic import context

from kan_store.tables import Base

context.configure(connection=context.config.attributes["connection"], target_metadata=Base.metadata)
context.run_migrations()
