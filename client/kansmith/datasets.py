"""A dataset: an uploaded table on which runs and comparisons are started."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from kansmith import summaries
from kansmith.comparisons import Comparison
from kansmith.documents import Column, Document, Preview
from kansmith.errors import RequestRefused
from kansmith.job_bodies import MISSING_TASK_DETAIL, build_job_body
from kansmith.options import (
    ColumnNames,
    ComparisonSettings,
    JsonObject,
    ReadOptions,
    RunSettings,
    build_read_query,
    parse_column_names,
    split_read_options,
)
from kansmith.resources import Resource
from kansmith.runs import Run
from kansmith.transport import Transport, is_file, make_replayable

if TYPE_CHECKING:
    import pandas as pd

_MAX_NAME_LENGTH = 200


class Dataset(Resource):
    route = "/v1/datasets"

    rows: int
    columns: list[Column]
    read_as: Document
    notices: list[str]

    @classmethod
    def upload(
        cls,
        transport: Transport,
        data: Any,
        name: str | None,
        read_options: ReadOptions,
        idempotency_key: str | None = None,
    ) -> Self:
        if is_file(data):
            content = make_replayable(data)
        else:
            from kansmith import dataframes

            content = dataframes.to_parquet(frame := dataframes.to_dataframe(data))
            types = {**dataframes.get_category_types(frame), **read_options.get("types", {})}
            read_options = {**read_options, "types": types}
        if name is None and isinstance(content, Path):
            name = "".join(filter(str.isprintable, content.name))[-_MAX_NAME_LENGTH:]
        params = {"name": name, **build_read_query(read_options)}
        document = transport.create_resource(
            cls.route, idempotency_key, params=params, content=content
        )
        return cls(transport, document)

    def head(self, rows: int = 10) -> pd.DataFrame:
        """Return the first `rows` rows, as the server parsed them."""
        import pandas as pd

        page = self._transport.request_json("GET", f"{self._path}/rows", params={"limit": rows})
        return pd.DataFrame(page.data, columns=[column.name for column in self.columns])

    def download(self, format: Literal["parquet", "csv"] = "parquet") -> bytes:
        """Return the parsed table as a file."""
        return self._fetch_file("download", format=format)

    def fit(self, target: ColumnNames | None = None, **settings: Unpack[RunSettings]) -> Run:
        """Queue a run: with `target` for a table, or `time` and `states` for trajectories."""
        return submit_job(self._transport, Run, self, target, settings)

    def preview(
        self, target: ColumnNames | None = None, **settings: Unpack[RunSettings]
    ) -> Preview:
        """Validate the arguments of `fit` and return its columns and parameter count."""
        body = _build_body(self, target, settings)
        body.pop("name", None)
        return self._transport.request_json("POST", "/v1/run-previews", body=body, idempotent=True)

    def compare(
        self, target: ColumnNames | None = None, **settings: Unpack[ComparisonSettings]
    ) -> Comparison:
        """Queue a comparison. The default is AddKAN, MultKAN, LeanKAN and an MLP of equal size."""
        return submit_job(self._transport, Comparison, self, target, settings)

    def build_summary(self) -> summaries.Summary:
        return summaries.summarize_dataset(self)


def submit_job[J: (Run, Comparison)](
    transport: Transport,
    job_type: type[J],
    dataset: Dataset | None,
    target: ColumnNames | None,
    settings: Any,
) -> J:
    body, key = _build_body(dataset, target, settings), settings.get("idempotency_key")
    return job_type(transport, transport.create_resource(job_type.route, key, body=body))


def _build_body(
    dataset: Dataset | None, target: ColumnNames | None, settings: Any
) -> dict[str, Any]:
    body = build_job_body(target, settings, dataset.columns if dataset else ())
    if "kind" not in body.get("task", {}):
        raise RequestRefused("invalid_request", MISSING_TASK_DETAIL)
    return {"dataset_id": dataset.id, **body} if dataset else body


def prepare_dataset(
    transport: Transport, data: Any, target: Any, options: JsonObject
) -> tuple[Dataset, ColumnNames | None, Any]:
    """Upload `data` unless it is a `Dataset`, after joining it with a `target` of values.

    Returns the dataset, the target names, and `options` without the read options.
    """
    read_options, settings = split_read_options(options)
    target_names = parse_column_names(target)
    if target_names is None and target is not None:
        if isinstance(data, Dataset) or is_file(data):
            raise RequestRefused("invalid_request", "For a file, `target` must be a column name.")
        from kansmith import dataframes

        data, target_names = dataframes.join_targets(data, target)
    if not isinstance(data, Dataset):
        key = settings.get("idempotency_key")
        data = Dataset.upload(transport, data, None, read_options, key and f"{key}/upload")
    elif read_options:
        detail = f"{', '.join(read_options)} applies only to an upload. Upload the file again."
        raise RequestRefused("invalid_request", detail)
    return data, target_names, settings
