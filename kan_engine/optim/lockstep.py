"""Run several fits side by side, so that their device steps can be computed as one batch.

Each call is ordinary sequential code in a thread of its own. Only one thread runs at a time, and
always in the same order, so nothing needs a lock and the batches do not depend on timing.
"""

import contextvars
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kan_engine.threads import limit_threads

type BatchFunction = Callable[[Sequence[Any]], None]

log = logging.getLogger(__name__)
_current = threading.local()


class _Coroutine:
    """A call that can be suspended. Control passes back and forth through two semaphores."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.result: Any = None
        self.error: BaseException | None = None
        self.pending: tuple[BatchFunction, Sequence[Any]] | None = None
        """The work that it waits for. None once it has returned, or once the work is done."""
        self.finished = False
        self._resumed, self._suspended = threading.Semaphore(0), threading.Semaphore(0)
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(self._run, call), daemon=True).start()

    def resume(self) -> None:
        """Run the call until it waits or returns."""
        self._resumed.release()
        self._suspended.acquire()

    def suspend(self) -> None:
        self._suspended.release()
        self._resumed.acquire()

    def _run(self, call: Callable[[], Any]) -> None:
        self._resumed.acquire()
        _current.coroutine = self
        try:
            self.result = call()
        except BaseException as error:
            self.error = error
        self.finished = True
        self._suspended.release()


def run_batched[Item](function: Callable[[Sequence[Item]], None], items: Sequence[Item]) -> None:
    """Call `function` on `items`, together with those of the other calls in the same lockstep."""
    coroutine: _Coroutine | None = getattr(_current, "coroutine", None)
    if coroutine:
        coroutine.pending = function, items
        coroutine.suspend()
        if coroutine.pending is None:
            return
    function(items)


def run_in_lockstep[Result](calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Return each call's result. If any raises, the first error is raised once all have ended."""
    if len(calls) == 1:
        return [calls[0]()]
    # Interleaved calls would restore each other's thread limits in the wrong order.
    with limit_threads(parameters=0, rows=0):
        coroutines = [_Coroutine(call) for call in calls]
        while running := [each for each in coroutines if not each.finished]:
            for coroutine in running:
                coroutine.resume()
            _run_pending([each for each in running if not each.finished])
    for coroutine in coroutines:
        if coroutine.error:
            raise coroutine.error
    return [coroutine.result for coroutine in coroutines]


def _run_pending(waiting: Sequence[_Coroutine]) -> None:
    groups: dict[BatchFunction, list[tuple[_Coroutine, Sequence[Any]]]] = {}
    for coroutine in waiting:
        assert coroutine.pending
        function, items = coroutine.pending
        groups.setdefault(function, []).append((coroutine, items))
    for function, group in groups.items():
        try:
            function([item for _, items in group for item in items])
        except Exception as error:
            # Each call then repeats its own part, so the error reaches only its source.
            log.warning("A batch failed with %r, so its members run one by one.", error)
        else:
            for coroutine, _ in group:
                coroutine.pending = None
