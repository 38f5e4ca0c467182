"""Tasks on a table of independent rows, and the network inputs that each column becomes."""

import re
from abc import abstractmethod
from typing import Annotated, Literal, Self

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.column_roles import find_uncertainty_columns
from kan_engine.spec.columns import Column, Profile
from kan_engine.spec.noise import NoiseFields
from kan_engine.spec.units import UnitFields

MAX_CLASSES = 100
MAX_INDICATORS = 32
"""A column's rarer categories go without an input of their own."""

CONSTANT_REASON = "is constant"

SECONDS_PER_DAY = 86_400.0
CYCLE_PERIODS = {
    "day": SECONDS_PER_DAY,
    "week": 7 * SECONDS_PER_DAY,
    "year": 365.2425 * SECONDS_PER_DAY,
}

_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(id|idx)|^(index|row|no\.?|#|unnamed.*))$|[a-z]I[dD]$")


class TableTask(Spec):
    """What regression and classification share."""

    inputs: Annotated[tuple[ColumnName, ...], Field(min_length=1)] | None = None
    """Default: every other usable column."""
    exclude: tuple[ColumnName, ...] = ()
    """Columns to leave out of the default inputs."""
    weight: ColumnName | None = None
    """A column of row weights. A row of weight 2 counts as much as two of weight 1."""
    skipped: dict[str, str] = Field(default_factory=dict)
    """Filled in for you: the columns that were of no use as inputs, each with the reason."""

    @property
    @abstractmethod
    def target_names(self) -> tuple[str, ...]:
        """The target columns."""

    @abstractmethod
    def _count_outputs(self, profile: Profile) -> int:
        """The network's outputs. Raises `InputError` if the targets cannot be used."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that a resolved task reads."""
        return (*(self.inputs or ()), *self.target_names, *([self.weight] if self.weight else []))

    def get_network_shape(self, profile: Profile) -> tuple[int, int]:
        """The network's inputs and outputs, for a resolved task."""
        columns = [profile.get_column(name) for name in self.inputs or ()]
        return sum(
            _count_features(column, profile.rows) for column in columns
        ), self._count_outputs(profile)

    def resolve_columns(self, profile: Profile, reserved: frozenset[str] = frozenset()) -> Self:
        """Check the columns and name the inputs. `reserved` columns are not default inputs."""
        self._count_outputs(profile)
        self._check_roles(profile)
        if self.inputs:
            for name in self.inputs:
                _check_input(profile.get_column(name), profile.rows)
            return self
        excluded = reserved | {
            *self.columns,
            *(profile.get_column(name).name for name in self.exclude),
        }
        others = [column for column in profile.columns if column.name not in excluded]
        skipped = {c.name: reason for c in others if (reason := _find_skip_reason(c, profile.rows))}
        uncertainties = self._list_uncertainty_columns(profile)
        skipped |= {c.name: uncertainties[c.name] for c in others if c.name in uncertainties}
        skipped |= self._list_split_timestamps([c for c in others if c.name not in skipped])
        inputs = tuple(column.name for column in others if column.name not in skipped)
        if not inputs:
            reasons = "".join(f" {name!r} {reason}." for name, reason in list(skipped.items())[:10])
            raise InputError(
                "no_inputs", f'No column is left to predict from.{reasons} Name the "inputs".'
            )
        return self.model_copy(update={"inputs": inputs, "skipped": skipped})

    def _list_uncertainty_columns(self, profile: Profile) -> dict[str, str]:
        """Return the columns that describe a target's noise, each with the reason to skip it."""
        return {}

    def _list_split_timestamps(self, candidates: list[Column]) -> dict[str, str]:
        """Of a timestamp and the time-of-day column included in it, say which is no input."""
        names, reasons = {column.name for column in candidates}, {}
        for column in candidates:
            if column.time_column in self.target_names:
                reasons[column.name] = f"includes the target {column.time_column!r}"
            elif column.time_column and column.time_column in names:
                reasons[column.time_column] = f"is included in the timestamp {column.name!r}"
        return reasons

    def _check_roles(self, profile: Profile) -> None:
        seen: set[str] = set()
        for name in self.columns:
            if name in seen:
                raise InputError(
                    "repeated_column",
                    f"Column {name!r} is named twice. Use it once: as input, target or weight.",
                )
            seen.add(name)
        if self.weight and (minimum := profile.get_number_column(self.weight).minimum or 0) < 0:
            raise InputError(
                "negative_weight",
                f"Column {self.weight!r} goes down to {minimum:g}, but weights must be 0 or more.",
            )


class RegressionTask(NoiseFields, UnitFields, TableTask):
    """Predict number columns from other columns."""

    kind: Literal["regression"] = "regression"
    targets: tuple[ColumnName, ...] = Field(min_length=1)

    @property
    def target_names(self) -> tuple[str, ...]:
        return self.targets

    @property
    def columns(self) -> tuple[str, ...]:
        return (*super().columns, *dict.fromkeys(self.sigma.values()))

    def _list_uncertainty_columns(self, profile: Profile) -> dict[str, str]:
        return {
            name: f'looks like the uncertainty of {target!r} ("sigma" would weight rows by it)'
            for name, target in find_uncertainty_columns(profile, self.targets).items()
        }

    def _check_roles(self, profile: Profile) -> None:
        self.check_units(profile)
        self.check_sigma(profile, self.targets, super().columns)
        super()._check_roles(profile)

    def _count_outputs(self, profile: Profile) -> int:
        for name in self.targets:
            if profile.get_column(name).type == "category":
                raise InputError(
                    "not_a_number_column",
                    f"Column {name!r} holds categories, and regression needs numbers. "
                    'Set the task\'s "kind" to "classification".',
                )
            profile.get_number_column(name)
        return len(self.targets)


class ClassificationTask(TableTask):
    """Predict a column's category, with the probability of each."""

    kind: Literal["classification"] = "classification"
    target: ColumnName

    @property
    def target_names(self) -> tuple[str, ...]:
        return (self.target,)

    def _count_outputs(self, profile: Profile) -> int:
        column = profile.get_column(self.target)
        column.check_values()
        classes = column.distinct
        if classes is None or not 2 <= classes <= MAX_CLASSES or column.type == "datetime":
            raise InputError(
                "invalid_classes",
                f"Classification needs 2 to {MAX_CLASSES} classes, but {self.target!r} is a "
                f"{column.type} column with {'over 1,000' if classes is None else classes} "
                "distinct value(s). Choose another target, or use regression.",
            )
        return 1 if classes == 2 else classes


def count_indicators(column: Column) -> int:
    """How many of a column's categories get an input that is 1 for them and 0 otherwise."""
    count = len(column.categories or ())
    return 1 if count <= 2 and not column.missing else min(count, MAX_INDICATORS)


def find_calendar_cycles(column: Column, rows: int) -> list[str]:
    """The calendar cycles that a datetime column covers twice, with several rows in each."""
    if column.type != "datetime":
        return []
    span = (column.maximum or 0) - (column.minimum or 0)
    times = column.distinct or rows
    return [name for name, period in CYCLE_PERIODS.items() if 2 <= span / period <= times / 3]


def needs_missing_flag(column: Column, rows: int) -> bool:
    """Whether a column is blank often enough to learn what a blank means."""
    return column.type != "category" and column.missing >= max(10, rows / 200)


def _count_features(column: Column, rows: int) -> int:
    if column.type == "category":
        return count_indicators(column)
    return 1 + 2 * len(find_calendar_cycles(column, rows)) + needs_missing_flag(column, rows)


def _check_input(column: Column, rows: int) -> None:
    column.check_values()
    if column.missing == rows:
        raise InputError("empty_column", f"Column {column.name!r} has no values. Leave it out.")
    if column.type == "text":
        raise InputError(
            "text_column",
            f"Column {column.name!r} holds free text, with too many distinct values to be "
            'categories. Leave it out of "inputs".',
        )


def _find_skip_reason(column: Column, rows: int) -> str | None:
    column.check_values()
    if column.missing == rows:
        return "is empty"
    if column.distinct == 1 and not column.missing:
        return CONSTANT_REASON
    if column.type == "text":
        return "holds free text"
    distinct, span = column.distinct, (column.maximum or 0) - (column.minimum or 0)
    has_unique_labels = column.type == "category" and (distinct or rows) > max(rows / 2, 5)
    is_counter = (
        column.type == "number" and distinct in (None, rows) and rows - 1 <= span == int(span)
    )
    return (
        "identifies rows"
        if has_unique_labels or (is_counter and _IDENTIFIER.search(column.name))
        else None
    )
