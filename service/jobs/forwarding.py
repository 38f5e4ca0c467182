"""Serve a whole request in a job process. The API only copies its body in and its response out.

Both pass through temporary files, so a slow client never holds a slot.
"""

import io
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import anyio
from anyio.to_thread import run_sync
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from kan_store.scratch import create_scratch_directory
from service.bodies import LimitedRequest, cancel_on_disconnect
from service.context import CONTEXT_KEY, get_context
from service.jobs.channel import (
    MAX_COPIED_BYTES,
    ForwardedRequest,
    ForwardedResponse,
    convert_spool_errors,
)
from service.jobs.costs import Cost
from service.jobs.runner import get_job_runner
from service.problems import Problem

STALL_TIMEOUT_SECONDS = 300
"""A client that neither sends nor reads for this long loses its reservation."""
_CHUNK_BYTES = 256 * 2**10
"""Sending one takes the event loop about as long as a one-row prediction."""
_WRITE_BUFFER_BYTES = 2 * 2**20
_SCOPE_KEYS = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "query_string",
    "headers",
)


async def forward_request(request: LimitedRequest, cost: Cost) -> Response:
    """Raises 429, before the body is read, if the workspace's backlog is full."""
    context, runner = get_context(request), get_job_runner(request)
    lane = runner.select_lane(cost)
    scope = {name: request.scope[name] for name in _SCOPE_KEYS}
    async with AsyncExitStack() as cleanup:
        cleanup.enter_context(lane.reserve(context.workspace_id, cost.seconds))
        async with _receive_body(request) as body:
            body_path = body if isinstance(body, Path) else None
            scope[CONTEXT_KEY] = replace(context, is_forwarded=True, body_path=body_path)
            with cancel_on_disconnect(request):
                async with lane.acquire_slot(context.workspace_id):
                    result = await runner.pool.run_job(ForwardedRequest(scope, body))
        return _build_response(result, cleanup)


@asynccontextmanager
async def _receive_body(request: LimitedRequest) -> AsyncIterator[bytes | Path]:
    """Yield a small body itself, and a large one as a file that is deleted on exit."""
    if request.body_size <= MAX_COPIED_BYTES:
        await _spool_body(request, buffer := io.BytesIO())
        yield buffer.getvalue()
        return
    stack = ExitStack()
    try:
        with convert_spool_errors():
            path = stack.enter_context(create_scratch_directory()) / "body"
            with path.open("wb") as file:
                await _spool_body(request, file)
        yield path
    finally:
        await _close_in_thread(stack.close)


async def _spool_body(request: Request, spool: IO[bytes]) -> None:
    chunks, size = list[bytes](), 0
    with anyio.move_on_after(STALL_TIMEOUT_SECONDS) as timeout:
        async for chunk in request.stream():
            timeout.deadline = anyio.current_time() + STALL_TIMEOUT_SECONDS
            chunks.append(chunk)
            if (size := size + len(chunk)) > _WRITE_BUFFER_BYTES:
                await run_sync(spool.writelines, chunks)
                chunks, size = [], 0
        spool.writelines(chunks)
    if timeout.cancelled_caught:
        detail = f"No part of the body arrived for {STALL_TIMEOUT_SECONDS} seconds. Send it again."
        raise Problem(408, "request_timeout", detail)


def _build_response(result: ForwardedResponse, cleanup: AsyncExitStack) -> Response:
    if result.size <= MAX_COPIED_BYTES:
        response = Response(result.body.read(), result.status)
    else:
        cleanup.push_async_callback(_close_in_thread, result.body.close)
        response = _SpooledResponse(result, cleanup.pop_all())
    response.raw_headers = [header for header in result.headers if header[0] != b"content-length"]
    response.raw_headers.append((b"content-length", b"%d" % result.size))
    return response


class _SpooledResponse(StreamingResponse):
    """Keeps the request's reservation until it is sent, which bounds unread responses on disk."""

    def __init__(self, result: ForwardedResponse, cleanup: AsyncExitStack) -> None:
        super().__init__(_read_chunks(result.body), result.status)
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_extend_timeout(message: Message) -> None:
            await send(message)
            timeout.deadline = anyio.current_time() + STALL_TIMEOUT_SECONDS

        async with self._cleanup:
            with anyio.move_on_after(STALL_TIMEOUT_SECONDS) as timeout:
                await super().__call__(scope, receive, send_and_extend_timeout)


async def _read_chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await run_sync(file.read, _CHUNK_BYTES):
        yield chunk


async def _close_in_thread(close: Callable[[], None]) -> None:
    """Deleting a large temporary file frees its pages, which blocks."""
    with anyio.CancelScope(shield=True):
        await run_sync(close)
