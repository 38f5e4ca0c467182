"""MLflow's scoring protocol, for callers written against `mlflow models serve`."""

from typing import TYPE_CHECKING, Annotated, Any, Self

from fastapi import Response
from pydantic import Field, model_validator

from kan_engine.data.columns.inference import list_time_columns
from kan_engine.spec.base import InputError, Spec
from service.bodies import LimitedRequest
from service.ingest.uploads import build_csv_example
from service.model_cache import RequestedModel
from service.model_costs import estimate_prediction_cost
from service.predicting import Columns, get_input_columns, transpose_records
from service.prediction_files import Interval, predict_upload
from service.prediction_responses import respond_for_columns
from service.routes.predictions import Predictions
from service.routing import RoutePolicy, create_router
from service.validation import validate_document

if TYPE_CHECKING:
    from kan_engine.models.base import Model

router = create_router("adapters")

Tensor = Annotated[list[Any] | dict[str, Any], Field(union_mode="left_to_right")]


class Split(Spec):
    """A DataFrame as `to_dict(orient="split")` gives it."""

    columns: list[str | int] | None = None
    """Without names, the model's inputs in order."""
    data: list[Any]
    index: list[Any] | None = None


class Parameters(Spec):
    interval: Interval | None = None


class Invocation(Spec):
    """Rows in exactly one of four forms."""

    dataframe_split: Split | None = None
    dataframe_records: list[dict[str, Any]] | None = None
    instances: Tensor | None = None
    """Records, lists of the model's inputs in order, or a list or a value for each input's name."""
    inputs: Tensor | None = None
    """As `instances`."""
    params: Parameters | None = None

    @model_validator(mode="after")
    def _check_single_form(self) -> Self:
        forms = [self.dataframe_split, self.dataframe_records, self.instances, self.inputs]
        if sum(form is not None for form in forms) != 1:
            raise ValueError(
                'Give one of "dataframe_split", "dataframe_records", "instances" and "inputs"'
            )
        return self


_JSON_BODY = {
    "schema": {"$ref": "#/components/schemas/Invocation"},
    "example": {"dataframe_records": [{"x": 1.5}]},
}
_CONTENT = {"application/json": _JSON_BODY} | build_csv_example("x\n1.5\n")


@router.post(
    "/models/{model_id}/invocations",
    response_model=Predictions,
    openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
)
@RoutePolicy(body="rows", read_only=True, cost=estimate_prediction_cost)
async def invoke(request: LimitedRequest, loaded: RequestedModel) -> Response:
    """Predict as MLflow's `/invocations` does for a model that gives a DataFrame.

    The body is CSV, Parquet, or JSON with one of `dataframe_split`, `dataframe_records`,
    `instances` and `inputs`, and optionally `params`.
    """
    if not request.media_type.endswith("json"):
        return await predict_upload(request, loaded.model)
    body = validate_document(Invocation, await request.json())
    interval = body.params.interval if body.params else None
    return respond_for_columns(loaded.model, _read_columns(loaded.model, body), interval)


def _read_columns(model: Model, body: Invocation) -> Columns:
    input_names = [column.name for column in get_input_columns(model)]
    if split := body.dataframe_split:
        names = [str(name) for name in split.columns or ()]
        # pandas numbers the columns of a DataFrame that was given no names.
        is_unnamed = split.columns in (None, [*range(len(names))]) and not {*names} >= {
            *input_names
        }
        return _transpose_rows(split.data, input_names if is_unnamed else names)
    forms = (body.dataframe_records, body.instances, body.inputs)
    data = next(form for form in forms if form is not None)
    if isinstance(data, dict):
        names = [*input_names, *list_time_columns(get_input_columns(model))]
        return _broadcast_values({name: data[name] for name in names if name in data})
    if all(isinstance(row, dict) for row in data):
        return transpose_records(model, data)
    return _transpose_rows(data, input_names)


def _transpose_rows(rows: list[Any], names: list[str]) -> Columns:
    """A row of one value need not be a list."""
    rows = [row if isinstance(row, list) else [row] for row in rows]
    for row_number, row in enumerate(rows, 1):
        if len(row) != len(names):
            raise InputError(
                "invalid_request",
                f"Row {row_number} has {len(row)} cells, not one for each of {names!r:.1000}.",
            )
    return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _broadcast_values(columns: dict[str, Any]) -> Columns:
    """Repeat single values to the length of the lists, and flatten columns of shape (rows, 1)."""
    lengths = {len(values) for values in columns.values() if isinstance(values, list)}
    if len(lengths) > 1:
        raise InputError("ragged_columns", "Every column must be a list with one value a row.")
    row_count = next(iter(lengths), 1)
    return {
        name: _transpose_rows(values, [name])[name]
        if isinstance(values, list)
        else [values] * row_count
        for name, values in columns.items()
    }
