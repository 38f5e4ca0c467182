"""Compiled CPU loops. Each mirrors a PyTorch definition and takes its constants from it."""

import os
import stat
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba
import numba.extending

SHARED_SOURCE_PATTERNS = ("kernels/*.py", "kernels/jets/*.py", "nn/bases/rbf.py")
"""The files whose loops or constants are compiled into those of other files."""

_SHARED_SOURCES = sorted(
    file for name in SHARED_SOURCE_PATTERNS for file in Path(__file__).parents[1].glob(name)
)
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _SHARED_SOURCES)))


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Division by zero and NaN behave as in NumPy; only fused multiply-adds are allowed."""
    if function is None:
        return partial(jit, **options)
    # Numba names a cache after the function, and would miss a change to what that calls.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, **options}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Neither the installation nor the home directory is writable.
        cache_directory = _create_private_cache_directory()
    if cache_directory:
        numba.config.CACHE_DIR = str(cache_directory)  # type: ignore[attr-defined]
    return numba.njit(function, cache=cache_directory is not None, **options)


def _create_private_cache_directory() -> Path | None:
    """Return a temporary directory that only this user can write, or None if there is none.

    Numba unpickles its cache, so a directory that another user prepared must not be used.
    """
    try:
        directory = Path(tempfile.gettempdir(), f"kansmith-numba-{os.getuid()}")
        directory.mkdir(mode=stat.S_IRWXU, exist_ok=True)
        status = directory.lstat()
    except OSError:
        return None
    is_shared = status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_private = stat.S_ISDIR(status.st_mode) and not is_shared
    return directory if is_private and os.access(directory, os.W_OK) else None


jit_no_alloc: Any = partial(jit, _nrt=False)
"""For code that allocates nothing. It skips the reference counts that dominate short blocks."""

intrinsic: Any = numba.extending.intrinsic
"""For a function that emits LLVM instructions. Callers leave out its first parameter."""
