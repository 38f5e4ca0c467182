"""The number of CPU cores that this process can use, including inside a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def count_usable_cores(root: Path = Path("/")) -> int:
    """Return the size of the CPU affinity mask, limited by any cgroup CPU quota (rounded up).

    Args:
        root: The directory that contains `proc` and `sys`.
    """
    return min([os.process_cpu_count() or 1, *map(math.ceil, _read_cpu_quotas(root))])


def _read_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quota, in cores, of this process's cgroup and of each ancestor that has one."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Not Linux.
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount = root / "sys/fs/cgroup/cpu"
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may see its own cgroup at the mount point, whatever `path` says.
        cgroup = PurePosixPath(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            with suppress(OSError):
                text = " ".join((mount / ancestor / name).read_text() for name in file_names)
                quota, period = text.split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
