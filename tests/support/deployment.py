"""Start, kill and restart the real `kansmith` commands."""

import os
import secrets
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil

from kan_store import keys
from kan_store.ownership import ensure_ownership
from kan_store.settings import Settings
from kan_store.store import Store
from tests.support.api import Api
from tests.support.waiting import wait_until

KANSMITH = str(Path(sys.executable).with_name("kansmith"))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_process_tree(process):
    """SIGKILL a process and all below it, with no time for one to react to another's end."""
    with suppress(psutil.NoSuchProcess):
        processes = [process, *process.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for member in processes:
                with suppress(psutil.NoSuchProcess):
                    action(member)
    process.wait()


class Deployment:
    """A home and settings, given as `Settings` names, and the processes started on them."""

    def __init__(self, directory, environment=None, **settings):
        self.directory, self.home, self.port = directory, directory / "home", find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = directory / "log"
        self.settings = {"home": self.home, "slots": 1, "threads": 1} | settings
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("KANSMITH_")}
        self.environment |= {f"KANSMITH_{k.upper()}": str(v) for k, v in self.settings.items()}
        self.environment |= environment or {}
        self._processes = []
        directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            kill_process_tree(process)

    @cached_property
    def store(self):
        unset = dict.fromkeys(("database_url", "broker_url", "storage_url", "api_key"))
        return Store(Settings(**unset | self.settings))

    @property
    def key(self):
        """The key that the server made for itself."""
        return (self.home / "key").read_text()

    def start(self, *arguments, **environment):
        environment = self.environment | environment
        with self.log.open("ab") as log:
            options = {"env": environment, "cwd": self.directory, "stdin": subprocess.DEVNULL}
            process = psutil.Popen([KANSMITH, *arguments], stdout=log, stderr=log, **options)
        self._processes.append(process)
        return process

    def serve(self, command="serve"):
        """Start `serve` or `api`, and wait until it answers."""
        process = self.start(command, "--port", str(self.port))

        def is_responding():
            assert process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{self.url}/healthz", verify=False)

        wait_until(is_responding)
        return process

    def run(self, *arguments):
        """Run a command to its end."""
        options = {"env": self.environment, "cwd": self.directory, "capture_output": True}
        return subprocess.run([KANSMITH, *arguments], text=True, check=False, **options)

    def workspace(self):
        """A client of a new, empty workspace."""
        secret = keys.generate_secret()
        with self.store.database.write() as session:
            workspace = keys.get_or_create_workspace(session, secrets.token_hex(8))
            keys.add_key(session, workspace.id, secret, "write")
        return Api(self.url, secret)


def create_store(directory, **settings):
    """Return a migrated store that owns its file storage, as after a server's first start."""
    store = Deployment(directory, **settings).store
    store.migrate()
    ensure_ownership(store.database, store.blobs)
    return store
