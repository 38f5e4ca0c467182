"""Add the bearer scheme and the problem responses, which all routes share, to OpenAPI."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from service.middleware import PROTECTED_PREFIXES
from service.problems import MEDIA_TYPE, OPEN_INFERENCE_PREFIX, ProblemDocument

_SCHEMA_PREFIX = "#/components/schemas/"


def complete_document(
    document: dict[str, Any], undeclared_bodies: Sequence[type[BaseModel]]
) -> dict[str, Any]:
    """`undeclared_bodies` are those that their routes validate themselves."""
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schemas = {"Problem": ProblemDocument} | {body.__name__: body for body in undeclared_bodies}
    for name, document_type in schemas.items():
        schema = document_type.model_json_schema(ref_template=_SCHEMA_PREFIX + "{model}")
        components["schemas"] |= schema.pop("$defs", {}) | {name: schema}
    for replaced in ("HTTPValidationError", "ValidationError"):
        components["schemas"].pop(replaced, None)
    for path, operations in document["paths"].items():
        media_type = "application/json" if path.startswith(OPEN_INFERENCE_PREFIX) else MEDIA_TYPE
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {
                "description": "A problem document",
                "content": {media_type: {"schema": {"$ref": _SCHEMA_PREFIX + "Problem"}}},
            }
            if path.startswith(PROTECTED_PREFIXES):
                operation["security"] = [{"key": []}]
    return document
