"""Responses that a browser saves as files."""

from collections.abc import Iterator
from itertools import chain

from fastapi import Response
from fastapi.responses import StreamingResponse


def stream_download(chunks: Iterator[bytes], media_type: str, filename: str) -> Response:
    """`filename` must be made by the server, never from a user's text."""
    # Read the first chunk before the status is sent, so that a failure is a problem document.
    chunks = chain([next(chunks, b"")], chunks)
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    return StreamingResponse(chunks, headers=headers, media_type=media_type)
