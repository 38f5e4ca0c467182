"""A run: one training job, from the queue to its model."""

import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Literal, NamedTuple, Unpack

from kansmith import summaries
from kansmith.documents import Document, Metrics, RunError, StepMetrics
from kansmith.errors import RunCanceled, RunFailed
from kansmith.formulas import Formula
from kansmith.jobs import Job
from kansmith.models import Model
from kansmith.options import PlotOptions
from kansmith.pictures import Picture

_RECONNECT_SECONDS = 0.2


class Event(NamedTuple):
    """A `step` with its `StepMetrics`, or a `status` or the `end` with the run's document."""

    kind: Literal["status", "step", "end"] | str
    data: Any


class Run(Job):
    route = "/v1/runs"

    attempt: int
    step: int
    device: str
    dataset_id: str | None
    parent_model_id: str | None
    comparison_id: str | None
    parent_run_id: str | None
    """For a fold of a cross-validation, the run that it belongs to."""
    fold: int | None
    spec: Document
    network: Document | None
    metrics: Metrics | None
    error: RunError | None
    model_id: str | None
    formula_model_id: str | None
    network_model_id: str | None
    started_at: str | None
    finished_at: str | None

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Model:
        """Wait for the run, and return its recommended model. Raises `RunFailed`, `WaitTimeout`."""
        self.join(timeout, progress=progress)
        if self.status == "canceled":
            raise RunCanceled("canceled", f"Run {self.id} was canceled.", self)
        if self.error:
            raise RunFailed(self.error.code, f"Run {self.id} failed: {self.error.detail}", self)
        if self.model_id is None:
            raise RunFailed("model_deleted", f"The model of run {self.id} was deleted.", self)
        return Model.fetch(self._transport, self.model_id)

    def formula_model(self) -> Model | None:
        """Fetch the closed-form model, if one was requested and fits well."""
        return self._fetch_model(self.formula_model_id)

    def network_model(self) -> Model | None:
        """Fetch the network, even if the formula is the recommended model."""
        return self._fetch_model(self.network_model_id)

    def formula(self) -> Formula | None:
        """Fetch the formula of `formula_model`."""
        model = self.formula_model()
        return model.formula() if model else None

    def folds(self) -> list[Run]:
        """Fetch the runs of this run's cross-validation folds, in order."""
        documents = self._transport.iterate_items(self.route, {"parent_run_id": self.id})
        return [Run(self._transport, item) for item in sorted(documents, key=itemgetter("fold"))]

    def steps(self, after: int = 0) -> list[StepMetrics]:
        """Fetch the losses of each step after step number `after`."""
        params = {"after": after, "limit": 10_000}
        return list(
            self._transport.iterate_items(f"{self._path}/metrics", params, cursor_field="step")
        )

    def events(self, after: int = 0) -> Iterator[Event]:
        """Yield events until the run ends. A dropped stream resumes after its last step."""
        last_event_id = str(after)
        while True:
            stream = self._transport.stream_events(
                f"{self._path}/events", headers={"Last-Event-ID": last_event_id}
            )
            for id, kind, data in stream:
                if kind == "step":
                    last_event_id = id
                elif kind in ("status", "end"):
                    self.document = data
                yield Event(kind, data)
                if kind == "end":
                    return
            time.sleep(_RECONNECT_SECONDS)

    def plot(self, **options: Unpack[PlotOptions]) -> Picture:
        """Plot the loss curves."""
        return self._fetch_plot("loss", {**options})

    def _fetch_model(self, id: str | None) -> Model | None:
        return Model.fetch(self._transport, id) if id else None

    def _get_progress(self) -> tuple[float | None, str]:
        if self.status == "queued":
            if not self._transport.request_json("GET", "/v1/workers", params={"limit": 1}).data:
                return None, "waiting for a worker; its first start takes a minute"
            if self.spec["split"].get("folds") and (folds := self.folds()):
                ended_count = sum(fold.ended for fold in folds)
                return ended_count / (len(folds) + 1), f"{ended_count} of {len(folds)} folds ended"
            return None, "queued"
        latest_steps = self.steps(after=self.step - 1)[-1:] if self.step else []
        if not latest_steps:
            return None, "starting"
        step, max_steps = latest_steps[0], self.spec["training"]["max_steps"]
        text = f"step {step.step:,}  {step.stage}  loss {summaries.format_value(step.train_loss)}"
        if step.held_out_loss is not None:
            text += f"  validation {summaries.format_value(step.held_out_loss)}"
        return (step.step / max_steps if max_steps else None), text

    def build_summary(self) -> summaries.Summary:
        return summaries.summarize_run(self)
