"""One batch inside the child: read its dataset once, fit each run, and store the models."""

import io
import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import kan_engine
from kan_engine.fitting import fit_fold
from kan_engine.optim.lockstep import run_in_lockstep
from kan_engine.optim.progress import Progress
from kan_engine.spec.base import InputError
from kan_engine.spec.metrics import StepMetrics
from kan_engine.spec.validation import ModelRole
from kan_engine.warmup import prepare_cuda
from kan_store import logs
from kan_store.blobs import Blobs, StorageError
from kan_store.settings import Settings
from worker.messages import (
    Checkpointed,
    Failed,
    FoldScored,
    Job,
    Report,
    Stepped,
    StoredModel,
    Train,
    Trained,
)

log = logging.getLogger(__name__)

_STORAGE_RETRY_LEASES = 3
"""How long to retry a storage operation, in multiples of `lease_seconds`."""


class Trainer:
    def __init__(
        self,
        settings: Settings,
        device: str,
        thread_count: int,
        send_report: Callable[[Report], None],
    ) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise SystemExit(
                "PyTorch finds no CUDA device. Check --gpus, the driver and PyTorch's build."
            )
        self._settings = settings
        self._send_report = send_report
        self._blobs = Blobs(settings)
        torch.set_num_threads(thread_count)
        if device == "cuda":
            prepare_cuda()  # Logs a warning if it falls back to the PyTorch definition.
        if settings.warm_up:
            kan_engine.warm_up()
            _read_table(memoryview(_create_sample_parquet()), ("x",))

    def train_batch(self, batch: Train, stop_events: Mapping[str, threading.Event]) -> None:
        """Send exactly one final report for each job, as soon as that job ends."""
        unreported_ids = set(stop_events)

        def train_and_report(job: Job, frame: pd.DataFrame, parent_file: bytes | None) -> None:
            logs.run_id.set(job.run_id)
            try:
                result = self._train_job(job, frame, parent_file, stop_events[job.run_id])
            except Exception as error:
                result = _describe_failure(job.run_id, error)
            self._send_report(result)
            unreported_ids.remove(job.run_id)

        first_job = batch.jobs[0]
        logs.run_id.set(first_job.run_id)
        try:
            frame, parent_file = self._load_inputs(batch, stop_events.values())
            kan_engine.warm_up(first_job.spec)  # Before any run's clock starts.
            calls = [partial(train_and_report, job, frame, parent_file) for job in batch.jobs]
            run_in_lockstep(calls)
        except Exception as error:
            failure = _describe_failure(first_job.run_id, error)
            for run_id in sorted(unreported_ids):
                self._send_report(failure.model_copy(update={"run_id": run_id}))

    def _load_inputs(
        self, batch: Train, stop_events: Collection[threading.Event]
    ) -> tuple[pd.DataFrame, bytes | None]:
        """Return the dataset's columns that the batch uses, and the parent model's file."""
        frame = pd.DataFrame()
        if batch.dataset_blob is not None:
            view_dataset = partial(self._blobs.view, batch.dataset_blob)
            parquet = self._retry_storage(view_dataset, stop_events)
            frame = _read_table(parquet, batch.jobs[0].spec.columns)
        if batch.parent_blob is None:
            return frame, None
        return frame, self._retry_storage(partial(self._blobs.get, batch.parent_blob), stop_events)

    def _train_job(
        self, job: Job, frame: pd.DataFrame, parent_file: bytes | None, stop_event: threading.Event
    ) -> Trained | FoldScored | Failed:
        stopped = Failed(run_id=job.run_id, code="stopped", detail="The worker stopped the run.")
        if stop_event.is_set():
            return stopped
        parent = kan_engine.load_model(parent_file) if parent_file else None
        steps = _StepReporter(job.run_id, self._send_report)
        progress = Progress(
            on_step=steps.add_step,
            canceled=stop_event.is_set,
            on_checkpoint=partial(self._save_checkpoint, job, itertools.count()),
            checkpoint_seconds=self._settings.checkpoint_seconds,
            resume=self._load_checkpoint(job),
        )
        # A shallow copy shares the data, and keeps one job's changes from the others.
        frame = frame.copy(deep=False)
        if job.fold is not None:
            result = fit_fold(frame, job.spec, job.fold, progress=progress, parent=parent)
            steps.flush()
            return stopped if stop_event.is_set() else FoldScored(run_id=job.run_id, result=result)
        fitted = kan_engine.fit(
            frame, job.spec, progress=progress, parent=parent, fold_results=job.fold_results
        )
        if stop_event.is_set():
            return stopped
        steps.flush()
        models: dict[ModelRole, StoredModel] = {}
        for role, blob in job.model_blobs.items():
            if model := fitted.network_model if role == "network" else fitted.formula_model:
                content = model.to_bytes()
                self._retry_storage(partial(self._blobs.put, blob, content), [stop_event])
                models[role] = StoredModel(card=model.card, byte_count=len(content))
        selected_role: ModelRole = "formula" if fitted.model is fitted.formula_model else "network"
        return Trained(run_id=job.run_id, models=models, selected_role=selected_role)

    def _save_checkpoint(self, job: Job, counter: Iterator[int], content: bytes) -> None:
        blob = f"{job.checkpoint_prefix}.{next(counter)}"
        try:
            self._blobs.put(blob, content)
        except StorageError as error:
            log.warning("could not store a checkpoint", extra={"error": str(error)})
        else:
            self._send_report(Checkpointed(run_id=job.run_id, blob=blob))

    def _load_checkpoint(self, job: Job) -> bytes | None:
        if job.checkpoint_blob is None:
            return None
        try:
            content = self._blobs.get(job.checkpoint_blob)
        except StorageError as error:
            log.warning("restarting without the checkpoint", extra={"error": str(error)})
            return None
        log.info("resuming from a checkpoint")
        return content

    def _retry_storage[Result](
        self, operation: Callable[[], Result], stop_events: Collection[threading.Event]
    ) -> Result:
        """Retry with exponential backoff, until the timeout or until all `stop_events` are set."""
        timeout = _STORAGE_RETRY_LEASES * self._settings.lease_seconds
        deadline, delay = time.monotonic() + timeout, 0.1
        while True:
            try:
                return operation()
            except StorageError as error:
                log.warning("waiting for storage", extra={"error": str(error)})
                # `all` stops at the first event that is not set, so this waits `delay` once.
                if time.monotonic() > deadline or all(event.wait(delay) for event in stop_events):
                    raise
                delay = min(2 * delay, timeout / 10)


