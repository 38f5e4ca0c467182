"""Print results to standard output and messages to standard error, with users' text escaped."""

import json
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from kansmith.resources import Resource
from kansmith.summaries import Summary, Table, escape_controls
from kansmith.summaries.rendering import UNLIMITED_WIDTH

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def make_file_option(help: str) -> Any:
    return typer.Option("--output", "-o", dir_okay=False, help=help)


def validate_suffix(file: Path, allowed: tuple[str, ...]) -> str:
    if (suffix := file.suffix[1:].lower()) not in allowed:
        raise typer.BadParameter(f"--output must end in one of .{', .'.join(allowed)}.")
    return suffix


def write_output(content: bytes, file: Path | None) -> None:
    if file:
        file.write_bytes(content)
        print_message(f"Wrote {file}.")
    else:
        print_file(content)


def check_not_source(file: Path | None, source: str | Path | None) -> None:
    if file and source and file.exists() and Path(source).exists() and file.samefile(source):
        raise typer.BadParameter("--output would overwrite the table that is being read.")


def print_json(document: Any) -> None:
    typer.echo(json.dumps(document, indent=2))


def print_id(resource: Resource, as_json: bool) -> None:
    if as_json:
        print_json(resource.document)
    else:
        print_line(resource.id)


def print_resource(resource: Resource, as_json: bool) -> None:
    if as_json:
        print_json(resource.document)
    else:
        print_summary(resource.build_summary())


def print_file(content: bytes) -> None:
    """Write the exact bytes to a pipe, or escaped lines to a terminal."""
    if sys.stdout.isatty():
        # Unlike `str.splitlines`, this keeps U+2028 and similar characters within their line.
        typer.echo("\n".join(escape_controls(line.decode()) for line in content.splitlines()))
    else:
        typer.echo(content, nl=False)


def print_line(line: str = "") -> None:
    typer.echo(escape_controls(line))


def print_message(line: str) -> None:
    typer.echo(escape_controls(line), err=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}")


def print_summary(summary: Summary) -> None:
    title, _, body = summary.render_text(_get_table_width()).partition("\n")
    typer.secho(title, bold=True)
    typer.echo(body)


def print_table(table: Table) -> None:
    typer.echo(table.render_text(_get_table_width()))


def _get_table_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else UNLIMITED_WIDTH
