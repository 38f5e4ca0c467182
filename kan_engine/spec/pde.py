"""The task of solving partial differential equations, and what a model's card reports of it."""

import math
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.bounds import Bounds, check_bounds, get_limits
from kan_engine.spec.columns import EMPTY_PROFILE, Profile
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.expression import collect_constants, count_nodes
from kan_engine.spec.metrics import Scores
from kan_engine.spec.network import DenseSpec, NetworkSpec
from kan_engine.spec.noise import NoiseFields
from kan_engine.spec.pde_conditions import (
    ParsedCondition,
    PdeSystem,
    check_conditions,
    find_homogeneous_constants,
)
from kan_engine.spec.pde_equations import MAX_NODES, collect_derivatives, parse_equation
from kan_engine.spec.training import SplitSpec, TrainingSpec

LAYER_KINDS = ("add", "mult", "lean", "dense")
MAX_COORDINATES = 4
MAX_FIELDS = 10
MAX_CONDITIONS = 100
MAX_CONSTANTS = 50
MAX_PARAMETERS = 10_000
MAX_DERIVATIVES = 150
MAX_TOTAL_CHARACTERS = 50_000
MIN_RELATIVE_EXTENT = 1e-9
"""Of an interval, relative to its limits. A shorter one has too few floating-point numbers."""
FACE_TOLERANCE = 1e-6
"""A condition within this fraction of the interval from a face is on that face."""

EquationText = Annotated[str, Field(min_length=1, max_length=10_000)]


class Condition(Spec):
    """An equation that holds where some coordinates are fixed: on a face, a line or a point."""

    at: dict[ColumnName, float] = Field(min_length=1, max_length=MAX_COORDINATES)
    """The value of each fixed coordinate."""
    equation: EquationText
    """Such as `u = 0`, `diff(u, x) = 0` or `diff(u, x) + 2*u = 1`."""


