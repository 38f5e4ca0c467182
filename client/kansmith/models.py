"""A trained model: its constants, formula, exports and further training."""

from typing import TYPE_CHECKING, Any, Literal, Unpack

from kansmith import summaries
from kansmith.documents import Document, Estimate
from kansmith.evaluation import EvaluationMethods
from kansmith.formulas import Formula
from kansmith.options import ColumnNames, ReadAndRunOptions
from kansmith.predictions import PredictionMethods
from kansmith.resources import Collection
from kansmith.simulations import SimulationMethods
from kansmith.transport import File, make_replayable

if TYPE_CHECKING:
    import pandas as pd

    from kansmith.runs import Run

type ExportFormat = Literal["onnx", "numpy"]


class Model(PredictionMethods, SimulationMethods, EvaluationMethods):
    @property
    def constants(self) -> pd.DataFrame:
        """One row for each fitted constant, with the fields of `Estimate`."""
        import pandas as pd

        estimates = summaries.get_estimates(self)
        fields = list(Estimate.__annotations__)
        frame = pd.DataFrame(list(estimates.values()), pd.Index(estimates, name="constant"), fields)
        return frame.astype(dict.fromkeys(("value", "standard_error", "lower", "upper"), float))

    @property
    def correlations(self) -> pd.DataFrame:
        """The correlation matrix of the constants that have a standard error."""
        import pandas as pd

        matrix = self.fit_statistics.correlations if self.fit_statistics else {}
        names = [name for name in summaries.get_estimates(self) if name in matrix]
        return pd.DataFrame(dict(matrix), index=names, columns=names, dtype=float)

    @property
    def per_series(self) -> pd.DataFrame:
        """One row for each trajectory, with its `NAME` and `NAME_standard_error` by constant."""
        import pandas as pd

        columns = {
            name + suffix: {label: estimate[field] for label, estimate in constant.series.items()}
            for name, constant in summaries.get_series_constants(self).items()
            for field, suffix in (("value", ""), ("standard_error", "_standard_error"))
        }
        return pd.DataFrame(columns, dtype=float).rename_axis(self.task.get("series"))

    def formula(self) -> Formula:
        """Fetch a closed-form model's equations. For a network, use `Run.formula`."""
        return Formula(self._transport.request_json("GET", f"{self._path}/formula"))

    def fit(
        self,
        data: Any = None,
        target: ColumnNames | None = None,
        **options: Unpack[ReadAndRunOptions],
    ) -> Run:
        """Queue a run that starts from this model, on `data` or else on its own dataset.

        A network continues training, or takes `edits`. A formula keeps its form, and its constants
        are refitted from their current values.
        """
        from kansmith.continuation import submit_continuation

        return submit_continuation(self._transport, self, data, target, options)

    def diagram(self, member: int = 0, suggestions: int = 3) -> Document:
        """Fetch the nodes and edges, with each edge's curve and its best-fitting functions."""
        params = {"member": member, "suggestions": suggestions}
        return self._transport.request_json("GET", f"{self._path}/edges", params=params)

    def history(self) -> list[Document]:
        """List this model and its ancestors, with the edits that produced each."""
        return list(self._transport.iterate_items(f"{self._path}/history", {}))

    def export(self, format: ExportFormat) -> bytes:
        """Return an ONNX file, or the source of a module that depends only on NumPy."""
        return self._fetch_file("export", format=format)

    def download(self) -> bytes:
        """Return the model file, which `Models.upload` and `kan_engine.load_model` accept."""
        return self._fetch_file("download")

    def build_summary(self) -> summaries.Summary:
        return summaries.summarize_model(self)


class Models(Collection[Model]):
    """`get` also accepts an alias, and returns the model that it currently points at."""

    def upload(self, file: File, name: str | None = None) -> Model:
        """Add a model file, such as one downloaded from another server."""
        document = self._transport.request_json(
            "POST", Model.route, content=make_replayable(file), params={"name": name}
        )
        return Model(self._transport, document)
