"""HTTP requests to one server, with authentication, retries, pagination and event streams."""

import json
import random
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from io import BytesIO, IOBase
from ipaddress import ip_address
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, Unpack

import httpx

from kansmith.credentials import Credentials
from kansmith.documents import Document
from kansmith.errors import KansmithError, RequestRefused, ServerUnavailable
from kansmith.event_streams import ServerSentEvent, parse_events

type File = str | PathLike[str] | bytes | BinaryIO

PAGE_SIZE = 500
_STREAMING_THRESHOLD_BYTES = 2**20
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 2.0
_NOT_PROCESSED_STATUSES = frozenset((429, 503))
_GATEWAY_ERROR_STATUSES = frozenset((502, 504))


class RequestOptions(TypedDict, total=False):
    params: Mapping[str, Any]
    """Query parameters. Those whose value is None are omitted."""
    headers: Mapping[str, str]
    body: Mapping[str, Any]
    content: bytes | Path
    idempotent: bool
    """Whether the request may be retried after a lost response. Default: only GET and PUT."""
    deadline: float
    """The `time.monotonic` value at which retries stop, if sooner than `retry_seconds`."""
    timeout: float
    """Overrides the client's timeout, in seconds."""


def is_file(data: object) -> bool:
    return isinstance(data, str | PathLike | bytes | IOBase)


def make_replayable(file: File) -> bytes | Path:
    """Return content that a retry can send again. Only pipes and streams are read into memory."""
    if isinstance(file, str | PathLike):
        path = Path(file).expanduser()
        return path if path.is_file() else path.read_bytes()
    return file if isinstance(file, bytes) else file.read()


