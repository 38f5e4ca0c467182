"""The report's sections that come from a model's card."""

import math
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from xml.etree.ElementTree import Element

from kan_engine.report.elements import (
    SIGNIFICANT_DIGITS,
    Cell,
    create_element,
    create_note,
    create_section,
    create_table,
    format_cell,
)
from kan_engine.report.mathml import typeset_equation
from kan_engine.spec.card import ModelCard
from kan_engine.spec.columns import Column, Profile
from kan_engine.spec.dynamics import OdeTask
from kan_engine.spec.estimates import DEFAULT_CONFIDENCE, Estimate
from kan_engine.spec.metrics import Scores
from kan_engine.spec.pde import PdeTask

MAX_TABLE_ROWS = 50
MAX_TYPESET_CHARACTERS = 300
MAX_CORRELATED_CONSTANTS = 10
MAX_LISTED_CATEGORIES = 6
_EPOCH = datetime(1970, 1, 1)
_FOLD_METHODS = {"random": "random", "group": "whole groups", "time": "forward in time"}


def describe_equations(card: ModelCard) -> Element | None:
    task, formula = card.task, card.formula
    time = task.time if isinstance(task, OdeTask) else None
    parts: list[Element | None] = []
    if formula:
        rounded = formula.display or formula.expressions
        for name in list(rounded)[:MAX_TABLE_ROWS]:
            for text in dict.fromkeys(filter(None, (formula.templates.get(name), rounded[name]))):
                if len(text) <= MAX_TYPESET_CHARACTERS:
                    equation = typeset_equation(name, text, formula.symbols, time)
                    parts.append(create_element("div", equation, class_="scroll"))
        lines = [_format_equation(name, text, time) for name, text in formula.expressions.items()]
        lines += [f"# {symbol} is the column {name!r}" for symbol, name in formula.symbols.items()]
    elif isinstance(task, OdeTask):
        lines = [
            _format_equation(name, " + ".join(terms), time)
            for name in task.all_states[:MAX_TABLE_ROWS]
            if (terms := _list_rate_terms(task, name))
        ]
    else:
        lines = list(task.equations) if isinstance(task, PdeTask) else []
    parts.append(create_element("pre", "\n".join(lines)) if lines else None)
    if card.network:
        layers = ", ".join(
            f"{layer.kind} {layer.width or ''}".strip() for layer in card.network.layers
        )
        kind = (
            "A network" if card.members == 1 else f"The mean of {card.members} networks, the first"
        )
        parts.append(
            create_note(f"{kind} with the layers {layers}; {card.parameters:,} parameters.")
        )
    return create_section("Equation" if lines else "Model", *parts)


def describe_constants(card: ModelCard) -> Element | None:
    constants: dict[str, Estimate] = {}
    for report in (card.formula, card.dynamics, card.pde):
        constants |= report.constants if report else {}
    statistics, parts = card.fit_statistics, []
    confidence = statistics.confidence if statistics else DEFAULT_CONFIDENCE
    headers = ["Constant", "Value", "Standard error", f"{100 * confidence:g}% interval", "Method"]
    rows = [(name, *_format_estimate(each), each.unit) for name, each in constants.items()]
    parts.append(create_table([*headers, "Unit"], rows))
    if card.dynamics and (per_series := card.dynamics.per_series):
        labels = list(next(iter(per_series.values())).series)[:MAX_TABLE_ROWS]
        table: list[list[Cell]] = [["Spread", *(each.spread for each in per_series.values())]]
        table += [[n, *(each.series[n].value for each in per_series.values())] for n in labels]
        parts.append(create_table(["Series", *per_series], table))
    if statistics:
        headers = ["Values", "Degrees of freedom", "χ²", "Reduced χ²", "AIC", "AICc", "BIC"]
        values = (statistics.chi_square, statistics.reduced_chi_square)
        criteria = (statistics.aic, statistics.aicc, statistics.bic)
        rounded = (
            None if value is None else f"{value:.1f}".replace("-", "−") for value in criteria
        )
        counts = (statistics.observations, format_cell(statistics.degrees_of_freedom, 7))
        parts.append(create_table(headers, [(*counts, *values, *rounded)]))
        parts.append(_describe_correlations(statistics.correlations))
    return create_section("Constants", *parts)


def describe_scores(card: ModelCard, dataset_scores: Scores | None) -> Element | None:
    """`dataset_scores` are those of a dataset other than the model's own."""
    metrics, validation = card.metrics, card.metrics.cross_validation
    scores = {"This dataset": dataset_scores, "Training": metrics.train}
    if metrics.held_out_from in ("test", "validation"):
        scores[str(metrics.held_out_from).capitalize()] = metrics.held_out
    note = ""
    if validation:
        scores[f"Cross-validation, {len(validation.folds)} folds"] = validation
        errors = (each.rmse if each.columns else each.log_loss for each in validation.folds)
        note = (
            f"{'RMSE' if validation.columns else 'Log loss'} by fold "
            f"({_FOLD_METHODS[validation.method]}): {', '.join(map(format_cell, errors))}."
        )
    rows = [row for name, each in scores.items() if each for row in _list_score_rows(name, each)]
    headers = ["Rows", "Count", "RMSE", "MAE", "R²", "Accuracy", "Log loss"]
    return create_section("Scores", create_table(headers, rows), create_note(note))


