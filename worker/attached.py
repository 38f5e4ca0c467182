"""A worker process that lives as long as the process that started it, for `kansmith serve`."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kan_store import logs
from kan_store.settings import Settings
from kan_store.startup import freeze_allocations
from worker import EXIT_CANNOT_START

log = logging.getLogger(__name__)


@contextmanager
def run_attached_worker(settings: Settings, gpus: Sequence[str]) -> Iterator[None]:
    """Keep a worker running. It stops when its standard input closes, however this process ends."""
    read_descriptor, write_descriptor = os.pipe()
    closing = threading.Event()

    def supervise_worker() -> None:
        command = [sys.executable, "-P", "-m", "worker.attached", *gpus]
        environment = os.environ | {
            "KANSMITH_LOG_LEVEL": settings.log_level,
            "KANSMITH_WARM_UP": str(settings.warm_up),
        }
        while True:
            # In a new session, so that Ctrl-C reaches only this process.
            status = subprocess.call(
                command, stdin=read_descriptor, env=environment, start_new_session=True
            )
            if status == EXIT_CANNOT_START:
                log.error("stopping, because the worker cannot start")
                os._exit(status)  # Runs would stay queued forever. The store is crash-safe.
            if closing.wait(1):
                return
            log.warning("restarting the worker", extra={"status": status})

    supervisor = threading.Thread(target=supervise_worker, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        closing.set()
        os.close(write_descriptor)
        supervisor.join()
        os.close(read_descriptor)


def main(gpus: Sequence[str]) -> None:
    from worker.slot import open_slots

    settings = Settings()
    logs.configure_logging(settings.log_level)
    slots = open_slots(settings, gpus)
    with freeze_allocations():  # The children start meanwhile.
        from kan_store.store import Store
        from worker.app import WorkerApp

    def wait_for_parent_exit() -> None:
        os.read(sys.stdin.fileno(), 1)
        app.stopping.set()

    try:
        app = WorkerApp(Store(settings), slots)
    except ValueError, OSError:
        sys.exit(1)  # The parent opens the same store, and reports the configuration error.
    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    sys.exit(app.run_until_stopped())


if __name__ == "__main__":
    main(sys.argv[1:])
