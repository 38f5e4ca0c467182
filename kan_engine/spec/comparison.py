"""A comparison of architectures or of typed equations: the request, and its report."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kan_engine.spec.base import ColumnName, Seed, Spec
from kan_engine.spec.bounds import Bounds
from kan_engine.spec.dynamics import (
    MAX_HIDDEN_STATES,
    MAX_PER_SERIES_CONSTANTS,
)
from kan_engine.spec.estimates import DEFAULT_CONFIDENCE, Confidence, FitStatistics
from kan_engine.spec.events import MAX_EVENT_COLUMNS, EventColumn
from kan_engine.spec.formula import MAX_CONSTANTS, MAX_OUTPUTS, FormulaSpec
from kan_engine.spec.metrics import StopReason
from kan_engine.spec.network import MAX_PARAMETERS, BasisName, Grid, NetworkSpec, Width
from kan_engine.spec.task import Task
from kan_engine.spec.training import SplitSpec, TrainingSpec

MAX_NETWORKS = 200
MAX_EQUATIONS = 100
MAX_SEEDS = 100

Kind = Literal["add", "mult", "lean", "dense"]
Seeds = Annotated[tuple[Seed, ...], Field(min_length=1, max_length=MAX_SEEDS)]


class LineupSpec(Spec):
    """Two-layer networks of each kind. Several widths or grids make a scaling study."""

    kinds: tuple[Kind, ...] = Field(("add", "mult", "lean", "dense"), min_length=1, max_length=4)
    match: Literal["shape", "parameters"] = "shape"
    """What each KAN has in common with the AddKAN. The MLP always matches its parameter count."""
    basis: BasisName = "rbf"
    widths: tuple[Width, ...] = Field((6,), min_length=1, max_length=10)
    """Widths of the hidden layer."""
    grids: tuple[Grid, ...] = Field((5,), min_length=1, max_length=5)
    parameters: tuple[Annotated[int, Field(ge=1, le=MAX_PARAMETERS)], ...] = Field(
        (), max_length=10
    )
    """Target parameter counts. They replace `widths`, and each kind gets the nearest width."""


class EquationSpec(Spec):
    """One candidate. For an ODE, the last four fields replace those of the task."""

    expressions: dict[ColumnName, str] = Field(min_length=1, max_length=MAX_OUTPUTS)
    """By target, or by the state whose rate it is. They add to an ODE task's `known`."""
    guesses: dict[ColumnName, float] = Field(default_factory=dict, max_length=MAX_CONSTANTS)
    bounds: Bounds = Field(default_factory=dict)
    hidden_states: tuple[ColumnName, ...] | None = Field(None, max_length=MAX_HIDDEN_STATES)
    initial: dict[ColumnName, float | ColumnName] | None = Field(None, max_length=MAX_OUTPUTS)
    events: tuple[EventColumn, ...] | None = Field(None, max_length=MAX_EVENT_COLUMNS)
    per_series: tuple[ColumnName, ...] | None = Field(None, max_length=MAX_PER_SERIES_CONSTANTS)


class ComparisonSpec(Spec):
    """A run's settings, for several networks and seeds on one split, or for several equations."""

    task: Task
    networks: tuple[NetworkSpec, ...] = Field((), max_length=MAX_NETWORKS)
    """Default: those of `lineup`."""
    lineup: LineupSpec | None = None
    equations: dict[ColumnName, EquationSpec] = Field(
        default_factory=dict, max_length=MAX_EQUATIONS
    )
    """Typed equations by label, instead of networks. Each is fitted once, with `seed`."""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | Seeds = 3
    """The seeds, or how many to take counting from `seed`."""
    seed: Annotated[int, Field(ge=0, lt=2**32 - MAX_SEEDS)] = 0
    training: TrainingSpec = TrainingSpec()
    split: SplitSpec = SplitSpec()
    formula: bool | FormulaSpec = False
    confidence: Confidence = DEFAULT_CONFIDENCE
    device: Literal["auto", "cpu", "cuda"] = "auto"

    @model_validator(mode="after")
    def _check_networks_and_split(self) -> Self:
        if self.networks and self.lineup:
            raise ValueError('Give "networks" or "lineup", not both.')
        if self.equations and (self.networks or self.lineup or self.formula):
            raise ValueError('With "equations", leave "networks", "lineup" and "formula" out.')
        if not self.equations and not self.split.validation and self.split.test is None:
            raise ValueError('A comparison needs held-out rows: set "validation" or "test".')
        return self


class Spread(Spec):
    """Error statistics over a network's seeds. A non-finite error ranks last and is null."""

    median: float | None
    minimum: float | None
    maximum: float | None


class Result(Spec):
    """One network's row. Errors and seconds are over the seeds that have succeeded so far."""

    label: str
    kind: str
    """The family that scaling is fitted over: add, mult, lean, dense, mixed or auto."""
    network: NetworkSpec | None
    parameters: int | None
    edges: int | None
    bytes: int | None
    held_out_error: float | None
    """The median of the comparison's `metric`."""
    held_out: Spread
    train: Spread
    seconds: float | None
    """The median training time."""
    pareto: bool = False
    """Whether no other network has both as few parameters and as low an error."""
    succeeded: int
    failed: int
    cut_short: dict[StopReason, int] = Field(default_factory=dict)
    """How many of the runs that succeeded ended at a limit or diverged, by stop reason."""
    untrained: int = 0
    """How many of them stopped before they had learned anything. Their errors rank as null."""
    error: str | None = None
    """The error message of the first failed run."""
    run_ids: tuple[str, ...]
    model_id: str | None
    """The model of the seed with the lowest held-out error."""


class Order(Spec):
    """error = coefficient * parameters^-order, fitted to one kind's own Pareto front."""

    kind: str
    order: float
    """The order of the squared error is twice this."""
    coefficient: float
    points: int


class Saving(Spec):
    """`kind` needs `factor` times fewer parameters than `than` to reach `error`."""

    kind: str
    than: str
    factor: float
    error: float
    """The geometric mean of the bounds of the error range that both kinds cover."""


class EquationRank(Spec):
    label: str
    delta: float
    """Its criterion minus the best one's. Under 2 is no evidence, and over 10 is decisive."""
    weight: float
    """The Akaike weight: its share of the evidence among the ranked equations."""
    statistics: FitStatistics
    """Without the correlations."""


class Ranking(Spec):
    criterion: Literal["aicc", "aic"]
    equations: tuple[EquationRank, ...]
    """Best first."""
    warnings: tuple[str, ...] = ()


class Report(Spec):
    metric: Literal["rmse", "log_loss"]
    results: tuple[Result, ...]
    orders: tuple[Order, ...]
    """The scaling order of each kind that has three or more sizes."""
    savings: tuple[Saving, ...]
    ranking: Ranking | None = None
    """Of typed equations, over those that have been fitted so far."""
