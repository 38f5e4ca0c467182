"""Descriptions of resources, which a notebook or a terminal renders."""

from kansmith.summaries.constants import get_estimates, get_series_constants
from kansmith.summaries.formats import (
    count_resolving_digits,
    format_interval,
    format_outputs,
    get_error_label,
    label_main_scores,
)
from kansmith.summaries.models import (
    format_assignments,
    format_equations,
    list_certainty,
    list_equations,
    summarize_equations,
    summarize_model,
)
from kansmith.summaries.rendering import Summary, Table, escape_controls, format_value
from kansmith.summaries.resources import (
    summarize_comparison,
    summarize_dataset,
    summarize_optimum,
    summarize_run,
    summarize_scores,
)

__all__ = [
    "Summary",
    "Table",
    "count_resolving_digits",
    "escape_controls",
    "format_assignments",
    "format_equations",
    "format_interval",
    "format_outputs",
    "format_value",
    "get_error_label",
    "get_estimates",
    "get_series_constants",
    "label_main_scores",
    "list_certainty",
    "list_equations",
    "summarize_comparison",
    "summarize_dataset",
    "summarize_equations",
    "summarize_model",
    "summarize_optimum",
    "summarize_run",
    "summarize_scores",
]
