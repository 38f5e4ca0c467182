"""Reject the environments in which SQLite would stall runs or corrupt its file."""

import sqlite3
from pathlib import Path

import psutil

MIN_SQLITE_VERSION = (3, 35)
"""The first with `UPDATE ... RETURNING`, by which a worker claims a run."""

NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs"}
    | {"lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs", "wekafs", "pvfs2"}
    | {"sshfs", "s3fs", "gcsfuse", "rclone", "juicefs"}
)
"""Types as the mount table names them, without the prefix `fuse.`."""


class UnsupportedSqliteError(ValueError):
    """The SQLite library is too old, or its file is not on a local disk."""


def check_sqlite_support(file: Path) -> None:
    """Raise `UnsupportedSqliteError` unless SQLite can safely keep a database in `file`."""
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        raise UnsupportedSqliteError(
            f"Kansmith needs SQLite {'.'.join(map(str, MIN_SQLITE_VERSION))} or later, and this "
            f"Python has {sqlite3.sqlite_version}. Use a Python from uv or conda-forge, or set "
            "KANSMITH_DATABASE_URL and KANSMITH_BROKER_URL."
        )
    file_system = _find_file_system_type(file.resolve())
    if file_system.removeprefix("fuse.") in NETWORK_FILE_SYSTEMS:
        # Write-ahead logging needs shared memory, which processes on different hosts do not have.
        raise UnsupportedSqliteError(
            f"{file} is on a network file system ({file_system}), where SQLite can corrupt it. Set "
            "KANSMITH_HOME to a directory on a local disk, and move any existing home there; or "
            "set KANSMITH_DATABASE_URL and KANSMITH_BROKER_URL."
        )


def _find_file_system_type(path: Path) -> str:
    # A later mount hides an earlier one at the same mount point, as NFS does with autofs.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((types[each] for each in (path, *path.parents) if each in types), "")
