"""The command that simulates an ODE model."""

import csv
import io
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from kansmith import summaries
from kansmith.cli import output
from kansmith.cli.options import ModelName
from kansmith.cli.output import AsJson
from kansmith.cli.parsing import (
    drop_unset,
    load_json_object,
    merge_settings,
    parse_assignments,
    parse_number_or_name,
    parse_numeric_assignments,
)
from kansmith.cli.session import EXIT_FAILED, find_model, open_client
from kansmith.client import Client
from kansmith.simulations import Simulation

if TYPE_CHECKING:
    import pandas as pd

app = typer.Typer()

MAX_TIMES = 1_000_000


@app.command()
def simulate(
    name: ModelName,
    initial: Annotated[
        list[str] | None,
        Argument(metavar="STATE=VALUE...", help="The initial state, and any constants."),
    ] = None,
    until: Annotated[float | None, Option(help="The last time.")] = None,
    start: Annotated[
        float | None, Option(help="The first time. Default: 0, or the end of --history.")
    ] = None,
    step: Annotated[float | None, Option(help="Default: a hundredth of the span.")] = None,
    controls: Annotated[
        list[str] | None,
        Option("--control", metavar="NAME=VALUE", help="A constant control. Repeat."),
    ] = None,
    interval: Annotated[float | None, Option(help="Add bounds with this coverage.")] = None,
    include_noise: Annotated[
        bool, Option("--include-noise", help="Make --interval cover new measurements.")
    ] = False,
    constants: Annotated[
        list[str] | None,
        Option("--constant", metavar="NAME=VALUE", help="Replace a fitted constant. Repeat."),
    ] = None,
    series: Annotated[
        str | None, Option(help="Use the per-series constants of this fitted trajectory.")
    ] = None,
    events: Annotated[
        list[str] | None,
        Option(
            "--event",
            metavar="FIELD=VALUE,...",
            help="A dose, such as time=0,amount=100,every=12. Also state, kind and count. Repeat.",
        ),
    ] = None,
    history: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="One trajectory's measurements and doses so far."),
    ] = None,
    spec: Annotated[
        str | None,
        Option(metavar="JSON|FILE", help="Fields of the request, such as times and controls."),
    ] = None,
    file: Annotated[Path | None, output.make_file_option("A CSV file to write.")] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate an ODE model, and print the trajectory as CSV. Fails if it is incomplete."""
    options = {
        "initial": parse_numeric_assignments(initial),
        "interval": interval,
        "include_noise": include_noise,
        "constants": parse_numeric_assignments(constants),
        "series": series,
        "events": [_parse_event(text) for text in events or ()],
    }
    request = merge_settings(drop_unset(options), load_json_object(spec, "--spec"))
    initial_state, times = request.pop("initial", {}), request.pop("times", [])
    if not isinstance(times, list) or not isinstance(initial_state, dict):
        raise typer.BadParameter('In --spec, "times" must be a list and "initial" an object.')
    output.check_not_source(file, history)
    with open_client() as client:
        model = find_model(client, name)
        if history:
            request["history"] = frame = _read_table(client, history)
            if start is None and (time := model.task.get("time")) in frame.select_dtypes("number"):
                start = float(frame[time].max())
        times = times or _build_time_grid(start or 0.0, until, step)
        constant_controls = {
            key: [value] * len(times) for key, value in parse_numeric_assignments(controls).items()
        }
        request = merge_settings({"controls": constant_controls}, request)
        simulation = model.simulate(initial_state, times, **request)
    if simulation.get("constants"):
        output.print_message(f"Constants: {summaries.format_assignments(simulation.constants)}.")
    if as_json:
        output.print_json(simulation)
    if file or not as_json:
        output.write_output(_format_csv(simulation, model.task["time"]), file)
    if simulation.status != "completed":
        output.print_message(
            f"Error: {simulation.status} after {len(simulation.times):,} of {len(times):,} times."
        )
        raise typer.Exit(EXIT_FAILED)


def _parse_event(text: str) -> dict[str, Any]:
    fields = parse_assignments(item.strip() for item in text.split(","))
    event: dict[str, Any] = {
        name: value if name == "state" else parse_number_or_name(value)
        for name, value in fields.items()
    }
    if isinstance(count := event.get("count"), float) and count.is_integer():
        event["count"] = int(count)
    return event


def _read_table(client: Client, file: Path) -> pd.DataFrame:
    """Have the server parse `file`, so that it may be of any format that a dataset may."""
    import pandas as pd

    dataset = client.upload(file)
    try:
        return pd.read_parquet(io.BytesIO(dataset.download()))
    finally:
        dataset.delete()


def _build_time_grid(start: float, until: float | None, step: float | None) -> list[float]:
    if until is None or not start < until < math.inf:
        raise typer.BadParameter("Give --until, a time after --start.")
    step = (until - start) / 100 if step is None else step
    if not 0 < (until - start) < step * MAX_TIMES:
        raise typer.BadParameter(f"--step must be positive, and give under {MAX_TIMES:,} times.")
    step_count = max(1, math.ceil((until - start) / step - 1e-9))
    # Rounded, so that the third step of 0.1 prints as 0.3.
    return [start, *(float(f"{start + n * step:.15g}") for n in range(1, step_count)), until]


def _format_csv(simulation: Simulation, time: str) -> bytes:
    columns = simulation.to_columns()
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    # A spreadsheet would evaluate a name that starts like a formula.
    writer.writerow(re.sub(r"^(?=\s*[=+@-]|[\t\r])", "'", name) for name in (time, *columns))
    writer.writerows(zip(simulation.times, *columns.values(), strict=True))
    return text.getvalue().encode()
