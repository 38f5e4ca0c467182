"""Parsers for the values of command-line options."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import typer


def parse_network(
    layers: str | None, basis: str | None, grid: int | None, input_shape: str | None
) -> dict[str, Any]:
    """Parse `add:10,lean` as an AddKAN layer of width 10 and a LeanKAN output layer."""
    lengths = input_shape.split("x") if input_shape else []
    if not all(map(str.isdecimal, lengths)):
        raise typer.BadParameter(f"Write --input-shape as 200 or 8x8, got {input_shape!r}.")
    layer_specs = [_parse_layer(layer) for layer in layers.split(",")] if layers else []
    shape = list(map(int, lengths))
    return drop_unset({"layers": layer_specs, "basis": basis, "grid": grid, "input_shape": shape})


def _parse_layer(text: str) -> dict[str, Any]:
    """Parse `KIND[:WIDTH][:FIELD=VALUE]...`, such as `conv:8:kernel=5:stride=2`."""
    kind, *fields = text.strip().split(":")
    width = fields.pop(0) if fields and "=" not in fields[0] else ""
    if width and not width.isdecimal():
        raise typer.BadParameter(f"Write layers such as add:10,lean. {text!r} is not one.")
    values = {
        name: int(value) if value.isdecimal() else {"true": True, "false": False}.get(value, value)
        for name, value in parse_assignments(fields).items()
    }
    return drop_unset({"kind": kind, "width": int(width) if width else None, **values})


def parse_expressions(texts: Sequence[str]) -> str | dict[str, str]:
    """Parse `TARGET=FORMULA` items, or a single formula without its target."""
    if len(texts) == 1 and "=" not in texts[0]:
        return texts[0].strip()
    return {name.strip(): text.strip() for name, text in parse_assignments(texts).items()}


def parse_candidates(texts: Sequence[str]) -> dict[str, Any]:
    """Parse `[LABEL: ]TARGET=FORMULA[; TARGET=FORMULA]` items. The default label is the text."""
    candidates = {}
    for text in texts:
        match = re.fullmatch(r"([^=`]+?): (.*)", text)
        label, expressions = match.groups() if match else (text, text)
        if label in candidates:
            raise typer.BadParameter(f"Two --equation options have the label {label!r}.")
        candidates[label] = parse_expressions(expressions.split(";"))
    return candidates


def parse_intervals(texts: Iterable[str] | None, flag: str) -> dict[str, list[float | None]]:
    """Parse `NAME=LOWER:UPPER` items. A blank side is None."""
    return {
        name: _parse_limits(text, name, flag) for name, text in parse_assignments(texts).items()
    }


def parse_assignments(texts: Iterable[str] | None) -> dict[str, str]:
    """Parse `name=value` items. The name may contain an equals sign."""
    assignments = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not equals:
            raise typer.BadParameter(f"{text!r} is not of the form name=value.")
        assignments[name] = value
    return assignments


def parse_numeric_assignments(texts: Iterable[str] | None) -> dict[str, float]:
    return {name: parse_number(text, name) for name, text in parse_assignments(texts).items()}


def parse_number(text: str, option_name: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise typer.BadParameter(f"{option_name} needs a number, not {text!r}.") from None


def _parse_limits(text: str, name: str, flag: str) -> list[float | None]:
    lower, colon, upper = text.partition(":")
    if not colon:
        raise typer.BadParameter(f"{flag} needs {name}=LOWER:UPPER, got {text!r}.")
    return [parse_number(side, flag) if side else None for side in (lower, upper)]


def parse_number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def load_json_object(text_or_path: str | None, flag: str) -> dict[str, Any]:
    if text_or_path is None:
        return {}
    is_text = text_or_path.lstrip().startswith("{")
    try:
        document = json.loads(text_or_path if is_text else Path(text_or_path).read_bytes())
    except ValueError as error:
        raise typer.BadParameter(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise typer.BadParameter(f"{flag} must be a JSON object.")
    return document


def drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, [], {})}


def merge_settings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge recursively. Values in `overrides` take precedence."""
    nested_names = [
        k for k in overrides if isinstance(overrides[k], dict) and isinstance(base.get(k), dict)
    ]
    return (
        base
        | overrides
        | {name: merge_settings(base[name], overrides[name]) for name in nested_names}
    )
