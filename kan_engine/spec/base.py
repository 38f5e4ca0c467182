"""The base class of all specs, and the exception for invalid user input."""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    model_validator,
)
from pydantic_core import CoreSchema

MAX_FIELDS = 1_000

ColumnName = Annotated[str, Field(min_length=1, max_length=500)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


def make_name_validator(registry: Collection[str], plural: str) -> AfterValidator:
    """Return a validator that requires a string to be a name in `registry`."""

    def validate_name(name: str) -> str:
        if name not in registry:
            raise ValueError(f"{name[:40]!r} is none of the {plural} {', '.join(registry)}.")
        return name

    return AfterValidator(validate_name)


def _enable_fail_fast(node: Any, owner: type[BaseModel]) -> None:
    """Set `fail_fast` on each collection in `owner`'s core schema. Nested models set their own."""
    if isinstance(node, dict) and node.get("cls", owner) is owner:
        if node.get("type") in ("list", "tuple", "dict", "set", "frozenset"):
            node["fail_fast"] = True
        node = [value for key, value in node.items() if key not in ("default", "metadata")]
    if isinstance(node, list | tuple):
        for child in node:
            _enable_fail_fast(child, owner)


class Spec(BaseModel):
    """An immutable JSON document that refuses unknown fields, NaN and infinity.

    The number of validation errors does not grow with the input: each collection reports only its
    first invalid item, and an object with more than `MAX_FIELDS` keys is one error.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_field_count(cls, data: Any) -> Any:
        if isinstance(data, dict) and len(data) > MAX_FIELDS:
            raise ValueError(f"Has {len(data):,} fields, of which most are unknown")
        return data

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _enable_fail_fast(handler.resolve_ref_schema(schema), cls)
        return schema


class InputError(ValueError):
    """The caller's data or request cannot be used. `detail` says what to change."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
