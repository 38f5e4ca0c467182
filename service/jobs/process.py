"""The main loop of a job process, which calls functions and serves requests for the API."""

import asyncio
import io
import os
import resource
import sys
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import psutil
from starlette.types import Message, Scope

from kan_engine.spec.base import InputError
from kan_store import logs
from kan_store.startup import freeze_allocations
from kan_store.store import Store
from service.ingest.limits import MAX_READER_MEMORY
from service.jobs.channel import (
    Channel,
    ForwardedRequest,
    ForwardedResponse,
    WarmUp,
    convert_spool_errors,
    create_spool,
)
from service.problems import convert_to_problem

if TYPE_CHECKING:
    from fastapi import FastAPI

NICE_INCREMENT = 3
MAX_REUSED_BYTES = 1536 * 2**20
"""A process exits after its resident size passes this, since allocators keep freed memory."""
MAX_CACHED_MODEL_BYTES = 128 * 2**20
BODY_CHUNK_BYTES = 2**20


class JobServer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._runner = asyncio.Runner()

    def serve_forever(self, channel: Channel) -> None:
        while True:
            result, error, is_reusable = self._run_job(*channel.receive(self._store))
            channel.send((result, error, is_reusable))
            if isinstance(result, ForwardedResponse):
                result.body.close()

    def _run_job(self, job: Any, request_id: str | None) -> tuple[Any, Exception | None, bool]:
        """Return the result, the error, and whether this process can take another job."""
        logs.request_id.set(request_id)
        try:
            result = self._dispatch(job, request_id)
        except InputError as error:
            return None, error, _is_reusable()
        except MemoryError:
            return None, MemoryError(), False
        except Exception as error:
            return None, convert_to_problem(error), _is_reusable()
        except BaseException:  # A Rust panic, which a failed allocation raises.
            return None, MemoryError(), False
        return result, None, _is_reusable()

    def _dispatch(self, job: Any, request_id: str | None) -> Any:
        match job:
            case ForwardedRequest():
                body = job.body.open("rb") if isinstance(job.body, Path) else io.BytesIO(job.body)
                with body:
                    return self._runner.run(self._serve_request(job.scope, body, request_id))
            case WarmUp():
                self._app.state.models.preload(self._store)
                return None
        return job()

    @cached_property
    def _app(self) -> FastAPI:
        """Built on first use, so that a process that only reads uploads starts sooner."""
        with freeze_allocations():
            from service.app import create_app
            from service.model_cache import ModelCache

            app = create_app(self._store)
        app.state.models = ModelCache(max_bytes=MAX_CACHED_MODEL_BYTES)
        return app

    async def _serve_request(
        self, scope: Scope, body: IO[bytes], request_id: str | None
    ) -> ForwardedResponse:
        """Call the ASGI app and buffer its response, so a late error still sets the status."""
        logs.request_id.set(request_id)
        start: Message = {}
        response_body, has_more_body = create_spool(), True

        async def receive() -> Message:
            nonlocal has_more_body
            if not has_more_body:
                await asyncio.Future()  # The API handles disconnection.
            chunk = body.read(BODY_CHUNK_BYTES)
            has_more_body = len(chunk) == BODY_CHUNK_BYTES
            return {"type": "http.request", "body": chunk, "more_body": has_more_body}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                start.update(message)
            else:
                with convert_spool_errors():
                    response_body.write(message.get("body", b""))

        await self._app(scope, receive, send)
        size = response_body.tell()
        return ForwardedResponse(start["status"], list(start["headers"]), response_body, size)


def limit_process_memory() -> None:
    """Make an allocation past the limit fail. macOS refuses this limit, and runs without it."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_READER_MEMORY, hard_limit))


def _is_reusable() -> bool:
    # Not the peak from `getrusage`, which a process inherits from its parent.
    return psutil.Process().memory_info().rss < MAX_REUSED_BYTES


def _exit_with_parent() -> None:
    """The API holds the other end of standard input and never writes to it."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    os.nice(NICE_INCREMENT)
    limit_process_memory()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Channel(int(sys.argv[1]))
    try:
        settings = channel.receive()
        logs.configure_logging(settings.log_level)
        JobServer(Store(settings)).serve_forever(channel)
    except EOFError, ConnectionError:
        os._exit(0)


if __name__ == "__main__":
    main()
