"""Hosts that differ from the default: quotas, file systems, TLS and other programs' variables."""

import os
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from kombu.exceptions import OperationalError

from kan_store.cores import count_usable_cores
from kan_store.scratch import create_scratch_directory, remove_abandoned_scratch
from kan_store.sqlite_support import UnsupportedSqliteError
from tests.support.deployment import Deployment, create_store, find_free_port
from tests.support.servers import PASSWORD, Redis, find_program


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "8\n", "cpu/cpu.cfs_period_us": "2\n"}, 4),
        ("3:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "2\n"}, 64),
    ],
)
def test_core_count_follows_cgroup_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert count_usable_cores(tmp_path) == 64
    paths = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for path, text in (paths | {"proc/self/cgroup": f"5:cpuset:/\n{membership}\n"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert count_usable_cores(tmp_path) == expected


def test_old_sqlite_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(UnsupportedSqliteError):
        create_store(tmp_path)


@pytest.mark.parametrize("file_system", ["nfs4", "lustre", "fuse.sshfs"])
def test_sqlite_on_network_file_system_is_rejected(tmp_path, monkeypatch, file_system):
    shared = tmp_path / "shared"
    table = [("/", "ext4"), (shared, "autofs"), (shared, file_system), (shared / "local", "xfs")]
    mounts = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in table]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    create_store(shared / "local", storage_url=str(shared / "files"))
    (tmp_path / "link").symlink_to(shared)
    with pytest.raises(UnsupportedSqliteError):
        create_store(tmp_path / "link")
    assert not list(shared.glob("home/*.db"))


def test_celery_variables_of_other_programs_are_ignored(tmp_path, monkeypatch):
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL"):
        monkeypatch.setenv(f"CELERY_{name}", f"sqlite:///{tmp_path}/foreign.db")
    for name in ("RESULT_BACKEND", "LOADER", "CONFIG_MODULE"):
        monkeypatch.setenv(f"CELERY_{name}", "another_program")
    queue = create_store(tmp_path).queue
    queue.notify_workers("cpu")
    with queue.celery.connection_for_read() as connection:
        assert connection.default_channel.basic_get("cpu")
    assert not (tmp_path / "foreign.db").exists()


def test_rediss_verifies_certificate_and_host_name(tmp_path):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", find_free_port()
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=DNS:localhost"
    )
    command = [find_program("openssl"), *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    options = {"save": "", "requirepass": PASSWORD, "tls-port": port, "tls-auth-clients": "no"}
    options |= {"tls-cert-file": certificate, "tls-key-file": key}

    def connect(host, query=""):
        url = f"rediss://:{PASSWORD}@{host}:{port}/0{query}"
        Deployment(tmp_path, broker_url=url).store.queue.check_connection()

    with Redis([part for name, value in options.items() for part in (f"--{name}", str(value))]):
        connect("localhost", f"?ssl_ca_certs={certificate}")
        connect("localhost", "?ssl_cert_reqs=none")
        for host, query in (("localhost", ""), ("127.0.0.1", f"?ssl_ca_certs={certificate}")):
            with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
                connect(host, query)
        with pytest.raises(ValueError, match="ssl_cert_reqs"):
            connect("localhost", "?ssl_cert_reqs=yes")


KILLED_UPLOAD = """
import os, signal
from kan_store.scratch import create_scratch_directory
with create_scratch_directory() as directory:
    (directory / "upload").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_only_scratch_of_dead_processes_is_removed(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", KILLED_UPLOAD], env=environment, check=False)
    with create_scratch_directory(tmp_path) as directory:
        (directory / "upload").touch()
        assert len(list(tmp_path.rglob("upload"))) == 2
        remove_abandoned_scratch(tmp_path)
        assert list(tmp_path.rglob("upload")) == [directory / "upload"]
    assert not list(tmp_path.iterdir())


KERNEL_MODULE = """
from kan_engine.kernels import jit

@jit
def double(x):
    return 2 * x

assert double(2) == 4
"""


@pytest.mark.parametrize(("cache_mode", "is_cached"), [(0o700, True), (0o777, False)])
def test_kernels_compile_without_writable_install_or_home(tmp_path, cache_mode, is_cached):
    (tmp_path / "kernel.py").write_text(KERNEL_MODULE)
    for name in ("__pycache__", "home"):  # A file in a directory's place stops even root.
        (tmp_path / name).touch()
    (cache_directory := tmp_path / f"kansmith-numba-{os.getuid()}").mkdir()
    cache_directory.chmod(cache_mode)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("NUMBA_", "XDG_"))}
    environment = inherited | {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, tmp_path / "kernel.py"], env=environment, check=True)
    assert any(cache_directory.rglob("*.nbi")) == is_cached
