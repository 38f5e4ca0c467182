"""Sessions and migrations, on SQLite or PostgreSQL."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Connection, Double, Engine, create_engine, event, exc, make_url, text
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import Session
from sqlalchemy.sql.functions import FunctionElement

from kan_store.settings import Settings
from kan_store.sqlite_support import check_sqlite_support

if TYPE_CHECKING:
    from alembic.config import Config

TRANSIENT_ERRORS = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
"""The database is unreachable, busy or full, so a retry may succeed."""

DATABASE_FILE = "kansmith.db"

_MIGRATION_LOCK = 0x6B616E  # Any number that all processes agree on.

# PostgreSQL's own timeout for idle transactions misses a client that freezes within a pipeline.
_TERMINATE_STALLED_BACKENDS = text("""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = 'kansmith' AND datname = current_database()
      AND backend_xid IS NOT NULL AND wait_event_type = 'Client'
      AND state_change < clock_timestamp() - make_interval(secs => :seconds)
""")


class database_time(FunctionElement[float]):
    """Unix time by the database's clock, so that leases do not depend on workers' clocks."""

    type = Double()
    inherit_cache = True


@compiles(database_time, "sqlite")
def _compile_sqlite_time(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


@compiles(database_time, "postgresql")
def _compile_postgresql_time(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


class Database:
    """Rows stay readable after their session ends."""

    def __init__(self, settings: Settings) -> None:
        if settings.database_url:
            url = make_url(settings.database_url)
        else:
            url = URL.create("sqlite", database=str(settings.get_home_path(DATABASE_FILE)))
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.sqlite_file = Path(url.database or "").resolve() if self.is_sqlite else None
        if self.sqlite_file:
            check_sqlite_support(self.sqlite_file)
        self._stall_timeout = settings.lease_seconds
        create = _create_sqlite_engine if self.is_sqlite else _create_postgresql_engine
        self.engine = create(url)
        self._writer = self.engine.execution_options(writes=True)

    def read(self) -> Session:
        """Return a session for queries only. Use it as a context manager."""
        return Session(self.engine)

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Yield a session in one transaction. Keep it short: on SQLite it blocks other writers."""
        with Session(self._writer, expire_on_commit=False) as session, session.begin():
            yield session
        for action in session.info.get("after_commit", ()):
            action()

    @contextmanager
    def open_snapshot(self) -> Iterator[Connection]:
        """Yield a connection that reads one consistent snapshot and streams its rows."""
        with self.engine.connect().execution_options(stream_results=True) as connection:
            if not self.is_sqlite:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield connection

    def end_stalled_transactions(self) -> None:
        """Release the row locks of a process that is frozen or unreachable."""
        if not self.is_sqlite:
            with self.engine.connect() as connection:
                connection.execute(_TERMINATE_STALLED_BACKENDS, {"seconds": self._stall_timeout})

    def migrate(self) -> None:
        """Bring the tables up to date. Several processes may do so at once."""
        from alembic import command

        with self._writer.begin() as connection:
            if not self.is_sqlite:
                connection.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            command.upgrade(create_alembic_config(connection), "head")

    def is_current(self) -> bool:
        """Whether the database is at the latest revision."""
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory

        with self.engine.connect() as connection:
            head = ScriptDirectory.from_config(create_alembic_config(connection)).get_current_head()
            return MigrationContext.configure(connection).get_current_revision() == head


def call_after_commit(session: Session, action: Callable[[], object]) -> None:
    """Call `action` once the transaction of `Database.write` has been committed."""
    session.info.setdefault("after_commit", []).append(action)


def create_alembic_config(connection: Connection) -> Config:
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    location = str(resources.files("migrations")).replace("%", "%%")
    config.set_main_option("script_location", location)
    return config


def _create_sqlite_engine(url: URL) -> Engine:
    engine = create_engine(
        url,
        connect_args={"timeout": 30, "isolation_level": None},
        max_overflow=-1,
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        # Upgrading a read transaction fails at once if another has written since it began.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _create_postgresql_engine(url: URL) -> Engine:
    return create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={
            "application_name": "kansmith",
            "connect_timeout": 3,
            "tcp_user_timeout": 15_000,
        },
        pool_pre_ping=True,
        pool_size=10,
        hide_parameters=True,
    )
