"""Run costly work under admission control, in a thread or in a job process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio
import anyio.to_thread
from fastapi import Request

from kan_store.settings import Settings
from service.bodies import cancel_on_disconnect
from service.context import get_context
from service.jobs.admission import Lane
from service.jobs.costs import Cost
from service.jobs.pool import ProcessPool

THREAD_SLOTS = 3
"""Threads share the GIL with the event loop, so more would only slow every request."""
MAX_SHORT_SECONDS = 1.0


class JobRunner:
    """Three lanes, so that a query never waits for a plot, nor a plot for a large upload."""

    def __init__(self, settings: Settings) -> None:
        self._thread_lane = Lane(THREAD_SLOTS)
        self._short_lane = Lane(settings.api_job_slots)
        self._long_lane = Lane(settings.api_job_slots)
        self._thread_limiter = anyio.CapacityLimiter(THREAD_SLOTS)
        self.pool = ProcessPool(settings, 2 * settings.api_job_slots + 1)
        self.forwards_requests = True
        """False for a server with one caller, who gains nothing by waiting for a process."""

    def select_lane(self, cost: Cost) -> Lane:
        if not cost.isolated:
            return self._thread_lane
        return self._short_lane if cost.seconds <= MAX_SHORT_SECONDS else self._long_lane

    async def execute_job[Result](self, cost: Cost, job: Callable[[], Result]) -> Result:
        """Run `job`. The caller must hold a slot of `select_lane(cost)`."""
        if cost.isolated:
            return await self.pool.run_job(job)
        return await anyio.to_thread.run_sync(job, limiter=self._thread_limiter)


def get_job_runner(request: Request) -> JobRunner:
    return request.app.state.jobs


@asynccontextmanager
async def admit_request(request: Request, cost: Cost) -> AsyncIterator[None]:
    """Hold a slot for `cost`, or raise 429. The block is cancelled if the client disconnects.

    The request's body must have been read.
    """
    lane = get_job_runner(request).select_lane(cost)
    workspace_id = get_context(request).workspace_id
    with lane.reserve(workspace_id, cost.seconds), cancel_on_disconnect(request):
        async with lane.acquire_slot(workspace_id):
            yield


async def run_job[Result](
    request: Request, cost: Cost, function: Callable[..., Result], *arguments: object
) -> Result:
    """Call `function(*arguments)` once admitted. The request's body must have been read.

    If `cost.isolated`, the function, its arguments and its result must be picklable (a `Context`
    is), and `MemoryError` means that the job process ran out of memory or died.
    """
    async with admit_request(request, cost):
        return await get_job_runner(request).execute_job(cost, partial(function, *arguments))
