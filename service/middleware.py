"""Middleware for every request: its id, authentication, the rate limit, errors and logging."""

import logging
import secrets
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kan_store import logs
from kan_store.store import Store
from service.auth import Authenticator
from service.context import CONTEXT_KEY, Context
from service.monitoring import Monitor
from service.problems import convert_to_problem
from service.rate_limit import RateLimiter

log = logging.getLogger(__name__)

PROTECTED_PREFIXES = ("/v1", "/v2", "/metrics")
_KNOWN_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))


class RequestMiddleware:
    """Plain ASGI middleware, so it acts before any of the body is read."""

    def __init__(
        self, app: ASGIApp, store: Store, authenticator: Authenticator, monitor: Monitor
    ) -> None:
        self._app = app
        self._store = store
        self._authenticator = authenticator
        self._monitor = monitor
        self._rate_limiter = RateLimiter(store.settings.max_requests_per_second)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or CONTEXT_KEY in scope:  # A forwarded request has been here.
            return await self._app(scope, receive, send)
        started = time.perf_counter()
        request_id = secrets.token_hex(8)
        logs.request_id.set(request_id)
        status = 0

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message.get("headers", ()),
                    (b"x-request-id", request_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            if scope["path"].startswith(PROTECTED_PREFIXES):
                await self._authorize_request(scope)
            await self._app(scope, receive, send_with_headers)
        except Exception as error:
            if status:
                raise  # The status has been sent, so the server closes the connection.
            await convert_to_problem(error).build_response(scope["path"])(
                scope, receive, send_with_headers
            )
        finally:
            self._record_request(scope, status, time.perf_counter() - started)

    async def _authorize_request(self, scope: Scope) -> None:
        key = await self._authenticator.authenticate(scope)
        self._rate_limiter.consume_token(key.workspace_id)
        scope[CONTEXT_KEY] = Context(self._store, key)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        # Record the route's template, since the path may hold any text from the caller.
        route = scope["route"].path if "route" in scope else ""
        method = scope["method"] if scope["method"] in _KNOWN_METHODS else "other"
        self._monitor.observe_request(method, route, status, seconds)
        level = logging.DEBUG if status == 200 else logging.INFO
        if log.isEnabledFor(level):
            context = scope.get(CONTEXT_KEY)
            fields = {"method": method, "route": route, "status": status}
            fields |= {"seconds": round(seconds, 4), "key_id": context and context.key.id}
            log.log(level, "request", extra=fields)
