"""The commands that start runs and comparisons."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from kansmith.cli import output
from kansmith.cli.jobs import report_comparison, report_run, submit_and_wait
from kansmith.cli.options import (
    Basis,
    InputShape,
    NetworkOptions,
    ReadOptions,
    SplitOptions,
    TrainingOptions,
    expand_option_groups,
)
from kansmith.cli.output import AsJson
from kansmith.cli.parsing import (
    drop_unset,
    load_json_object,
    merge_settings,
    parse_candidates,
    parse_expressions,
    parse_network,
)
from kansmith.cli.session import EXIT_INTERRUPTED, is_dataset_id, open_client
from kansmith.cli.task_options import EstimationOptions, PdeOptions, TaskOptions
from kansmith.client import Client
from kansmith.datasets import Dataset
from kansmith.job_bodies import expand_formula
from kansmith.models import Model

app = typer.Typer()

Source = Annotated[str, Argument(metavar="FILE", help="A table, or the id of an uploaded one.")]
Detach = Annotated[bool, Option("--detach", help="Print the id and leave it running.")]
Alias = Annotated[str | None, Option(help="An alias to point at the model.")]


@app.command()
@expand_option_groups
def fit(
    *,
    source: Source,
    task: TaskOptions,
    formula: Annotated[bool, Option("--formula", help="Also search for a formula.")] = False,
    expressions: Annotated[
        list[str] | None,
        Option(
            "--expression",
            metavar="[TARGET=]FORMULA",
            help="Fit this formula, for a target or a state's rate. Repeat.",
        ),
    ] = None,
    estimation: EstimationOptions,
    alias: Alias = None,
    network: NetworkOptions,
    input_shape: InputShape = None,
    max_centers: Annotated[
        int | None, Option(help="Allow a local correction that stores this many training rows.")
    ] = None,
    split: SplitOptions,
    training: TrainingOptions,
    read_options: ReadOptions,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Train a model on a table, on trajectories or on pairs of functions.

    For a table give --target, and for trajectories --time and each --state. For an operator give
    --target, --sample, --coordinate and --function.
    """
    settings = task.to_settings() | estimation.to_settings() | split.to_settings()
    settings |= network.to_settings(input_shape)
    outputs = {"targets": task.target or task.states}
    typed_formula = expressions and expand_formula(parse_expressions(expressions), outputs)
    settings["formula"] = typed_formula or formula
    settings["training"] = drop_unset({"max_centers": max_centers})
    _run(source, read_options, training.merge_into(settings), alias, detach, as_json)


