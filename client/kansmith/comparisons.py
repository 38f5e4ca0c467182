"""A comparison: several networks and seeds trained on one split, or several typed equations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, Unpack

from kansmith import summaries
from kansmith.documents import Document, Result, Status
from kansmith.errors import RequestRefused, RunCanceled, RunFailed
from kansmith.jobs import Job
from kansmith.models import Model
from kansmith.options import PlotOptions
from kansmith.pictures import Picture
from kansmith.resources import Collection
from kansmith.runs import Run

if TYPE_CHECKING:
    import pandas as pd


class Comparison(Job):
    route = "/v1/comparisons"

    dataset_id: str | None
    task: Document
    runs: dict[Status, int]
    """The number of runs with each status."""
    metric: str
    results: list[Result]
    orders: list[Document]
    savings: list[Document]
    ranking: Document | None
    """Of typed equations: the `criterion`, and the `equations`, best first."""

    def wait(self, timeout: float | None = None, *, progress: bool | None = None) -> Self:
        """Wait for all its runs. Raises `RunFailed` if none succeeded, or `WaitTimeout`."""
        self.join(timeout, progress=progress)
        if self.status == "canceled":
            raise RunCanceled("canceled", f"Comparison {self.id} was canceled.")
        if self.status == "failed":
            reason = next(
                (row.error for row in self.results if row.error), "its runs were deleted."
            )
            raise RunFailed("all_runs_failed", f"No run of {self.id} succeeded: {reason}")
        return self

    def frame(self) -> pd.DataFrame:
        """Return one row for each network, or for each ranked equation, best first."""
        import pandas as pd

        results = {result.label: result for result in self.results}
        if not self.ranking:
            rows = [dict(result) for result in self.results]
        else:
            rows = [
                {**rank, **rank.statistics, "model_id": results[rank.label].model_id}
                for rank in self.ranking["equations"]
            ]
        frame = pd.DataFrame(rows or {"label": []}).set_index("label")
        return frame.loc[:, [not isinstance(rows[0][name], dict | list) for name in frame]]

    def model(self, label: str | None = None) -> Model:
        """Fetch the model of `label`. Default: the best-ranked or the most accurate one."""
        results = {result.label: result for result in self.results if result.model_id}
        errors = {k: r.held_out_error for k, r in results.items() if r.held_out_error is not None}
        ranked = [rank.label for rank in self.ranking["equations"]] if self.ranking else []
        label = label or next(iter(ranked or sorted(errors, key=errors.__getitem__)), "")
        if label not in results:
            detail = f"{self.id} has no model labelled {label!r}. Its models: {list(results)}."
            raise RequestRefused("not_found", detail, 404)
        return Model.fetch(self._transport, results[label]["model_id"])

    def csv(self) -> str:
        """Return the results as CSV, with one row for each network."""
        return self._fetch_file("results.csv").decode()

    def plot(self, **options: Unpack[PlotOptions]) -> Picture:
        """Plot held-out error against parameter count."""
        return self._fetch_plot("errors", {**options})

    def _get_progress(self) -> tuple[float | None, str]:
        total = sum(self.runs.values())
        ended_count = total - self.runs.get("queued", 0) - self.runs.get("running", 0)
        return ended_count / total, f"{ended_count} of {total} runs ended"

    def build_summary(self) -> summaries.Summary:
        return summaries.summarize_comparison(self)


class Comparisons(Collection[Comparison]):
    def from_runs(self, runs: Sequence[Run | str], name: str | None = None) -> Comparison:
        """Compare stored runs that share a dataset, task and split, without training."""
        body = {"run_ids": [run if isinstance(run, str) else run.id for run in runs], "name": name}
        document = self._transport.create_resource(f"{Comparison.route}/from-runs", body=body)
        return Comparison(self._transport, document)
