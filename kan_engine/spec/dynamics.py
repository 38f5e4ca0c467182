"""The KAN-ODE task, and what a model's card says of its dynamics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field

from kan_engine.spec.balance import Row, check_balance, eliminate_states
from kan_engine.spec.base import ColumnName, InputError, Spec
from kan_engine.spec.bounds import Bounds, check_bounds, get_limits
from kan_engine.spec.columns import Profile
from kan_engine.spec.conservation import MAX_CONSERVED_QUANTITIES, parse_conserved_quantity
from kan_engine.spec.estimates import Estimate
from kan_engine.spec.events import MAX_EVENT_COLUMNS, EventColumn, parse_bolus_factors
from kan_engine.spec.expression import Expression, Number, collect_constants, collect_variables
from kan_engine.spec.field import MAX_FIELD_POINTS, FieldSpec, build_diffusion_rates
from kan_engine.spec.noise import NoiseFields
from kan_engine.spec.parsing import parse_expression
from kan_engine.spec.spelling import check_spelling

MAX_STATES = 4096
MAX_EXOGENOUS_INPUTS = 256
MAX_HIDDEN_STATES = 16
MAX_KNOWN_CHARACTERS = 100_000
MAX_PER_SERIES_CONSTANTS = 20


class OdeTask(NoiseFields):
    """Learn the rates of change of states from their trajectories."""

    kind: Literal["ode"] = "ode"
    time: ColumnName
    """Numbers, or timestamps, which count in seconds."""
    states: tuple[ColumnName, ...] = Field(min_length=1, max_length=MAX_STATES)
    series: ColumnName | None = None
    """The column that tells trajectories apart."""
    controls: tuple[ColumnName, ...] = Field(default=(), max_length=MAX_EXOGENOUS_INPUTS)
    """Inputs that change with time."""
    interpolation: Literal["linear", "hold"] = "linear"
    """What a control does between its samples."""
    constants: tuple[ColumnName, ...] = Field(default=(), max_length=MAX_EXOGENOUS_INPUTS)
    """Inputs with one value a trajectory, such as a dose."""
    time_dependent: bool = False
    """Whether the network also reads the time."""
    hidden_states: (
        Annotated[int, Field(ge=0, le=MAX_HIDDEN_STATES)]
        | Annotated[tuple[ColumnName, ...], Field(max_length=MAX_HIDDEN_STATES)]
    ) = 0
    """States that were not measured: their names, or a count for hidden_1, hidden_2 and so on."""
    known: dict[ColumnName, str] = Field(default_factory=dict, max_length=MAX_STATES)
    """The known part of a state's rate. A name in it that is no column is a constant to fit."""
    guesses: dict[ColumnName, float] = Field(default_factory=dict, max_length=MAX_STATES)
    """Starting values of those constants and of hidden states. Typed equations need none."""
    bounds: Bounds = Field(default_factory=dict)
    """`[lower, upper]` by constant. Null leaves a side open, and equal bounds fix the constant."""
    initial: dict[ColumnName, float | ColumnName] = Field(
        default_factory=dict, max_length=MAX_STATES
    )
    """A state's known value in each trajectory's first row: a number, or the column that has it."""
    events: tuple[EventColumn, ...] = Field(default=(), max_length=MAX_EVENT_COLUMNS)
    """Columns of boluses or resets, which change a state at their row's time."""
    per_series: tuple[ColumnName, ...] = Field(default=(), max_length=MAX_PER_SERIES_CONSTANTS)
    """Constants of typed equations that differ between trajectories, with partial pooling."""
    conserved: tuple[str, ...] = Field(default=(), max_length=MAX_CONSERVED_QUANTITIES)
    """Linear combinations of the states that the rates keep constant, such as `A + B + C`."""
    weight: ColumnName | None = None
    """A column of row weights. A row of weight 2 counts as much as two of weight 1."""
    learned: tuple[ColumnName, ...] | None = Field(default=None, max_length=MAX_STATES)
    """The states whose rates get a term from the network. Default: all."""
    field: FieldSpec | None = None

    def resolve_columns(self, profile: Profile, reserved: frozenset[str] = frozenset()) -> Self:
        """Return the task with its unmeasured states resolved, or raise `InputError`."""
        task = self._resolve_unmeasured_states(profile)
        task._check_columns(profile)
        return task

    def _resolve_unmeasured_states(self, profile: Profile) -> Self:
        """Hide each state that has an initial value or events, but no measurement.

        A hidden state that has events starts at 0, unless `initial` or `guesses` has it.
        """
        measured = {column.name for column in profile.columns if column.missing < profile.rows}
        dosed = dict.fromkeys((event.state for event in self.events), 0.0)
        unmeasured = [n for n in self.states if n in dosed | self.initial and n not in measured]
        hidden = (*unmeasured, *self.hidden_names)
        empty = {n: 0.0 for n in hidden if n in dosed and n not in self.guesses}
        changes: dict[str, object] = {"initial": empty | self.initial} if empty else {}
        if 0 < len(unmeasured) < len(self.states) and len(hidden) <= MAX_HIDDEN_STATES:
            states = tuple(name for name in self.states if name not in unmeasured)
            changes |= {"states": states, "hidden_states": hidden}
        return self.model_copy(update=changes)

    def _check_columns(self, profile: Profile) -> None:
        self._check_names()
        if profile.get_column(self.time).type == "datetime":
            profile.get_column(self.time).check_values()
        else:
            profile.get_number_column(self.time)
        for name in (*self.states, *self.controls, *self.trajectory_columns, *self.event_columns):
            profile.get_number_column(name)
        if self.weight and (minimum := profile.get_number_column(self.weight).minimum or 0) < 0:
            raise InputError(
                "negative_weight",
                f"Column {self.weight!r} goes down to {minimum:g}, but weights must be 0 or more.",
            )
        self.check_sigma(profile, self.states, self._role_columns)
        if self.series:
            profile.get_column(self.series)
        self._check_field()
        self._check_known_terms({column.name for column in profile.columns})
        self._check_per_series()
        self.check_conservation({}, {}, "invalid_task")

    def get_network_shape(self, profile: Profile | None = None) -> tuple[int, int]:
        """The network's inputs and outputs."""
        return len(self.network_inputs), len(self.network_outputs)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the task reads."""
        return tuple(dict.fromkeys((*self._role_columns, *self.sigma.values())))

    @property
    def trajectory_columns(self) -> tuple[str, ...]:
        """The columns with one value a trajectory: `constants`, then those of `initial`."""
        sources = (source for source in self.initial.values() if isinstance(source, str))
        return tuple(dict.fromkeys((*self.constants, *sources)))

    @property
    def event_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(event.column for event in self.events))

    @property
    def is_typed(self) -> bool:
        """Whether `known` gives the whole rate of every state, so that there is no network."""
        return not self.network_outputs

    @property
    def _role_columns(self) -> tuple[str, ...]:
        names = (self.time, *self.states, *self.controls, *self.trajectory_columns)
        return (*names, *self.event_columns, *filter(None, (self.series, self.weight)))

    @property
    def hidden_names(self) -> tuple[str, ...]:
        if isinstance(self.hidden_states, tuple):
            return self.hidden_states
        return tuple(f"hidden_{number + 1}" for number in range(self.hidden_states))

    @property
    def all_states(self) -> tuple[str, ...]:
        return (*self.states, *self.hidden_names)

    @property
    def variables(self) -> tuple[str, ...]:
        """All that the rates depend on: states, hidden ones, controls, constants, perhaps time."""
        reads_time = self.time_dependent or self.time in collect_variables(
            self._parse_known_terms().values()
        )
        return (*self.all_states, *self.controls, *self.constants, *(self.time,) * reads_time)

    @property
    def network_inputs(self) -> tuple[str, ...]:
        """A field's network reads one state at a time, and is named for the first."""
        states = self.states[:1] if self.field else self.all_states
        return (*states, *self.controls, *self.constants, *(self.time,) * self.time_dependent)

    @property
    def network_outputs(self) -> tuple[str, ...]:
        if self.field:
            return self.states[:1]
        return self.all_states if self.learned is None else self.learned

    def build_known_rates(self) -> tuple[Expression, ...] | None:
        """The known part of every state's rate, in the user's units, if any state has one."""
        if self.field:
            return build_diffusion_rates(self.field, self.states, self._get_starting_values(0.0))
        expressions = self._parse_known_terms()
        return (
            tuple(expressions.get(name, Number(0.0)) for name in self.all_states)
            if expressions
            else None
        )

    def build_bolus_factors(self) -> dict[str, Expression]:
        """Return the `factor` of the boluses, by the name of each state that has one."""
        return parse_bolus_factors(self.events, self._readable_names, self._get_starting_values(1))

    def build_conservation_matrix(self) -> tuple[tuple[float, ...], ...]:
        """Return the coefficients (conserved, all_states), in the user's units."""
        return tuple(parse_conserved_quantity(text, self.all_states) for text in self.conserved)

    def find_conserved_hidden_states(self) -> dict[int, Row]:
        """Return the law that determines a hidden state from the others, by that state's index."""
        indices = range(len(self.states), len(self.all_states))
        return eliminate_states(self.build_conservation_matrix(), indices).dependent_rows

    def check_conservation(
        self, whole_rates: Mapping[str, Expression], bounds: Bounds, error_code: str
    ) -> None:
        """Raise `InputError` if `known`, or a formula's `whole_rates`, break `conserved`."""
        if not self.conserved:
            return
        rates = {name: Number(0.0) for name in self.all_states if name not in self.network_outputs}
        known = self._parse_known_terms()
        if whole_rates:  # The search replaces the known terms of the learned states.
            known = {name: known[name] for name in known if name in rates}
        matrix, limits = self.build_conservation_matrix(), self.bounds | bounds
        check_balance(
            matrix, self.all_states, {**rates, **known, **whole_rates}, limits, error_code
        )

    @property
    def _readable_names(self) -> tuple[str, ...]:
        return (*self.all_states, *self.controls, *self.constants, self.time)

    def _parse_known_terms(self) -> dict[str, Expression]:
        names, values = self._readable_names, self._get_starting_values(1.0)
        expressions = _parse_all(tuple(self.known.values()), names, tuple(values.items()))
        return dict(zip(self.known, expressions, strict=True))

    def _get_starting_values(self, default: float) -> dict[str, float]:
        """Return the guesses, and for other bounded constants the value nearest to `default`."""
        limits = {name: get_limits(self.bounds, name) for name in self.bounds}
        nearest = {name: min(max(default, low), high) for name, (low, high) in limits.items()}
        return nearest | self.guesses

    def _check_names(self) -> None:
        roles = self._readable_names
        initial_columns = self.trajectory_columns[len(self.constants) :]
        others = filter(None, (*initial_columns, *self.event_columns, self.weight))
        for names in ((*roles, *others), self.learned or (), self.per_series):
            for name, count in Counter(names).items():
                if count > 1:
                    raise _make_task_error(
                        f"The task names {name!r} {count} times. Give it one role."
                    )
        if self.series in (*roles, *self.event_columns) and self.series not in self.constants:
            raise _make_task_error(
                f'{self.series!r} cannot be the "series" as well. Give it one role.'
            )
        event_states = (event.state for event in self.events)
        for name in (*self.known, *self.initial, *event_states, *(self.learned or ())):
            if name not in self.all_states:
                raise _make_task_error(
                    f'{name!r} is not a state, so it cannot be in "known", "initial", "events" or '
                    f'"learned". The states are {format_names(self.all_states)}. Name an '
                    'unmeasured one in "hidden_states".'
                )

    def _check_field(self) -> None:
        if self.field and (self.known or self.hidden_states or self.learned is not None):
            raise _make_task_error(
                'A "field" takes no "known", "learned" or "hidden_states". Remove them.'
            )
        if self.field and self.conserved:
            raise _make_task_error(
                'A "field" has a source term, so it takes no "conserved". Leave out "field" to '
                "learn the grid points as ordinary states."
            )
        if self.field and not 3 <= len(self.states) <= MAX_FIELD_POINTS:
            raise _make_task_error(
                f'A "field" needs 3 or more "states", one for each grid point, and takes up to '
                f"{MAX_FIELD_POINTS}. This one has {len(self.states)}."
            )

    def _check_known_terms(self, columns: set[str]) -> None:
        if (length := sum(map(len, self.known.values()))) > MAX_KNOWN_CHARACTERS:
            raise _make_task_error(
                f'"known" has {length:,} characters, and the limit is {MAX_KNOWN_CHARACTERS:,}.'
            )
        factors = self.build_bolus_factors()
        if factors and not self.is_typed:
            raise _make_task_error(
                'An event\'s "factor" needs typed equations, with "learned": []. For a network, '
                "give the amounts in the state's units."
            )
        fitted = self._collect_fitted_constants()
        if self.known and (unlisted := sorted(columns.intersection(fitted))):
            raise _make_task_error(
                f'"known" reads the column {unlisted[0]!r}. List it in "states", "controls" or '
                '"constants", or give the constant another name.'
            )
        if self.known:
            declared = {*self.guesses, *self.bounds}
            undeclared = [name for name in fitted if name not in declared]
            check_spelling(undeclared, (*sorted(columns), *self.hidden_names), "invalid_task")
        check_bounds(self.bounds, self.guesses, fitted, "invalid_task")
        if unused := [name for name in self.guesses if name not in (*fitted, *self.hidden_names)]:
            raise _make_task_error(
                f'"guesses" names {unused[0]!r}, which is neither a constant in "known" nor a '
                "hidden state."
            )
        if not self.network_outputs and not fitted:
            raise _make_task_error('Nothing is left to fit. Name a state in "learned".')

    def _collect_fitted_constants(self) -> dict[str, float]:
        rates = self.build_known_rates() or ()
        return collect_constants([*rates, *self.build_bolus_factors().values()])

    def _check_per_series(self) -> None:
        if self.per_series and not (self.series and self.is_typed):
            raise _make_task_error(
                '"per_series" needs a "series" column and typed equations, with "learned": []. '
                'A network tells trajectories apart by the columns in "constants".'
            )
        fitted = tuple(self._collect_fitted_constants()) if self.per_series else ()
        for name in self.per_series:
            lower, upper = get_limits(self.bounds, name)
            if name not in fitted or lower == upper:
                raise _make_task_error(
                    f'"per_series" names {name!r}, which is no constant to fit. The constants are '
                    f'{format_names(fitted)}, and equal "bounds" fix one.'
                )


