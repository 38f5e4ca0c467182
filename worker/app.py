"""The worker process: Celery delivers its messages, and each free slot trains queued runs."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import LifoQueue

from sqlalchemy import delete

from kan_store import attempts
from kan_store.blobs import StorageError
from kan_store.database import TRANSIENT_ERRORS
from kan_store.queue import QUEUES, TASK
from kan_store.store import Store
from kan_store.sweep import sweep_store
from kan_store.tables import Worker, utc_now
from worker import EXIT_CANNOT_START
from worker.attempt import Attempt
from worker.batch import BatchSupervisor
from worker.heartbeat import send_heartbeat
from worker.slot import ChildExitError, Slot

log = logging.getLogger(__name__)

_MAX_SWEEP_INTERVAL_SECONDS = 600


class WorkerApp:
    def __init__(
        self, store: Store, slots: Sequence[Slot], heartbeat_file: Path | None = None
    ) -> None:
        self.stopping = threading.Event()
        self._store = store
        self._heartbeat_file = heartbeat_file
        self._exit_status = 0
        self._last_progress_time = 0.0
        """The last heartbeat at which either no slot was free or no run was queued."""
        self._slots = slots
        self._free_slots: LifoQueue[Slot] = LifoQueue()
        self._worker = Worker(
            created_at=utc_now(),
            host=socket.gethostname(),
            device=slots[0].device,
            slots=len(slots),
        )

    def run_until_stopped(self) -> int:
        """Train until SIGTERM, SIGINT or `stopping`, requeue any runs, and return the status."""
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            # In a new thread, because the handler may interrupt this one inside the event's lock.
            signal.signal(
                signal_number, lambda *_: threading.Thread(target=self.stopping.set).start()
            )
        try:
            if all(self._wait_for_child(slot) for slot in self._slots):
                self._serve_queue()
        finally:
            for slot in self._slots:
                slot.close()
        return self._exit_status

    def _serve_queue(self) -> None:
        settings = self._store.settings
        for slot in self._slots:
            self._free_slots.put(slot)
        self._last_progress_time = time.monotonic()
        self._start_thread(self._consume_messages)
        sweep = partial(sweep_store, self._store)
        sweep_interval = min(settings.orphan_seconds, _MAX_SWEEP_INTERVAL_SECONDS)
        self._start_thread(partial(self._run_periodically, sweep, sweep_interval))
        log.info("worker ready", extra={"worker_id": self._worker.id})
        self._run_periodically(self._send_heartbeat, min(settings.lease_seconds / 4, 1))
        for _ in self._slots:  # Wait until each slot has released its runs.
            self._free_slots.get()
        with suppress(*TRANSIENT_ERRORS), self._store.database.write() as session:
            session.execute(delete(Worker).where(Worker.id == self._worker.id))

    def _send_heartbeat(self) -> None:
        has_queued_runs = send_heartbeat(self._store, self._worker)
        if self._heartbeat_file:
            self._heartbeat_file.touch()
        if not has_queued_runs or self._free_slots.empty():
            self._last_progress_time = time.monotonic()
        elif time.monotonic() - self._last_progress_time < self._store.settings.lease_seconds:
            self._store.queue.notify_workers(self._worker.device)  # A message may have been lost.
        else:
            log.warning("no message from the broker, so runs are claimed without it")
            threading.Thread(target=self._drain_queue, daemon=True).start()

    def _consume_messages(self) -> None:
        celery = self._store.queue.celery
        celery.set_default()  # The pool's threads look their task up in the default app.

        @celery.task(name=TASK, shared=False)
        def train_queued_runs() -> None:
            self._drain_queue()

        celery.WorkController(
            hostname=self._worker.id,
            queues=[QUEUES[self._worker.device]],
            pool_cls="threads",
            concurrency=len(self._slots),
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        ).start()

    def _drain_queue(self) -> None:
        """The Celery task. It claims runs until none is queued, so any one message is enough."""
        if self.stopping.is_set():
            return
        slot = self._free_slots.get()
        try:
            # Wait first, so that no run is claimed that another worker could start sooner.
            while self._wait_for_child(slot) and (claimed := self._claim_runs(slot)):
                BatchSupervisor(self._store, slot, claimed, self.stopping).train_runs()
        except Exception:
            log.exception("batch supervision failed")  # Its leases will expire.
            slot.restart_child()
        finally:
            self._free_slots.put(slot)

    def _wait_for_child(self, slot: Slot) -> bool:
        """Wait until the slot's child can train. Return False if the worker is stopping."""
        while not self.stopping.is_set():
            try:
                if slot.wait_until_ready(0.1):
                    return True
            except ChildExitError as error:
                log.error("training child did not start", extra={"cause": str(error)})
                if error.status < 0:
                    slot.restart_child()
                else:  # It was not killed by a signal, so the next child would exit too.
                    self._request_stop(EXIT_CANNOT_START)
        return False

    def _claim_runs(self, slot: Slot) -> list[Attempt]:
        settings = self._store.settings
        try:
            with self._store.database.write() as session:
                runs = attempts.claim_runs(
                    session,
                    slot.device,
                    self._worker.id,
                    settings.lease_seconds,
                    slot.max_run_count,
                )
                return [
                    Attempt(run, settings, attempts.fetch_fold_runs(session, run)) for run in runs
                ]
        except TRANSIENT_ERRORS:
            return []  # The heartbeat sends another message.

    def _run_periodically(self, task: Callable[[], None], interval: float) -> None:
        while not self.stopping.is_set():
            try:
                task()
            except StorageError as error:
                log.warning("periodic task postponed", extra={"error": str(error)})
            except TRANSIENT_ERRORS as error:
                log.warning("periodic task postponed", extra={"error": type(error).__name__})
            self.stopping.wait(interval)

    def _start_thread(self, target: Callable[[], None]) -> None:
        """Run `target` in a thread. If it ends, the worker exits so that it can be restarted."""

        def run_target() -> None:
            try:
                target()
            except Exception:
                log.exception("worker thread failed")
            finally:
                self._request_stop(1)

        threading.Thread(target=run_target, daemon=True).start()

    def _request_stop(self, exit_status: int) -> None:
        if not self.stopping.is_set():
            self._exit_status = exit_status
            self.stopping.set()
