"""The training child: warm up once, then train one batch after another until the pipe closes."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from kan_store import logs
from kan_store.settings import Settings
from kan_store.startup import freeze_allocations
from worker.messages import COMMAND_ADAPTER, Ready, Report, Stop, Train

type BatchQueue = SimpleQueue[tuple[Train, dict[str, threading.Event]]]
"""Each batch, with an event for each of its run ids that is set when the run must stop."""


def main(pipe_descriptor: int, device: str, thread_count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The worker handles Ctrl-C.
    with suppress(OSError):  # When memory runs out, Linux should kill this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    settings = Settings()
    logs.configure_logging(settings.log_level)
    pipe, send_lock = Connection(pipe_descriptor), threading.Lock()
    batches: BatchQueue = SimpleQueue()
    threading.Thread(target=_receive_commands, args=(pipe, batches), daemon=True).start()

    def send_report(report: Report) -> None:
        with send_lock, suppress(OSError):  # `_receive_commands` exits if the worker has gone.
            pipe.send_bytes(report.model_dump_json().encode())

    # Imported after the thread starts, so that the child exits with its worker even meanwhile.
    with freeze_allocations():
        from worker.memory import MemoryReclaimer
        from worker.training import Trainer

        trainer = Trainer(settings, device, thread_count, send_report)
    reclaimer = MemoryReclaimer()
    while True:
        send_report(Ready())
        reclaimer.reclaim_memory()  # After `Ready`, so that the worker's timeout excludes it.
        trainer.train_batch(*batches.get())


def _receive_commands(pipe: Connection, batches: BatchQueue) -> None:
    stop_events: dict[str, threading.Event] = {}
    try:
        while True:
            match COMMAND_ADAPTER.validate_json(pipe.recv_bytes()):
                case Train() as batch:
                    stop_events = {job.run_id: threading.Event() for job in batch.jobs}
                    batches.put((batch, stop_events))
                case Stop(run_id=run_id) if run_id in stop_events:
                    stop_events[run_id].set()
    except EOFError, OSError:
        os._exit(0)
    except Exception:  # Without this thread, the worker would wait for reports forever.
        logging.getLogger(__name__).exception("could not read a command")
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