class SeriesConstant(Spec):
    """A constant that differs between trajectories."""

    value: float
    """The population's median."""
    standard_error: float | None = None
    distribution: Literal["lognormal", "normal", "logitnormal"]
    spread: float
    """The standard deviation between trajectories, to first order, in the constant's units."""
    relative_spread: float | None = None
    """`spread` over the magnitude of `value`."""
    series: dict[str, Estimate]
    """Each fitted trajectory's own value, by its cell in the `series` column."""


class Dynamics(Spec):
    """What an ODE model found besides its network, in the user's units."""

    constants: dict[str, Estimate]
    """Those of the known terms or of the formula."""
    noise: dict[str, float]
    """The standard deviation of each state's measurements around the fitted path."""
    hidden_starts: dict[str, float]
    """Where a simulation starts the hidden states, unless it is told otherwise."""
    per_series: dict[str, SeriesConstant] = Field(default_factory=dict)
    """The task's `per_series` constants. `constants` has their population values too."""


def format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")


@lru_cache(maxsize=8)
def _parse_all(
    texts: tuple[str, ...], names: tuple[str, ...], values: tuple[tuple[str, float], ...]
) -> tuple[Expression, ...]:
    """Cached, since `OdeTask.variables` needs the expressions, and a run reads it many times."""
    return tuple(parse_expression(text, names, dict(values)) for text in texts)


def _make_task_error(detail: str) -> InputError:
    return InputError("invalid_task", detail)
