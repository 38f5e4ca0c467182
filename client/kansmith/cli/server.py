"""The commands that run a server. They import it lazily, as only the client may be installed."""

import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kansmith.cli.store import exit_on_store_error, open_store, read_settings

if TYPE_CHECKING:
    from kan_store.settings import Settings
    from kan_store.store import Store
    from service.server import Server

app = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")]
Gpus = Annotated[
    str,
    typer.Option(
        help="GPUs to train on, one slot each, such as 0,1: UUIDs, or indices into "
        "CUDA_VISIBLE_DEVICES if that is set."
    ),
]


@app.command()
def serve(host: Host = "127.0.0.1", port: Port = 8000, gpus: Gpus = "") -> None:
    """Run the API and a worker together. Needs no Redis or PostgreSQL."""
    listener, settings = _open_listener(host, port), read_settings()
    with _run_embedded(settings, [(), _resolve_gpus(gpus)] if gpus else [()]) as (store, secret):
        _run_api(store, listener, secret)


@app.command()
def api(host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Run the API alone."""
    listener = _open_listener(host, port)
    store = open_store(own_storage=True)
    from kan_store.initial_key import adopt_key, ensure_local_key, has_keys

    with exit_on_store_error():
        secret = adopt_key(store) or (None if has_keys(store) else ensure_local_key(store))
    _run_api(store, listener, secret)


@app.command()
def worker(
    gpus: Gpus = "",
    heartbeat: Annotated[
        Path | None, typer.Option(help="A file to touch after each successful heartbeat.")
    ] = None,
) -> None:
    """Run a worker alone: for the CPU queue, or with --gpus for the GPU queue."""
    store = open_store(own_storage=True)
    from worker.app import WorkerApp
    from worker.slot import open_slots

    slots = open_slots(store.settings, _resolve_gpus(gpus))
    sys.exit(WorkerApp(store, slots, heartbeat).run_until_stopped())


@contextmanager
def temporary_server(worker: bool = True) -> Iterator[tuple[str, str]]:
    """Run a quiet server on the usual home and a free port. Yields its URL and a key."""
    listener = _open_listener("127.0.0.1", 0)
    settings = read_settings(log_level="ERROR", warm_up=False)
    with (
        listener,
        _run_embedded(settings, [()] if worker else []) as (store, secret),
        _create_server(store, listener).serve_in_background(),
    ):
        yield _get_url(listener), secret


@contextmanager
def _run_embedded(
    settings: Settings, gpu_lists: Sequence[Sequence[str]]
) -> Iterator[tuple[Store, str]]:
    """Yield a migrated store and a key, with a worker for each GPU list (empty for the CPU)."""
    from worker.attached import run_attached_worker

    with ExitStack() as workers:
        for gpus in gpu_lists:  # First, as they take longest to start.
            workers.enter_context(run_attached_worker(settings, gpus))
        store = open_store(settings, migrate=True, own_storage=True)
        from kan_store.initial_key import adopt_key, ensure_local_key

        yield store, adopt_key(store) or ensure_local_key(store)


def _resolve_gpus(option: str) -> list[str]:
    from worker.gpus import resolve_gpus

    try:
        return resolve_gpus(option, os.environ.get("CUDA_VISIBLE_DEVICES"))
    except ValueError as error:
        raise SystemExit(str(error)) from None


def _run_api(store: Store, listener: socket.socket, secret: str | None) -> None:
    # uvicorn raises the signal again once it has shut down; this lets the workers be waited for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server, url = _create_server(store, listener), _get_url(listener)
    from service.server import build_startup_message

    with _publish_url(url, store.settings):
        typer.echo(build_startup_message(store, url, secret, private=sys.stdout.isatty()))
        server.serve_until_stopped()


def _create_server(store: Store, listener: socket.socket) -> Server:
    from kan_store.scratch import remove_abandoned_scratch
    from kan_store.startup import freeze_allocations

    remove_abandoned_scratch()  # The uploads of a killed API process.
    with freeze_allocations():
        from service.server import Server

        return Server(store, listener)


@contextmanager
def _publish_url(url: str, settings: Settings) -> Iterator[None]:
    """Write `url` to the home for local clients, which trust the file only while it is locked."""
    import fcntl

    with ExitStack() as stack:
        with suppress(OSError):  # An API on PostgreSQL, Redis and S3 needs no writable home.
            path = settings.get_home_path("url")
            file = stack.enter_context(
                tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False)
            )
            fcntl.flock(file, fcntl.LOCK_EX)
            print(url, end="", file=file, flush=True)
            Path(file.name).replace(path)
        yield


def _open_listener(host: str, port: int) -> socket.socket:
    """Bind before start-up, so that a port conflict fails fast and early requests are queued."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SystemExit(f"Cannot listen: {error.strerror}. Try another --port.") from None


def _get_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
