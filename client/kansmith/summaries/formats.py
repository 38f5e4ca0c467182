"""One-line descriptions of tasks, scores and ranges."""

import math
from datetime import datetime, timedelta

from kansmith.documents import Column, Document, Metrics, Scores
from kansmith.summaries.rendering import format_value
from kansmith.tasks import get_task_kind, list_outputs

_EPOCH = datetime(1970, 1, 1)


def format_task(task: Document) -> str:
    return f"{get_task_kind(task).label} of {format_outputs(task)}"


def format_outputs(task: Document) -> str:
    names = list_outputs(task)
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


def get_error_label(task: Document) -> str:
    """The metrics of a task that is posed on a domain are relative residuals, not errors."""
    return "residual" if "domain" in task else "RMSE"


def label_main_scores(metrics: Metrics, task: Document) -> tuple[str, str]:
    """Return the labelled held-out scores, or the training scores if no rows were held out."""
    label = "held out" if metrics.held_out else "train"
    return label, format_scores(metrics.held_out or metrics.train, get_error_label(task))


def format_scores(scores: Scores | None, error_label: str = "RMSE") -> str:
    if scores is None:
        return "no rows"
    accuracy = None if scores.accuracy is None else f"{scores.accuracy:.1%}"
    r2 = None if scores.r2 is None else f"{scores.r2:.5f}"
    parts = {"accuracy": accuracy, "log loss": scores.log_loss, error_label: scores.rmse, "R2": r2}
    text = ", ".join(
        f"{name} {format_value(value)}" for name, value in parts.items() if value is not None
    )
    return f"{text or 'not finite'} on {scores.rows:,} rows"


def format_training(metrics: Metrics) -> str:
    return (
        f"{metrics.steps:,} steps of {metrics.optimizer} in {metrics.seconds:.1f} s "
        f"({metrics.stop_reason.replace('_', ' ')})"
    )


def format_range(column: Column) -> str | None:
    if column.categories:
        return ", ".join(column.categories[:5]) + (", ..." if len(column.categories) > 5 else "")
    if column.minimum is None or column.maximum is None:
        return None
    if column.type == "datetime":
        ends = (_EPOCH + timedelta(seconds=end) for end in (column.minimum, column.maximum))
        return " to ".join(end.isoformat(" ", "minutes") for end in ends)
    return format_interval(column.minimum, column.maximum)


def count_resolving_digits(low: float, high: float) -> int:
    """Return the significant digits that resolve a thousandth of the interval, and whole units."""
    magnitude = max(abs(low), abs(high))
    shared_digits = (
        math.ceil(math.log10(magnitude / (high - low))) if 0 < high - low < math.inf else 12
    )
    whole_digits = len(f"{magnitude:.0f}") if magnitude < 1e15 else 0
    return min(max(4, shared_digits + 3, whole_digits), 15)


def format_interval(low: float, high: float) -> str:
    digits = count_resolving_digits(low, high)
    return f"{low:.{digits}g} to {high:.{digits}g}"
