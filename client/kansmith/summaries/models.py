"""The summary of a model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kansmith.documents import CrossValidation, Document, Scores
from kansmith.formulas import Formula
from kansmith.summaries.constants import list_statistics, tabulate_constants
from kansmith.summaries.formats import format_range, format_scores, format_task, format_training
from kansmith.summaries.rendering import MAX_ROWS, Summary, Table, format_value, truncate_table

if TYPE_CHECKING:
    from kansmith.model_base import ModelBase

type Properties = list[tuple[str, Any]]


def summarize_model(model: ModelBase) -> Summary:
    metrics, likelihoods = model.metrics, list(model.likelihoods.items())[:MAX_ROWS]
    properties = [
        ("task", format_task(model.task)),
        *list_equations(model),
        *(("event", _format_event(event)) for event in model.task.get("events", ())),
        *(("conserved", text) for text in model.task.get("conserved", ())),
        *list_certainty(model.document["formula"] or {}),
        *([("network", _format_network(model.network, model.members))] if model.network else []),
        *(("noise", _format_likelihood(*item)) for item in likelihoods),
        ("parameters", model.parameters),
        ("training", format_training(metrics)),
        *(_describe_solution(model.pde) if model.pde else _describe_scores(model)),
        *(_describe_operator(model.operator) if model.operator else ()),
        *list_statistics(model.fit_statistics),
    ]
    header = ["column", "role", "values", *["importance"] * bool(model.importance)]
    rows = [(c.name, c.role, format_range(c), model.importance.get(c.name)) for c in model.columns]
    tables = [
        truncate_table(header, [row[: len(header)] for row in rows]),
        *tabulate_errors("held out", None if model.pde else metrics.held_out),
        *tabulate_constants(model),
    ]
    status = " DID NOT CONVERGE" if model.pde and not model.pde["converged"] else ""
    return Summary(f"Model {model.id}{status}", properties, tables, model.notices)


def summarize_equations(model: ModelBase, title: str, extra: Properties) -> Summary:
    """Summarize only the equations and the constants, for display below a run or a network."""
    properties = [*list_equations(model), *extra, *list_statistics(model.fit_statistics)]
    return Summary(title, properties, tabulate_constants(model))


def tabulate_errors(label: str, scores: Scores | None) -> list[Table]:
    """Return a table of the errors by column, if there are several."""
    if scores is None or len(scores.columns) < 2:
        return []
    rows = [(name, e.rmse, e.mae, e.r2) for name, e in scores.columns.items()]
    return [truncate_table((label, "RMSE", "MAE", "R2"), rows)]


def list_equations(model: ModelBase) -> Properties:
    """Return labelled equations: a formula's with values and with names, or else the task's."""
    task = model.task
    if not model.document["formula"]:
        return [
            *(("known", _format_equation(model, *item)) for item in task.get("known", {}).items()),
            *(("equation", text) for text in task.get("equations", ())),
            *(
                ("condition", f"{format_assignments(c['at'])}: {c['equation']}")
                for c in task.get("conditions", ())
            ),
            *(("periodic", name) for name in task.get("periodic", ())),
        ]
    formula = Formula(model.document["formula"])
    templates = formula.templates.items() if formula.constants else ()
    return [
        *(("formula", line) for line in format_equations(model, formula)),
        *(("template", _format_equation(model, *item)) for item in templates),
    ]


def list_certainty(formula: Mapping[str, Any]) -> Properties:
    """Return each searched form's probability, its rivals, and where to measure next."""
    properties: Properties = []
    for name, certainty in list(formula.get("certainty", {}).items())[:MAX_ROWS]:
        properties.append(("certainty", f"{name}: {certainty.probability:.0%} of the forms found"))
        properties += [("rival", f"{r.display} ({r.probability:.0%})") for r in certainty.rivals]
        if measurement := certainty.next_measurement:
            text = (
                f"{format_assignments(measurement.inputs)}, where the forms differ by "
                f"{measurement.separation:.2g} standard deviations of the noise"
            )
            properties.append(("measure next", text))
    return properties


def format_equations(model: ModelBase, formula: Formula, exact: bool = False) -> list[str]:
    """Return each equation, then the column that each substitute symbol denotes."""
    texts = formula.expressions if exact else formula.display
    lines = [_format_equation(model, name, text) for name, text in texts.items()]
    return lines + [f"where {symbol} is {name!r}" for symbol, name in formula.symbols.items()]


def format_assignments(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.7g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in values.items()
    )


def _format_equation(model: ModelBase, name: str, expression: str) -> str:
    return f"d({name})/dt = {expression}" if model.dynamics else f"{name} = {expression}"


def _format_event(event: Document) -> str:
    operator = "=" if event["kind"] == "reset" else "+="
    factor = f" * ({event['factor']})" if event["factor"] else ""
    return f"{event['state']} {operator} {event['column']}{factor}"


def _describe_scores(model: ModelBase) -> Properties:
    metrics = model.metrics
    properties = [("train", format_scores(metrics.train))]
    if metrics.held_out_from != "folds":
        properties.append(("held out", format_scores(metrics.held_out)))
    if metrics.cross_validation:
        properties.append(("out of fold", _format_cross_validation(metrics.cross_validation)))
    return properties


def _format_cross_validation(scores: CrossValidation) -> str:
    return (
        f"{format_scores(scores)} ({len(scores.folds)} {scores.method} folds, standard error "
        f"{format_value(scores.standard_error)})"
    )


def _describe_solution(pde: Any) -> Properties:
    errors = ", ".join(f"{name} {_format_error(v)}" for name, v in pde.field_errors.items())
    properties = [
        ("converged", pde.converged),
        ("residual", f"{_format_error(pde.residual)} of the terms' size, on fresh points"),
        ("error", f"{errors} of the field's standard deviation (estimated)"),
    ]
    if pde.windows:
        properties.append(("windows", f"{len(pde.windows) + 1} networks along {pde.time}"))
    if pde.measurements:
        properties.append(("measured", format_scores(pde.measurements)))
    return properties


def _describe_operator(operator: Any) -> Properties:
    errors = {name: v for name, v in operator.relative_error.items() if v is not None}
    properties = {
        "relative error": ", ".join(f"{name} {_format_error(v)}" for name, v in errors.items()),
        "samples": operator.samples,
        "sensors": ", ".join(f"{name} {count:,}" for name, count in operator.sensors.items()),
        "components": f"{operator.input_components} in, {operator.output_components} out",
        "trunk": _format_network(operator.trunk),
        "symmetries": ", ".join(operator.symmetries),
    }
    return [(label, value) for label, value in properties.items() if value]


def _format_error(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2g}"


def _format_network(network: Document, members: int = 1) -> str:
    """Format the layers in the syntax of the `--layers` option."""
    layers = ",".join(map(_format_layer, network["layers"]))
    shape = "x".join(map(str, network.get("input_shape") or ()))
    details = f"{network['basis']}, grid {network['grid']}" + (f", input {shape}" if shape else "")
    ensemble = f"; the first of {members} that are averaged" if members > 1 else ""
    return f"{layers} ({details}){ensemble}"


def _format_layer(layer: Document) -> str:
    options = "".join(f":{name}={layer[name]}" for name in ("kernel", "stride") if name in layer)
    return f"{layer['kind']}:{layer['width']}{options}"


def _format_likelihood(name: str, likelihood: Document) -> str:
    text = f"{name}: {likelihood['noise']}, with {likelihood['loss']} loss"
    count = likelihood["outlier_count"]
    return f"{text}; {count:,} outlier(s) down-weighted" if count else text
