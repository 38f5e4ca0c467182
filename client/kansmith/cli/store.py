"""Open a server's settings and store. They are imported lazily, as a client may lack them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kan_store.settings import Settings
    from kan_store.store import Store


def read_settings(**overrides: Any) -> Settings:
    try:
        from kan_store import logs
        from kan_store.settings import Settings
    except ModuleNotFoundError:
        raise SystemExit("Only the client is installed. A server needs the full package.") from None
    try:
        settings = Settings(**overrides)
    except ValueError as error:
        raise SystemExit(f"Check the KANSMITH_ variables. {error}") from None
    logs.configure_logging(settings.log_level)
    return settings


def open_store(
    settings: Settings | None = None, *, migrate: bool = False, own_storage: bool = False
) -> Store:
    """Open the store, or exit with the reason why it cannot be used.

    Args:
        settings: Read from the environment by default.
        migrate: Migrate the database, instead of requiring that it is up to date.
        own_storage: Require that the file storage belongs to the database, or to none yet.
    """
    settings = settings or read_settings()
    from kan_store.ownership import ensure_ownership
    from kan_store.store import Store

    with exit_on_store_error():
        store = Store(settings)
        if migrate:
            store.migrate()
        elif not store.database.is_current():
            raise SystemExit("The database is not at this version. Run `kansmith migrate`.")
        if own_storage:
            ensure_ownership(store.database, store.blobs)
    return store


@contextmanager
def exit_on_store_error() -> Iterator[None]:
    """Exit with the message alone for errors of configuration, where a traceback would not help."""
    from sqlalchemy.exc import ArgumentError

    from kan_store.blobs import StorageError
    from kan_store.database import TRANSIENT_ERRORS
    from kan_store.ownership import StorageOwnerError

    try:
        yield
    except TRANSIENT_ERRORS as error:
        raise SystemExit(f"Cannot use the database: {error.__cause__}") from None
    except (ValueError, OSError, StorageOwnerError, ArgumentError) as error:
        raise SystemExit(str(error)) from None
    except StorageError as error:
        raise SystemExit(f"Cannot use the file storage: {error}") from None
