"""Authenticate a request by its `Authorization` header. A cached key costs no query."""

import time
from collections.abc import Callable

import anyio
import anyio.to_thread
from fastapi import Request
from starlette.types import Scope

from kan_store.database import Database
from kan_store.keys import find_key
from kan_store.tables import Key
from service.problems import Problem

CACHE_SECONDS = 1.0
"""How long a key that another process revokes can still work here."""
LOOKUP_THREADS = 4


class Authenticator:
    """Lookups have their own threads, and a flood of unknown keys does not delay recent ones."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._keys: dict[bytes, Key] = {}
        self._previous_keys: dict[bytes, Key] = {}
        self._expiry = 0.0
        self._refresh_limiter = anyio.CapacityLimiter(LOOKUP_THREADS)
        self._unknown_limiter = anyio.CapacityLimiter(LOOKUP_THREADS)
        self.public_limiter = anyio.CapacityLimiter(LOOKUP_THREADS)

    async def authenticate(self, scope: Scope) -> Key:
        """Return the request's key, or raise 401."""
        header = next((value for name, value in scope["headers"] if name == b"authorization"), b"")
        if time.monotonic() > self._expiry:
            self.invalidate_cache()
        keys = self._keys
        if key := keys.get(header):
            return key
        scheme, _, secret = header.decode("latin-1").partition(" ")
        if scheme.lower() != "bearer":
            raise _create_problem("missing_key", 'Send an API key as "Authorization: Bearer KEY".')
        async with (
            self._refresh_limiter if header in self._previous_keys else self._unknown_limiter
        ):
            # A concurrent request with the same key may have looked it up meanwhile.
            # The limiter above is held, so the thread takes none from the shared default.
            keys = self._keys
            key = keys.get(header) or await anyio.to_thread.run_sync(
                self._find_key, secret.strip(), limiter=anyio.CapacityLimiter(1)
            )
        if key is None:
            raise _create_problem("invalid_key", "The API key is unknown, revoked or expired.")
        keys[header] = key
        return key

    def invalidate_cache(self) -> None:
        """Look every key up again. A lookup in progress writes to the discarded dictionary."""
        self._previous_keys, self._keys = self._keys, {}
        self._expiry = time.monotonic() + CACHE_SECONDS

    def _find_key(self, secret: str) -> Key | None:
        with self._database.read() as session:
            return find_key(session, secret)


async def run_unauthenticated[Result](
    request: Request, function: Callable[..., Result], *arguments: object
) -> Result:
    """Call `function` in the threads of routes that need no key, which no other route uses."""
    limiter = request.app.state.authenticator.public_limiter
    return await anyio.to_thread.run_sync(function, *arguments, limiter=limiter)


async def reauthenticate(request: Request) -> None:
    """Raise 401 if the key of a long-lived request has since been revoked or has expired."""
    await request.app.state.authenticator.authenticate(request.scope)


def _create_problem(code: str, detail: str) -> Problem:
    return Problem(401, code, detail, {"WWW-Authenticate": "Bearer"})
