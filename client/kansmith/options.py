"""Keyword arguments that several methods share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

type JsonObject = Mapping[str, Any]
type ColumnNames = str | Sequence[str]

# Not a `type` alias, which typer cannot turn into choices.
FileFormat = Literal["csv", "excel", "json", "parquet", "arrow", "matlab", "numpy", "hdf5"]


class ReadOptions(TypedDict, total=False):
    """Overrides for the settings that the server detects and reports in `read_as`."""

    format: FileFormat
    sheet: str
    separator: str
    decimal: str
    encoding: str
    skip_rows: int
    header: bool
    units_rows: int
    footer_rows: int
    short_rows: Literal["refuse", "pad"]
    dates: Literal["day_first", "month_first"]
    missing: Sequence[str]
    types: Mapping[str, str]
    """Maps a column name to `number`, `category`, `datetime` or `text`."""


class TaskSettings(TypedDict, total=False):
    """Fields of the request's `task`."""

    inputs: ColumnNames
    exclude: ColumnNames
    weight: str
    noise: Literal["auto", "constant", "relative", "poisson"]
    sigma: Mapping[str, str]
    """Maps a target or state to the column of its standard deviations."""
    units: Mapping[str, str]
    """Maps a column to its unit, such as `m/s`."""
    time: str
    states: ColumnNames
    series: str
    controls: ColumnNames
    interpolation: Literal["linear", "hold"]
    constants: ColumnNames
    time_dependent: bool
    hidden_states: int | ColumnNames
    known: Mapping[str, str]
    learned: ColumnNames
    initial: Mapping[str, float | str]
    """Maps a state to its known initial value: a number, or a column name."""
    events: Sequence[JsonObject] | JsonObject
    """Each has a `column` of amounts and a `state`, and optionally a `kind` and a `factor`."""
    per_series: ColumnNames
    conserved: ColumnNames
    sample: str
    coordinates: ColumnNames
    functions: ColumnNames
    input_components: int
    output_components: int
    trunk: JsonObject
    augment: bool
    domain: Mapping[str, Sequence[float]]
    fields: ColumnNames
    equations: str | Sequence[str] | Mapping[str, str | JsonObject]
    """A PDE's equations. Or, as a mapping by label, the typed equations that `compare` ranks."""
    conditions: str | Sequence[str | JsonObject]
    """Each is text such as `t=0: u = sin(x)`, or a dict with `at` and `equation`."""
    periodic: ColumnNames
    tolerance: float
    measured: ColumnNames
    bounds: Mapping[str, Sequence[float | None]]
    """Maps a typed constant to `(lower, upper)`. None leaves a side open."""
    guesses: Mapping[str, float]
    """Initial values for the constants of typed equations."""


class JobSettings(TaskSettings, total=False):
    """Settings of both runs and comparisons, named as in the HTTP API."""

    task: JsonObject
    """Other fields of the task, such as `{"kind": "classification"}`."""
    training: JsonObject
    loss: Literal["auto", "squared", "huber", "cauchy"]
    """Shorthand for that field of `training`."""
    split: JsonObject
    folds: int
    """Shorthand for that field of `split`."""
    formula: bool | str | JsonObject
    """True searches for a formula. Otherwise an expression, expressions by target, or settings."""
    confidence: float
    seed: int
    device: Literal["auto", "cpu", "cuda"]
    name: str
    idempotency_key: str
    """A repeated call with the same key and data returns the first call's result."""


class RunSettings(JobSettings, total=False):
    network: JsonObject
    input_shape: Sequence[int]
    """Shorthand for that field of `network`."""
    edits: Sequence[JsonObject]


class ComparisonSettings(JobSettings, total=False):
    networks: Sequence[JsonObject]
    lineup: JsonObject
    seeds: int | Sequence[int]


class ReadAndRunOptions(ReadOptions, RunSettings): ...


class ReadAndCompareOptions(ReadOptions, ComparisonSettings): ...


class PlotOptions(TypedDict, total=False):
    format: Literal["svg", "png", "pdf"]
    theme: Literal["light", "dark"]


def build_read_query(read_options: ReadOptions) -> dict[str, Any]:
    types = [f"{name}:{kind}" for name, kind in read_options.get("types", {}).items()]
    return {**read_options, "types": types}


def split_read_options(options: JsonObject) -> tuple[Any, Any]:
    """Return the `ReadOptions` among `options`, and the remaining settings."""
    read_options = {name: v for name, v in options.items() if name in ReadOptions.__annotations__}
    return read_options, {name: v for name, v in options.items() if name not in read_options}


def parse_column_names(value: Any) -> ColumnNames | None:
    """Return `value` as column names, or None if it holds data instead.

    A DataFrame's labels may be integers, or come as its `Index`.
    """
    if isinstance(value, str | int):
        return str(value)
    is_sequence = isinstance(value, list | tuple) or type(value).__name__ == "Index"
    return list(value) if is_sequence and all(isinstance(name, str) for name in value) else None


def to_name_list(names: ColumnNames) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
