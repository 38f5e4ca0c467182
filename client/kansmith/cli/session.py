"""Shared by all commands: opening a client, resolving ids, and exit codes."""

import gc
import os
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kansmith import credentials
from kansmith.cli import output
from kansmith.cli.server import temporary_server
from kansmith.client import Client
from kansmith.errors import (
    KansmithError,
    KansmithWarning,
    RequestRefused,
    RunFailed,
    ServerUnavailable,
    WaitTimeout,
)
from kansmith.models import Model
from kansmith.resources import Collection

EXIT_FAILED, EXIT_REFUSED, EXIT_UNAVAILABLE, EXIT_TIMED_OUT, EXIT_INTERRUPTED = 1, 2, 3, 4, 130


def get_exit_code(error: KansmithError) -> int:
    codes = {
        RunFailed: EXIT_FAILED,
        ServerUnavailable: EXIT_UNAVAILABLE,
        WaitTimeout: EXIT_TIMED_OUT,
    }
    return next((code for kind, code in codes.items() if isinstance(error, kind)), EXIT_REFUSED)


@contextmanager
def open_client(*, worker: bool = False, persistent: bool = False) -> Iterator[Client]:
    """Yield a client of the configured or running server, or else of a temporary server.

    Args:
        worker: Give the temporary server a worker.
        persistent: Fail rather than start a temporary server.
    """
    has_server = os.environ.get("KANSMITH_URL") or credentials.find_local_server()
    with ExitStack() as stack:
        stack.enter_context(_print_server_warnings())
        if has_server or persistent or find_spec("kan_store") is None:
            yield stack.enter_context(Client())
            return
        # Otherwise garbage collection of the server's modules takes half a second at exit.
        stack.callback(gc.freeze)
        # These signals must unwind like Ctrl-C, or the run would stay queued for the next command.
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if (previous_handler := signal.getsignal(signal_number)) != signal.SIG_IGN:
                signal.signal(signal_number, signal.default_int_handler)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stack.enter_context(Client(*stack.enter_context(temporary_server(worker))))


@contextmanager
def _print_server_warnings() -> Iterator[None]:
    """Print each `KansmithWarning` as a message, without Python's file name and source line."""
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if issubclass(category, KansmithWarning):
            output.print_warnings([str(message)])
        else:
            show_other_warning(message, category, *details)

    with warnings.catch_warnings(action="always", category=KansmithWarning):
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield


def get_collection(client: Client, id: str) -> Collection[Any]:
    """Choose the collection by the id's prefix. Any other name is a model alias."""
    collections: dict[str, Any] = {
        "ds": client.datasets,
        "run": client.runs,
        "cmp": client.comparisons,
    }
    match = re.fullmatch(r"(ds|run|cmp)_[0-9a-f]{8,}", id)
    return collections[match[1]] if match else client.models


def is_dataset_id(source: str) -> bool:
    return source.startswith("ds_") and not Path(source).exists()


def find_model(client: Client, name: str) -> Model:
    """Fetch a model by its id, its alias, or the id of its run."""
    if get_collection(client, name) is not client.runs:
        return client.models.get(name)
    run = client.runs.get(name)
    if not run.ended:
        raise RequestRefused("run_not_ended", f"Run {run.id} is still {run.status}.", 409)
    return run.wait()
