"""Requests for a formula, and a formula as users read it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated

from pydantic import Field

from kan_engine.spec.base import ColumnName, InputError, Spec, make_name_validator
from kan_engine.spec.bounds import Bounds, check_bounds
from kan_engine.spec.columns import Profile
from kan_engine.spec.dynamics import OdeTask, format_names
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.expression import LIBRARY, Expression, collect_constants, collect_variables
from kan_engine.spec.parsing import MAX_CHARACTERS, assign_symbols, parse_expression
from kan_engine.spec.spelling import check_spelling, find_similar_columns
from kan_engine.spec.tables import RegressionTask
from kan_engine.spec.task import TaskSpec
from kan_engine.spec.training import MAX_SECONDS

MAX_OUTPUTS = 64
MAX_CONSTANTS = 200

FunctionName = Annotated[
    str, make_name_validator(LIBRARY, "functions"), Field(json_schema_extra={"enum": [*LIBRARY]})
]


class FormulaSpec(Spec):
    """Settings of the formula search."""

    functions: Annotated[tuple[FunctionName, ...], Field(max_length=100)] | None = None
    """The functions that it may use, besides arithmetic and whole powers. Default: all."""
    max_size: int = Field(default=60, ge=1, le=200)
    """The most numbers, variables, operators and functions in one expression."""
    max_seconds: float = Field(default=600, gt=0, le=MAX_SECONDS)
    """The search limits its own work, so only a much lower value changes the result."""
    expressions: dict[ColumnName, str] = Field(default_factory=dict, max_length=MAX_OUTPUTS)
    """Formulas to fit as typed, by target or by state. A name that is no column is a constant."""
    guesses: dict[ColumnName, float] = Field(default_factory=dict, max_length=MAX_CONSTANTS)
    """Where those constants start. Other starts are tried as well."""
    bounds: Bounds = Field(default_factory=dict)
    """`[lower, upper]` by constant. Null leaves a side open, and equal bounds fix the constant."""

    def covers_targets(self, task: TaskSpec) -> bool:
        """Return whether `task` is a regression with a typed expression for every target."""
        return isinstance(task, RegressionTask) and self.expressions.keys() >= set(task.targets)

    def check_task(self, task: TaskSpec, profile: Profile) -> None:
        """Refuse a request that a resolved task cannot serve."""
        if not isinstance(task, RegressionTask | OdeTask):
            raise _make_formula_error(
                'Formulas are for regression and ODE tasks. Leave "formula" out.'
            )
        if isinstance(task, OdeTask):
            outputs, inputs = task.all_states, task.variables
        else:
            outputs = task.targets
            inputs = tuple(n for n in task.inputs or () if profile.get_column(n).is_numeric)
        for name in self.expressions:
            if name not in outputs:
                raise _make_formula_error(
                    f'"expressions" names {name!r}, but the task has {format_names(outputs)}.'
                )
        if (length := sum(map(len, self.expressions.values()))) > MAX_CHARACTERS:
            raise _make_formula_error(
                f'"expressions" has {length:,} characters, of {MAX_CHARACTERS:,} allowed.'
            )
        expressions = self.parse_expressions(inputs)
        constants = collect_constants(expressions.values())
        if len(constants) > MAX_CONSTANTS:
            raise _make_formula_error(
                f'"expressions" has {len(constants)} constants, of {MAX_CONSTANTS} allowed.'
            )
        for column in profile.columns:
            if column.name in constants:
                raise _make_formula_error(
                    f'"expressions" reads {column.name!r}, which is no number input of the task. '
                    "Make it one, or give the constant another name."
                )
        for name in self.guesses:
            if name not in constants:
                raise _make_formula_error(
                    f'"guesses" names {name!r}, which is no constant of "expressions".'
                )
        check_bounds(self.bounds, self.guesses, constants, "invalid_formula")
        if isinstance(task, RegressionTask):
            self._check_spelling(expressions, inputs, profile)
        elif expressions:
            task.check_conservation(expressions, self.bounds, "invalid_formula")

    def list_undeclared_constants(self, constants: Iterable[str]) -> tuple[str, ...]:
        """Return the `constants` without a guess or bounds, which may be misspelt columns."""
        return tuple(
            name for name in constants if name not in self.guesses and name not in self.bounds
        )

    def parse_expressions(self, columns: tuple[str, ...]) -> dict[str, Expression]:
        return {
            name: parse_expression(text, columns, self.guesses)
            for name, text in self.expressions.items()
        }

    def _check_spelling(
        self, expressions: Mapping[str, Expression], inputs: tuple[str, ...], profile: Profile
    ) -> None:
        """Refuse the clear cases of a misspelt column. The fit gives a notice for the others."""
        if expressions and not inputs:
            raise _make_formula_error('A typed formula needs a number column among the "inputs".')
        used = {*collect_variables(expressions.values()), *expressions}
        unread = [c.name for c in profile.columns if c.is_numeric and c.name not in used]
        constants = self.list_undeclared_constants(collect_constants(expressions.values()))
        _check_indicators(constants, profile)
        check_spelling(constants, unread, "invalid_formula")
        for target, expression in expressions.items():
            names = self.list_undeclared_constants(collect_constants([expression]))
            if not collect_variables([expression]) and (
                similar := find_similar_columns(names, inputs)
            ):
                name, column = next(iter(similar.items()))
                raise _make_formula_error(
                    f"The formula for {target!r} reads no column, and {name!r} would be fitted as "
                    f"a constant. Did you mean `{column}`? If it is a constant, give it a value "
                    'in "guesses".'
                )


class Alternative(Spec):
    """One point of the trade between size and error."""

    expression: str
    """Python syntax at full precision."""
    size: int
    rmse: float | None
    """On the rows that the model's held-out score is from, or else on the training rows."""
    recommended: bool