class Transport:
    """A thread-safe connection pool. Redirects are not followed."""

    def __init__(self, credentials: Credentials, timeout: float, retry_seconds: float) -> None:
        self.url = credentials.url
        self._retry_seconds = retry_seconds
        self._has_connected = False
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {credentials.key}"},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            # Loading the CA certificates takes longer than the rest of a short command.
            verify=self.url.lower().startswith("https:"),
            # HTTP_PROXY would send a local server's key to another host.
            trust_env=not _is_loopback(httpx.URL(self.url).host),
        )

    def close(self) -> None:
        self._http.close()

    def request_json(self, method: str, path: str, **options: Unpack[RequestOptions]) -> Any:
        """Return the response's JSON, with each object as a `Document`."""
        response = self.send_request(method, path, **options)
        try:
            return response.json(object_hook=Document) if response.content else None
        except ValueError:
            raise self._make_unexpected_response_error(response) from None

    def create_resource(
        self, path: str, idempotency_key: str | None = None, **options: Unpack[RequestOptions]
    ) -> Any:
        """POST with an idempotency key, so that a retry returns the first attempt's resource."""
        options["headers"] = {"Idempotency-Key": idempotency_key or secrets.token_hex(16)}
        options["idempotent"] = True
        return self.request_json("POST", path, **options)

    def iterate_items(
        self, path: str, params: Mapping[str, Any], cursor_field: str = "id"
    ) -> Iterator[Any]:
        """Yield every item of a paginated list, fetching pages lazily."""
        params = {"limit": PAGE_SIZE, **params}
        while True:
            page = self.request_json("GET", path, params=params)
            yield from page.data
            if not page.has_more:
                return
            params["after"] = page.data[-1][cursor_field]

    def stream_events(
        self, path: str, **options: Unpack[RequestOptions]
    ) -> Iterator[ServerSentEvent]:
        """Yield server-sent events until the connection closes or fails."""
        response = self.send_request("GET", path, stream=True, **options)
        with closing(response), suppress(httpx.TransportError):
            yield from parse_events(response.iter_bytes())

    def send_request(
        self, method: str, path: str, *, stream: bool = False, **options: Unpack[RequestOptions]
    ) -> httpx.Response:
        """Return a successful response.

        Transient failures are retried for `retry_seconds`. Each retry waits for the response's
        `Retry-After` plus an exponential backoff with jitter, so that throttled clients spread out.
        """
        idempotent = options.get("idempotent", method in ("GET", "PUT"))
        deadline, backoff = None, _INITIAL_BACKOFF_SECONDS
        while True:
            retry_after = 0.0
            try:
                response = self._send_once(method, path, stream, options)
            except httpx.TransportError as cause:
                error: KansmithError = self._make_connection_error(cause)
                is_unsent = isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
                # If no request has ever connected, the URL is more likely wrong than restarting.
                retryable = self._has_connected if is_unsent else idempotent
            else:
                self._has_connected = True
                if response.is_success:
                    return response
                error = self._make_response_error(response)
                retryable = response.status_code in _NOT_PROCESSED_STATUSES or (
                    idempotent and response.status_code in _GATEWAY_ERROR_STATUSES
                )
                retry_after = _parse_retry_after(response) or 0.0
            default_deadline = time.monotonic() + self._retry_seconds
            deadline = deadline or min(default_deadline, options.get("deadline", default_deadline))
            delay = retry_after + backoff * random.uniform(0.5, 1)
            if not retryable or time.monotonic() + delay > deadline:
                raise error
            time.sleep(delay)
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)

    def _send_once(
        self, method: str, path: str, stream: bool, options: RequestOptions
    ) -> httpx.Response:
        headers = dict(options.get("headers", {}))
        content = options.get("content")
        if "body" in options:
            headers["Content-Type"] = "application/json"
            content = _encode_json(options["body"])
        params = {name: v for name, v in options.get("params", {}).items() if v is not None}
        with _open_content(content) as source:
            request = self._http.build_request(
                method,
                path,
                params=params,
                headers=headers,
                content=source,
                timeout=options.get("timeout", self._http.timeout),
            )
            response = self._http.send(request, stream=stream)
        if not response.is_success:
            response.read()
        return response

    def _make_response_error(self, response: httpx.Response) -> KansmithError:
        if not response.headers.get("Content-Type", "").startswith("application/problem+json"):
            return self._make_unexpected_response_error(response)
        problem = response.json()
        code, detail = problem["code"], problem["detail"]
        if response.is_client_error:
            return RequestRefused(code, detail, response.status_code, _parse_retry_after(response))
        request_id = response.headers.get("X-Request-Id")
        return ServerUnavailable(code, f"{detail} (Request {request_id}.)")

    def _make_unexpected_response_error(self, response: httpx.Response) -> ServerUnavailable:
        return ServerUnavailable(
            "unexpected_reply",
            f"{self.url} returned {response.status_code} {response.reason_phrase} with a body that "
            "is not from the Kansmith API. Check the URL, and any proxy in between.",
        )

    def _make_connection_error(self, cause: httpx.TransportError) -> ServerUnavailable:
        reason = str(cause).rstrip(".") or type(cause).__name__
        return ServerUnavailable("unreachable", f"No response from {self.url}: {reason}.")


def _parse_retry_after(response: httpx.Response) -> float | None:
    seconds = response.headers.get("Retry-After", "")
    return float(seconds) if seconds.isdecimal() else None


def _open_content(content: bytes | Path | None) -> AbstractContextManager[BinaryIO | bytes | None]:
    """Stream large content, because httpx copies the remainder of `bytes` after each write."""
    if isinstance(content, Path):
        return content.open("rb")
    is_large = content is not None and len(content) > _STREAMING_THRESHOLD_BYTES
    return BytesIO(content) if content and is_large else nullcontext(content)


def _encode_json(body: Mapping[str, Any]) -> bytes:
    try:
        return json.dumps(body, default=_convert_to_json_type, allow_nan=False).encode()
    except ValueError:
        detail = "The request contains NaN or infinity. Use None for a missing value."
        raise RequestRefused("not_finite", detail) from None


def _convert_to_json_type(value: Any) -> Any:
    """Convert datetimes, and NumPy and pandas scalars, arrays and DataFrames."""
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if str(getattr(value, "dtype", "")) == "datetime64[ns]":  # `tolist` would return integers.
        return value.astype("datetime64[us]").tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if hasattr(value, "keys") else list(value)


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback or ip_address(host).is_unspecified
    except ValueError:
        return host == "localhost"
