"""Alembic migrations, which alone create and alter tables."""