def describe_data(card: ModelCard, profile: Profile | None) -> Element | None:
    """Without a `profile`, the ranges are those of the training rows."""
    roles = {column.name: str(column.role) for column in card.columns}
    roles |= {name: f"SD of {key}" for key, name in getattr(card.task, "sigma", {}).items()}
    columns = profile.columns if profile else card.columns
    used = [c for c in columns if c.name in roles or c.name in card.task.columns]
    rows = [
        (c.name, roles.get(c.name, "other"), c.type, _format_range(c), c.distinct, c.missing)
        for c in used[:MAX_TABLE_ROWS]
    ]
    summary = f"{profile.rows:,} rows. " if profile else "The ranges of the training rows. "
    summary += f"Showing {len(rows)} of {len(used):,} columns." * (len(rows) < len(used))
    summary += " ".join(
        f"{name!r} was fitted with the noise model {each.noise!r} and the loss {each.loss!r}."
        for name, each in list(card.likelihoods.items())[:MAX_LISTED_CATEGORIES]
    )
    table = create_table(["Column", "Role", "Type", "Values", "Distinct", "Missing"], rows)
    return create_section("Data", table, create_note(summary))


def describe_outliers(card: ModelCard) -> Element | None:
    rows = [
        (str(outlier.row), name, outlier.value, outlier.predicted, outlier.weight)
        for name, summary in card.likelihoods.items()
        for outlier in summary.outliers
    ][:MAX_TABLE_ROWS]
    total = sum(summary.outlier_count for summary in card.likelihoods.values())
    table = create_table(["Row", "Column", "Measured", "Predicted", "Weight"], rows)
    note = f"Showing {len(rows)} of {total:,}." * (len(rows) < total)
    return create_section("Down-weighted rows", table, create_note(note))


def _format_equation(name: str, text: str, time: str | None) -> str:
    return f"{name} = {text}" if time is None else f"d({name})/d({time}) = {text}"


def _list_rate_terms(task: OdeTask, state: str) -> list[str]:
    known = [task.known[state]] if state in task.known else []
    return known + ["network"] * (state in task.network_outputs)


def _format_estimate(estimate: Estimate) -> tuple[Cell, ...]:
    """Give a value enough digits to resolve a tenth of its standard error."""
    value, error, digits = estimate.value, estimate.standard_error, SIGNIFICANT_DIGITS
    if value and error:
        resolved_digits = math.log10(abs(value)) - math.log10(error) + 2
        digits = min(max(math.ceil(resolved_digits), digits), 15)
    interval = None
    if estimate.interval_method:
        lower = "−∞" if estimate.lower is None else format_cell(estimate.lower, digits)
        upper = "∞" if estimate.upper is None else format_cell(estimate.upper, digits)
        interval = f"{lower} to {upper}"
    method = estimate.interval_method and estimate.interval_method.capitalize()
    return format_cell(value, digits), error and format_cell(error, 3), interval, method


def _describe_correlations(correlations: Mapping[str, Mapping[str, float]]) -> Element | None:
    names = list(correlations)
    if not 2 <= len(names) <= MAX_CORRELATED_CONSTANTS:
        return None
    rows = [
        [
            a,
            *(
                f"{correlations[a][b]:.2f}".replace("-", "−") if j < i else ""
                for j, b in enumerate(names[:-1])
            ),
        ]
        for i, a in enumerate(names[1:], start=1)
    ]
    return create_table(["Correlation", *names[:-1]], rows)


def _list_score_rows(label: str, scores: Scores) -> Iterator[tuple[Cell, ...]]:
    r2 = None if scores.r2 is None else f"{scores.r2:.5f}".replace("-", "−")
    yield label, scores.rows, scores.rmse, scores.mae, r2, scores.accuracy, scores.log_loss
    if 2 <= len(scores.columns) <= MAX_LISTED_CATEGORIES:
        for name, errors in scores.columns.items():
            r2 = None if errors.r2 is None else f"{errors.r2:.5f}".replace("-", "−")
            yield f"\N{EM SPACE}{name}", None, errors.rmse, errors.mae, r2, None, None


def _format_range(column: Column) -> str | None:
    if categories := column.categories:
        suffix = ", …" * (len(categories) > MAX_LISTED_CATEGORIES)
        return ", ".join(categories[:MAX_LISTED_CATEGORIES]) + suffix
    if column.minimum is None or column.maximum is None:
        return None
    limits = (column.minimum, column.maximum)
    if column.type == "datetime":
        return " to ".join(f"{_EPOCH + timedelta(seconds=s):%Y-%m-%d %H:%M}" for s in limits)
    return " to ".join(format_cell(float(limit), 6) for limit in limits)
