"""Tables of fitted constants: estimates, correlations and values by trajectory."""

from collections.abc import Iterator
from itertools import combinations
from typing import TYPE_CHECKING, Any

from kansmith.documents import Estimate, FitStatistics
from kansmith.summaries.formats import count_resolving_digits
from kansmith.summaries.rendering import NumberText, Table, format_value, truncate_table

if TYPE_CHECKING:
    from kansmith.model_base import ModelBase

MAX_MATRIX_CONSTANTS = 8
"""Of more constants, only the strongly correlated pairs are listed."""
STRONG_CORRELATION = 0.9


def get_estimates(model: ModelBase) -> dict[str, Estimate]:
    """Return the fitted constants of the first section of the card that has any."""
    sections = [model.document["formula"], *model.document.values()]
    candidates: Iterator[Any] = (
        section.get("constants")
        for section in sections
        if isinstance(section, dict) and section is not model.task
    )
    return next((c for c in candidates if _is_estimate_mapping(c)), {})


def get_series_constants(model: ModelBase) -> dict[str, Any]:
    return model.dynamics["per_series"] if model.dynamics else {}


def tabulate_constants(model: ModelBase) -> list[Table]:
    """Return the tables that apply to the model. Columns that are empty are omitted."""
    if not (estimates := get_estimates(model)):
        return []
    statistics = model.fit_statistics
    coverage = f"{100 * statistics.confidence:g}% " if statistics else ""
    levels = {
        name: f"{item.column} = {level}"
        for item in (model.document["formula"] or {}).get("by_category", ())
        for level, name in item.constants.items()
    }
    columns: dict[str, list[Any]] = {
        "constant": list(estimates),
        "value": [NumberText(f"{e.value:.7g}") for e in estimates.values()],
        "standard error": [e.standard_error for e in estimates.values()],
    }
    optional_columns = {
        f"{coverage}interval": [_format_limits(e) for e in estimates.values()],
        "unit": [e.unit for e in estimates.values()],
        "for": [levels.get(name) for name in estimates],
    }
    columns |= {name: cells for name, cells in optional_columns.items() if any(cells)}
    return [
        truncate_table(list(columns), list(zip(*columns.values(), strict=True))),
        *(_tabulate_correlations(statistics, list(estimates)) if statistics else ()),
        *_tabulate_per_series(model),
    ]


def list_statistics(statistics: FitStatistics | None) -> list[tuple[str, str]]:
    """Return labelled lines for the chi-square and the information criteria."""
    if statistics is None:
        return []
    lines = []
    if statistics.chi_square is not None:
        text = (
            f"{format_value(statistics.chi_square)} on "
            f"{format_value(statistics.degrees_of_freedom)} degrees of freedom "
            f"(reduced {format_value(statistics.reduced_chi_square)})"
        )
        lines.append(("chi-square", text))
    criteria = {"AIC": statistics.aic, "AICc": statistics.aicc, "BIC": statistics.bic}
    if text := ", ".join(f"{name} {v:.2f}" for name, v in criteria.items() if v is not None):
        lines.append(("criteria", text))
    return lines


def _is_estimate_mapping(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else ()
    return bool(items) and all(isinstance(item, dict) and "value" in item for item in items)


def _format_limits(estimate: Estimate) -> str | None:
    if estimate.interval_method is None:
        return None
    lower = -float("inf") if estimate.lower is None else estimate.lower
    upper = float("inf") if estimate.upper is None else estimate.upper
    is_bounded = None not in (estimate.lower, estimate.upper)
    digits = min(count_resolving_digits(lower, upper), 7) if is_bounded else 4
    method = " (profile)" if estimate.interval_method == "profile" else ""
    return f"{lower:.{digits}g} to {upper:.{digits}g}{method}"


def _tabulate_correlations(statistics: FitStatistics, names: list[str]) -> list[Table]:
    matrix = statistics.correlations
    names = [name for name in names if name in matrix]
    if len(names) < 2:
        return []
    if len(names) <= MAX_MATRIX_CONSTANTS:
        rows = [
            (name, *(NumberText(f"{matrix[name][other]:.3f}") for other in names[:index]))
            for index, name in enumerate(names[1:], 1)
        ]
        return [Table(("correlation", *names[:-1]), rows)]
    pairs = [(a, b, matrix[a][b]) for a, b in combinations(names, 2)]
    strong_pairs = [pair for pair in pairs if abs(pair[2]) >= STRONG_CORRELATION]
    strong_pairs.sort(key=lambda pair: -abs(pair[2]))
    return [truncate_table(("constant", "with", "correlation"), strong_pairs)] * bool(strong_pairs)


def _tabulate_per_series(model: ModelBase) -> list[Table]:
    if not (constants := get_series_constants(model)):
        return []
    population_rows = [
        (name, c.value, c.spread, _format_percentage(c.relative_spread), c.distribution)
        for name, c in constants.items()
    ]
    labels = next(iter(constants.values())).series
    series_rows = [(k, *(c.series[k].value for c in constants.values())) for k in labels]
    return [
        Table(("per series", "median", "spread", "relative", "distribution"), population_rows),
        truncate_table((model.task["series"], *constants), series_rows),
    ]


def _format_percentage(fraction: float | None) -> NumberText | None:
    return None if fraction is None else NumberText(f"{fraction:.0%}")