class PdeTask(NoiseFields):
    """Solve differential equations on a box. A dataset, if given, holds measurements."""

    default_optimizer: ClassVar[str] = "lm"

    kind: Literal["pde"] = "pde"
    domain: dict[ColumnName, tuple[float, float]] = Field(min_length=1, max_length=MAX_COORDINATES)
    """The lower and upper limit of each coordinate."""
    fields: tuple[ColumnName, ...] = Field(min_length=1, max_length=MAX_FIELDS)
    """The unknown functions of the coordinates."""
    equations: tuple[EquationText, ...] = Field(min_length=1, max_length=2 * MAX_FIELDS)
    """Such as `diff(u, t) = k*diff(u, x, 2)`. Any other name is a constant to fit."""
    conditions: tuple[Condition, ...] = Field(default=(), max_length=MAX_CONDITIONS)
    periodic: tuple[ColumnName, ...] = Field(default=(), max_length=MAX_COORDINATES)
    """The coordinates in which every field is periodic."""
    guesses: dict[ColumnName, float] = Field(default_factory=dict, max_length=MAX_CONSTANTS)
    """Starting values of the constants."""
    bounds: Bounds = Field(default_factory=dict)
    """Limits of the constants, as `[lower, upper]`. Equal limits fix a constant."""
    tolerance: Annotated[float, Field(ge=1e-12, le=0.1)] | None = None
    """The error to reach, as a fraction of each field's standard deviation. By default, training
    aims for 1e-6 while that is cheap, and the solve counts as converged at 1e-3."""
    measured: tuple[ColumnName, ...] | None = Field(default=None, max_length=MAX_FIELDS)
    """The fields that the dataset measures. Default: each one that has a column."""

    @property
    def coordinates(self) -> tuple[str, ...]:
        """In alphabetical order, since JSON stores do not all keep the order of `domain`."""
        return tuple(sorted(self.domain))

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.coordinates, *self.measured, *self.sigma.values()) if self.measured else ()

    @property
    def system(self) -> PdeSystem:
        """The parsed equations and conditions. Raises `InputError` if they are invalid."""
        return _parse_system(self.model_dump_json())

    @property
    def free_constants(self) -> tuple[str, ...]:
        """The constants that `bounds` does not fix."""
        limits = {n: get_limits(self.bounds, n) for n in collect_constants(self.system.residuals)}
        return tuple(name for name, (lower, upper) in limits.items() if lower < upper)

    def resolve_columns(self, profile: Profile, reserved: frozenset[str] = frozenset()) -> Self:
        self._check_constants(has_dataset=bool(profile.columns))
        if not profile.columns:
            check_conditions(self.system)
            return self.model_copy(update={"measured": None, "sigma": {}})
        names = {column.name for column in profile.columns}
        measured = self.measured or tuple(name for name in self.fields if name in names)
        for name in (*self.coordinates, *(measured or self.fields)):
            profile.get_number_column(name)
        if unknown := set(measured) - set(self.fields):
            raise _make_pde_error(f'"measured" names {min(unknown)!r}, which is not in "fields".')
        self.check_sigma(profile, measured, (*self.coordinates, *self.fields))
        for name, (lower, upper) in self.domain.items():
            column, margin = profile.get_column(name), FACE_TOLERANCE * (upper - lower)
            low, high = column.minimum or 0.0, column.maximum or 0.0
            if name not in self.periodic and (low < lower - margin or high > upper + margin):
                raise _make_pde_error(
                    f"Column {name!r} spans [{low:g}, {high:g}], which leaves the domain "
                    f'[{lower:g}, {upper:g}]. Check its unit, or widen "domain".'
                )
        return self.model_copy(update={"measured": tuple(dict.fromkeys(measured))})

    def get_network_shape(self, profile: Profile) -> tuple[int, int]:
        """A periodic coordinate is two inputs, its cosine and its sine."""
        return len(self.domain) + len(set(self.periodic)), len(self.fields)

    def check_settings(
        self, network: NetworkSpec | None, training: TrainingSpec, split: SplitSpec
    ) -> None:
        """Raise `InputError` for the settings of a run that cannot apply to these equations."""
        unused = split.model_dump(exclude_defaults=True, exclude={"seed", "validation"})
        unused.pop("auto_group", None)
        if unused:
            raise _make_pde_error(
                f'A PDE is scored on fresh points, not on a split. Leave "split.{min(unused)}" out.'
            )
        if training.dtype == "float32" or training.grids:
            raise _make_pde_error(
                'A PDE is solved in float64 on one grid. Leave "training.dtype" and '
                '"training.grids" out.'
            )
        if network is None:
            return
        if any(layer.kind not in LAYER_KINDS for layer in network.layers):
            raise InputError("invalid_network", f"A PDE's layers are {', '.join(LAYER_KINDS)}.")
        shape = self.get_network_shape(EMPTY_PROFILE)
        count = network.count_parameters(*shape).parameters if network.layers else 0
        if count > MAX_PARAMETERS:
            raise InputError(
                "network_too_large",
                f"The network has {count:,} parameters, and the limit for a PDE is "
                f'{MAX_PARAMETERS:,}. Narrow its layers, or leave "network" out.',
            )
        order = max(sum(each.orders) for each in collect_derivatives(self.system.residuals))
        dense_layers = [layer for layer in network.layers if isinstance(layer, DenseSpec)]
        has_edges = not network.layers or len(dense_layers) < len(network.layers)
        # Each of these has derivatives up to the given order, and a jump in the last of them.
        for is_used, max_order, setting in (
            (any(layer.activation == "relu" for layer in dense_layers), 1, '"activation"'),
            (has_edges and network.normalizer == "softsign", 2, '"normalizer"'),
            (has_edges and network.basis == "bspline", network.degree, '"degree"'),
        ):
            if is_used and order > max_order:
                raise InputError(
                    "invalid_network",
                    f"The equations have a derivative of order {order}, but the network's "
                    f"{setting} gives it none above order {max_order}. Change that setting.",
                )

    def _check_constants(self, has_dataset: bool) -> None:
        constants = collect_constants(self.system.residuals)
        if len(constants) > MAX_CONSTANTS:
            raise _make_pde_error(f"There are {len(constants)} constants, of {MAX_CONSTANTS}.")
        if unused := self.guesses.keys() - constants.keys():
            raise _make_pde_error(f'"guesses" names {min(unused)!r}, which no equation has.')
        check_bounds(self.bounds, self.guesses, constants, "invalid_pde")
        if not has_dataset and (names := self.free_constants):
            raise InputError(
                "unknown_name",
                f"{names[0]!r} is neither a coordinate ({', '.join(self.coordinates)}) nor a field "
                f"({', '.join(self.fields)}). Correct it, or write its value, or fix it with equal "
                '"bounds". To fit it as a constant, give a dataset of measurements.',
            )
        if homogeneous := find_homogeneous_constants(self.system, self.free_constants):
            raise _make_pde_error(
                f"Every term of an equation has one of the constants {', '.join(homogeneous)}, so "
                'only their ratios can be fitted. Fix one of them with equal "bounds".'
            )


