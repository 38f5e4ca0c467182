"""Accept runs: check them against the dataset, choose their device and put them in the queue."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

from fastapi import Header
from pydantic import BaseModel
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from kan_engine.spec.base import InputError
from kan_engine.spec.columns import EMPTY_PROFILE, Profile
from kan_engine.spec.devices import prefers_gpu
from kan_engine.spec.lineage import check_parent
from kan_engine.spec.run import RunSpec
from kan_store import runs, workers
from kan_store.database import call_after_commit
from kan_store.tables import (
    Dataset,
    Device,
    IdempotencyRecord,
    Model,
    Run,
    Workspace,
    WorkspaceRecord,
)
from service.context import Context
from service.problems import Problem
from service.schemas import Name

log = logging.getLogger(__name__)

IdempotencyKey = Annotated[
    Name | None, Header(description="A repeat within a day returns what the first request made.")
]

MAX_SUBMITTED_BYTES = 256 * 2**20
_MAX_NOTIFICATIONS = 64
"""A notified worker claims runs until the queue is empty, so a batch needs few messages."""


def submit_runs(
    ctx: Context,
    session: Session,
    dataset: Dataset | None,
    specs: Sequence[RunSpec],
    *,
    name: str | None = None,
    parent: Model | None = None,
    comparison_id: str | None = None,
) -> list[Run]:
    """Queue a run for each spec, all or none. Workers are notified after the commit."""
    _lock_workspace(ctx, session)
    _check_limits(ctx, session, specs)
    live_devices = workers.get_live_devices(session)
    new_runs, total_bytes = [], 0
    profile = dataset.profile if dataset else EMPTY_PROFILE
    for spec in specs:
        if dataset is None and spec.requires_dataset:
            raise InputError("invalid_request", 'Give a "dataset_id".')
        resolved = spec.resolve_columns(profile)
        _check_no_nul(spec_json := resolved.model_dump_json())
        if (
            total_bytes := total_bytes + len(spec_json) * (1 + (spec.split.folds or 0))
        ) > MAX_SUBMITTED_BYTES:
            raise InputError(
                "comparison_too_large",
                f"The runs' settings take more than {MAX_SUBMITTED_BYTES:,} bytes in all, since "
                "each lists its columns. Use fewer networks or seeds.",
            )
        check_parent(resolved, profile, parent.card if parent else None)
        new_runs.append(
            Run(
                workspace_id=ctx.workspace_id,
                name=name,
                spec=resolved,
                dataset_id=dataset and dataset.id,
                parent_model_id=parent and parent.id,
                comparison_id=comparison_id,
                device=_choose_device(resolved, profile, parent, live_devices),
            )
        )
    runs.enqueue_runs(session, new_runs)
    call_after_commit(session, partial(_notify_workers, ctx, new_runs))
    return new_runs


def create_idempotently[Row: WorkspaceRecord](
    ctx: Context,
    session: Session,
    key: str | None,
    request: BaseModel,
    table: type[Row],
    create: Callable[[], Row],
) -> Row:
    """Call `create`, or return the row that a request with this `Idempotency-Key` created."""
    if key is None:
        return create()
    _lock_workspace(ctx, session)
    digest = hashlib.sha256(request.model_dump_json().encode()).hexdigest()
    record = session.scalar(ctx.select(IdempotencyRecord).where(IdempotencyRecord.key == key))
    if record is None:
        row = create()
        session.add(
            IdempotencyRecord(
                workspace_id=ctx.workspace_id, key=key, request_digest=digest, made_id=row.id
            )
        )
        return row
    if record.request_digest != digest:
        raise InputError(
            "idempotency_key_reused",
            "This Idempotency-Key came with a different request before. Use a new key.",
        )
    return ctx.get_owned(session, table, record.made_id)


def _lock_workspace(ctx: Context, session: Session) -> None:
    """Serialise a workspace's submissions, for its queue limit and its idempotency records."""
    query = select(Workspace.id).where(Workspace.id == ctx.workspace_id)
    session.execute(query.with_for_update(key_share=True))


def _check_limits(ctx: Context, session: Session, specs: Sequence[RunSpec]) -> None:
    settings = ctx.store.settings
    for spec in specs:
        if (spec.training.max_seconds or 0) > settings.max_run_seconds:
            raise InputError(
                "run_too_long",
                f"This server stops a run after {settings.max_run_seconds:g} seconds. Lower "
                '"max_seconds".',
            )
    queued = session.scalar(
        select(func.count()).where(Run.workspace_id == ctx.workspace_id, Run.status == "queued")
    )
    run_count = sum(1 + (spec.split.folds or 0) for spec in specs)
    if (queued or 0) + run_count > settings.max_queued_runs:
        raise Problem(
            429,
            "too_many_queued_runs",
            f"The workspace has {queued:,} runs queued and asks for {run_count:,} more; the limit "
            f"is {settings.max_queued_runs:,}. Wait for some to start, or cancel them.",
            {"Retry-After": "10"},
        )


def _check_no_nul(spec_json: str) -> None:
    """PostgreSQL's text and JSON functions fail on U+0000."""
    # Without the escaped backslashes, the sequence that remains can only be a NUL.
    if r"\u0000" in spec_json.replace("\\\\", ""):
        raise InputError(
            "invalid_request", "A name or value in the request holds a NUL (U+0000). Remove it."
        )


def _choose_device(
    spec: RunSpec, profile: Profile, parent: Model | None, live_devices: set[Device]
) -> Device:
    if spec.device == "cuda" and "cuda" not in live_devices:
        raise InputError(
            "no_gpu_worker",
            'No GPU worker is running. Set "device" to "auto", or start one with '
            "`kansmith worker --gpus 0`.",
        )
    if spec.device != "auto":
        return spec.device
    if live_devices != {"cpu", "cuda"}:
        return "cuda" if "cuda" in live_devices else "cpu"
    return "cuda" if prefers_gpu(spec, profile, parent.card.parameters if parent else 0) else "cpu"


def _notify_workers(ctx: Context, new_runs: Sequence[Run]) -> None:
    devices = (run.device for run in new_runs for _ in range(run.spec.split.folds or 1))
    for device, count in Counter(devices).items():
        ctx.store.queue.notify_workers(device, min(count, _MAX_NOTIFICATIONS))
    for run in new_runs:
        log.info("run queued", extra={"run_id": run.id, "device": run.device})
