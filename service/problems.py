"""Every error as an RFC 9457 problem document, with a stable `code`."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from sqlalchemy import exc as sql
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kan_engine.spec.base import InputError
from kan_store.blobs import StorageError
from kan_store.database import TRANSIENT_ERRORS
from service.validation import FieldError, describe_errors

log = logging.getLogger(__name__)

MEDIA_TYPE = "application/problem+json"
OPEN_INFERENCE_PREFIX = "/v2"
MAX_FIELD_ERRORS = 5


class ProblemDocument(BaseModel):
    """Why a request was refused, and what to change."""

    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    errors: list[FieldError] | None = None
    error: str | None = None


class Problem(HTTPException):
    """Raise this to refuse a request. An `InputError` becomes one with status 422."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        headers: Mapping[str, str] | None = None,
        errors: list[FieldError] | None = None,
    ) -> None:
        super().__init__(status, detail, headers)
        self.code = code
        self.errors = errors

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.status_code, self.code, self.detail, self.headers, self.errors)

    def build_response(self, path: str) -> Response:
        """Open Inference clients read `error`, and only from `application/json`."""
        is_open_inference = path.startswith(OPEN_INFERENCE_PREFIX)
        detail = self.detail.encode(errors="replace").decode()
        document = ProblemDocument(
            title=HTTPStatus(self.status_code).phrase,
            status=self.status_code,
            code=self.code,
            detail=detail,
            errors=self.errors,
            error=detail if is_open_inference else None,
        )
        media_type = "application/json" if is_open_inference else MEDIA_TYPE
        content = document.model_dump_json(exclude_none=True)
        return Response(content, self.status_code, self.headers, media_type)


def convert_to_problem(error: Exception) -> Problem:
    """Map any exception to its problem, and log those that are the server's fault."""
    match error:
        case Problem():
            return error
        case InputError():
            return Problem(422, error.code, error.detail)
        case RequestValidationError():
            return _create_validation_problem(error)
        case HTTPException():
            code = HTTPStatus(error.status_code).name.lower()
            return Problem(error.status_code, code, error.detail, error.headers)
        case ClientDisconnect():
            return Problem(
                400, "incomplete_body", "The connection closed before the request ended."
            )
        case MemoryError():
            log.error("a request ran out of memory")
            detail = (
                "The request needs more memory than the server allows, or holds a damaged file. "
                "Send fewer rows at once."
            )
            return Problem(413, "out_of_memory", detail)
        case sql.IntegrityError():
            return Problem(409, "conflict", "Another request changed the same thing. Try again.")
        case sql.DataError():
            return Problem(422, "invalid_request", "A value cannot be stored, such as a NUL.")
        case StorageError():
            log.error("storage failed", extra={"error": str(error)})
            return _create_outage_problem("storage", "File storage is full or cannot be reached.")
        case _ if isinstance(error, TRANSIENT_ERRORS):
            log.error("the database failed", extra={"error": type(error).__name__})
            detail = "The database is full, busy or cannot be reached."
            return _create_outage_problem("database", detail)
    log.error("unexpected error", exc_info=error)
    return Problem(
        500,
        "internal_error",
        "The server failed. Its log has the cause, under this reply's X-Request-Id.",
    )


def install_handlers(app: FastAPI) -> None:
    """Replace FastAPI's error responses. All other exceptions reach `RequestMiddleware`."""

    async def handle_error(request: Request, error: Exception) -> Response:
        return convert_to_problem(error).build_response(request.scope["path"])

    app.add_exception_handler(HTTPException, handle_error)
    app.add_exception_handler(RequestValidationError, handle_error)


def _create_outage_problem(component: str, detail: str) -> Problem:
    return Problem(503, f"{component}_unavailable", f"{detail} Try again.", {"Retry-After": "1"})


def _create_validation_problem(exception: RequestValidationError) -> Problem:
    if isinstance(exception.body, bytes):
        return Problem(415, "not_json", 'Send JSON, with "Content-Type: application/json".')
    errors = describe_errors(exception)
    sentences = [f"{error.path}: {error.detail}" for error in errors[:MAX_FIELD_ERRORS]]
    if len(errors) > MAX_FIELD_ERRORS:
        sentences.append(f"And {len(errors) - MAX_FIELD_ERRORS:,} more.")
    return Problem(422, "invalid_request", " ".join(sentences), errors=errors[:MAX_FIELD_ERRORS])
