"""The `kansmith` command."""

import sys

import typer

from kansmith.cli import (
    admin,
    evaluation,
    inference,
    jobs,
    output,
    server,
    simulation,
    training,
    workspace,
)
from kansmith.cli.session import get_exit_code
from kansmith.errors import KansmithError

app = typer.Typer(
    help="Small, accurate, readable models from tables and trajectories. Commands use "
    "KANSMITH_URL, else a running `kansmith serve`, else a temporary server.",
    no_args_is_help=True,
    # Rich's help takes longer to import than the rest of the CLI, and parses [brackets] as markup.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for commands in (training, jobs, inference, simulation, evaluation, workspace, server, admin):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app()
    except KansmithError as error:
        output.print_message(f"Error: {error}")
        sys.exit(get_exit_code(error))
    except OSError as error:
        output.print_message(f"Error: {error.filename or 'a file'}: {error.strerror or error}.")
        sys.exit(2)