class _StepReporter:
    """Reports the steps whose numbers have at most four significant digits, and the last step."""

    def __init__(self, run_id: str, send_report: Callable[[Report], None]) -> None:
        self._run_id = run_id
        self._send_report = send_report
        self._unreported_step: StepMetrics | None = None

    def add_step(self, step: StepMetrics) -> None:
        self._unreported_step = step
        if len(str(step.step).rstrip("0")) <= 4:
            self.flush()

    def flush(self) -> None:
        if self._unreported_step:
            self._send_report(Stepped(run_id=self._run_id, step=self._unreported_step))
            self._unreported_step = None


def _read_table(parquet: memoryview, columns: tuple[str, ...]) -> pd.DataFrame:
    file = pq.ParquetFile(pa.BufferReader(parquet))
    return file.read(list(columns), use_threads=False).to_pandas(use_threads=False)


def _create_sample_parquet() -> bytes:
    """Return a file to read during warm-up, which triggers pyarrow's and pandas's lazy imports."""
    file = io.BytesIO()
    pq.write_table(pa.table({"x": [0.0]}), file)
    return file.getvalue()


def _describe_failure(run_id: str, error: Exception) -> Failed:
    if isinstance(error, InputError):
        return Failed(run_id=run_id, code=error.code, detail=error.detail)
    if isinstance(error, StorageError):
        log.error("storage failed", extra={"error": str(error)})
        detail = "File storage is full or cannot be reached. Submit the run again once it works."
        return Failed(run_id=run_id, code="storage_unavailable", detail=detail)
    # On a CPU, PyTorch raises a plain RuntimeError.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error):
        detail = (
            'The worker ran out of memory. Use a narrower network, a lower "grid", or "optimizer": '
            '"adam" with a smaller "batch_size".'
        )
        return Failed(run_id=run_id, code="out_of_memory", detail=detail)
    log.error("training failed", exc_info=error)
    detail = f"Training failed with {error!r:.300}. The worker's log has the traceback."
    return Failed(run_id=run_id, code="internal_error", detail=detail)
