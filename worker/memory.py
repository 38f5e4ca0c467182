"""Keep a warm training process from growing from one run to the next.

A finished run can leave large arrays in reference cycles that have reached the oldest generation.
CPython schedules a full collection by the count of objects, not by their size, so it can put one
off for hundreds of runs.
"""

import gc

import psutil
import pyarrow as pa

MAX_GROWTH_BYTES = 32 * 2**20
"""A full collection takes longer than a small run, so it waits for this much growth."""


class MemoryReclaimer:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._baseline_bytes = self._process.memory_info().rss

    def reclaim_memory(self) -> None:
        """Call this between runs. It collects cycles, and returns free pages to the system."""
        if self._process.memory_info().rss - self._baseline_bytes < MAX_GROWTH_BYTES:
            return
        gc.collect()
        pa.default_memory_pool().release_unused()
        pa.system_memory_pool().release_unused()  # This is `malloc_trim`, where there is one.
        self._baseline_bytes = self._process.memory_info().rss
