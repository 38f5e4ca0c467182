"""Admission control: a fixed number of slots, shared fairly between workspaces."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from service.problems import Problem

MAX_REQUESTS = 256
"""A workspace's requests in one lane, from their headers to the end of their responses."""
MAX_BACKLOG_SECONDS = 30
"""The sum of those requests' cost estimates."""
MIN_REQUESTS = 8
"""This many are admitted whatever their cost."""
MAX_RETRY_SECONDS = 60


@dataclass(eq=False)
class _Account:
    """One workspace's state in a lane."""

    estimates: list[float] = field(default_factory=list)
    waiters: deque[asyncio.Future[None]] = field(default_factory=deque)
    running_count: int = 0


class Lane:
    """Runs up to `slot_count` jobs at once. Use it on the event loop only.

    A workspace never holds the last slot. A free slot goes to the workspace with the fewest running
    jobs, and among those to the one that has waited longest since its last job.
    """

    def __init__(self, slot_count: int) -> None:
        self._free_slots = slot_count
        self._workspace_slots = max(slot_count - 1, 1)
        self._accounts: dict[str, _Account] = {}

    @contextmanager
    def reserve(self, workspace_id: str, seconds: float) -> Iterator[None]:
        """Count a request towards its workspace's backlog, or raise 429 if that is full."""
        estimates = self._get_account(workspace_id).estimates
        count, backlog_seconds = len(estimates), sum(estimates)
        if count >= MAX_REQUESTS or (
            count >= MIN_REQUESTS and backlog_seconds + seconds > MAX_BACKLOG_SECONDS
        ):
            raise create_busy_problem(
                f"This workspace has {count:,} costly requests in progress.",
                backlog_seconds / count,
            )
        estimates.append(seconds)
        try:
            yield
        finally:
            estimates.remove(seconds)
            self._discard_if_idle(workspace_id)

    @asynccontextmanager
    async def acquire_slot(self, workspace_id: str) -> AsyncIterator[None]:
        """Wait for a slot and hold it. A cancelled caller leaves the queue."""
        account = self._get_account(workspace_id)
        account.waiters.append(waiter := asyncio.get_running_loop().create_future())
        self._grant_slots()
        try:
            # Shielded, so that only `_grant_slots` completes the future.
            await asyncio.shield(waiter)
            yield
        finally:
            if waiter.done():
                account.running_count -= 1
                self._free_slots += 1
                self._accounts[workspace_id] = self._accounts.pop(workspace_id)
                self._grant_slots()
            else:
                account.waiters.remove(waiter)
            self._discard_if_idle(workspace_id)

    def _grant_slots(self) -> None:
        while self._free_slots:
            eligible = [
                account
                for account in self._accounts.values()
                if account.waiters and account.running_count < self._workspace_slots
            ]
            if not eligible:
                return
            account = min(eligible, key=lambda candidate: candidate.running_count)
            account.running_count += 1
            self._free_slots -= 1
            account.waiters.popleft().set_result(None)

    def _get_account(self, workspace_id: str) -> _Account:
        return self._accounts.setdefault(workspace_id, _Account())

    def _discard_if_idle(self, workspace_id: str) -> None:
        account = self._accounts[workspace_id]
        if not (account.estimates or account.waiters or account.running_count):
            del self._accounts[workspace_id]


def create_busy_problem(reason: str, retry_seconds: float) -> Problem:
    retry_after = min(max(math.ceil(retry_seconds), 1), MAX_RETRY_SECONDS)
    detail = f"{reason} Wait for some to finish, and send this one again."
    return Problem(429, "server_busy", detail, {"Retry-After": str(retry_after)})
