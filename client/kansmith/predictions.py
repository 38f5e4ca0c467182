"""A model's predictions, and the inputs that optimise them."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Unpack

from kansmith import summaries
from kansmith.documents import Document
from kansmith.errors import RequestRefused
from kansmith.model_base import ModelBase, issue_warnings
from kansmith.options import ColumnNames, ReadOptions, build_read_query, to_name_list
from kansmith.transport import File, RequestOptions, is_file, make_replayable

if TYPE_CHECKING:
    import pandas as pd

    from kansmith.dataframes import Chunk

type OutputFormat = Literal["json", "csv", "arrow", "parquet"]


class PredictionFile(NamedTuple):
    content: bytes
    warnings: list[str]


class OptimizationOptions(TypedDict, total=False):
    """Give one of `maximize`, `minimize` and `match`."""

    maximize: str
    minimize: str
    match: Mapping[str, float]
    bounds: Mapping[str, Sequence[Any]]
    """Maps an input to `(lower, upper)`. Default, also for None: its training range."""
    fixed: Mapping[str, Any]
    choices: Mapping[str, Sequence[Any]]
    interval: float


class Optimum(Document):
    """The best inputs that were found, and the prediction for them."""

    inputs: dict[str, float | str]
    prediction: dict[str, float | str | None]
    interval: float | None
    input_intervals: dict[str, list[Any]]
    """For a match with one free input: the values whose prediction interval holds the target."""
    alternatives: list[dict[str, float | str]]
    at_bounds: list[str]
    warnings: list[str]

    def __str__(self) -> str:
        return summaries.summarize_optimum(self).render_text()

    def _repr_html_(self) -> str:
        return summaries.summarize_optimum(self).render_html()


class PredictionMethods(ModelBase):
    def predict(
        self,
        data: Any,
        *,
        interval: float | None = None,
        derivatives: bool = False,
        keep: ColumnNames = (),
        **read_options: Unpack[ReadOptions],
    ) -> pd.DataFrame:
        """Predict for a DataFrame (keeping its index), an array, one row as a dict, or a file.

        An `interval` such as 0.9 adds lower and upper bounds with that coverage, and `derivatives`
        adds a column `d(y)/d(a)` for each prediction and number input. The columns in `keep`
        (`"*"` for all) come first. The server's warnings are issued as `KansmithWarning`.
        """
        from kansmith import dataframes

        options: Any = {"interval": interval, "derivatives": derivatives, **read_options}
        if is_file(data):
            file = self.predict_file(data, "arrow", keep=keep, **options)
            issue_warnings(file.warnings)
            return dataframes.read_arrow_streams([file.content])
        frame = dataframes.to_dataframe(data, self.array_column_names)
        files, row_order = self._predict_frame(frame, to_name_list(keep), options)
        issue_warnings(message for file in files for message in file.warnings)
        predictions = dataframes.read_arrow_streams([file.content for file in files], row_order)
        return predictions.set_axis(frame.index)

    def predict_rows(
        self,
        rows: Sequence[Mapping[str, Any]],
        *,
        interval: float | None = None,
        derivatives: bool = False,
        keep: ColumnNames = (),
    ) -> Document:
        """Return `predictions` and `warnings` as JSON. This is the fastest way for a few rows."""
        options = {"interval": interval, "derivatives": derivatives or None}
        return self._post_action(
            "predict", {"rows": rows, "keep": to_name_list(keep) or None, **options}
        )

    def predict_file(
        self,
        file: File,
        output: OutputFormat = "csv",
        *,
        interval: float | None = None,
        derivatives: bool = False,
        keep: ColumnNames = (),
        **read_options: Unpack[ReadOptions],
    ) -> PredictionFile:
        """Predict for any file that can be uploaded, and return a file in the `output` format."""
        params = {"output": output, "interval": interval, "derivatives": derivatives or None}
        return self._request_predictions(
            content=make_replayable(file),
            params=params | {"keep": to_name_list(keep)} | build_read_query(read_options),
            headers={"Content-Type": "application/octet-stream"},
        )

    def optimize(self, **options: Unpack[OptimizationOptions]) -> Optimum:
        """Find the inputs that `maximize` or `minimize` a prediction, or that `match` values."""
        optimum = Optimum(self._post_action("optimize", options))
        issue_warnings(optimum.warnings)
        return optimum

    @property
    def array_column_names(self) -> list[str]:
        """The columns of an input array. If fitted to an array, these include unused columns."""
        inputs = [column.name for column in self.columns if column.role == "input"]
        if "skipped" not in self.task:
            return inputs
        uploaded_names = [*self.task["inputs"], *self.task["skipped"]]
        numbered_names = [f"x{index}" for index in range(len(uploaded_names))]
        is_numbered = set(uploaded_names) == set(numbered_names)
        return numbered_names if is_numbered else self.task["inputs"]

    def _predict_frame(
        self, frame: pd.DataFrame, keep: list[str], options: dict[str, Any]
    ) -> tuple[list[PredictionFile], list[Any] | None]:
        """Return the responses, and the frame's row indices in each if they were reordered."""
        from kansmith import dataframes

        inputs = [column for column in self.columns if column.role == "input"]
        # A date may have its time of day in a column of its own.
        time_names = [(c.get("written_as") or {}).get("time_column") or c.name for c in inputs]
        names = [*(c.name for c in inputs), *(name for name in time_names if name in frame), *keep]
        table = dataframes.to_arrow(frame, selected_names=() if "*" in keep else names)
        # A small numeric table is sent as JSON, which avoids a temporary file on the server.
        is_numeric = all(column.type == "number" for column in inputs)
        is_file_request = keep or options.keys() & ReadOptions.__annotations__.keys()
        if is_numeric and not is_file_request and (rows := dataframes.to_json_rows(table)):
            params = {"output": "arrow", **options}
            return [self._request_predictions(body={"rows": rows}, params=params)], None
        files, row_indices = [], []
        for chunk in dataframes.split_into_streams(table, self.task.get("sample")):
            files.append(self._predict_chunk(chunk, {"keep": keep, **options}))
            row_indices.append(chunk.row_indices)
        return files, None if all(isinstance(r, range) for r in row_indices) else row_indices

    def _predict_chunk(self, chunk: Chunk, options: dict[str, Any]) -> PredictionFile:
        try:
            return self.predict_file(chunk.content, "arrow", **options)
        except RequestRefused as error:
            if not isinstance(chunk.row_indices, range):
                error.detail += " (A row number counts only the samples of one request.)"
            elif chunk.row_indices.start:
                error.detail += f" (Add {chunk.row_indices.start:,} to the row number.)"
            raise

    def _request_predictions(self, **options: Unpack[RequestOptions]) -> PredictionFile:
        options["idempotent"] = True
        response = self._transport.send_request("POST", f"{self._path}/predict", **options)
        messages = json.loads(response.headers.get("Kansmith-Warnings", "[]"))
        return PredictionFile(response.content, messages)
