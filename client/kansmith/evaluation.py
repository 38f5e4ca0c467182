"""A model against data: scores, residuals, plots and the report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from io import BytesIO
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from kansmith.documents import Scores
from kansmith.errors import RequestRefused
from kansmith.model_base import ModelBase, issue_warnings
from kansmith.options import ColumnNames, PlotOptions, ReadOptions
from kansmith.pictures import Picture, Report
from kansmith.tasks import get_task_kind

if TYPE_CHECKING:
    import pandas as pd

type AxisScale = Literal["auto", "linear", "log"]

PLOT_KINDS = ("network", "curve", "fit", "trajectories", "samples", "solution", "residual")
_PAGE_FIELDS = ("predictions", "residuals", "has_more")


class CurveOptions(TypedDict, total=False):
    x: ColumnNames
    """The inputs, with one panel for each. Default: the most important ones, or an ODE's time."""
    y: ColumnNames
    xscale: AxisScale
    yscale: AxisScale
    interval: float
    """The coverage of the bands."""


class ModelPlotOptions(CurveOptions, PlotOptions, total=False):
    member: int
    """For `network`: the member of an ensemble."""
    dataset_id: str
    series_offset: int
    """For `trajectories`: the number of them to skip."""


class EvaluationMethods(ModelBase):
    """`data` is anything that `Client.fit` accepts. Default: the training dataset."""

    def scores(self, data: Any = None, **read_options: Unpack[ReadOptions]) -> Scores:
        """Score the model on `data`. An ODE is simulated from each trajectory's first samples."""
        with self._open_dataset(data, read_options) as dataset_id:
            response = self._post_action("scores", {"dataset_id": dataset_id, "limit": 0})
        issue_warnings(response["warnings"])
        return Scores({name: v for name, v in response.items() if name not in _PAGE_FIELDS})

    def residuals(self, data: Any = None, **read_options: Unpack[ReadOptions]) -> pd.DataFrame:
        """Return `NAME_observed`, `NAME_predicted` and `NAME_residual` for each row of `data`.

        The index is that of a DataFrame, and otherwise the row number, from 1.
        """
        import pandas as pd

        content = self.download_residuals(data, "parquet", **read_options)
        residuals = pd.read_parquet(BytesIO(content)).set_index("row")
        return residuals.set_axis(data.index) if isinstance(data, pd.DataFrame) else residuals

    def download_residuals(
        self,
        data: Any = None,
        output: Literal["csv", "parquet"] = "csv",
        **read_options: Unpack[ReadOptions],
    ) -> bytes:
        """Return `residuals` as a file, without loading pandas."""
        with self._open_dataset(data, read_options) as dataset_id:
            return self._fetch_file("residuals", dataset_id=dataset_id, format=output)

    def plot(
        self,
        kind: str | None = None,
        *,
        data: Any = None,
        at: Mapping[str, float] | None = None,
        **options: Unpack[ModelPlotOptions],
    ) -> Picture:
        """Plot the model.

        Args:
            kind: One of `PLOT_KINDS`. Default: the one whose options are given, or else `network`
                for the network of a table or an ODE, or else the task's plot of its output.
            data: The data to plot against.
            at: For a PDE, the coordinates to fix.
        """
        params: dict[str, Any] = {name: v for name, v in options.items() if v is not None}
        params["at"] = [f"{name}:{value}" for name, value in (at or {}).items()]
        kind_name = kind or self._select_plot(params, has_data=data is not None)

        def fetch_picture(overrides: Mapping[str, str]) -> Picture:
            with self._open_dataset(data, {}) as dataset_id:
                query = {"dataset_id": dataset_id, **params, **overrides}
                return self._fetch_picture(kind_name, query, fetch_picture)

        try:
            return fetch_picture({})
        except RequestRefused as error:
            if error.status == HTTPStatus.NOT_FOUND and kind_name not in PLOT_KINDS:
                error.detail = f"There is no plot {kind_name!r}. Kinds: {', '.join(PLOT_KINDS)}."
            raise

    def report(self, data: Any = None, **options: Unpack[CurveOptions]) -> Report:
        """Fetch one HTML page with the equation, constants, figures, scores and request."""
        with self._open_dataset(data, {}) as dataset_id:
            return Report(self._fetch_file("report", dataset_id=dataset_id, **options).decode())

    def _select_plot(self, params: Mapping[str, Any], has_data: bool) -> str:
        if params.keys() & CurveOptions.__annotations__.keys():
            return "curve"
        if params["at"]:
            return "solution"
        task_kind = get_task_kind(self.task)
        has_data = has_data or bool(params.keys() & {"dataset_id", "series_offset"})
        is_diagram = task_kind.plots_network and not (self.is_formula or has_data)
        return "network" if is_diagram or "member" in params else task_kind.data_plot

    @contextmanager
    def _open_dataset(self, data: Any, read_options: ReadOptions) -> Iterator[str | None]:
        """Yield the id of a `Dataset`. Other data is uploaded, and deleted afterwards."""
        from kansmith.datasets import Dataset, prepare_dataset

        if data is None:
            yield None
            return
        is_stored = isinstance(data, Dataset)
        dataset, _, _ = prepare_dataset(self._transport, data, None, read_options)
        try:
            yield dataset.id
        finally:
            if not is_stored:
                dataset.delete()
