"""The SQL tables. Only the migrations create them; a test checks that the two agree."""

import secrets
import time
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import BaseModel
from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    String,
    TypeDecorator,
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from kan_engine.spec.card import ModelCard
from kan_engine.spec.columns import Profile
from kan_engine.spec.metrics import Metrics
from kan_engine.spec.network import NetworkSpec
from kan_engine.spec.run import RunSpec
from kan_engine.spec.training import SplitSpec
from kan_engine.spec.validation import FoldResult

Access = Literal["read", "write"]
Device = Literal["cpu", "cuda"]
Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
ACTIVE_STATUSES: tuple[Status, ...] = ("queued", "running")


def utc_now() -> datetime:
    return datetime.now(UTC)


class UtcDateTime(TypeDecorator[datetime]):
    """A time in UTC. SQLite drops the time zone, so it is restored on reading."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class PydanticJson(TypeDecorator[BaseModel]):
    """A pydantic model, stored as JSON."""

    impl = JSON(none_as_null=True)
    cache_ok = True

    def __init__(self, model_class: type[BaseModel]) -> None:
        super().__init__(none_as_null=True)
        self.model_class = model_class

    def process_bind_param(self, value: BaseModel | None, dialect: Dialect) -> Any:
        return None if value is None else value.model_dump(mode="json")

    def process_result_value(self, value: Any, dialect: Dialect) -> BaseModel | None:
        return None if value is None else self.model_class.model_validate(value)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        datetime: UtcDateTime,
        float: Double,
        int: BigInteger,
        Access: String,
        Device: String,
        Status: String,
        dict[str, Any]: JSON,
        list[Any]: JSON,
    }


class Record(Base):
    """A row whose id is generated with the object, and sorts by creation time."""

    __abstract__ = True
    prefix: ClassVar[str]

    id: Mapped[str] = mapped_column(primary_key=True, sort_order=-3)
    created_at: Mapped[datetime] = mapped_column(default=utc_now, sort_order=-1)

    def __init__(self, **values: Any) -> None:
        super().__init__(**{"id": self.new_id(), **values})

    @classmethod
    def new_id(cls) -> str:
        return f"{cls.prefix}_{time.time_ns():016x}{secrets.token_hex(4)}"


class Workspace(Record):
    __tablename__ = "workspaces"
    prefix = "ws"

    name: Mapped[str] = mapped_column(unique=True)


class WorkspaceRecord(Record):
    """A row that only its workspace's keys can see."""

    __abstract__ = True

    workspace_id: Mapped[str] = mapped_column(ForeignKey("workspaces.id"), sort_order=-2)


def _nullable_reference(table: str) -> Mapped[str | None]:
    """A foreign key that is set to null when its target is deleted."""
    return mapped_column(ForeignKey(f"{table}.id", ondelete="SET NULL"))


def _build_indexes(*column_lists: str) -> tuple[Index, ...]:
    return tuple(Index(None, *columns.split()) for columns in column_lists)


