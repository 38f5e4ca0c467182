"""Routes that check access, body size and cost before they read a request's body."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from kan_store.settings import Settings
from service.bodies import LimitedRequest, parse_json
from service.context import get_context
from service.jobs.costs import (
    MAX_INLINE_BYTES,
    PARSED_BYTES_PER_SECOND,
    Cost,
    CostEstimator,
    estimate_query_cost,
)
from service.jobs.forwarding import forward_request
from service.jobs.runner import admit_request, get_job_runner, run_job
from service.problems import Problem
from service.validation import validate_document

MAX_SPEC_TOKENS = 250_000
"""Keys and values in a body that holds no rows."""

type Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class RoutePolicy(NamedTuple):
    """Decorates an endpoint, below the router's own decorator."""

    body: Literal["json", "rows", "upload"] = "json"
    """Which of the settings `max_*_bytes` limits the body."""
    read_only: bool = False
    """Whether a read-only key may call it although it is not a GET."""
    cost: CostEstimator | None = None
    """Puts the whole request under admission control, in a job process if the cost is isolated.

    An endpoint that also waits, as for `Prefer: wait`, calls `run_job` for its costly part instead.
    """

    def __call__[Endpoint: Callable[..., Any]](self, endpoint: Endpoint) -> Endpoint:
        _POLICIES[endpoint] = self
        return endpoint

    def get_max_bytes(self, settings: Settings) -> int:
        if self.body == "json":
            return settings.max_json_bytes
        return settings.max_rows_bytes if self.body == "rows" else settings.max_upload_bytes


_POLICIES: dict[Callable[..., Any], RoutePolicy] = {}
QUERY_POLICY = RoutePolicy(cost=estimate_query_cost)


class Route(APIRoute):
    def get_route_handler(self) -> Handler:
        handler = super().get_route_handler()
        policy = _POLICIES.get(self.endpoint, RoutePolicy())
        needs_write_access = not policy.read_only and self.methods != {"GET"}
        spec_type = self._get_body_type() if policy.body == "json" else None

        async def handle_request(request: Request) -> Response:
            context = get_context(request)
            if needs_write_access and context.key.access != "write":
                raise Problem(403, "read_only_key", "This key is read-only. Use a read-write key.")
            max_bytes = policy.get_max_bytes(context.store.settings)
            request = await LimitedRequest.from_request(request, max_bytes)
            if context.is_forwarded:
                return await handler(request)
            if spec_type and request.body_size > MAX_INLINE_BYTES:
                await _check_large_spec(request, spec_type)
            if policy.cost and (cost := await policy.cost(request)):
                return await _handle_costly_request(request, cost, handler)
            return await handler(request)

        return handle_request

    def _get_body_type(self) -> type[BaseModel] | None:
        annotation: Any = self.body_field and self.body_field.field_info.annotation
        return annotation


class _EndpointRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        return self.endpoint


class BareRoute(Route, _EndpointRoute):
    """Passes the request straight to its endpoint: resolving parameters costs as much as a row."""


async def _handle_costly_request(
    request: LimitedRequest, cost: Cost, handler: Callable[[Request], Awaitable[Response]]
) -> Response:
    if not cost.isolated:
        await request.body()
        async with admit_request(request, cost):
            return await handler(request)
    if get_job_runner(request).forwards_requests:
        return await forward_request(request, cost)
    return await handler(request)


async def _check_large_spec(request: LimitedRequest, spec_type: type[BaseModel]) -> None:
    """Validate the body in a job process, so that only a valid one is parsed on the event loop."""
    if request.media_type.endswith("json"):
        body = await request.body()
        cost = Cost(10 * len(body) / PARSED_BYTES_PER_SECOND, isolated=True)
        await run_job(request, cost, _validate_spec, spec_type, body)


def _validate_spec(spec_type: type[BaseModel], body: bytes) -> None:
    validate_document(spec_type, parse_json(body, MAX_SPEC_TOKENS))


def create_router(tag: str) -> APIRouter:
    """Return a router under `/v1`."""
    return APIRouter(prefix="/v1", tags=[tag], route_class=Route)