@app.command()
@expand_option_groups
def solve(
    *,
    task_document: Annotated[
        str | None,
        Argument(metavar="JSON|FILE", help="A task or a whole request. Options override it."),
    ] = None,
    equations: Annotated[
        list[str] | None,
        Option("--equation", help="Such as 'diff(u, t) = k*diff(u, x, 2)'. Repeat."),
    ] = None,
    pde: PdeOptions,
    source: Annotated[
        str | None,
        Option("--data", metavar="FILE", help="Measurements, to which constants are fitted."),
    ] = None,
    estimation: EstimationOptions,
    alias: Alias = None,
    network: NetworkOptions,
    training: TrainingOptions,
    read_options: ReadOptions,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Solve a PDE, or fit its constants to measurements. Fails if it does not converge.

    Give --domain, --field, --equation and each --condition.
    """
    document = load_json_object(task_document, "The task")
    if isinstance(document.get("task"), dict):
        document = document.pop("task") | document
    document["task"] = {"kind": document.pop("kind", "pde")}
    options = pde.to_settings() | estimation.to_settings() | network.to_settings()
    settings = merge_settings(document, options | drop_unset({"equations": equations}))
    _run(source, read_options, training.merge_into(settings), alias, detach, as_json)


@app.command()
@expand_option_groups
def compare(
    *,
    source: Annotated[
        str | None, Argument(metavar="FILE", help="A table or its id. A PDE needs none.")
    ] = None,
    task: TaskOptions,
    equations: Annotated[
        list[str] | None,
        Option(
            "--equation",
            metavar="[LABEL: ][TARGET=]FORMULA",
            help="A typed equation to rank; separate several targets or states by semicolons. "
            "With --domain, an equation of the PDE. Repeat.",
        ),
    ] = None,
    pde: PdeOptions,
    estimation: EstimationOptions,
    seeds: Annotated[int | None, Option(help="Runs for each network. Default: 3.")] = None,
    match: Annotated[
        Literal["shape", "parameters"] | None, Option(help="What the KANs have in common.")
    ] = None,
    widths: Annotated[
        list[int] | None, Option("--width", help="Of the hidden layer. Repeat to study scaling.")
    ] = None,
    grids: Annotated[list[int] | None, Option("--grid", help="Repeat to study scaling.")] = None,
    basis: Basis = None,
    layers: Annotated[
        list[str] | None, Option(help="Your own network, such as add:10,lean. Repeat.")
    ] = None,
    input_shape: InputShape = None,
    split: SplitOptions,
    training: TrainingOptions,
    read_options: ReadOptions,
    detach: Detach = False,
    as_json: AsJson = False,
) -> None:
    """Compare AddKAN, MultKAN, LeanKAN and an MLP on one split, or rank typed equations."""
    settings = task.to_settings() | pde.to_settings() | estimation.to_settings()
    settings |= split.to_settings() | {"seeds": seeds}
    if equations:
        settings["equations"] = equations if pde.domain else parse_candidates(equations)
    if not layers:
        if input_shape:
            raise typer.BadParameter("--input-shape needs --layers, such as conv:6,add.")
        lineup = {"match": match, "widths": widths, "grids": grids, "basis": basis}
        settings["lineup"] = drop_unset(lineup) or None
    elif match or widths:
        raise typer.BadParameter("--layers gives whole networks. Leave --match and --width out.")
    else:
        grid_sizes: list[int | None] = [*grids] if grids else [None]
        settings["networks"] = [
            parse_network(text, basis, grid, input_shape if "conv" in text else None)
            for text in layers
            for grid in grid_sizes
        ]
    settings = training.merge_into(settings)
    _check_request(source, settings)
    with open_client(worker=True, persistent=detach) as client:
        dataset = _load_dataset(client, source, read_options)
        comparison = submit_and_wait(lambda: client.compare(dataset, **settings), detach, as_json)
        report_comparison(comparison, as_json)


def _run(
    source: str | None,
    read_options: ReadOptions,
    settings: dict[str, Any],
    alias: str | None,
    detach: bool,
    as_json: bool,
) -> None:
    if alias and detach:
        raise typer.BadParameter("--alias needs the model, so it cannot go with --detach.")
    _check_request(source, settings)
    with open_client(worker=True, persistent=detach) as client:
        dataset = _load_dataset(client, source, read_options)
        run = submit_and_wait(lambda: client.fit(dataset, **settings), detach, as_json)
        model = report_run(run, as_json)
        if alias:
            client.aliases.set(alias, model)
        if not as_json:
            output.print_line()
            output.print_line(f"Next: {_suggest_next_command(model, alias or model.id)}")


def _check_request(source: str | None, settings: dict[str, Any]) -> None:
    """Report a missing file or task before a temporary server takes seconds to start."""
    task = settings.get("task")
    names = settings.keys() | (task.keys() if isinstance(task, dict) else set())
    if not names & {"target", "targets", "domain"} and not names >= {"time", "states"}:
        raise typer.BadParameter(
            "Give --target; for trajectories, --time and --state; or for a PDE, --domain."
        )
    if source is None and "domain" not in names:
        raise typer.BadParameter("Give FILE, a table or the id of an uploaded one.")
    if source and not is_dataset_id(source):
        Path(source).stat()


def _load_dataset(client: Client, source: str | None, read_options: ReadOptions) -> Dataset | None:
    if source is None:
        return None
    if is_dataset_id(source):
        if read_options.to_settings():
            raise typer.BadParameter("Read options apply to a file, not to an uploaded dataset.")
        return client.datasets.get(source)
    try:
        dataset = client.upload(source, **read_options.to_settings())
    except KeyboardInterrupt:
        output.print_message("Interrupted while uploading. No run was started.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    output.print_message(
        f"Read {dataset.rows:,} rows and {len(dataset.columns):,} columns as {dataset.id}."
    )
    for notice in dataset.notices:
        output.print_message(notice)
    return dataset


def _suggest_next_command(model: Model, name: str) -> str:
    if not (states := model.task.get("states")):
        return f"kansmith predict {shlex.quote(name)} FILE"
    initial = [f"{state}=VALUE" for state in states[:4]] + ["..."] * (len(states) > 4)
    return shlex.join(["kansmith", "simulate", name, *initial, "--until", "TIME"])
