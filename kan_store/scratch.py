"""Temporary directories that are removed even if the process that uses them is killed.

Each holds a lock file. The kernel releases the lock when its process dies, which tells any later
process that the directory is abandoned.
"""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".kansmith-scratch-"
_LOCK_NAME = "lock"


@contextmanager
def create_scratch_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty directory of mode 0700 below `parent`, by default the temporary directory."""
    with tempfile.TemporaryDirectory(
        prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as name:
        root = Path(name)
        with (root / "unlocked").open("wb") as lock_file:
            # The file gets its name only once it is locked. If the file system has no locks, the
            # directory is never considered abandoned.
            with suppress(OSError):
                fcntl.flock(lock_file, fcntl.LOCK_EX)
                (root / "unlocked").rename(root / _LOCK_NAME)
            (root / "data").mkdir(mode=0o700)
            yield root / "data"


def remove_abandoned_scratch(parent: Path | None = None) -> None:
    """Remove the scratch directories below `parent` whose processes have exited."""
    for root in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
        # Fails if the directory is in use, belongs to another user or is a symbolic link.
        with suppress(OSError), (root / _LOCK_NAME).open("r+b", buffering=0) as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lock_file.close()  # NFS cannot remove a directory that holds an open file.
            shutil.rmtree(root)