class RivalFormula(Spec):
    """Another form that the data supports about as well as the recommended one."""

    expression: str
    """Python syntax at full precision."""
    display: str
    """The same, rounded."""
    probability: float


class NextMeasurement(Spec):
    """The inputs at which a measurement best separates the recommended form from its rivals."""

    inputs: dict[str, float]
    predictions: tuple[float, ...]
    """Of the recommended formula, then of each rival."""
    separation: float
    """The range of `predictions`, in standard deviations of the noise."""
    is_extrapolation: bool
    """Whether an input is outside its range in the data."""


class FormCertainty(Spec):
    """How well the data singles out a formula's form."""

    probability: float
    """Its posterior probability among the forms that the search found."""
    rivals: tuple[RivalFormula, ...] = ()
    """Up to four, most probable first."""
    next_measurement: NextMeasurement | None = None
    """Null without rivals."""


class CategoryConstant(Spec):
    """A constant of a shared form whose value a category selects."""

    column: str
    constants: dict[str, str]
    """The name in `constants` of each level's value. The first also serves unlisted levels."""


class FormulaText(Spec):
    """A closed-form model in the user's column names and units."""

    expressions: dict[str, str]
    """Python syntax at full precision, by target (for an ODE, by the state whose rate it is)."""
    latex: dict[str, str]
    symbols: dict[str, str]
    """The column behind each symbol, where the column's name could not be used."""
    display: dict[str, str] = Field(default_factory=dict)
    """The expressions rounded to the digits, at least four, that keep their error within 2%."""
    templates: dict[str, str] = Field(default_factory=dict)
    """The expressions with their fitted constants by name, as a request's `expressions` takes."""
    constants: dict[str, Estimate] = Field(default_factory=dict)
    alternatives: dict[str, tuple[Alternative, ...]] = Field(default_factory=dict)
    """What the search found for each target or state, smallest first."""
    certainty: dict[str, FormCertainty] = Field(default_factory=dict)
    """For each target or state whose form was searched for."""
    by_category: tuple[CategoryConstant, ...] = ()
    units: dict[str, str] = Field(default_factory=dict)
    """Of the columns that the formula reads or gives. Each constant has its own `unit`."""


def _check_indicators(constants: Collection[str], profile: Profile) -> None:
    """Refuse a searched formula's category indicator, which would be fitted as a constant."""
    for column in profile.columns if constants else ():
        names = (f"{column.name} = {level}" for level in column.categories or ())
        for name, symbol in assign_symbols(names).items():
            if symbol in constants:
                raise _make_formula_error(
                    f'"expressions" reads {symbol!r}, the indicator of {name!r}, but a typed '
                    "formula reads no categories. Add it to the table as a column of 0 and 1, or "
                    'give it a value in "guesses" if it is a constant.'
                )


def _make_formula_error(detail: str) -> InputError:
    return InputError("invalid_formula", detail)
