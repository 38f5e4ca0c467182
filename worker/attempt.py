"""One attempt at a run: the child's reports on it, buffered until they are written to SQL."""

from collections.abc import Callable, Sequence
from functools import partial

from sqlalchemy.orm import Session

from kan_engine.spec.metrics import StepMetrics
from kan_engine.spec.validation import ModelRole
from kan_store import attempts
from kan_store.settings import Settings
from kan_store.tables import Model, Run
from worker.messages import Failed, FoldScored, Job, Trained

_ROLES: tuple[ModelRole, ...] = ("network", "formula")


class Attempt:
    """The first outcome that is set counts; later ones are ignored."""

    def __init__(self, run: Run, settings: Settings, fold_runs: Sequence[Run] = ()) -> None:
        self.run = run
        """The row as it was claimed."""
        self.steps: list[StepMetrics] = []
        self.checkpoint = run.checkpoint
        self._settings = settings
        self._outcome: Callable[[Session, Run], None] | None = None
        self._models = {role: self._create_model() for role in _ROLES}
        self._fold_results = [fold.fold_result for fold in fold_runs if fold.fold_result]
        if failed := next((fold for fold in fold_runs if not fold.fold_result), None):
            code = failed.error_code or "fold_canceled"
            detail = failed.error_detail or f"Its fold {failed.id} was canceled."
            self._set_outcome(lambda _, run: attempts.fail_run(run, code, detail))

    @property
    def has_outcome(self) -> bool:
        return self._outcome is not None

    def create_job(self) -> Job:
        run = self.run
        return Job(
            run_id=run.id,
            spec=run.spec.model_copy(update={"device": run.device}),
            checkpoint_blob=run.checkpoint,
            checkpoint_prefix=f"{run.workspace_id}/checkpoints/{run.id}.{run.attempt}",
            model_blobs={role: model.blob for role, model in self._models.items()},
            fold=run.fold,
            fold_results=self._fold_results or None,
        )

    def mark_fold_scored(self, report: FoldScored) -> None:
        def store_result(_: Session, run: Run) -> None:
            run.fold_result, run.metrics = report.result, report.result.metrics
            attempts.finish_run(run, "succeeded")

        self._set_outcome(store_result)

    def mark_trained(self, report: Trained) -> None:
        self._set_outcome(partial(self._store_models, report))

    def mark_failed(self, report: Failed) -> None:
        if report.affects_process and self.run.batch_run_count > 1:
            # The cause may be another member, or the size of the batch.
            self.mark_crashed(f"its batch failed with {report.code}")
        else:
            self._set_outcome(lambda _, run: attempts.fail_run(run, report.code, report.detail))

    def mark_crashed(self, cause: str) -> None:
        max_crashes = self._settings.max_crashes
        self._set_outcome(lambda _, run: attempts.record_crash(run, cause, max_crashes))

    def mark_timed_out(self) -> None:
        if self.run.batch_run_count > 1:  # Another member may have blocked this one.
            self.mark_crashed("its batch timed out")
        else:
            detail = (
                f"This server stops a run after {self._settings.max_run_seconds:g} seconds. "
                'Set "training.max_seconds" below that, to keep the best model found by then.'
            )
            self._set_outcome(lambda _, run: attempts.fail_run(run, "run_too_long", detail))

    def mark_released(self) -> None:
        self._set_outcome(lambda _, run: attempts.release_run(run))

    def write_reports(self, session: Session, run: Run) -> set[str]:
        """Apply the buffered reports to the locked row `run`.

        Returns:
            The checkpoint files that are obsolete once the transaction commits.
        """
        checkpoints = {run.checkpoint, self.checkpoint}
        attempts.add_steps(session, run, self.steps)
        if run.checkpoint != self.checkpoint:
            run.checkpoint, run.crashes = self.checkpoint, 0
        if self._outcome:
            self._outcome(session, run)
        return {blob for blob in checkpoints if blob and blob != run.checkpoint}

    def _set_outcome(self, outcome: Callable[[Session, Run], None]) -> None:
        self._outcome = self._outcome or outcome

    def _store_models(self, report: Trained, session: Session, run: Run) -> None:
        model_ids = {role: self._models[role].id for role in report.models}
        for role, model in report.models.items():
            row = self._create_model(id=model_ids[role], card=model.card, bytes=model.byte_count)
            session.add(row)
        session.flush()
        run.model_id = model_ids[report.selected_role]
        run.network_model_id = model_ids.get("network")
        run.formula_model_id = model_ids.get("formula")
        run.metrics = report.models[report.selected_role].card.metrics
        if network := report.models.get("network"):
            run.network = network.card.network
        attempts.finish_run(run, "succeeded")

    def _create_model(self, **values: object) -> Model:
        run = self.run
        return Model(
            workspace_id=run.workspace_id,
            name=run.name,
            split=run.spec.split,
            run_id=run.id,
            dataset_id=run.dataset_id,
            parent_id=run.parent_model_id,
            **values,
        )
