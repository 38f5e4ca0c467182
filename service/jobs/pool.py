"""A pool of job processes, which start on demand and stay warm between jobs."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio

from kan_store import logs
from kan_store.settings import Settings
from service.jobs.channel import Channel

CANCEL_GRACE_SECONDS = 2
"""How long a cancelled job may run on. Most end sooner, which saves restarting their process."""
IDLE_TIMEOUT_SECONDS = 300
"""After this, an idle process exits unless it is the last."""


class JobProcess:
    """The API's end of one process. It starts with its first job, off the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._is_killed = False
        self.idle_timer: asyncio.TimerHandle | None = None

    def run_job(self, job: object, request_id: str | None) -> Any:
        """Block until `job` returns or raises. A process that dies raises `MemoryError`."""
        if self._child and self._child[0].poll() is not None:
            self.close()
        try:
            _, channel = self._child = self._child or self._start_child()
            if self._is_killed:
                raise EOFError
            channel.send((job, request_id))
            result, error, is_reusable = channel.receive()
        except EOFError, ConnectionError:
            # Native code aborts when an allocation fails, and the OOM killer gives no reason.
            result, error, is_reusable = None, MemoryError(), False
        except BaseException:
            self.close()
            raise
        if not is_reusable:
            self.close()
        if error:
            raise error
        return result

    @property
    def is_alive(self) -> bool:
        return self._child is not None and not self._is_killed

    def kill(self) -> None:
        """Make a running `run_job` fail now. Safe to call from another thread."""
        self._is_killed = True
        if child := self._child:
            child[0].kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            process, channel = child
            with process:
                process.kill()
            channel.close()

    def _start_child(self) -> tuple[subprocess.Popen[bytes], Channel]:
        parent_end, child_end = socket.socketpair()
        with parent_end, child_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "service.jobs.process", str(child_end.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[child_end.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C goes to the API alone, which lets its jobs finish.
            )
            channel = Channel(parent_end.detach())
        channel.send(self._settings)
        return process, channel


class ProcessPool:
    """Use it on the event loop only. Admission control keeps concurrent jobs within `max_size`."""

    def __init__(self, settings: Settings, max_size: int) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(max_size, "job")
        self._idle: list[JobProcess] = []
        self._busy: set[JobProcess] = set()

    async def run_job(self, job: object) -> Any:
        """Run `job` in the most recently used idle process. Cancellation ends the job."""
        loop, process = asyncio.get_running_loop(), self._check_out()
        future = loop.run_in_executor(self._threads, process.run_job, job, logs.request_id.get())
        try:
            await asyncio.wait([future])
        finally:
            if not future.done():
                kill_timer = loop.call_later(CANCEL_GRACE_SECONDS, process.kill)
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([future])
                kill_timer.cancel()
                future.exception()  # Retrieved, so that asyncio does not log it.
            self._check_in(process)
        return future.result()

    def close(self) -> None:
        for process in self._busy:
            process.kill()
        while self._idle:
            self._idle.pop().close()

    def _check_out(self) -> JobProcess:
        process = self._idle.pop() if self._idle else JobProcess(self._settings)
        if process.idle_timer:
            process.idle_timer.cancel()
        self._busy.add(process)
        return process

    def _check_in(self, process: JobProcess) -> None:
        self._busy.remove(process)
        if process.is_alive:
            self._idle.append(process)
            loop = asyncio.get_running_loop()
            process.idle_timer = loop.call_later(IDLE_TIMEOUT_SECONDS, self._retire, process)
        else:
            self._threads.submit(process.close)

    def _retire(self, process: JobProcess) -> None:
        if process in self._idle[:-1]:
            self._idle.remove(process)
            self._threads.submit(process.close)
