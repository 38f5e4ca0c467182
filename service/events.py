"""A run's progress as server-sent events, read one bounded page at a time."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import orjson
from fastapi import Request
from fastapi.sse import EventSourceResponse
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.types import Receive, Scope, Send

from kan_engine.spec.metrics import StepMetrics
from kan_store.database import TRANSIENT_ERRORS
from kan_store.tables import ACTIVE_STATUSES, Run, Status, Step
from service.auth import CACHE_SECONDS, reauthenticate
from service.context import Context, get_context
from service.jobs.admission import create_busy_problem
from service.jobs.costs import QUERY_SECONDS, Cost
from service.jobs.runner import get_job_runner
from service.problems import Problem
from service.run_schemas import RunReply
from service.watcher import RunWatcher

MAX_STREAMS = 128
"""Open streams of one workspace on one API process."""
MAX_THREADED_STREAMS = 8
"""With more open streams than this, a workspace's pages are read in a job process."""
PAGE_STEPS = 1_000
READ_INTERVAL_SECONDS = 0.005
"""A workspace's streams together read about one page in this time."""
KEEPALIVE_SECONDS = 15

STEP_COLUMNS = [Step.__table__.columns[name] for name in StepMetrics.model_fields]


class EventPage(NamedTuple):
    content: bytes
    status: Status
    last_step: int
    """The last step that has been sent."""
    run_step: int
    has_more: bool


def read_steps(
    session: Session, run_id: str, after: int, limit: int
) -> tuple[list[dict[str, Any]], bool]:
    """Return up to `limit` steps after step `after`, and whether more follow."""
    query = select(*STEP_COLUMNS).where(Step.run_id == run_id, Step.step > after)
    rows = session.execute(query.order_by(Step.step).limit(limit + 1)).all()
    names = list(StepMetrics.model_fields)
    return [dict(zip(names, row, strict=True)) for row in rows[:limit]], len(rows) > limit


def read_event_page(ctx: Context, run_id: str, after: int, sent_status: Status | None) -> EventPage:
    with ctx.open_session() as session:
        # The run is read first, so if it has ended, all its steps are visible.
        run = ctx.get_owned(session, Run, run_id)
        steps, has_more = read_steps(session, run.id, after, PAGE_STEPS)
    events = [
        b"event: step\ndata: %b\nid: %d\n\n" % (orjson.dumps(step), step["step"]) for step in steps
    ]
    if run.status in ACTIVE_STATUSES and run.status != sent_status:
        events.insert(0, _format_run_event(b"status", run))
    if run.status not in ACTIVE_STATUSES and not has_more:
        events.append(_format_run_event(b"end", run))
    last_step = steps[-1]["step"] if steps else after
    return EventPage(b"".join(events), run.status, last_step, run.step, has_more)


def _format_run_event(name: bytes, run: Run) -> bytes:
    data = RunReply.model_validate(run).model_dump_json().encode()
    return b"event: %b\ndata: %b\n\n" % (name, data)


class EventStream(EventSourceResponse):
    """Streams a run's events after step `after`, until the run ends or the key stops working."""

    def __init__(self, request: Request, run_id: str, after: int) -> None:
        self._request, self._run_id = request, run_id
        self._ctx = get_context(request)
        self._watcher: RunWatcher = request.app.state.watcher
        self._stream_counts: Counter[str] = request.app.state.stream_counts
        # The second header stops nginx from buffering the stream.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        self._first_page: EventPage
        self._after = after
        super().__init__(self._generate_events(), headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        workspace_id = self._ctx.workspace_id
        if self._stream_counts[workspace_id] >= MAX_STREAMS:
            raise create_busy_problem(f"This workspace has {MAX_STREAMS} event streams open.", 5)
        self._stream_counts[workspace_id] += 1
        try:
            # Read before the status is sent, so that an unknown run is a 404.
            self._first_page = await self._read_page(self._after, None)
            await super().__call__(scope, receive, send)
        finally:
            self._stream_counts[workspace_id] -= 1

    async def _generate_events(self) -> AsyncIterator[bytes]:
        page = self._first_page
        # A client that reconnects gets the error as a problem document.
        with suppress(Problem, MemoryError, *TRANSIENT_ERRORS):
            yield page.content
            while page.has_more or page.status in ACTIVE_STATUSES:
                while not page.has_more and not await self._wait_for_progress(page):
                    yield b": ping\n\n"
                if self._watcher.is_closed:
                    return
                stream_count = self._stream_counts[self._ctx.workspace_id]
                await asyncio.sleep((stream_count - 1) * READ_INTERVAL_SECONDS)
                page = await self._read_page(page.last_step, page.status)
                await reauthenticate(self._request)
                if page.content:
                    yield page.content

    async def _wait_for_progress(self, page: EventPage) -> bool:
        """Return whether the run changed within `KEEPALIVE_SECONDS`."""
        deadline, state = time.monotonic() + KEEPALIVE_SECONDS, (page.status, page.run_step)
        while time.monotonic() < deadline:
            if await self._watcher.wait_for_change(self._run_id, state, CACHE_SECONDS):
                return True
            await reauthenticate(self._request)
        return False

    async def _read_page(self, after: int, sent_status: Status | None) -> EventPage:
        """`MAX_STREAMS` bounds these jobs, so they take slots without a reservation."""
        runner, workspace_id = get_job_runner(self._request), self._ctx.workspace_id
        cost = Cost(QUERY_SECONDS, self._stream_counts[workspace_id] > MAX_THREADED_STREAMS)
        async with runner.select_lane(cost).acquire_slot(workspace_id):
            job = partial(read_event_page, self._ctx, self._run_id, after, sent_status)
            return await runner.execute_job(cost, job)
