"""Wake requests that wait on runs. One thread polls SQL for all of them, while any wait."""

import asyncio
import re
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request
from sqlalchemy import bindparam, select
from starlette.concurrency import run_in_threadpool

from kan_store.database import TRANSIENT_ERRORS, Database
from kan_store.tables import ACTIVE_STATUSES, Run, Status
from service.auth import reauthenticate
from service.bodies import cancel_on_disconnect

MAX_WAIT_SECONDS = 600
_MIN_POLL_SECONDS = 0.008
_MAX_POLL_DUTY_CYCLE = 0.1
"""The fraction of the time that polling may use the CPU, however many requests wait."""
_OUTAGE_POLL_SECONDS = 0.25

_STATE_QUERY = select(Run.id, Run.status, Run.step).where(
    Run.id.in_(bindparam("ids", expanding=True))
)

type RunState = tuple[Status, int]


@dataclass(eq=False)
class _Waiter:
    run_id: str
    known_state: RunState | None
    event: asyncio.Event
    loop: asyncio.AbstractEventLoop

    def should_wake(self, state: RunState | None) -> bool:
        has_ended = state is None or state[0] not in ACTIVE_STATUSES
        return has_ended or self.known_state not in (None, state)


class RunWatcher:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: set[_Waiter] = set()
        self._has_work = threading.Event()
        self.is_closed = False
        threading.Thread(target=self._poll_database, name="watcher", daemon=True).start()

    async def wait_for_end(self, run_ids: Sequence[str], timeout: float) -> None:
        """Return once all of `run_ids` have ended or are deleted, or after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while run_ids and not self.is_closed:
            # The newest run tends to end last.
            has_ended = await self.wait_for_change(max(run_ids), None, deadline - time.monotonic())
            if not has_ended or len(run_ids) == 1:
                return
            run_ids = await run_in_threadpool(self._filter_active, run_ids)

    async def wait_for_change(
        self, run_id: str, known_state: RunState | None, timeout: float
    ) -> bool:
        """Wait until the run ends or leaves `known_state`. Returns False on `timeout`."""
        if self.is_closed:
            return True
        waiter = _Waiter(run_id, known_state, asyncio.Event(), asyncio.get_running_loop())
        self._waiters.add(waiter)
        self._has_work.set()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(waiter.event.wait(), timeout)
        finally:
            self._waiters.discard(waiter)
        return waiter.event.is_set()

    def close(self) -> None:
        """Wake every waiter, so that none delays a shutdown. Call it on the event loop."""
        self.is_closed = True
        self._has_work.set()
        for waiter in self._waiters:
            waiter.event.set()

    def _filter_active(self, run_ids: Sequence[str]) -> Sequence[str]:
        with self._database.read() as session:
            rows = session.execute(_STATE_QUERY, {"ids": list(run_ids)})
            return [id for id, status, _ in rows if status in ACTIVE_STATUSES]

    def _poll_database(self) -> None:
        while self._has_work.wait() and not self.is_closed:
            self._has_work.clear()
            while waiters := self._waiters.copy():
                started = time.thread_time()
                try:
                    self._wake_waiters(waiters)
                except TRANSIENT_ERRORS:
                    time.sleep(_OUTAGE_POLL_SECONDS)
                cpu_seconds = time.thread_time() - started
                time.sleep(max(_MIN_POLL_SECONDS, cpu_seconds / _MAX_POLL_DUTY_CYCLE))

    def _wake_waiters(self, waiters: set[_Waiter]) -> None:
        with self._database.engine.connect() as connection:
            rows = connection.execute(_STATE_QUERY, {"ids": list({w.run_id for w in waiters})})
            states = {id: (status, step) for id, status, step in rows}
        for waiter in waiters:
            if waiter.should_wake(states.get(waiter.run_id)):
                waiter.loop.call_soon_threadsafe(waiter.event.set)


async def wait_for_runs(request: Request, run_ids: Sequence[str], timeout: float) -> None:
    """Serve `Prefer: wait`. It ends if the client leaves, and raises 401 if the key was revoked."""
    with cancel_on_disconnect(request):
        await request.app.state.watcher.wait_for_end(run_ids, timeout)
    await reauthenticate(request)


async def _parse_wait_preference(
    prefer: Annotated[
        str, Header(description="`wait=N` answers as soon as it ends, or after N seconds.")
    ] = "",
) -> float:
    match = re.search(r'\bwait\s*=\s*"?([0-9]+(\.[0-9]+)?)', prefer, re.IGNORECASE)
    return min(float(match[1]), MAX_WAIT_SECONDS) if match else 0


WaitTimeout = Annotated[float, Depends(_parse_wait_preference)]
