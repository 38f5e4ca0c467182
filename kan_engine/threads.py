"""Assign the CPU threads of a run.

PyTorch, NumPy and SciPy each keep a thread pool whose idle threads spin. On the short calls that
small networks make, the pools contend for the cores, and a run can take fifty times as long. So
only PyTorch's pool is used, and only by large jobs. A small job uses its threads for independent
calls instead (`iterate_in_threads`), so its weights do not depend on the thread settings.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache

import scipy.linalg  # noqa: F401 - threadpoolctl finds only loaded libraries.
import torch
from threadpoolctl import ThreadpoolController

MIN_PARALLEL_PARAMETERS = 1_000
MIN_PARALLEL_COST = 10**7
"""Parameters times rows."""
MIN_POOL_ROWS = 500
"""On fewer rows a step is mostly Python, so threads would only contend for the GIL."""
MAX_POOL_THREADS = 4
"""More threads would mostly wait for the GIL."""

_pool_size = ContextVar("pool_size", default=1)


@contextmanager
def limit_threads(parameters: int, rows: int, *, is_cpu: bool = True) -> Iterator[None]:
    """Use the thread count that suits this job size, and restore the caller's settings on exit."""
    max_threads = torch.get_num_threads()
    is_large = parameters >= MIN_PARALLEL_PARAMETERS and parameters * rows >= MIN_PARALLEL_COST
    with _get_blas_controller().limit(limits=1):
        torch.set_num_threads(max_threads if is_large else 1)
        # A CUDA graph cannot be captured while another thread uses the device.
        has_pool = is_cpu and not is_large and rows >= MIN_POOL_ROWS
        token = _pool_size.set(min(max_threads, MAX_POOL_THREADS) if has_pool else 1)
        try:
            yield
        finally:
            _pool_size.reset(token)
            torch.set_num_threads(max_threads)


def get_pool_size() -> int:
    """Return the thread count for independent calls. It is 1 inside such a call."""
    return _pool_size.get()


def iterate_in_threads[Result](calls: Sequence[Callable[[], Result]]) -> Generator[Result]:
    """Yield the result of each call in order, computing later ones ahead on the run's threads.

    The calls must not modify shared state. Those that use a `Progress` need
    `optim.parallel.iterate_in_parallel` instead.
    """
    if min(len(calls), get_pool_size()) < 2:
        yield from (call() for call in calls)
        return
    with submit_calls(calls) as futures:
        yield from (future.result() for future in futures)


@contextmanager
def submit_calls[Result](calls: Sequence[Callable[[], Result]]) -> Iterator[list[Future[Result]]]:
    """Start `calls` in order. On exit, cancel the pending ones and wait for the running ones."""
    is_grad_enabled = torch.is_grad_enabled()

    def run_call(call: Callable[[], Result]) -> Result:
        _pool_size.set(1)
        torch.get_num_threads()  # Applies the process's limit to this thread's OpenMP and MKL.
        with torch.set_grad_enabled(is_grad_enabled):
            return call()

    pool = ThreadPoolExecutor(get_pool_size())
    try:
        yield [pool.submit(copy_context().run, run_call, call) for call in calls]
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
