"""Admission control and job processes: fairness, refusal, cancellation and crashes."""

import asyncio
import os
import time
from contextlib import ExitStack
from functools import partial

import anyio
import psutil
import pytest

from kan_store.settings import Settings
from service.jobs import admission, pool
from service.jobs.admission import Lane
from service.jobs.pool import ProcessPool
from service.problems import Problem


async def record_order(lane, workspace_ids, cancelled_indices=()):
    """Queue one job for each id at once. Returns the running jobs' ids as each job starts."""
    running, history = [], []

    async def run_job(workspace_id):
        async with lane.acquire_slot(workspace_id):
            running.append(workspace_id)
            history.append("".join(running))
            try:
                await asyncio.sleep(0)
            finally:
                running.remove(workspace_id)

    tasks = [asyncio.create_task(run_job(workspace_id)) for workspace_id in workspace_ids]
    await asyncio.sleep(0)
    for index in cancelled_indices:
        tasks[index].cancel()
    await asyncio.wait(tasks)
    return history


def test_workspaces_take_turns():
    assert "".join(asyncio.run(record_order(Lane(1), "aaaabbc"))) == "abcabaa"


def test_one_workspace_never_holds_last_slot():
    history = asyncio.run(record_order(Lane(3), "aaaaab"))
    assert history[:3] == ["a", "aa", "aab"]
    assert max(running.count("a") for running in history) == 2


def test_cancelled_jobs_release_slot_and_queue_position():
    lane = Lane(1)
    assert asyncio.run(record_order(lane, "abc", cancelled_indices=[0, 1])) == ["a", "c"]
    assert asyncio.run(record_order(lane, "ab")) == ["a", "b"]


@pytest.mark.parametrize(
    ("seconds", "admitted_count"),
    [(0.001, admission.MAX_REQUESTS), (2, 15), (1000, admission.MIN_REQUESTS)],
)
def test_full_backlog_is_429_for_its_workspace_only(seconds, admitted_count):
    lane = Lane(2)
    with ExitStack() as reservations:
        for _ in range(admitted_count):
            reservations.enter_context(lane.reserve("a", seconds))
        with pytest.raises(Problem) as raised:
            reservations.enter_context(lane.reserve("a", seconds))
        reservations.enter_context(lane.reserve("b", seconds))
    assert (raised.value.status_code, raised.value.code) == (429, "server_busy")
    assert 1 <= int(raised.value.headers["Retry-After"]) <= 60
    with lane.reserve("a", seconds):
        pass


@pytest.mark.slow
def test_job_process_is_reused_killed_on_cancel_and_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "CANCEL_GRACE_SECONDS", 0.05)
    urls = dict.fromkeys(("database_url", "broker_url", "storage_url"))
    processes = ProcessPool(Settings(home=tmp_path, **urls), 1)

    async def exercise_pool():
        pid = await processes.run_job(os.getpid)
        with pytest.raises(Problem) as raised:
            await processes.run_job(partial(int, "text"))
        assert raised.value.code == "internal_error"
        assert await processes.run_job(os.getpid) == pid != os.getpid()
        with anyio.move_on_after(0.05):
            await processes.run_job(partial(time.sleep, 600))
        assert not psutil.pid_exists(pid)
        with pytest.raises(MemoryError):
            await processes.run_job(partial(os._exit, 1))

    try:
        asyncio.run(exercise_pool())
    finally:
        processes.close()
