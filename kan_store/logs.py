"""Logs as one JSON object a line. They hold ids, never keys, request bodies or data."""

import logging
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

import orjson

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
run_id: ContextVar[str | None] = ContextVar("run_id", default=None)

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message", "data"}
_LIBRARIES = ("alembic", "botocore", "celery", "kombu", "matplotlib", "numba", "uvicorn", "httpx")


class JsonLinesFormatter(logging.Formatter):
    """A record's `extra` becomes fields."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        line |= {name.name: value for name in (request_id, run_id) if (value := name.get())}
        line |= {
            key: value for key, value in vars(record).items() if key not in _STANDARD_ATTRIBUTES
        }
        if record.exc_info and record.exc_info[1]:
            line["exception"] = format_traceback(record.exc_info[1])
        return orjson.dumps(line, default=str).decode()


def format_traceback(error: BaseException) -> str:
    """Include the exception's message only at level DEBUG, because it may quote a user's data."""
    if logging.root.isEnabledFor(logging.DEBUG):
        return "".join(traceback.format_exception(error))
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__qualname__


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonLinesFormatter())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    for library in _LIBRARIES:
        logging.getLogger(library).setLevel(max(logging.WARNING, logging.root.level))
