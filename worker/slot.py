"""A training slot: one warm child process, which is restarted when it dies."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from typing import Literal

from kan_store.settings import CORES, MAX_BATCH_RUNS, Settings
from worker.messages import REPORT_ADAPTER, Command, Ready, Report, Train


class ChildExitError(Exception):
    """The training child has exited. A negative `status` is a signal number."""

    def __init__(self, status: int) -> None:
        cause = f"exited with status {status}"
        if status < 0:
            cause = f"was terminated by {signal.Signals(-status).name}"
        super().__init__(f"the training process {cause}")
        self.status = status


class Slot:
    """The child is a new interpreter, because neither CUDA nor OpenMP works after `fork`.

    Args:
        gpu: The child's `CUDA_VISIBLE_DEVICES`, or None for a CPU slot.
        thread_count: The number of CPU threads for a large run.
        max_run_count: The number of runs that the slot may train as one batch.
    """

    def __init__(self, gpu: str | None, thread_count: int, max_run_count: int) -> None:
        self.device: Literal["cpu", "cuda"] = "cpu" if gpu is None else "cuda"
        self.max_run_count = max_run_count
        self._gpu = gpu
        self._thread_count = thread_count
        self._start_child()

    def wait_until_ready(self, timeout: float) -> bool:
        """Return whether the child is warm and idle. Reports on an earlier batch are discarded."""
        if self._is_idle:
            if self._process.poll() is None:
                return True
            self.restart_child()
        self.receive_report(timeout)
        return self._is_idle

    def send_command(self, command: Command) -> None:
        if isinstance(command, Train):
            self._is_idle = False
        with suppress(OSError):  # `receive_report` raises if the child has exited.
            self._pipe.send_bytes(command.model_dump_json().encode())

    def receive_report(self, timeout: float) -> Report | None:
        """Return the child's next report, or None after `timeout` seconds."""
        try:
            if not self._pipe.poll(timeout):
                return None
            report = REPORT_ADAPTER.validate_json(self._pipe.recv_bytes())
        except EOFError, OSError:
            raise ChildExitError(self._process.wait()) from None
        self._is_idle = isinstance(report, Ready)
        return report

    def restart_child(self) -> None:
        self.close()
        self._start_child()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _start_child(self) -> None:
        self._is_idle = False
        self._pipe, child_pipe = Pipe()
        arguments = (str(child_pipe.fileno()), self.device, str(self._thread_count))
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": self._gpu or "",
            "OMP_NUM_THREADS": str(self._thread_count),
        }
        with child_pipe:
            self._process = subprocess.Popen(
                # -P keeps a user's own `worker.py` from shadowing this package.
                [sys.executable, "-P", "-m", "worker.child", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[child_pipe.fileno()],
                env=environment,
            )


def open_slots(settings: Settings, gpus: Sequence[str]) -> list[Slot]:
    """Open a slot for each of `gpus` (from `resolve_gpus`), or else `settings.slots` CPU slots."""
    devices: Sequence[str | None] = gpus or [None] * settings.slots
    thread_count = settings.threads or max(CORES // len(devices), 1)
    max_run_count = settings.batch_runs or (MAX_BATCH_RUNS if gpus else 1)
    return [Slot(gpu, thread_count, max_run_count) for gpu in devices]