@lru_cache(maxsize=16)
def _parse_system(task_json: str) -> PdeSystem:
    task = PdeTask.model_validate_json(task_json)
    _check_names(task)
    texts = (*task.equations, *(condition.equation for condition in task.conditions))
    if (length := sum(map(len, texts))) > MAX_TOTAL_CHARACTERS:
        raise _make_pde_error(
            f"The equations and conditions have {length:,} characters, of {MAX_TOTAL_CHARACTERS:,}."
        )
    coordinates = task.coordinates
    residuals, node_count = [], 0
    for text in texts:
        residuals.append(parse_equation(text, coordinates, task.fields, task.guesses))
        if (node_count := node_count + count_nodes(residuals[-1])) > MAX_NODES:
            raise _make_pde_error(f"The equations expand to more than {MAX_NODES:,} operations.")
    if (count := len(collect_derivatives(residuals))) > MAX_DERIVATIVES:
        raise _make_pde_error(f"There are {count} different derivatives, of {MAX_DERIVATIVES}.")
    equations = tuple(residuals[: len(task.equations)])
    used = {derivative.field_index for derivative in collect_derivatives(equations)}
    for index, name in enumerate(task.fields):
        if index not in used:
            raise InputError(
                "unused_field", f'No equation has the field {name!r}. Remove it from "fields".'
            )
    conditions = zip(task.conditions, residuals[len(equations) :], strict=True)
    return PdeSystem(
        coordinates,
        tuple(task.domain[name] for name in coordinates),
        tuple(axis for axis, name in enumerate(coordinates) if name in task.periodic),
        task.fields,
        equations,
        tuple(ParsedCondition(_locate(task, each), residual) for each, residual in conditions),
    )


def _check_names(task: PdeTask) -> None:
    names = (*task.domain, *task.fields)
    for name in names:
        if names.count(name) > 1:
            raise _make_pde_error(f'{name!r} occurs twice among "domain" and "fields".')
    for name, (lower, upper) in task.domain.items():
        if not MIN_RELATIVE_EXTENT * max(abs(lower), abs(upper)) < upper - lower < math.inf:
            raise _make_pde_error(
                f"The domain of {name!r} is [{lower:g}, {upper:g}]. Give a lower limit, and then "
                "an upper limit that is clearly above it."
            )
    located = (name for condition in task.conditions for name in condition.at)
    for name in (*task.periodic, *located):
        if name not in task.domain:
            raise InputError(
                "unknown_name",
                f'"periodic" or a condition\'s "at" names {name!r}, which is none of the '
                f"coordinates {', '.join(task.coordinates)}.",
            )


def _locate(task: PdeTask, condition: Condition) -> dict[int, float]:
    """Return the condition's position by axis, with a value near a face moved onto it."""
    position = {}
    for name, value in condition.at.items():
        lower, upper = limits = task.domain[name]
        faces = (face for face in limits if abs(value - face) <= FACE_TOLERANCE * (upper - lower))
        position[task.coordinates.index(name)] = value = next(faces, value)
        if not lower <= value <= upper:
            raise _make_pde_error(
                f"A condition is at {name} = {value:.10g}, outside the domain "
                f"[{lower:.10g}, {upper:.10g}]."
            )
    return position


def _make_pde_error(detail: str) -> InputError:
    return InputError("invalid_pde", detail)


class PdeReport(Spec):
    """How well a model solves its equations."""

    converged: bool
    """Whether the error estimate is within the tolerance, and the residuals are small enough for
    that estimate to hold. If not, the card's notices say why."""
    residual: float | None
    """The largest of `equation_residuals` and `condition_residuals`."""
    equation_residuals: tuple[float | None, ...]
    """For each equation, the RMS residual on fresh points over the RMS size of its terms."""
    condition_residuals: tuple[float | None, ...]
    """The same for each condition."""
    error_estimate: float | None
    """The largest of `field_errors`."""
    field_errors: dict[str, float | None]
    """The estimated RMS error of each field, as a fraction of its standard deviation."""
    constants: dict[str, Estimate] = Field(default_factory=dict)
    measurements: Scores | None = None
    """The errors against the dataset."""
    time: str | None = None
    """The coordinate of an initial value problem."""
    windows: tuple[float, ...] = ()
    """The values of `time` at which one network takes over from another."""
