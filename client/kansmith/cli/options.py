"""Option groups that several commands share, and their conversion to SDK settings."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import Annotated, Any, Literal

import typer
from typer import Option

from kansmith.cli.parsing import (
    drop_unset,
    load_json_object,
    merge_settings,
    parse_assignments,
    parse_network,
    parse_number,
)
from kansmith.options import FileFormat

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A model's id or alias, or its run's id.")
]
Basis = Annotated[str | None, Option(help="Such as rbf or bspline.")]
InputShape = Annotated[
    str | None, Option(help="Arrange the inputs for convolutions, such as 200 or 8x8.")
]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each field of a dataclass parameter to typer as an option of the command."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def call_with_groups(**values: Any) -> None:
        for name, fields in groups.items():
            values[name] = parameters[name].annotation(*(values.pop(field) for field in fields))
        command(**values)

    flat_parameters = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in (groups[name].values() if name in groups else [parameter])
    ]
    call_with_groups.__signature__ = inspect.Signature(flat_parameters)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {field.name: field.annotation for field in flat_parameters}
    return call_with_groups


@dataclass(frozen=True)
class TrainingOptions:
    optimizer: Annotated[Literal["lm", "lbfgs", "adam"] | None, Option()] = None
    loss: Annotated[
        Literal["auto", "squared", "huber", "cauchy"] | None,
        Option(help="Default: squared, or robust if there are outliers."),
    ] = None
    max_steps: int | None = None
    max_seconds: float | None = None
    seed: int | None = None
    device: Annotated[Literal["cpu", "cuda"] | None, Option()] = None
    name: Annotated[str | None, Option(help="A name to list it under.")] = None
    spec: Annotated[
        str | None,
        Option(metavar="JSON|FILE", help="Other fields of the request. They override the options."),
    ] = None

    def merge_into(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Merge `settings`, these options and `--spec`, in increasing order of precedence."""
        budget = {
            name: getattr(self, name) for name in ("optimizer", "loss", "max_steps", "max_seconds")
        }
        options = {"training": drop_unset(budget)}
        options |= {name: getattr(self, name) for name in ("seed", "device", "name")}
        return merge_settings(
            merge_settings(settings, drop_unset(options)), load_json_object(self.spec, "--spec")
        )


@dataclass(frozen=True)
class SplitOptions:
    test: Annotated[
        str | None,
        Option(metavar="FRACTION|COLUMN=VALUE", help="The test rows, such as 0.2 or part=test."),
    ] = None
    folds: Annotated[int | None, Option(help="Cross-validate with this many folds.")] = None

    def to_settings(self) -> dict[str, Any]:
        return drop_unset({"split": drop_unset({"test": self._parse_test(), "folds": self.folds})})

    def _parse_test(self) -> Any:
        if self.test is None:
            return None
        column, separator, value = self.test.rpartition("=")
        return {"column": column, "value": value} if separator else parse_number(value, "--test")


@dataclass(frozen=True)
class NetworkOptions:
    layers: Annotated[
        str | None,
        Option(help="Such as add:10,lean or conv:6:stride=2,add. Default: chosen from the data."),
    ] = None
    basis: Basis = None
    grid: int | None = None

    def to_settings(self, input_shape: str | None = None) -> dict[str, Any]:
        return drop_unset(
            {"network": parse_network(self.layers, self.basis, self.grid, input_shape)}
        )


@dataclass(frozen=True)
class ReadOptions:
    format: Annotated[FileFormat | None, Option(help="The file format.")] = None
    sheet: Annotated[
        str | None, Option(help="The sheet, or the variable or group of an array file.")
    ] = None
    separator: Annotated[
        str | None, Option(help="A character, or comma, semicolon, tab, space.")
    ] = None
    decimal: Annotated[str | None, Option(help="The file's decimal mark.")] = None
    encoding: Annotated[str | None, Option(help="The file's encoding, such as cp1252.")] = None
    skip_rows: Annotated[int | None, Option(help="Rows above the header.")] = None
    header: Annotated[bool | None, Option(help="Whether the file has a header.")] = None
    units_rows: Annotated[int | None, Option(help="Rows of units below the header.")] = None
    footer_rows: Annotated[int | None, Option(help="Rows below the data.")] = None
    short_rows: Annotated[
        Literal["refuse", "pad"] | None, Option(help="How to handle rows with too few cells.")
    ] = None
    dates: Annotated[Literal["day_first", "month_first"] | None, Option()] = None
    missing: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A missing-value marker. Repeat.")
    ] = None
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="COLUMN=TYPE", help="number, category, datetime or text. Repeat."),
    ] = None

    def to_settings(self) -> dict[str, Any]:
        return drop_unset(asdict(self) | {"types": parse_assignments(self.types)})
