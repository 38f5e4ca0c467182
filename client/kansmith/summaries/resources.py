"""The summaries of datasets, runs, comparisons, scores and optima."""

from typing import TYPE_CHECKING, Any

from kansmith.documents import Scores
from kansmith.summaries.formats import (
    count_resolving_digits,
    format_range,
    format_scores,
    format_task,
    format_training,
    get_error_label,
    label_main_scores,
)
from kansmith.summaries.models import format_assignments, tabulate_errors
from kansmith.summaries.rendering import NumberText, Summary, Table, format_value, truncate_table

if TYPE_CHECKING:
    from kansmith.comparisons import Comparison
    from kansmith.datasets import Dataset
    from kansmith.predictions import Optimum
    from kansmith.runs import Run


def summarize_dataset(dataset: Dataset) -> Summary:
    read_as = ", ".join(f"{name} {v!r}" for name, v in dataset.read_as.items() if v)
    rows = [(c.name, c.type, c.missing, format_range(c)) for c in dataset.columns]
    return Summary(
        f"Dataset {dataset.id}",
        [("name", dataset.name), ("rows", dataset.rows), ("read as", read_as)],
        [truncate_table(("column", "type", "missing", "values"), rows)],
        dataset.notices,
    )


def summarize_run(run: Run) -> Summary:
    properties = [
        ("name", run.name),
        ("task", format_task(run.spec["task"])),
        ("dataset", run.dataset_id),
        ("step", None if run.metrics else run.step),
        ("training", run.metrics and format_training(run.metrics)),
        *([label_main_scores(run.metrics, run.spec["task"])] if run.metrics else []),
        ("model", run.model_id),
        ("formula model", run.formula_model_id),
        ("error", run.error and run.error.detail),
    ]
    return Summary(f"Run {run.id} {run.status}", [fact for fact in properties if fact[1]])


def summarize_comparison(comparison: Comparison) -> Summary:
    metric = get_error_label(comparison.task) if comparison.metric == "rmse" else "log loss"
    header = ("network", "parameters", f"held-out {metric}", "over seeds", "seconds", "Pareto")
    rows = [
        (
            row.label,
            row.parameters,
            row.held_out_error,
            f"{format_value(row.held_out.minimum)} to {format_value(row.held_out.maximum)}"
            if row.succeeded
            else None,
            row.seconds,
            row.pareto,
        )
        for row in comparison.results
    ]
    ranking = comparison.ranking
    runs = ", ".join(f"{count} {status}" for status, count in comparison.runs.items() if count)
    notes = [
        *(
            f"{row.label}: {row.failed} failed. {row.error}"
            for row in comparison.results
            if row.error
        ),
        *(
            f"{row.label}: {count} stopped early ({reason.replace('_', ' ')})."
            for row in comparison.results
            for reason, count in row.cut_short.items()
        ),
        *(
            f"{row.label}: {row.untrained} did not train."
            for row in comparison.results
            if row.untrained
        ),
        *(f"{o['kind']}: error falls as parameters^-{o['order']:.2f}." for o in comparison.orders),
        *(
            f"{s['kind']} needs {s['factor']:.2g} times fewer parameters than {s['than']} for an "
            f"error of {format_value(s['error'])}."
            for s in comparison.savings
        ),
    ]
    return Summary(
        f"Comparison {comparison.id} {comparison.status}",
        [("task", format_task(comparison.task)), ("runs", runs)],
        [_tabulate_ranking(comparison, ranking) if ranking else Table(header, rows)],
        [*(ranking["warnings"] if ranking else ()), *notes],
    )


def summarize_scores(scores: Scores) -> Summary:
    properties = [("overall", format_scores(scores))]
    if scores.mae is not None:
        properties.append(("MAE", format_value(scores.mae)))
    return Summary("Scores", properties, tabulate_errors("column", scores))


def summarize_optimum(optimum: Optimum) -> Summary:
    prediction = optimum.prediction
    limits = {
        name: [prediction[f"{name}_lower"], prediction[f"{name}_upper"]]
        for name in prediction
        if {f"{name}_lower", f"{name}_upper"} <= prediction.keys()
    }
    limit_names = {f"{name}_{side}" for name in limits for side in ("lower", "upper")}
    input_rows = [
        (
            name,
            "input, at a bound" if name in optimum.at_bounds else "input",
            *_format_with_limits(value, optimum.input_intervals.get(name)),
        )
        for name, value in optimum.inputs.items()
    ]
    prediction_rows = [
        (name, "prediction", *_format_with_limits(value, limits.get(name)))
        for name, value in prediction.items()
        if name not in limit_names
    ]
    header = ["column", "role", "value"]
    header += [f"{100 * optimum.interval:g}% interval"] if optimum.interval else []
    rows = [row[: len(header)] for row in (*input_rows, *prediction_rows)]
    notes = [f"Also matches: {format_assignments(inputs)}" for inputs in optimum.alternatives]
    return Summary("Optimum", (), [Table(header, rows)], notes)


def _format_with_limits(value: Any, limits: list[Any] | None) -> tuple[NumberText, str]:
    """Format a number or a label, and its interval. A limit of None is an open side."""
    is_bounded = limits and all(isinstance(limit, float) for limit in limits)
    digits = count_resolving_digits(*limits) if limits and is_bounded else 6
    texts = [
        f"{item:.{digits}g}" if isinstance(item, float) else "unbounded" if item is None else item
        for item in (value, *(limits or ()))
    ]
    return NumberText("-" if value is None else texts[0]), " to ".join(texts[1:])


def _tabulate_ranking(comparison: Comparison, ranking: Any) -> Table:
    results = {result.label: result for result in comparison.results}
    criterion = {"aicc": "AICc", "aic": "AIC"}.get(ranking.criterion, ranking.criterion)
    rows = [
        (
            rank.label,
            results[rank.label].parameters,
            results[rank.label].train.median,
            NumberText(f"{rank.delta:.2f}"),
            NumberText(f"{rank.weight:.1%}"),
            results[rank.label].model_id,
        )
        for rank in ranking.equations
    ]
    return Table(("equation", "constants", "RMSE", f"Δ{criterion}", "weight", "model"), rows)
