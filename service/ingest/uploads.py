"""Receive a file and its options from a request, streaming the file to disk."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import anyio
from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from kan_engine.spec.base import InputError
from kan_store.blobs import StorageError
from kan_store.scratch import create_scratch_directory
from service.context import get_context
from service.ingest.formats import detect_format
from service.validation import validate_document

_WRITE_BUFFER_BYTES = 2 * 2**20
_MAX_FORM_BYTES = 2**20
_REPEATABLE_OPTIONS = ("missing", "types", "keep")


class Upload(NamedTuple):
    path: Path
    """In a scratch directory of its own."""
    name: str | None
    fields: list[tuple[str, str]]
    """The query's parameters, and a form's other fields."""


@asynccontextmanager
async def receive_upload(request: Request) -> AsyncIterator[Upload]:
    """Save the raw body, or the form field `file`, to a file that is deleted on exit."""
    stack = ExitStack()
    try:
        path = stack.enter_context(create_scratch_directory()) / "upload"
        name, fields = await _save_body(request, path)
        if not path.stat().st_size:
            raise InputError("empty_file", "The file is empty. Send one with some content.")
        if request.headers.get("content-type") == "application/x-www-form-urlencoded":
            _check_line_ends(path)
        yield Upload(path, name, [*request.query_params.multi_items(), *fields])
    except OSError as error:
        raise StorageError(f"scratch space: {error}") from error
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(stack.close)


def _check_line_ends(path: Path) -> None:
    """`curl -d @file` strips line ends, and the result could be read as one long row."""
    with path.open("rb") as file:
        head = file.read(_MAX_FORM_BYTES)
    if b"\n" not in head and b"\r" not in head and detect_format(path) == "csv":
        raise InputError(
            "no_line_ends", "The file came as one line. With curl, use --data-binary, not -d."
        )


async def _save_body(request: Request, path: Path) -> tuple[str | None, list[tuple[str, str]]]:
    """Put the request's file at `path`. Return a form's file name and its other fields."""
    media_type, parameters = parse_options_header(request.headers.get("content-type"))
    is_form = media_type == b"multipart/form-data"
    if not is_form and (body_path := get_context(request).body_path):
        path.symlink_to(body_path)
        return None, []
    with path.open("wb") as file:
        form = _MultipartForm(file, parameters.get(b"boundary", b"")) if is_form else None
        write, chunks, size = form.write if form else file.writelines, [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size >= _WRITE_BUFFER_BYTES:
                await run_in_threadpool(write, chunks)
                chunks, size = [], 0
        write(chunks)
    return form.finish() if form else (None, [])


class _MultipartForm:
    """Streams the part named `file` to disk. Starlette's forms would copy it a second time."""

    def __init__(self, file: IO[bytes], boundary: bytes) -> None:
        self._file = file
        self._headers = bytearray()
        self._fields: list[tuple[str, bytearray]] = []
        self._file_names: list[str] = []
        self._sink: Callable[[bytes], object] = file.write
        self._remaining_bytes, self._is_complete = _MAX_FORM_BYTES, False
        self._parser = MultipartParser(
            boundary[:200],
            {
                "on_header_field": self._on_header,
                "on_header_value": self._on_header,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def write(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                self._parser.write(chunk)
        except FormParserError as error:
            raise InputError("invalid_form", f"The multipart body is malformed: {error}.") from None

    def finish(self) -> tuple[str | None, list[tuple[str, str]]]:
        if not self._is_complete or len(self._file_names) != 1:
            raise InputError(
                "invalid_form",
                'Send a whole form with one field named "file", as curl -F file=@table.csv does.',
            )
        fields = [(name, value.decode(errors="replace")) for name, value in self._fields]
        return self._file_names[0] or None, fields

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._append_bounded(self._headers, data[start:end])

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        self._sink(data[start:end])

    def _on_end(self) -> None:
        self._is_complete = True

    def _on_headers_finished(self) -> None:
        lines = bytes(self._headers).split(b"\n")
        self._headers.clear()
        line = next((line for line in lines if line.lower().startswith(b"content-disp")), b"")
        _, parameters = parse_options_header(line)
        name, filename = (
            parameters.get(key, b"").decode(errors="replace") for key in (b"name", b"filename")
        )
        if name == "file":
            self._file_names.append(filename)
            self._sink = self._file.write
        else:
            self._fields.append((name, value := bytearray()))
            self._sink = lambda data: self._append_bounded(value, data)

    def _append_bounded(self, buffer: bytearray, data: bytes) -> None:
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            raise InputError(
                "invalid_form", 'The form is too large. Name the file\'s field "file".'
            )
        buffer += data


def parse_options[Options: BaseModel](
    options_type: type[Options], fields: list[tuple[str, str]]
) -> Options:
    """Validate a request's query parameters and form fields."""
    values: dict[str, Any] = {}
    for name, value in fields:
        values[name] = [*values.get(name, ()), value] if name in _REPEATABLE_OPTIONS else value
    return validate_document(options_type, values)


def build_upload_openapi(
    options_type: type[BaseModel], examples: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Describe a route that takes a file and options. `examples` is keyed by media type."""
    binary = {"type": "string", "format": "binary"}
    form = {"type": "object", "properties": {"file": binary}, "required": ["file"]}
    content = {
        **(examples or {}),
        "multipart/form-data": {"schema": form},
        "application/octet-stream": {"schema": binary},
    }
    parameters = [
        {"name": name, "in": "query", "description": field.get("description", "")}
        | {"schema": field.get("anyOf", [field])[0]}
        for name, field in options_type.model_json_schema()["properties"].items()
    ]
    return {"parameters": parameters, "requestBody": {"required": True, "content": content}}


def build_csv_example(text: str) -> dict[str, Any]:
    return {"text/csv": {"schema": {"type": "string"}, "example": text}}
