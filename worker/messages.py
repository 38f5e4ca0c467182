"""The messages between a worker and its training child, sent as JSON over a pipe.

The worker sends `Train`. The child sends reports on each run, which end with one `Trained`,
`FoldScored` or `Failed`, and then sends `Ready`. Files are identified by their names in storage.
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from kan_engine.spec.card import ModelCard
from kan_engine.spec.metrics import StepMetrics
from kan_engine.spec.run import RunSpec
from kan_engine.spec.validation import FoldResult, ModelRole


class Job(BaseModel):
    """One run of a batch."""

    run_id: str
    spec: RunSpec
    checkpoint_blob: str | None
    """The checkpoint to resume from."""
    checkpoint_prefix: str
    model_blobs: dict[ModelRole, str]
    fold: int | None = None
    """If set, the run fits and scores this fold, and stores no model."""
    fold_results: list[FoldResult] | None = None
    """For a cross-validated run, those of all its folds."""


class Train(BaseModel):
    """Train `jobs` as one batch. They differ only in their seeds."""

    kind: Literal["train"] = "train"
    dataset_blob: str | None
    """None for a task that needs no data."""
    parent_blob: str | None
    jobs: list[Job]


class Stop(BaseModel):
    """Stop one run of the current batch."""

    kind: Literal["stop"] = "stop"
    run_id: str


class Ready(BaseModel):
    kind: Literal["ready"] = "ready"


class RunReport(BaseModel):
    run_id: str


class Stepped(RunReport):
    kind: Literal["stepped"] = "stepped"
    step: StepMetrics


class Checkpointed(RunReport):
    kind: Literal["checkpointed"] = "checkpointed"
    blob: str


class StoredModel(BaseModel):
    card: ModelCard
    byte_count: int


class Trained(RunReport):
    kind: Literal["trained"] = "trained"
    models: dict[ModelRole, StoredModel]
    selected_role: ModelRole


class FoldScored(RunReport):
    kind: Literal["fold_scored"] = "fold_scored"
    result: FoldResult


class Failed(RunReport):
    kind: Literal["failed"] = "failed"
    code: str
    detail: str

    @property
    def affects_process(self) -> bool:
        """Whether later work may fail too: memory is fragmented, or a CUDA error is sticky."""
        return self.code in ("out_of_memory", "internal_error")


type Command = Train | Stop
type Report = Ready | Stepped | Checkpointed | Trained | FoldScored | Failed

REPORT_ADAPTER: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="kind")])
COMMAND_ADAPTER: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="kind")])
