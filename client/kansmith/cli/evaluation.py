"""The commands that check a model against data: scores, residuals, plot and report."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from kansmith import summaries
from kansmith.cli import output
from kansmith.cli.options import ModelName, ReadOptions, expand_option_groups
from kansmith.cli.output import AsJson
from kansmith.cli.parsing import (
    drop_unset,
    parse_numeric_assignments,
)
from kansmith.cli.session import find_model, get_collection, is_dataset_id, open_client
from kansmith.client import Client
from kansmith.evaluation import PLOT_KINDS
from kansmith.pictures import MEDIA_TYPES

app = typer.Typer()

Source = Annotated[
    str | None, Argument(metavar="FILE", help="A table or its id. Default: the training data.")
]
PlottedSource = Annotated[
    str | None,
    Option("--data", metavar="FILE", help="A table or its id. Default: the training data."),
]
AxisScale = Annotated[Literal["auto", "linear", "log"] | None, Option(help="Of a curve.")]


@dataclass(frozen=True)
class CurveOptions:
    x: Annotated[
        list[str] | None,
        Option("--x", metavar="COLUMN", help="A curve's input. Repeat. Default: the main ones."),
    ] = None
    y: Annotated[
        list[str] | None, Option("--y", metavar="COLUMN", help="A curve's target or state. Repeat.")
    ] = None
    xscale: AxisScale = None
    yscale: AxisScale = None
    interval: Annotated[float | None, Option(help="The coverage of a curve's bands.")] = None

    def to_settings(self) -> dict[str, Any]:
        return drop_unset(asdict(self))


@app.command()
@expand_option_groups
def scores(
    *, name: ModelName, source: Source = None, read_options: ReadOptions, as_json: AsJson = False
) -> None:
    """Score a model on a table that has its targets or states."""
    with open_client() as client:
        model = find_model(client, name)
        model_scores = model.scores(_resolve_data(client, source), **read_options.to_settings())
    if as_json:
        output.print_json(model_scores)
    else:
        output.print_summary(summaries.summarize_scores(model_scores))


@app.command()
@expand_option_groups
def residuals(
    *,
    name: ModelName,
    source: Source = None,
    file: Annotated[Path | None, output.make_file_option("A .csv or .parquet file.")] = None,
    read_options: ReadOptions,
) -> None:
    """Print each row's observed and predicted values and its residual, as CSV."""
    output_format: Any = output.validate_suffix(file, ("csv", "parquet")) if file else "csv"
    output.check_not_source(file, source)
    with open_client() as client:
        content = find_model(client, name).download_residuals(
            _resolve_data(client, source), output_format, **read_options.to_settings()
        )
    output.write_output(content, file)


@app.command()
@expand_option_groups
def plot(
    *,
    id: Annotated[str, Argument(help="A model, a run (its loss) or a comparison (its errors).")],
    file: Annotated[Path, output.make_file_option("An .svg, .png or .pdf file.")],
    kind: Annotated[
        str | None,
        Option(
            help=f"For a model: {', '.join(PLOT_KINDS)}. "
            "Default: a table's or an ODE's network, or else the model's output."
        ),
    ] = None,
    source: PlottedSource = None,
    curve: CurveOptions,
    at: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For a PDE: fix a coordinate. Repeat.")
    ] = None,
    series_offset: Annotated[
        int | None, Option(min=0, help="For trajectories: how many to skip.")
    ] = None,
    dark: Annotated[bool, Option("--dark", help="For a dark background.")] = False,
) -> None:
    """Plot a model, a run's loss or a comparison."""
    options: Any = {
        "format": output.validate_suffix(file, tuple(MEDIA_TYPES)),
        "theme": "dark" if dark else "light",
    }
    model_options = curve.to_settings() | drop_unset(
        {"kind": kind, "at": parse_numeric_assignments(at), "series_offset": series_offset}
    )
    with open_client() as client:
        if model_options or source:
            model, data = find_model(client, id), _resolve_data(client, source)
            picture = model.plot(data=data, **model_options, **options)
        else:
            picture = get_collection(client, id).get(id).plot(**options)
    output.write_output(picture.data, file)


@app.command()
@expand_option_groups
def report(
    *,
    name: ModelName,
    file: Annotated[Path, output.make_file_option("An .html file.")],
    source: PlottedSource = None,
    curve: CurveOptions,
) -> None:
    """Write one HTML page with a model's equation, constants, figures and scores."""
    output.validate_suffix(file, ("html", "htm"))
    with open_client() as client:
        page = find_model(client, name).report(_resolve_data(client, source), **curve.to_settings())
    output.write_output(page.html.encode(), file)


def _resolve_data(client: Client, source: str | None) -> Any:
    return client.datasets.get(source) if source and is_dataset_id(source) else source