class Key(WorkspaceRecord):
    __tablename__ = "keys"
    __table_args__ = _build_indexes("workspace_id id", "issuer_id")
    prefix = "key"

    name: Mapped[str | None]
    access: Mapped[Access]
    digest: Mapped[str] = mapped_column(unique=True)
    expires_at: Mapped[datetime | None]
    revoked_at: Mapped[datetime | None]
    issuer_id: Mapped[str | None] = _nullable_reference("keys")
    """The key that created this one's sign-in link. Revoking the issuer revokes this key."""
    operator: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether the key may read server-wide metrics."""


class Dataset(WorkspaceRecord):
    __tablename__ = "datasets"
    __table_args__ = _build_indexes("workspace_id id")
    prefix = "ds"

    name: Mapped[str]
    rows: Mapped[int]
    bytes: Mapped[int]
    profile: Mapped[Profile] = mapped_column(PydanticJson(Profile))
    read_as: Mapped[dict[str, Any]]
    notices: Mapped[list[Any]]

    @property
    def blob(self) -> str:
        return f"{self.workspace_id}/datasets/{self.id}.parquet"


class Model(WorkspaceRecord):
    __tablename__ = "models"
    __table_args__ = _build_indexes("workspace_id id", "run_id", "dataset_id id", "parent_id")
    prefix = "model"

    name: Mapped[str | None]
    bytes: Mapped[int]
    card: Mapped[ModelCard] = mapped_column(PydanticJson(ModelCard))
    split: Mapped[SplitSpec | None] = mapped_column(PydanticJson(SplitSpec))
    """How its run split the dataset."""
    # Not a foreign key, which would close a cycle with `runs`. Null for an uploaded model.
    run_id: Mapped[str | None]
    dataset_id: Mapped[str | None] = _nullable_reference("datasets")
    parent_id: Mapped[str | None] = _nullable_reference("models")

    @property
    def blob(self) -> str:
        return f"{self.workspace_id}/models/{self.id}.safetensors"


class Alias(WorkspaceRecord):
    __tablename__ = "aliases"
    __table_args__ = (UniqueConstraint("workspace_id", "name"), *_build_indexes("model_id"))
    prefix = "alias"

    name: Mapped[str]
    model_id: Mapped[str] = mapped_column(ForeignKey("models.id", ondelete="CASCADE"))
    updated_at: Mapped[datetime] = mapped_column(default=utc_now, onupdate=utc_now)


class Comparison(WorkspaceRecord):
    """Its status and results are derived from its runs."""

    __tablename__ = "comparisons"
    __table_args__ = _build_indexes("workspace_id id", "dataset_id")
    prefix = "cmp"

    name: Mapped[str | None]
    dataset_id: Mapped[str | None] = _nullable_reference("datasets")
    spec: Mapped[dict[str, Any]]


class Run(WorkspaceRecord):
    __tablename__ = "runs"
    __table_args__ = _build_indexes(
        "workspace_id id",
        "workspace_id status id",
        "status device turn id",
        "dataset_id id",
        "comparison_id id",
        "parent_run_id status",
        "parent_model_id",
        "model_id",
        "formula_model_id",
        "network_model_id",
    )
    prefix = "run"

    name: Mapped[str | None]
    spec: Mapped[RunSpec] = mapped_column(PydanticJson(RunSpec))
    dataset_id: Mapped[str | None] = _nullable_reference("datasets")
    parent_model_id: Mapped[str | None] = _nullable_reference("models")
    comparison_id: Mapped[str | None] = _nullable_reference("comparisons")
    # Not a foreign key, which SQLite can add only by rebuilding the table.
    parent_run_id: Mapped[str | None]
    """For a fold, the cross-validated run, which is not claimed until all its folds have ended."""
    fold: Mapped[int | None]
    """The index of a fold, from 0."""

    status: Mapped[Status] = mapped_column(default="queued")
    device: Mapped[Device]
    any_device: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Whether `spec.device` is "auto". SQL must not read `spec`: PostgreSQL rejects a NUL in it."""
    turn: Mapped[int]
    """The position in the queue; see `runs.enqueue_runs`."""
    attempt: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    """The number of attempts that crashed since the last checkpoint."""
    batch_run_count: Mapped[int] = mapped_column(default=1, server_default="1")
    """The number of runs in the latest attempt's batch, including this one."""
    worker_id: Mapped[str | None]
    lease: Mapped[float | None]
    """When the attempt's lease expires, in `database_time` seconds."""
    step: Mapped[int] = mapped_column(default=0)
    """The last stored step."""
    checkpoint: Mapped[str | None]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]

    error_code: Mapped[str | None]
    error_detail: Mapped[str | None]
    metrics: Mapped[Metrics | None] = mapped_column(PydanticJson(Metrics))
    fold_result: Mapped[FoldResult | None] = mapped_column(PydanticJson(FoldResult))
    network: Mapped[NetworkSpec | None] = mapped_column(PydanticJson(NetworkSpec))
    model_id: Mapped[str | None] = _nullable_reference("models")
    formula_model_id: Mapped[str | None] = _nullable_reference("models")
    network_model_id: Mapped[str | None] = _nullable_reference("models")


class Step(Base):
    """A `StepMetrics`. The primary key prevents duplicate steps."""

    __tablename__ = "steps"

    run_id: Mapped[str] = mapped_column(ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    stage: Mapped[str]
    seconds: Mapped[float]
    train_loss: Mapped[float | None]
    held_out_loss: Mapped[float | None]


class Worker(Record):
    __tablename__ = "workers"
    prefix = "worker"

    host: Mapped[str]
    device: Mapped[Device]
    slots: Mapped[int]
    lease: Mapped[float]
    """When the worker's lease expires, in `database_time` seconds."""


class IdempotencyRecord(WorkspaceRecord):
    """The resource that a request with an `Idempotency-Key` created."""

    __tablename__ = "receipts"
    __table_args__ = (UniqueConstraint("workspace_id", "key"), *_build_indexes("created_at"))
    prefix = "receipt"

    key: Mapped[str]
    request_digest: Mapped[str]
    made_id: Mapped[str]


class StorageOwner(Base):
    """One row that identifies this database to its file storage; see `ownership`."""

    __tablename__ = "storage_owner"

    id: Mapped[str] = mapped_column(primary_key=True)
    generation: Mapped[int]
    """Incremented by each sweep, so that an older copy of this database can be detected."""
