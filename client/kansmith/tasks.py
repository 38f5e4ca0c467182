"""What the client knows about each kind of task. A kind without an entry gets the defaults."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class TaskKind(NamedTuple):
    label: str
    implied_by: tuple[str, ...] = ()
    """The task fields whose presence selects this kind."""
    data_plot: str = "fit"
    """The plot that shows the model's output."""
    plots_network: bool = True
    """Whether a network's default plot is its diagram, rather than `data_plot`."""


TASK_KINDS = {
    "ode": TaskKind("ODE", ("time", "states"), "trajectories"),
    "pde": TaskKind("PDE", ("domain",), "solution", plots_network=False),
    "operator": TaskKind(
        "operator", ("sample", "coordinates", "functions"), "samples", plots_network=False
    ),
}


def get_task_kind(task: Mapping[str, Any]) -> TaskKind:
    return TASK_KINDS.get(task["kind"]) or TaskKind(task["kind"])


def infer_kind_name(task: Mapping[str, Any]) -> str | None:
    """Return the task's `kind`, or else the one that its other fields imply."""
    implied = (name for name, kind in TASK_KINDS.items() if task.keys() & set(kind.implied_by))
    return task.get("kind") or next(implied, None)


def list_outputs(task: Mapping[str, Any]) -> list[str]:
    """Return the task's targets, states or fields."""
    names = task.get("targets") or task.get("states") or task.get("fields")
    return list(names or ([task["target"]] if "target" in task else []))
