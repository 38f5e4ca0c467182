"""Resolve the server URL and API key. The local server's key is sent to that server only."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from kansmith.errors import KansmithError, ServerUnavailable


@dataclass(frozen=True)
class Credentials:
    url: str
    key: str = field(repr=False)


def resolve_credentials(url: str | None = None, key: str | None = None) -> Credentials:
    """Take each value from the argument, else the environment, else the local server."""
    url = url or os.environ.get("KANSMITH_URL")
    key = (key or os.environ.get("KANSMITH_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise KansmithError("invalid_key", "The API key must be printable ASCII.")
    if url:
        url = _validate_url(url)
        if key:
            return Credentials(url, key)
    local = find_local_server()
    if local and (not url or url in (local.url, local.url.replace("127.0.0.1", "localhost"))):
        return Credentials(local.url, key or local.key)
    if url:
        raise KansmithError("no_key", f"There is no key for {url}. Set KANSMITH_API_KEY.")
    raise ServerUnavailable(
        "no_server",
        "No server is running here. Start one with `kansmith serve`, or set KANSMITH_URL and "
        "KANSMITH_API_KEY.",
    )


def find_local_server() -> Credentials | None:
    """Return the credentials of the `kansmith serve` that runs on `KANSMITH_HOME`, if any."""
    home = Path(os.environ.get("KANSMITH_HOME") or "~/.kansmith").expanduser()
    try:
        with (home / "url").open() as file:
            if not _is_locked(file.fileno()):
                return None
            url = file.read().strip()
        key = (home / "key").read_text().strip()
    except FileNotFoundError:
        return None
    return Credentials(url, key) if url else None


def _is_locked(descriptor: int) -> bool:
    """A running server locks its `url` file. A killed server leaves the file unlocked."""
    import fcntl  # Unavailable on Windows, where no local server can have written the file.

    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _validate_url(url: str) -> str:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or parts.userinfo:
        raise KansmithError(
            "invalid_url",
            "The server's URL must options like http://127.0.0.1:8000 or https://kansmith.example.org.",
        )
    return url.rstrip("/")
