"""A parser for the server's `text/event-stream` responses, whose data is one line of JSON."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kansmith.documents import Document


class ServerSentEvent(NamedTuple):
    id: str
    name: str
    data: Any


def parse_events(chunks: Iterable[bytes]) -> Iterator[ServerSentEvent]:
    """Yield each complete event. One that the stream truncates is discarded."""
    fields: dict[str, str] = {}
    for line in _split_lines(chunks):
        name, _, value = line.partition(":")
        fields[name] = value.removeprefix(" ")
        if not line and "data" in fields:
            data = json.loads(fields["data"], object_hook=Document)
            yield ServerSentEvent(fields.get("id", ""), fields.get("event", "message"), data)
            fields = {}


def _split_lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Split on LF only. `httpx.Response.iter_lines` also splits on U+2028, which JSON may hold."""
    remainder = b""
    for chunk in chunks:
        *lines, remainder = (remainder + chunk).split(b"\n")
        yield from (line.removesuffix(b"\r").decode() for line in lines)
