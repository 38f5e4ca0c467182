"""The request and response documents of runs."""

from datetime import datetime

from pydantic import Field, computed_field

from kan_engine.spec.metrics import Metrics
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.run import RunSpec
from kan_engine.spec.task import Task
from kan_store.tables import Device, Status
from service.schemas import Id, Name, ResponseModel


class RunRequest(RunSpec):
    """What to train, and on which dataset."""

    dataset_id: Id | None = None
    """Required, unless the parent's is meant."""
    task: Task | None = None  # type: ignore[assignment]
    """Required, unless the parent's is meant."""
    name: Name | None = None
    parent_model_id: Id | None = None
    """A model to continue from or edit. It is left as it is."""


class RunError(ResponseModel):
    """Why a run failed, and what to change."""

    code: str
    detail: str


class RunReply(ResponseModel):
    """A run. `model_id` is the model to use."""

    id: str
    name: str | None
    status: Status
    attempt: int
    """How often it has been started."""
    step: int
    """The last step reported."""
    device: Device
    dataset_id: str | None
    parent_model_id: str | None
    comparison_id: str | None
    parent_run_id: str | None
    """For a fold, the run that it cross-validates."""
    fold: int | None
    """For a fold, its index from 0."""
    spec: RunSpec
    """As submitted, with its columns named."""
    network: NetworkSpec | None
    """As trained."""
    metrics: Metrics | None
    model_id: str | None
    formula_model_id: str | None
    network_model_id: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    error_code: str | None = Field(exclude=True)
    error_detail: str | None = Field(exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def error(self) -> RunError | None:
        if self.error_code is None:
            return None
        return RunError(code=self.error_code, detail=self.error_detail or "")
