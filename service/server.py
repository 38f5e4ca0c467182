"""Serve the API with uvicorn."""

import shlex
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from pydantic import SecretStr

from kan_store.initial_key import KEY_FILE
from kan_store.keys import find_key
from kan_store.store import Store
from service import sign_in
from service.app import create_app


class Server(uvicorn.Server):
    def __init__(self, store: Store, listener: socket.socket) -> None:
        self._app = create_app(store)
        self._listener = listener
        config = uvicorn.Config(
            self._app,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            # Longer than clients keep an idle connection, so that none is closed under a request.
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    @contextmanager
    def serve_in_background(self) -> Iterator[None]:
        """Serve one command, which needs no preloaded model and has no other caller to protect."""
        self.config.lifespan = "off"
        self._app.state.jobs.forwards_requests = False
        thread = threading.Thread(target=self.serve_until_stopped, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.should_exit = True
            thread.join()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.watcher.close()
        await super().shutdown(sockets)
        self._app.state.jobs.pool.close()


def build_startup_message(store: Store, url: str, secret: str | None, private: bool) -> str:
    """Return the startup message. It never holds the key, and a sign-in link only if `private`."""
    lines = [f"Kansmith is at {url}, and its API reference at {url}/docs"]
    if secret and SecretStr(secret) != store.settings.api_key:
        file = shlex.quote(str(store.settings.get_home_path(KEY_FILE)))
        lines.append(f"  export KANSMITH_API_KEY=$(cat {file})")
    lines.append(f'  curl -H "Authorization: Bearer $KANSMITH_API_KEY" {url}/v1/runs')
    with store.database.write() as session:
        if private and secret and (key := find_key(session, secret)):
            lines.append(f"Dashboard: {url}{sign_in.create_link(session, key).path}")
        else:
            lines.append("Run `kansmith dashboard` for a link that signs you in.")
    return "\n".join(lines)
