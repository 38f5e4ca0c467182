"""The option groups that describe a task, and their conversion to SDK settings."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import typer
from typer import Option

from kansmith.cli.parsing import (
    drop_unset,
    parse_assignments,
    parse_intervals,
    parse_number_or_name,
    parse_numeric_assignments,
)
from kansmith.options import TaskSettings

_TASK_KEYWORDS = {"target", *TaskSettings.__annotations__}


def _column_option(*flags: str, help: str) -> Any:
    return Option(*flags, metavar="COLUMN", help=help)


@dataclass(frozen=True)
class TaskOptions:
    target: Annotated[
        list[str] | None,
        _column_option("--target", "-t", help="The column to predict. Repeat for several."),
    ] = None
    inputs: Annotated[
        list[str] | None,
        _column_option("--input", help="Repeat. Default: every other usable column."),
    ] = None
    exclude: Annotated[
        list[str] | None, _column_option(help="Leave out of the inputs. Repeat.")
    ] = None
    weight: Annotated[str | None, _column_option(help="Row weights.")] = None
    units: Annotated[
        list[str] | None,
        Option("--unit", metavar="COLUMN=UNIT", help="Such as speed=m/s. Repeat."),
    ] = None
    classify: Annotated[
        bool, Option("--classify", help="Treat a numeric target as class labels.")
    ] = False
    time: Annotated[str | None, _column_option(help="For trajectories: the time.")] = None
    states: Annotated[
        list[str] | None, _column_option("--state", help="For trajectories: a state. Repeat.")
    ] = None
    series: Annotated[str | None, _column_option(help="The trajectory identifier.")] = None
    controls: Annotated[
        list[str] | None,
        _column_option("--control", help="An input that changes with time. Repeat."),
    ] = None
    constants: Annotated[
        list[str] | None,
        _column_option("--constant", help="An input fixed for a trajectory. Repeat."),
    ] = None
    hidden_states: Annotated[int | None, Option(help="The number of unmeasured states.")] = None
    hidden_state_names: Annotated[
        list[str] | None,
        Option("--hidden-state", metavar="NAME", help="An unmeasured state, by name. Repeat."),
    ] = None
    known: Annotated[
        list[str] | None, Option(metavar="STATE=TERMS", help="The known part of a rate. Repeat.")
    ] = None
    learned: Annotated[
        list[str] | None,
        Option(
            metavar="STATE", help="A state whose rate gets a network term. Repeat. Default: all."
        ),
    ] = None
    no_learned: Annotated[
        bool, Option("--no-learned", help="Fit only the constants of --known, with no network.")
    ] = False
    initial: Annotated[
        list[str] | None,
        Option(metavar="STATE=VALUE|COLUMN", help="A state's known initial value. Repeat."),
    ] = None
    boluses: Annotated[
        list[str] | None,
        Option("--event", metavar="COLUMN=STATE", help="Add the column's doses to it. Repeat."),
    ] = None
    resets: Annotated[
        list[str] | None,
        Option("--reset", metavar="COLUMN=STATE", help="Set it to the column's values. Repeat."),
    ] = None
    event_factors: Annotated[
        list[str] | None,
        Option(
            "--event-factor",
            metavar="STATE=TERMS",
            help="Multiply the state's doses by constants to fit, such as gut=1/V. Repeat.",
        ),
    ] = None
    per_series: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A typed constant that differs between trajectories. Repeat."),
    ] = None
    conserved: Annotated[
        list[str] | None, Option(metavar="SUM", help="A conserved sum, such as A+B+C. Repeat.")
    ] = None
    sample: Annotated[str | None, _column_option(help="For an operator: the sample.")] = None
    coordinates: Annotated[
        list[str] | None,
        _column_option("--coordinate", help="For an operator: a coordinate. Repeat."),
    ] = None
    functions: Annotated[
        list[str] | None,
        _column_option("--function", help="For an operator: an input function. Repeat."),
    ] = None

    def to_settings(self) -> dict[str, Any]:
        if self.learned and self.no_learned:
            raise typer.BadParameter("Give --learned or --no-learned, not both.")
        if self.hidden_states and self.hidden_state_names:
            raise typer.BadParameter("Give --hidden-states or --hidden-state, not both.")
        settings = {name: v for name, v in asdict(self).items() if name in _TASK_KEYWORDS} | {
            "units": parse_assignments(self.units),
            "hidden_states": self.hidden_state_names or self.hidden_states,
            "initial": {
                state: parse_number_or_name(text)
                for state, text in parse_assignments(self.initial).items()
            },
            "known": parse_assignments(self.known),
            "events": self._build_events(),
            "task": {"kind": "classification"} if self.classify else None,
        }
        return drop_unset(settings) | ({"learned": []} if self.no_learned else {})

    def _build_events(self) -> list[dict[str, Any]]:
        # One column may feed several states, so each option is parsed alone.
        boluses, resets = (
            [item for text in texts or () for item in parse_assignments([text]).items()]
            for texts in (self.boluses, self.resets)
        )
        factors = parse_assignments(self.event_factors)
        if unknown := factors.keys() - {state for _, state in boluses}:
            raise typer.BadParameter(
                f"--event-factor names {min(unknown)!r}, which no --event has."
            )
        return [
            *({"column": c, "state": state, "factor": factors.get(state)} for c, state in boluses),
            *({"column": c, "state": state, "kind": "reset"} for c, state in resets),
        ]


@dataclass(frozen=True)
class PdeOptions:
    domain: Annotated[
        list[str] | None,
        Option(metavar="NAME=LOWER:UPPER", help="For a PDE: a coordinate's range. Repeat."),
    ] = None
    fields: Annotated[
        list[str] | None, Option("--field", metavar="NAME", help="An unknown function. Repeat.")
    ] = None
    conditions: Annotated[
        list[str] | None, Option("--condition", help="Such as 't=0: u = sin(x)'. Repeat.")
    ] = None
    periodic: Annotated[
        list[str] | None, Option(metavar="NAME", help="A periodic coordinate. Repeat.")
    ] = None
    tolerance: Annotated[
        float | None, Option(help="The error to reach, over a field's standard deviation.")
    ] = None

    def to_settings(self) -> dict[str, Any]:
        return drop_unset(asdict(self) | {"domain": parse_intervals(self.domain, "--domain")})


@dataclass(frozen=True)
class EstimationOptions:
    """The measurements' noise, and the constants to fit. They apply to several kinds of task."""

    noise: Annotated[
        Literal["auto", "constant", "relative", "poisson"] | None,
        Option(help="How the noise depends on the value."),
    ] = None
    sigma: Annotated[
        list[str] | None,
        Option(metavar="TARGET=COLUMN", help="A target's or state's standard deviations. Repeat."),
    ] = None
    guesses: Annotated[
        list[str] | None,
        Option("--guess", metavar="NAME=VALUE", help="A typed constant's initial value. Repeat."),
    ] = None
    bounds: Annotated[
        list[str] | None,
        Option(
            "--bound",
            metavar="NAME=LOWER:UPPER",
            help="A typed constant's bounds, such as k=0: for k >= 0. Repeat.",
        ),
    ] = None
    confidence: Annotated[
        float | None, Option(help="The coverage of the constants' intervals. Default: 0.95.")
    ] = None

    def to_settings(self) -> dict[str, Any]:
        parsed = {
            "sigma": parse_assignments(self.sigma),
            "guesses": parse_numeric_assignments(self.guesses),
            "bounds": parse_intervals(self.bounds, "--bound"),
        }
        return drop_unset(asdict(self) | parsed)
