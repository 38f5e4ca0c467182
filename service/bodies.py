"""Request bodies: size limits, JSON limits, and the client's disconnection."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Self

import anyio
import numpy as np
import orjson
from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Message

from service.problems import Problem

MAX_JSON_DEPTH = 100
MAX_JSON_CONTAINERS = 5_000_000
MAX_JSON_TOKENS = 25_000_000
"""Keys and values. With `MAX_JSON_CONTAINERS`, this bounds the memory of a parsed body."""

_PREFETCH_BYTES = 128 * 2**10
_ASSUMED_BODY_BYTES = 64 * 2**20
"""The size assumed for a chunked body that is longer than `_PREFETCH_BYTES`."""
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},:'))


class LimitedRequest(Request):
    """A request whose body is refused once it passes `max_bytes`."""

    max_bytes: int
    body_size: int
    """Exact, except for a long chunked body."""

    @classmethod
    async def from_request(cls, request: Request, max_bytes: int) -> Self:
        """Raises 413 at once if `Content-Length` passes `max_bytes`."""
        prefetched: list[Message] = []

        async def receive() -> Message:
            return prefetched.pop(0) if prefetched else await request.receive()

        limited = cls(request.scope, receive)
        limited.max_bytes = max_bytes
        limited.body_size = int(limited.headers.get("content-length", 0))
        limited.check_size(limited.body_size)
        if not limited.body_size and "transfer-encoding" in limited.headers:
            limited.body_size = await _prefetch_body(request, prefetched)
        return limited

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    async def stream(self) -> AsyncGenerator[bytes]:
        size = 0
        async for chunk in super().stream():
            size += len(chunk)
            self.check_size(size)
            yield chunk

    async def json(self) -> Any:
        return parse_json(await self.body())

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            detail = f"This route takes at most {self.max_bytes:,} bytes. Send less."
            raise Problem(413, "body_too_large", detail)


async def _prefetch_body(request: Request, messages: list[Message]) -> int:
    """Append the start of a chunked body to `messages`, and return the body's size."""
    size = 0
    while size <= _PREFETCH_BYTES:
        messages.append(message := await request.receive())
        size += len(message.get("body", b""))
        if not message.get("more_body"):
            return size
    return _ASSUMED_BODY_BYTES


def parse_json(body: bytes, max_tokens: int = MAX_JSON_TOKENS) -> Any:
    """Parse `body`, or raise a problem if it is malformed, too deep or has too many values."""
    # Counts that include the contents of strings are cheap upper bounds.
    if body.count(b"{") + body.count(b"[") > MAX_JSON_DEPTH or len(body) > 2 * max_tokens:
        _check_structure(body, max_tokens)
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        detail = f"The body is not JSON: {error}. JSON has no NaN: send null for a missing value."
        raise Problem(422, "invalid_json", detail) from None


def _check_structure(body: bytes, max_tokens: int) -> None:
    """Check the limits on the punctuation alone, before any object is allocated."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    symbols = np.frombuffer(body.translate(None, _NON_STRUCTURAL_BYTES), np.uint8)
    is_quote = symbols == ord('"')
    punctuation = symbols[~(np.logical_xor.accumulate(is_quote) | is_quote)].tobytes()
    brackets = punctuation.translate(bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff"), b",:")
    if len(brackets) > 2 * MAX_JSON_CONTAINERS or len(punctuation) - len(brackets) > max_tokens:
        raise Problem(
            413,
            "too_many_rows",
            f"This route's JSON body may hold {min(max_tokens, MAX_JSON_CONTAINERS):,} objects and "
            f"lists, and {max_tokens:,} keys and values. Send more rows as a file, such as CSV or "
            "Parquet.",
        )
    depth = np.frombuffer(brackets, np.int8).cumsum(dtype=np.int32).max(initial=0)
    if depth > MAX_JSON_DEPTH:
        detail = f"The JSON body nests {depth:,} levels deep, and the limit is {MAX_JSON_DEPTH}."
        raise Problem(422, "invalid_json", detail)


@contextmanager
def cancel_on_disconnect(request: Request) -> Iterator[None]:
    """Cancel the block and raise `ClientDisconnect` if the client leaves. Read the body first."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel_scope.cancel()

    with anyio.CancelScope() as cancel_scope:
        listener = asyncio.create_task(wait_for_disconnect())
        try:
            yield
        finally:
            listener.cancel()
    if cancel_scope.cancelled_caught:
        raise ClientDisconnect
