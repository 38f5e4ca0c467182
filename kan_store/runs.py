"""How the API enqueues, cancels and deletes runs. `attempts` has the worker's side."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, delete, func, select, update
from sqlalchemy.orm import Session

from kan_store.tables import ACTIVE_STATUSES, Model, Run, utc_now


def enqueue_runs(session: Session, runs: Sequence[Run]) -> None:
    """Add one workspace's runs to the queue, with round-robin scheduling between workspaces.

    Runs start in order of `turn`. A workspace's runs take consecutive turns, starting at the head
    of the queue or after its own last queued run, so workspaces alternate however many runs each
    has queued. A single run does not wait behind its own workspace's comparisons or folds.

    A run with `split.folds` is followed by one run for each fold.
    """
    is_queued = Run.status == "queued"
    is_predecessor = [is_queued, Run.workspace_id == runs[0].workspace_id]
    if runs[0].comparison_id is None:
        is_predecessor += [Run.comparison_id.is_(None), Run.fold.is_(None)]
    head_turn, last_turn = session.execute(
        select(
            select(func.min(Run.turn)).where(is_queued).scalar_subquery(),
            select(func.max(Run.turn)).where(*is_predecessor).scalar_subquery(),
        )
    ).one()
    first_turn = (head_turn or 0) if last_turn is None else last_turn + 1
    rows = [row for run in runs for row in (run, *_create_fold_runs(run))]
    for turn, run in enumerate(rows, start=first_turn):
        run.turn, run.any_device = turn, run.spec.device == "auto"
    session.add_all(rows)
    session.flush()


def _create_fold_runs(run: Run) -> list[Run]:
    return [
        Run(
            workspace_id=run.workspace_id,
            name=run.name,
            spec=run.spec,
            dataset_id=run.dataset_id,
            parent_model_id=run.parent_model_id,
            parent_run_id=run.id,
            fold=fold,
            device=run.device,
        )
        for fold in range(run.spec.split.folds or 0)
    ]


def cancel_runs(session: Session, *conditions: ColumnElement[bool]) -> None:
    """Cancel the active runs that match `conditions`, and their folds.

    A worker notices at its next renewal.
    """
    is_active = Run.status.in_(ACTIVE_STATUSES)
    session.execute(
        update(Run)
        .where(Run.id.in_(select_locked_ids(is_active, _match_with_folds(conditions))))
        .values(status="canceled", finished_at=utc_now(), lease=None, checkpoint=None)
    )


def delete_runs(session: Session, *conditions: ColumnElement[bool]) -> None:
    """Delete the runs that match `conditions`, with their folds and steps.

    A worker sees a cancellation.
    """
    run_ids = select(Run.id).where(*conditions)
    session.execute(update(Model).where(Model.run_id.in_(run_ids)).values(run_id=None))
    session.execute(delete(Run).where(_match_with_folds(conditions)))


def _match_with_folds(conditions: Sequence[ColumnElement[bool]]) -> ColumnElement[bool]:
    run_ids = select(Run.id).where(*conditions).correlate(None)
    fold_ids = select(Run.id).where(Run.parent_run_id.in_(run_ids)).correlate(None)
    return Run.id.in_(run_ids.union_all(fold_ids))


def select_locked_ids(*conditions: ColumnElement[bool]) -> Select[str]:
    """Lock the matching runs in id order, so that two multi-row updates cannot deadlock."""
    return select(Run.id).where(*conditions).order_by(Run.id).with_for_update(key_share=True)
