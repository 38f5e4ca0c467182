"""Convert the keyword arguments of `fit`, `solve` and `compare` to a request body."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kansmith.documents import Column
from kansmith.errors import RequestRefused
from kansmith.options import ColumnNames, JsonObject, TaskSettings, to_name_list
from kansmith.tasks import infer_kind_name, list_outputs

MISSING_TASK_DETAIL = (
    "Give either a target, for a table, or time and states, for trajectories, or a domain, for "
    "a PDE."
)

SHORTHANDS = {"loss": "training", "folds": "split", "input_shape": "network"}
"""Maps a keyword to the request field that it is a member of."""

_LIST_FIELDS = (
    "inputs", "exclude", "states", "controls", "constants", "learned", "per_series", "conserved",
    "coordinates", "functions", "fields", "equations", "periodic", "measured",
)  # fmt: skip
_PER_CONSTANT_FIELDS = ("guesses", "bounds")


def build_job_body(
    target: ColumnNames | None, settings: JsonObject, columns: Sequence[Column]
) -> dict[str, Any]:
    """Build the body of a run or comparison. It has no `task` if no task field is given."""
    body = {name: value for name, value in settings.items() if value is not None}
    body.pop("idempotency_key", None)
    for name in body.keys() & SHORTHANDS.keys():
        body[SHORTHANDS[name]] = {name: body.pop(name), **body.get(SHORTHANDS[name], {})}
    # A mapping holds the candidates of a comparison, and a list the equations of a PDE.
    candidates = body.pop("equations") if isinstance(body.get("equations"), Mapping) else None
    task = _pop_task_fields(body)
    constant_settings = {name: task.pop(name) for name in _PER_CONSTANT_FIELDS if name in task}
    task = _complete_task(target, task | body.pop("task", {}), columns)
    if isinstance(body.get("formula"), str | Mapping):
        body["formula"] = expand_formula(body["formula"], task)
    formulas = []
    if candidates is not None:
        body["equations"] = {
            label: expand_formula(item, task) for label, item in candidates.items()
        }
        formulas = list(body["equations"].values())
    elif isinstance(body.get("formula"), Mapping) and body["formula"].get("expressions"):
        formulas = [body["formula"]]
    task = _assign_constant_settings(constant_settings, task, formulas) | task
    return body | {"task": task} if task else body


def expand_formula(formula: str | JsonObject, task: JsonObject) -> dict[str, Any]:
    """Return formula settings for an expression, for expressions by output, or for settings."""
    if not isinstance(formula, str):
        is_by_output = formula and all(isinstance(value, str) for value in formula.values())
        return {"expressions": dict(formula)} if is_by_output else dict(formula)
    if len(outputs := list_outputs(task)) != 1:
        raise RequestRefused(
            "invalid_request",
            f"The expression {formula!r} needs a task with one target or state, got "
            f"{len(outputs)}. Give each expression under the name of its target or state.",
        )
    return {"expressions": {outputs[0]: formula}}


def parse_condition(text: str) -> dict[str, Any]:
    """Parse a PDE's condition such as `t=0: u = sin(x)` or `x=0, y=0: p = 0`."""
    location, _, equation = text.rpartition(":")
    try:
        assignments = (item.rpartition("=") for item in location.split(","))
        at = {name.strip(): float(value) for name, _, value in assignments}
    except ValueError:
        detail = f"Write a condition such as 't=0: u = sin(x)', with a number for t. Got {text!r}."
        raise RequestRefused("invalid_request", detail) from None
    return {"at": at, "equation": equation.strip()}


def _pop_task_fields(body: dict[str, Any]) -> dict[str, Any]:
    task = {name: body.pop(name) for name in TaskSettings.__annotations__ if name in body}
    task |= {name: to_name_list(task[name]) for name in _LIST_FIELDS if name in task}
    if isinstance(task.get("hidden_states"), str):
        task["hidden_states"] = [task["hidden_states"]]
    if isinstance(task.get("events"), Mapping):
        task["events"] = [task["events"]]
    if conditions := task.get("conditions"):
        items = [conditions] if isinstance(conditions, str | Mapping) else conditions
        task["conditions"] = [parse_condition(c) if isinstance(c, str) else c for c in items]
    return task


def _complete_task(
    target: ColumnNames | None, task: JsonObject, columns: Sequence[Column]
) -> dict[str, Any]:
    """Add the kind and the targets. A categorical target implies classification."""
    kind = infer_kind_name(task)
    if target is None:
        return {"kind": kind, **task} if kind else dict(task)
    if task.keys() & {"states", "time", "domain"}:
        raise RequestRefused("invalid_request", MISSING_TASK_DETAIL)
    targets = to_name_list(target)
    categorical_names = {column.name for column in columns if column.type == "category"}
    is_categorical = len(targets) == 1 and targets[0] in categorical_names
    kind = kind or ("classification" if is_categorical else "regression")
    if kind != "classification":
        return {"kind": kind, "targets": targets, **task}
    if len(targets) != 1:
        detail = f"Classification takes one target, got {len(targets)}."
        raise RequestRefused("invalid_request", detail)
    return {"kind": kind, "target": targets[0], **task}


def _assign_constant_settings(
    settings: JsonObject, task: JsonObject, formulas: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """Add each entry of `guesses` and `bounds` to the `formulas` that name its constant.

    Returns the entries that belong to the task.
    """
    if not formulas:
        return dict(settings)
    hidden_states = task.get("hidden_states", 0)
    if not isinstance(hidden_states, Sequence):
        hidden_states = [f"hidden_{index + 1}" for index in range(hidden_states)]
    task_names = _find_identifiers(task.get("known", {})) | set(hidden_states)
    task_names |= _find_factor_identifiers(task)
    formula_names = [
        _find_identifiers(formula.get("expressions", {})) - set(hidden_states)
        | _find_factor_identifiers(formula)
        for formula in formulas
    ]
    used_names = task_names.union(*formula_names)
    task_settings = {}
    for field, entries in settings.items():
        if task_entries := {name: v for name, v in entries.items() if name in task_names}:
            task_settings[field] = task_entries
        for formula, names in zip(formulas, formula_names, strict=True):
            # An unknown name goes to the formula, where the server reports it.
            moved = {n: v for n, v in entries.items() if n in names or n not in used_names}
            formula[field] = {**formula.get(field, {}), **moved}
    return task_settings


def _find_identifiers(expressions: Mapping[str, str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(expressions.values())))


def _find_factor_identifiers(settings: JsonObject) -> set[str]:
    factors = (event.get("factor") or "" for event in settings.get("events") or ())
    return set(re.findall(r"\w+", " ".join(factors)))
