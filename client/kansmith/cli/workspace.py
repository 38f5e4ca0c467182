"""The commands that list, show, alias and delete a workspace's resources."""

import sys
import webbrowser
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from kansmith.cli import output
from kansmith.cli.options import ModelName, ReadOptions, expand_option_groups
from kansmith.cli.output import AsJson
from kansmith.cli.session import find_model, get_collection, open_client
from kansmith.documents import Document, Metrics, Status
from kansmith.models import Model
from kansmith.resources import Resource
from kansmith.runs import Run
from kansmith.summaries import (
    Table,
    format_outputs,
    format_value,
    get_error_label,
    list_equations,
    summarize_equations,
)

app = typer.Typer()

Limit = Annotated[int, Option(min=1, help="How many of the newest to list.")]
Search = Annotated[str | None, Option(help="Text in the name, dataset name or targets.")]
AnyId = Annotated[str, Argument(metavar="ID", help="A dataset, run, model, alias or comparison.")]


@app.command()
@expand_option_groups
def upload(
    *,
    file: Annotated[Path, Argument(exists=True, dir_okay=False)],
    read_options: ReadOptions,
    as_json: AsJson = False,
) -> None:
    """Store a table, and show how it was read."""
    with open_client() as client:
        output.print_resource(client.upload(file, **read_options.to_settings()), as_json)


@app.command()
def show(id: AnyId, as_json: AsJson = False) -> None:
    """Describe a dataset, run, model or comparison."""
    with open_client() as client:
        resource = get_collection(client, id).get(id)
        output.print_resource(resource, as_json)
        if isinstance(resource, Run) and not as_json:
            model_id = resource.formula_model_id or resource.model_id
            _print_equations(client.models.get(model_id) if model_id else None)


@app.command()
def datasets(search: Search = None, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List datasets."""
    with open_client() as client:
        items = client.datasets.list(limit + 1, search=search)
    header = ("id", "name", "rows", "columns", "created")
    _print_list(
        items,
        header,
        lambda d: (d.id, d.name, d.rows, len(d.columns), _format_created_at(d)),
        as_json,
        limit,
    )


@app.command()
def runs(
    status: Annotated[Status | None, Option()] = None,
    search: Search = None,
    limit: Limit = 20,
    as_json: AsJson = False,
) -> None:
    """List runs."""
    with open_client() as client:
        items = client.runs.list(limit + 1, status=status, search=search)
    _print_list(
        items,
        ("id", "status", "name/target", "held out", "created"),
        lambda r: (
            r.id,
            r.status,
            r.name or format_outputs(r.spec.task),
            _format_score(r.metrics, r.spec.task),
            _format_created_at(r),
        ),
        as_json,
        limit,
    )


@app.command()
def models(search: Search = None, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List models."""
    with open_client() as client:
        items = client.models.list(limit + 1, search=search)
    _print_list(
        items,
        ("id", "name/target", "form", "parameters", "held out"),
        lambda m: (
            m.id,
            m.name or format_outputs(m.task),
            "formula" if m.is_formula else "network",
            m.parameters,
            _format_score(m.metrics, m.task),
        ),
        as_json,
        limit,
    )


@app.command()
def comparisons(search: Search = None, limit: Limit = 20, as_json: AsJson = False) -> None:
    """List comparisons."""
    with open_client() as client:
        items = client.comparisons.list(limit + 1, search=search)
    _print_list(
        items,
        ("id", "status", "name/target", "candidates", "created"),
        lambda c: (
            c.id,
            c.status,
            c.name or format_outputs(c.task),
            len(c.results),
            _format_created_at(c),
        ),
        as_json,
        limit,
    )


@app.command()
def aliases(as_json: AsJson = False) -> None:
    """List aliases."""
    with open_client() as client:
        _print_list(
            client.aliases.list(), ("name", "model"), lambda a: (a.name, a.model_id), as_json
        )


@app.command()
def workers(as_json: AsJson = False) -> None:
    """List the running server's workers."""
    header = ("id", "host", "device", "slots", "running")
    with open_client(persistent=True) as client:
        _print_list(client.workers(), header, lambda w: [w[name] for name in header], as_json)


@app.command()
def alias(name: str, model: ModelName) -> None:
    """Point a name at a model. Callers need not change after retraining."""
    with open_client() as client:
        created_alias = client.aliases.set(name, find_model(client, model))
    output.print_message(f"{created_alias.name} points at {created_alias.model_id}.")


@app.command()
def delete(id: AnyId) -> None:
    """Delete a dataset, run, model or comparison. Deleting an alias keeps its model."""
    with open_client() as client:
        resource = get_collection(client, id).get(id)
        if resource.id == id:
            resource.delete()
            output.print_message(f"Deleted {id}.")
        else:
            client.aliases.delete(id)
            output.print_message(f"Deleted the alias {id}. Its model, {resource.id}, is kept.")


@app.command()
def dashboard() -> None:
    """Open the running server's dashboard, signed in."""
    with open_client(persistent=True) as client:
        link = client.dashboard_link()
    output.print_line(link)
    if sys.stdout.isatty():
        webbrowser.open(link)


def _print_equations(model: Model | None) -> None:
    if model and list_equations(model):
        output.print_line()
        output.print_summary(summarize_equations(model, f"Model {model.id}", []))


def _print_list(
    items: Sequence[Any],
    header: Sequence[str],
    format_row: Callable[[Any], Sequence[Any]],
    as_json: bool,
    limit: int | None = None,
) -> None:
    listed_items = items[:limit]
    if as_json:
        output.print_json(
            [item.document if isinstance(item, Resource) else item for item in listed_items]
        )
    elif listed_items:
        output.print_table(Table(header, [format_row(item) for item in listed_items]))
    else:
        output.print_message("There are none.")
    if len(listed_items) < len(items):
        output.print_message("There are more. Raise --limit to list them.")


def _format_score(metrics: Metrics | None, task: Document) -> str | None:
    if not (scores := metrics and metrics.held_out):
        return None
    return (
        f"{get_error_label(task)} {format_value(scores.rmse)}"
        if scores.accuracy is None
        else f"{scores.accuracy:.1%}"
    )


def _format_created_at(resource: Resource) -> str:
    return f"{datetime.fromisoformat(resource.created_at).astimezone():%b %d %H:%M}"
