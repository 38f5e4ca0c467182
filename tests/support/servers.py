"""PostgreSQL, Redis and an S3 mock, started on loopback from installed programs."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest
import redis

from tests.support.deployment import find_free_port, kill_process_tree
from tests.support.waiting import wait_until

PASSWORD = secrets.token_hex(16)


@contextmanager
def start_backing_services(kind):
    """Yield `Deployment` settings: none if `kind` is "embedded", else new servers' URLs."""
    if kind == "embedded":
        yield {}
    else:
        with Postgres() as postgres, Redis() as broker:
            yield {"database_url": postgres.create_database(), "broker_url": broker.url}


def find_program(name):
    """Return the program's path. If it is missing, skip the test, or fail it in CI."""
    debian_paths = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if path := shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian_paths])):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


class Daemon:
    """A server process in a temporary directory. Its data and port survive a restart."""

    user = None
    stop_signal = signal.SIGTERM

    def __enter__(self):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="kansmith-test-"))
        if self.user:
            shutil.chown(self.directory, self.user)
        self.initialize_data()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def initialize_data(self):
        pass

    def start(self):
        with (self.directory / "log").open("ab") as log:
            options = {"cwd": self.directory, "user": self.user, "stdout": log, "stderr": log}
            self.process = psutil.Popen(self.build_command(), **options)

        def is_ready():
            assert self.process.poll() is None, (self.directory / "log").read_text()
            with suppress(psycopg.OperationalError, redis.ConnectionError):
                return self.ping()

        wait_until(is_ready)

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def kill(self):
        kill_process_tree(self.process)


class Postgres(Daemon):
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    stop_signal = signal.SIGQUIT  # No clean shutdown: the next start recovers as from a crash.

    def __init__(self, bin_directory=None):
        self.bin_directory = Path(bin_directory or Path(find_program("initdb")).resolve().parent)

    def initialize_data(self):
        (self.directory / "password").write_text(PASSWORD)
        options = ["-D", "data", "-U", "kansmith", "-A", "scram-sha-256", "--pwfile", "password"]
        command = [self.bin_directory / "initdb", *options, "--encoding", "UTF8", "--no-sync"]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)

    def build_command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self.bin_directory / "postgres", "-D", "data", "-F", *address]

    def build_url(self, database):
        return f"postgresql://kansmith:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def ping(self):
        with psycopg.connect(self.build_url("postgres")):
            return True

    def create_database(self, name=None):
        name = name or f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self.build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.build_url(name)


class Redis(Daemon):
    def __init__(self, arguments=("--save", "", "--requirepass", PASSWORD)):
        self.arguments = arguments

    def build_command(self):
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        return [find_program("redis-server"), *self.arguments, *address]

    @property
    def url(self):
        return f"redis://:{PASSWORD}@127.0.0.1:{self.port}/0"

    def create_client(self):
        return redis.Redis.from_url(self.url)

    def ping(self):
        with self.create_client() as client:
            return client.ping()


class S3:
    """An S3 mock. `environment` sets the endpoint and credentials, so clients use no others."""

    def __enter__(self):
        from moto.server import ThreadedMotoServer

        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        endpoint = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.environment = {
            "AWS_ENDPOINT": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
        }
        return self

    def __exit__(self, *_):
        self._server.stop()

    def create_bucket(self):
        name = f"test-{secrets.token_hex(4)}"
        httpx.put(f"{self.environment['AWS_ENDPOINT']}/{name}").raise_for_status()
        return f"s3://{name}/kansmith"
