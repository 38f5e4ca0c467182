"""The commands that use a model: predict, optimize, formula, export and import."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from kansmith import summaries
from kansmith.cli import output
from kansmith.cli.options import ModelName, ReadOptions, expand_option_groups
from kansmith.cli.output import AsJson
from kansmith.cli.parsing import (
    parse_assignments,
    parse_intervals,
    parse_number,
    parse_numeric_assignments,
)
from kansmith.cli.session import find_model, open_client
from kansmith.errors import RunFailed
from kansmith.models import Model
from kansmith.predictions import OutputFormat
from kansmith.simulations import flatten_derivatives

app = typer.Typer()

_EXPORT_FORMATS = {".onnx": "onnx", ".py": "numpy", ".safetensors": "model"}


@app.command()
@expand_option_groups
def predict(
    *,
    name: ModelName,
    arguments: Annotated[
        list[str], Argument(metavar="FILE | COLUMN=VALUE...", help="A table, or one row.")
    ],
    interval: Annotated[float | None, Option(help="Add bounds with this coverage.")] = None,
    derivatives: Annotated[
        bool, Option("--derivatives", help="Add the derivatives by each number input.")
    ] = False,
    file: Annotated[
        Path | None, output.make_file_option("A .csv, .json, .parquet or .arrow file.")
    ] = None,
    keep: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Copy from the table to the output; * for all. Repeat."),
    ] = None,
    read_options: ReadOptions,
    as_json: AsJson = False,
) -> None:
    """Predict a table's rows, as CSV, or one row that is typed out."""
    source = Path(arguments[0])
    is_table = len(arguments) == 1 and ("=" not in arguments[0] or source.exists())
    if file and not is_table:
        raise typer.BadParameter("--output is for a table. For one row, use --json.")
    kind: Any = (
        output.validate_suffix(file, get_args(OutputFormat.__value__))
        if file
        else "json"
        if as_json
        else "csv"
    )
    output.check_not_source(file, source)
    options: Any = {"interval": interval, "derivatives": derivatives}
    with open_client() as client:
        model = find_model(client, name)
        if not is_table:
            _predict_row(model, parse_assignments(arguments), options, as_json)
            return
        predictions = model.predict_file(
            source, kind, keep=keep or (), **options, **read_options.to_settings()
        )
    output.print_warnings(predictions.warnings)
    output.write_output(predictions.content, file)


@app.command()
def optimize(
    name: ModelName,
    maximize: Annotated[str | None, Option(metavar="TARGET")] = None,
    minimize: Annotated[str | None, Option(metavar="TARGET")] = None,
    match: Annotated[
        list[str] | None, Option(metavar="TARGET=VALUE", help="The value to reach. Repeat.")
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option("--bound", metavar="INPUT=LOWER:UPPER", help="Default: its training range. Repeat."),
    ] = None,
    fixed: Annotated[
        list[str] | None, Option(metavar="INPUT=VALUE", help="Hold an input at a value. Repeat.")
    ] = None,
    choices: Annotated[
        list[str] | None,
        Option("--choice", metavar="INPUT=VALUE", help="A value that the input may take. Repeat."),
    ] = None,
    interval: Annotated[float | None, Option(help="The coverage. Default: 0.95.")] = None,
    as_json: AsJson = False,
) -> None:
    """Find the inputs that maximise, minimise or match a prediction."""
    if sum(map(bool, (maximize, minimize, match))) != 1:
        raise typer.BadParameter("Give one of --maximize, --minimize and --match.")
    options: Any = {
        "maximize": maximize,
        "minimize": minimize,
        "match": parse_numeric_assignments(match),
        "bounds": parse_intervals(bounds, "--bound"),
        "choices": {},
        "interval": interval,
    }
    with open_client() as client:
        model = find_model(client, name)
        options["fixed"] = {
            k: _parse_cell(model, k, v) for k, v in parse_assignments(fixed).items()
        }
        for choice in choices or ():
            ((key, text),) = parse_assignments([choice]).items()
            options["choices"].setdefault(key, []).append(_parse_cell(model, key, text))
        optimum = model.optimize(**options)
    if as_json:
        output.print_json(optimum)
    else:
        output.print_summary(summaries.summarize_optimum(optimum))


@app.command()
def formula(
    name: ModelName,
    exact: Annotated[bool, Option("--exact", help="Print every digit.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX.")] = False,
    as_json: AsJson = False,
) -> None:
    """Print the formula of a model, or the one that its run found."""
    with open_client() as client:
        model = find_model(client, name)
        if not model.is_formula:
            formula_model = client.runs.get(model.run_id).formula_model() if model.run_id else None
            if formula_model is None:
                detail = "The model has no formula: none fitted well, or --formula was not given."
                raise RunFailed("no_formula", detail)
            output.print_message(
                f"{name} is a network. This formula of its run is the model {formula_model.id}."
            )
            model = formula_model
        model_formula = model.formula()
    if as_json:
        output.print_json(model_formula)
        return
    for line in (
        model_formula.latex_equations.values()
        if latex
        else summaries.format_equations(model, model_formula, exact)
    ):
        output.print_line(line)
    label, scores = summaries.label_main_scores(model_formula.metrics, model.task)
    output.print_message(f"{label.capitalize()}: {scores}.")
    for label, text in summaries.list_certainty(model_formula):
        output.print_message(f"{label.capitalize()}: {text}.")


@app.command()
def export(
    name: ModelName,
    file: Annotated[
        Path, output.make_file_option("Its suffix chooses: .onnx, .py (NumPy) or .safetensors.")
    ],
) -> None:
    """Write a model as ONNX, NumPy code or a model file."""
    kind: Any = _EXPORT_FORMATS[
        "." + output.validate_suffix(file, tuple(suffix[1:] for suffix in _EXPORT_FORMATS))
    ]
    with open_client() as client:
        model = find_model(client, name)
        output.write_output(model.download() if kind == "model" else model.export(kind), file)


@app.command("import")
def import_model(
    file: Annotated[Path, Argument(exists=True, dir_okay=False)], as_json: AsJson = False
) -> None:
    """Add an exported model file, and print its id."""
    with open_client() as client:
        model = client.models.upload(file)
    output.print_id(model, as_json)


def _parse_cell(model: Model, name: str, text: str) -> float | str | None:
    is_number = any(column.name == name and column.type == "number" for column in model.columns)
    return parse_number(text, name) if text and is_number else text or None


def _predict_row(model: Model, texts: dict[str, str], options: Any, as_json: bool) -> None:
    row = {name: _parse_cell(model, name, text) for name, text in texts.items()}
    response = model.predict_rows([row], **options)
    output.print_warnings(response["warnings"])
    if as_json:
        output.print_json(response)
        return
    (prediction,) = response["predictions"]
    bounds = [
        (prediction.get(f"{name}_lower"), prediction.get(f"{name}_upper")) for name in prediction
    ]
    digits = max(
        [7, *(summaries.count_resolving_digits(*pair) for pair in bounds if None not in pair)]
    )
    (derivatives,) = response.get("derivatives") or [{}]
    for name, value in (prediction | flatten_derivatives(derivatives)).items():
        output.print_line(
            f"{name} = {value:.{digits}g}" if isinstance(value, float) else f"{name} = {value}"
        )
