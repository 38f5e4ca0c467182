"""Train independent candidates on a run's threads, with the outcome of a sequential loop."""

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial

from kan_engine.optim.progress import Progress
from kan_engine.threads import get_pool_size, submit_calls


def iterate_in_parallel[Result](
    progress: Progress, calls: Sequence[Callable[[], Result]]
) -> Generator[Result]:
    """Yield `call()` for each of `calls` in order, computing later ones ahead on the run's threads.

    The results, step reports and journal equal those of a sequential loop, whatever the thread
    count. Closing the generator early (`contextlib.closing`) cancels the remaining calls, and
    discards their steps. The calls use `progress` as usual, but must not modify other shared state.

    Calls run sequentially under a step limit, since each must know how many steps remain, and
    while a checkpoint is replayed.
    """
    for index, call in enumerate(calls):
        is_sequential = math.isfinite(progress.steps_left) or progress.journal.is_replaying
        if not is_sequential and min(len(calls) - index, get_pool_size()) > 1:
            yield from _iterate_branches(progress, calls[index:])
            return
        yield call()


def _iterate_branches[Result](
    progress: Progress, calls: Sequence[Callable[[], Result]]
) -> Generator[Result]:
    branches = [progress.create_branch() for _ in calls]
    pairs = zip(branches, calls, strict=True)
    with submit_calls([partial(progress.run_in_branch, *pair) for pair in pairs]) as futures:
        try:
            for branch, future in zip(branches, futures, strict=True):
                while apply_update := branch.updates.get():
                    apply_update()
                yield future.result()
        finally:
            for branch in branches:
                branch.is_canceled = True
