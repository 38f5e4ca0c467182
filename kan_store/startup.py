"""Reduce the start-up time of a process."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_allocations() -> Iterator[None]:
    """Exclude the objects created in this block, such as modules, from garbage collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
