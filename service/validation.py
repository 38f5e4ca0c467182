"""Validate documents, and describe pydantic's errors by the paths that the request spells."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

type Path = tuple[str | int, ...]


class FieldError(BaseModel):
    """One invalid field of a request."""

    path: str
    """Keys and list indices, joined by dots."""
    detail: str


class _LocatedError(NamedTuple):
    path: Path
    union_path: Path
    """The path of the outermost union that the error is in, or else `path`."""
    branch: str | int | None
    """pydantic's label for that union's branch."""
    error: Mapping[str, Any]

    @property
    def is_type_mismatch(self) -> bool:
        """Whether the whole value has another JSON type than this branch takes."""
        is_mismatch = self.error["type"].endswith(("_type", "_parsing", "literal_error"))
        return is_mismatch and self.path == self.union_path


def validate_document[Document: BaseModel](document_type: type[Document], data: Any) -> Document:
    """Validate `data` as FastAPI validates a declared body."""
    try:
        return document_type.model_validate(data)
    except ValidationError as error:
        errors = [details | {"loc": ("body", *details["loc"])} for details in error.errors()]
        raise RequestValidationError(errors, body=data) from None


def describe_errors(exception: RequestValidationError) -> list[FieldError]:
    """Return one error for each invalid field. A union reports only its best-matching branch."""
    located = [_locate_error(error, exception.body) for error in exception.errors()]
    selected: list[_LocatedError] = []
    for _, group in groupby(located, lambda error: error.union_path):
        selected += _select_branch(list(group))
    field_errors = []
    for path, group in groupby(selected, lambda error: error.path):
        dotted = ".".join(str(part)[:100] for part in path) or "body"
        field_errors.append(FieldError(path=dotted, detail=_format_detail(list(group))))
    return field_errors


def _locate_error(error: Mapping[str, Any], document: Any) -> _LocatedError:
    """Follow the error's location through `document`. Parts that it lacks are union labels."""
    source, *parts = error["loc"]
    if source != "body" or document is None:
        return _LocatedError(tuple(parts), tuple(parts), None, error)
    path: Path = ()
    union: tuple[Path, str | int] | None = None
    node, tag = document, None
    for position, part in enumerate(parts, start=1):
        is_key = isinstance(node, dict) and part in node
        is_index = isinstance(node, list) and isinstance(part, int) and part < len(node)
        if part == tag:
            tag = None
        elif is_key or is_index:
            node, path = node[part], (*path, part)
            tag = node.get("kind") if isinstance(node, dict) else None
        elif position == len(parts) and error["type"] == "missing":
            path = (*path, part)
        else:
            union = union or (path, part)
    union_path, branch = union or (path, None)
    return _LocatedError(path, union_path, branch, error)


def _select_branch(errors: Sequence[_LocatedError]) -> Sequence[_LocatedError]:
    """Keep the branch that got furthest into the value, or all if none takes its type."""
    matching = [error for error in errors if not error.is_type_mismatch]
    if not matching:
        return errors

    def measure_progress(error: _LocatedError) -> tuple[int, list[int]]:
        return len(error.path), [part for part in error.path if isinstance(part, int)]

    best_branch = max(matching, key=measure_progress).branch
    return [error for error in matching if error.branch == best_branch]


def _format_detail(errors: Sequence[_LocatedError]) -> str:
    first = errors[0].error
    if first["type"] == "extra_forbidden":
        return "Unknown field."
    message, *alternatives = dict.fromkeys(_format_message(each.error) for each in errors)
    message = " or ".join([message, *(m.removeprefix("Input should be ") for m in alternatives)])
    if isinstance(value := first.get("input"), str | int | float):
        message += f", but got {value!r:.80}"
    return f"{message}."


def _format_message(error: Mapping[str, Any]) -> str:
    if error["type"] in ("model_type", "model_attributes_type", "dict_type"):
        return "Input should be an object"
    if error["type"] in ("tuple_type", "list_type"):
        return "Input should be a list"
    return error["msg"].removeprefix("Value error, ").rstrip(".")[:1000]
