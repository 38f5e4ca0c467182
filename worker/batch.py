"""Supervise a batch of claimed runs: relay the child's reports to SQL and renew the leases.

A run that trains alone is a batch of one.
"""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from kan_store import attempts
from kan_store.database import TRANSIENT_ERRORS
from kan_store.store import Store
from kan_store.tables import Dataset, Model, Run
from worker.attempt import Attempt
from worker.messages import (
    Checkpointed,
    Failed,
    FoldScored,
    Ready,
    Report,
    Stepped,
    Stop,
    Train,
    Trained,
)
from worker.slot import ChildExitError, Slot

log = logging.getLogger(__name__)

_FLUSH_INTERVAL_SECONDS = 0.25
"""Between writes to SQL, which also renew the leases and detect cancellations."""
_STOP_TIMEOUT_SECONDS = 3
"""For the child to become idle after its last run has ended, before it is killed."""


class BatchSupervisor:
    def __init__(
        self, store: Store, slot: Slot, claimed: Sequence[Attempt], stopping: threading.Event
    ) -> None:
        self._store = store
        self._slot = slot
        self._stopping = stopping
        self._attempts = {attempt.run.id: attempt for attempt in claimed}
        """By run id. An attempt is removed when its outcome is committed or its lease is lost."""
        self._has_received_step = False
        self._needs_restart = False

    def train_runs(self) -> None:
        """Return once every run has ended or been requeued, and the slot can be used again."""
        for attempt in self._attempts.values():
            _log_run_event("run started", attempt.run, batch_run_count=len(self._attempts))
        if (command := self._create_command()).jobs:
            self._slot.send_command(command)
        try:
            self._relay_reports()
        except ChildExitError as error:
            log.warning("training child exited", extra={"cause": str(error)})
            self._needs_restart = True
            for attempt in self._attempts.values():
                attempt.mark_crashed(str(error))
        while self._attempts and not self._flush_reports():
            if self._stopping.wait(_FLUSH_INTERVAL_SECONDS):
                break  # The leases will expire instead.
        if not self._stopping.is_set() and (self._needs_restart or not self._wait_until_idle()):
            self._slot.restart_child()

    def _create_command(self) -> Train:
        run = next(iter(self._attempts.values())).run
        dataset = Dataset(id=run.dataset_id, workspace_id=run.workspace_id)
        parent = Model(id=run.parent_model_id, workspace_id=run.workspace_id)
        return Train(
            dataset_blob=dataset.blob if run.dataset_id else None,
            parent_blob=parent.blob if run.parent_model_id else None,
            jobs=[each.create_job() for each in self._attempts.values() if not each.has_outcome],
        )

    def _relay_reports(self) -> None:
        """Relay reports until every remaining attempt has an outcome."""
        settings = self._store.settings
        deadline = time.monotonic() + settings.max_run_seconds + settings.lease_seconds
        next_flush = time.monotonic() + _FLUSH_INTERVAL_SECONDS
        while self._attempts:
            if self._stopping.is_set():
                for attempt in self._attempts.values():
                    attempt.mark_released()
                return
            if time.monotonic() > deadline:
                for attempt in self._attempts.values():
                    attempt.mark_timed_out()
                return
            report = self._slot.receive_report(max(next_flush - time.monotonic(), 0))
            if (report and self._buffer_report(report)) or time.monotonic() >= next_flush:
                self._flush_reports()  # If the database is down, training continues.
                next_flush = time.monotonic() + _FLUSH_INTERVAL_SECONDS

    def _buffer_report(self, report: Report) -> bool:
        """Pass `report` to its attempt. Return whether to flush without waiting for more."""
        if isinstance(report, Failed) and report.affects_process:
            self._needs_restart = True
        if isinstance(report, Ready) or not (attempt := self._attempts.get(report.run_id)):
            return False
        match report:
            case Stepped(step=step):
                attempt.steps.append(step)
                is_first_step, self._has_received_step = not self._has_received_step, True
                return is_first_step
            case Checkpointed(blob=blob):
                attempt.checkpoint = blob
            case Trained():
                attempt.mark_trained(report)
            case FoldScored():
                attempt.mark_fold_scored(report)
            case Failed():
                attempt.mark_failed(report)
        return True

    def _flush_reports(self) -> bool:
        """Write the buffered reports in one transaction. Return False if the database is down.

        The files of an attempt that has lost its lease are left to the sweep: a commit whose
        acknowledgement was lost looks the same from here, and then a row refers to them.
        """
        claimed = [attempt.run for attempt in self._attempts.values()]
        obsolete_blobs: set[str] = set()
        try:
            with self._store.database.write() as session:
                held = attempts.renew_leases(session, claimed, self._store.settings.lease_seconds)
                for run_id, run in held.items():
                    obsolete_blobs |= self._attempts[run_id].write_reports(session, run)
        except TRANSIENT_ERRORS:
            return False
        for run in claimed:
            self._attempts[run.id].steps.clear()
            if (current := held.get(run.id)) is None:
                self._remove_attempt("run canceled or taken over", run)
            elif current.status != "running":
                self._remove_attempt(f"run {current.status}", current)
        if requeued_count := sum(run.status == "queued" for run in held.values()):
            self._store.queue.notify_workers(self._slot.device, requeued_count)
        for blob in obsolete_blobs:
            self._store.blobs.discard(blob)
        return True

    def _remove_attempt(self, message: str, run: Run) -> None:
        _log_run_event(message, run, code=run.error_code)
        del self._attempts[run.id]
        self._slot.send_command(Stop(run_id=run.id))  # No effect if the child has finished it.

    def _wait_until_idle(self) -> bool:
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        with suppress(ChildExitError):
            while time.monotonic() < deadline:
                if self._slot.wait_until_ready(0.1):
                    return True
        return False


def _log_run_event(message: str, run: Run, **fields: object) -> None:
    log.info(message, extra={"run_id": run.id, "attempt": run.attempt, **fields})
