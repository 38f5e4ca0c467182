"""The server's JSON documents. A test checks their fields against the OpenAPI schema."""

from typing import TYPE_CHECKING, Any, Literal

Status = Literal["queued", "running", "succeeded", "failed", "canceled"]


class Document(dict[str, Any]):
    """A JSON object whose fields are attributes too: `metrics.held_out.rmse`.

    Subclasses declare the fields for type checkers. Undeclared fields are preserved.
    """

    if not TYPE_CHECKING:  # Otherwise a misspelled field would type-check as `Any`.

        def __getattr__(self, name):
            try:
                return self[name]
            except KeyError:
                raise AttributeError(f"No field {name!r}; fields: {', '.join(self)}.") from None

        def __dir__(self):
            return [*super().__dir__(), *self]


class Column(Document):
    name: str
    type: Literal["number", "category", "datetime", "text"]
    missing: int
    distinct: int | None
    minimum: float | None
    maximum: float | None
    categories: list[str] | None


class ModelColumn(Column):
    """An input or output column of a model, with its range in the training rows."""

    role: str


class Errors(Document):
    """Error metrics, in the units of the data."""

    rmse: float | None
    mae: float | None
    r2: float | None


class Scores(Errors):
    rows: int
    accuracy: float | None
    log_loss: float | None
    columns: dict[str, Errors]


class CrossValidation(Scores):
    """The scores of all out-of-fold predictions together."""

    method: str
    folds: list[Scores]
    standard_error: float | None


class Estimate(Document):
    """A fitted constant. With an `interval_method`, a limit of None means unbounded."""

    value: float
    standard_error: float | None
    lower: float | None
    upper: float | None
    interval_method: Literal["wald", "profile"] | None
    unit: str | None


class FitStatistics(Document):
    observations: int
    parameters: int
    degrees_of_freedom: float
    confidence: float
    correlations: dict[str, dict[str, float]]
    chi_square: float | None
    reduced_chi_square: float | None
    log_likelihood: float | None
    aic: float | None
    aicc: float | None
    bic: float | None


class Metrics(Document):
    parameters: int
    train: Scores
    held_out: Scores | None
    """Scores on the test rows, else on the folds, else on the validation rows."""
    held_out_from: str | None
    cross_validation: CrossValidation | None
    polished: bool
    optimizer: str
    steps: int
    seconds: float
    stop_reason: str


class StepMetrics(Document):
    step: int
    stage: str
    seconds: float
    train_loss: float | None
    held_out_loss: float | None


class RunError(Document):
    code: str
    detail: str


class ParameterCount(Document):
    parameters: int
    edges: int
    activations: int
    layers: list[Document]
    convention: str


class Preview(Document):
    task: Document
    """The task with its default columns resolved."""
    count: ParameterCount | None
    task_constants: list[str]
    formula_constants: list[str]
    """The names that `guesses` may have, in the task and in the formula."""


class Spread(Document):
    median: float | None
    minimum: float | None
    maximum: float | None


class Result(Document):
    """One network's or equation's row in a comparison."""

    label: str
    kind: str
    network: Document | None
    parameters: int | None
    edges: int | None
    bytes: int | None
    held_out_error: float | None
    held_out: Spread
    train: Spread
    seconds: float | None
    pareto: bool
    succeeded: int
    failed: int
    cut_short: dict[str, int]
    untrained: int
    error: str | None
    run_ids: list[str]
    model_id: str | None


class Alias(Document):
    name: str
    model_id: str
    updated_at: str


class Key(Document):
    id: str
    name: str | None
    access: Literal["read", "write"]
    created_at: str
    expires_at: str | None
    revoked_at: str | None


class NewKey(Key):
    key: str
    """The secret, which cannot be retrieved again."""


class Worker(Document):
    id: str
    host: str
    device: str
    slots: int
    running: int
