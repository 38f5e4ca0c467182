"""How a worker claims, renews and releases runs.

A claim increments `attempt`, which is a fencing token: every later write requires that the run is
still running under that attempt. A duplicate message, a stale worker and a cancellation that races
with completion therefore change nothing.
"""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, insert, select, tuple_, update
from sqlalchemy.orm import Session, aliased

from kan_engine.spec.metrics import StepMetrics
from kan_store import batching
from kan_store.database import database_time
from kan_store.runs import select_locked_ids
from kan_store.tables import ACTIVE_STATUSES, Device, Run, Status, Step, utc_now


def select_queued_runs(device: Device) -> Select[Run]:
    """Select the runs that wait for `device`, in queue order, except those with active folds.

    No counter records that a fold has ended, so folds that end together lock no common row.
    """
    fold = aliased(Run)
    active_folds = select(fold.id).where(
        fold.parent_run_id == Run.id, fold.status.in_(ACTIVE_STATUSES)
    )
    is_ready = (Run.status == "queued", Run.device == device, ~active_folds.exists())
    return select(Run).where(*is_ready).order_by(Run.turn, Run.id)


def fetch_fold_runs(session: Session, run: Run) -> Sequence[Run]:
    """Return the folds of a cross-validated run, in order. Any other run has none."""
    if run.fold is not None or not run.spec.split.folds:
        return []
    return session.scalars(select(Run).where(Run.parent_run_id == run.id).order_by(Run.fold)).all()


def claim_runs(
    session: Session, device: Device, worker_id: str, lease_seconds: float, max_run_count: int = 1
) -> list[Run]:
    """Claim the next queued run and the siblings that can train in one batch with it.

    Each sibling uses up its own turn, so a batch gives its workspace no extra share of the queue.

    Returns:
        At most `max_run_count` runs in queue order, or an empty list if none is queued.
    """

    def claim(run_ids: Select[str]) -> list[Run]:
        unlocked_ids = run_ids.with_for_update(skip_locked=True).cte().prefix_with("MATERIALIZED")
        claimed = session.scalars(
            update(Run)
            .where(Run.id.in_(select(unlocked_ids)), Run.status == "queued")
            .values(
                status="running",
                attempt=Run.attempt + 1,
                worker_id=worker_id,
                lease=database_time() + lease_seconds,
                started_at=utc_now(),
            )
            .returning(Run),
            execution_options={"populate_existing": True},
        )
        return sorted(claimed, key=lambda run: (run.turn, run.id))

    queued = select_queued_runs(device)
    batch = claim(queued.with_only_columns(Run.id).limit(1))
    if batch and max_run_count > 1 and batching.is_batchable(batch[0]):
        # A network's seeds have consecutive turns, so its siblings come next in the comparison.
        following = queued.where(Run.comparison_id == batch[0].comparison_id)
        candidates = session.scalars(following.limit(max_run_count - 1))
        sibling_ids = [run.id for run in candidates if batching.can_share_batch(batch[0], run)]
        batch += claim(queued.with_only_columns(Run.id).where(Run.id.in_(sibling_ids)))
    for run in batch:
        run.batch_run_count = len(batch)
    return batch


def renew_leases(session: Session, claimed: Sequence[Run], lease_seconds: float) -> dict[str, Run]:
    """Lock the runs that are still running under their `claimed` attempt, and extend their leases.

    Returns:
        Those runs by id. A missing run was canceled, deleted or requeued.
    """
    is_held: tuple[ColumnElement[bool], ...] = (
        Run.id.in_([run.id for run in claimed]),  # Lets SQLite use the primary key.
        tuple_(Run.id, Run.attempt).in_([(run.id, run.attempt) for run in claimed]),
        Run.status == "running",
    )
    renewed = session.scalars(
        update(Run)
        .where(Run.id.in_(select_locked_ids(*is_held)))
        .values(lease=database_time() + lease_seconds)
        .returning(Run)
    )
    return {run.id: run for run in renewed}


def add_steps(session: Session, run: Run, steps: Sequence[StepMetrics]) -> None:
    """Store the steps that no earlier attempt has stored."""
    rows = []
    for step in steps:
        if step.step > run.step:
            run.step = step.step
            rows.append({"run_id": run.id, **step.model_dump()})
    if rows:
        session.execute(insert(Step), rows)


def release_run(run: Run) -> None:
    """Requeue `run` at its original turn."""
    run.status, run.lease, run.worker_id = "queued", None, None


def finish_run(run: Run, status: Status) -> None:
    run.status, run.finished_at, run.lease, run.checkpoint = status, utc_now(), None, None


def fail_run(run: Run, code: str, detail: str) -> None:
    finish_run(run, "failed")
    # PostgreSQL cannot store NUL in a text column, and `detail` may quote the user's data.
    run.error_code, run.error_detail = code, detail.replace("\x00", "\\x00")


def record_crash(run: Run, cause: str, max_crashes: int) -> None:
    """Requeue `run` to train alone, or fail it once it has crashed `max_crashes` times.

    The crash of a batch fails no run, because any other member may have caused it.
    """
    run.crashes += 1
    if run.crashes < max_crashes or run.batch_run_count > 1:
        release_run(run)
    else:
        detail = (
            f"Training crashed {run.crashes} times; the last time, {cause}. The usual cause is "
            "a lack of memory: use a smaller network, fewer rows or a worker with more memory."
        )
        fail_run(run, "crashed", detail)


def reap_expired_leases(session: Session, max_crashes: int) -> Sequence[Run]:
    """Record a crash for every run whose lease has expired, and return those runs."""
    expired = select(Run).where(Run.status == "running", Run.lease < database_time())
    runs = session.scalars(expired.with_for_update(skip_locked=True)).all()
    for run in runs:
        record_crash(run, "its worker stopped responding", max_crashes)
    return runs


def reassign_auto_runs(session: Session, device: Device) -> None:
    """Move the queued runs that were submitted with `"device": "auto"` to `device`."""
    movable = select(Run.id).where(Run.status == "queued", Run.device != device, Run.any_device)
    unlocked_ids = movable.with_for_update(skip_locked=True)
    session.execute(update(Run).where(Run.id.in_(unlocked_ids)).values(device=device))
