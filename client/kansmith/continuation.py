"""Runs that start from a stored model: continued training, edits, and refits of a formula."""

from collections.abc import Mapping
from typing import Any

from kansmith.datasets import prepare_dataset
from kansmith.errors import RequestRefused
from kansmith.job_bodies import build_job_body, expand_formula
from kansmith.models import Model
from kansmith.options import (
    JsonObject,
    parse_column_names,
    split_read_options,
    to_name_list,
)
from kansmith.runs import Run
from kansmith.transport import Transport


def submit_continuation(
    transport: Transport, model: Model, data: Any, target: Any, options: JsonObject
) -> Run:
    """Implement `Model.fit`."""
    if target is None and _names_columns(data, model):
        data, target = None, data
    body: dict[str, Any] = {}
    if data is not None:
        dataset, target, settings = prepare_dataset(transport, data, target, options)
        body["dataset_id"] = dataset.id
    else:
        read_options, settings = split_read_options(options)
        if read_options:
            detail = f"{', '.join(read_options)} applies only to a file. Give it as `data`."
            raise RequestRefused("invalid_request", detail)
    if isinstance(settings.get("formula"), str | Mapping):
        task = {"targets": to_name_list(target)} if target else model.task
        settings = {**settings, "formula": expand_formula(settings["formula"], task)}
    if model.document["formula"] and not settings.get("edits"):
        run_spec = Run.fetch(transport, model.run_id).spec if model.run_id else {}
        formula = _build_refit_formula(model, run_spec, settings)
        settings = {"confidence": run_spec.get("confidence"), **settings, "formula": formula}
        body.setdefault("dataset_id", model.dataset_id)
        if body["dataset_id"] == model.dataset_id and run_spec:
            folds = {"folds": settings["folds"]} if "folds" in settings else {}
            settings = {"split": run_spec["split"] | folds, **settings}
    else:
        body["parent_model_id"] = model.id
    body |= build_job_body(target, settings, model.columns)
    if target is None and "kind" not in body.get("task", {}):
        # Task keywords override fields of the model's task.
        body["task"] = {**model.task, **body.get("task", {})}
    document = transport.create_resource(Run.route, settings.get("idempotency_key"), body=body)
    return Run(transport, document)


def _names_columns(value: Any, model: Model) -> bool:
    """Whether the first argument of `Model.fit` is the target, rather than data or a path."""
    names = parse_column_names(value)
    return bool(names) and set(to_name_list(names or ())) <= {c.name for c in model.columns}


def _build_refit_formula(model: Model, run_spec: JsonObject, options: JsonObject) -> dict[str, Any]:
    """Build `formula` settings that fit the model's templates, starting from its constants."""
    formula, overrides = model.document["formula"], options.get("formula")
    settings = dict(overrides) if isinstance(overrides, Mapping) else {}
    if "expressions" in settings:
        return settings
    if selections := formula["by_category"]:
        # The server would fit the category's indicator as one more constant.
        raise RequestRefused(
            "invalid_request",
            f"The category {selections[0]['column']!r} selects a constant of this formula, which a "
            "typed formula cannot express. Search again with `Client.fit(..., formula=True)`.",
        )
    # A constant with new bounds may have left them, so it starts afresh.
    rebounded = {*options.get("bounds", {}), *settings.get("bounds", {})}
    constants = formula["constants"].items()
    guesses = {name: estimate["value"] for name, estimate in constants if name not in rebounded}
    earlier = run_spec.get("formula")
    bounds = earlier.get("bounds", {}) if isinstance(earlier, Mapping) else {}
    return settings | {
        "expressions": formula["templates"],
        "guesses": guesses | settings.get("guesses", {}),
        "bounds": {name: bounds[name] for name in bounds.keys() - rebounded}
        | settings.get("bounds", {}),
    }
