"""Predict with a table model."""

from typing import Any

from fastapi import Response
from pydantic import BaseModel

from kan_engine.spec.base import Spec
from service.bodies import LimitedRequest
from service.context import get_context
from service.ingest.uploads import build_csv_example, build_upload_openapi, parse_options
from service.ingest.writing import MEDIA_TYPES
from service.jobs.costs import Cost
from service.model_cache import load_requested_model
from service.model_costs import estimate_prediction_cost
from service.predicting import transpose_records
from service.prediction_files import (
    Interval,
    KeptNames,
    PredictOptions,
    predict_records_keeping,
    predict_upload,
)
from service.prediction_responses import negotiate_format, respond_for_columns
from service.routing import BareRoute, RoutePolicy, create_router
from service.validation import validate_document

router = create_router("predictions")


class PredictRequest(Spec):
    rows: list[dict[str, Any]]
    """Cells are matched by name, and others are ignored. Null is a missing value."""
    interval: Interval | None = None
    """A coverage such as 0.9, which adds `TARGET_lower` and `TARGET_upper`."""
    derivatives: bool = False
    """Whether to add the derivatives of each prediction by each number input."""
    keep: KeptNames = ()
    """Columns to return before the predictions, or `*` for all."""


class Predictions(BaseModel):
    predictions: list[dict[str, float | str | bool | None]]
    derivatives: list[dict[str, dict[str, float | None]]] | None = None
    """If requested: by row, predicted column and number input, in the user's units."""
    warnings: list[str]


_DEFAULT_OPTIONS = PredictOptions()
_JSON_BODY = {"schema": PredictRequest.model_json_schema(), "example": {"rows": [{"x": 1.5}]}}
_OPENAPI = build_upload_openapi(
    PredictOptions, {"application/json": _JSON_BODY} | build_csv_example("x\n1.5\n2.5\n")
)
_OPENAPI["parameters"].insert(
    0, {"name": "model_id", "in": "path", "required": True, "schema": {"type": "string"}}
)


async def _estimate_cost(request: LimitedRequest) -> Cost | None:
    """JSON is parsed whole, so it has the lower size limit of rows."""
    if request.media_type == MEDIA_TYPES["json"]:
        request.max_bytes = get_context(request).store.settings.max_rows_bytes
        request.check_size(int(request.headers.get("content-length", 0)))
    return await estimate_prediction_cost(request)


@RoutePolicy(body="upload", read_only=True, cost=_estimate_cost)
async def predict(request: LimitedRequest) -> Response:
    """Predict for JSON rows, or for any file that can be uploaded: one row out for each row in.

    Replies other than JSON carry their warnings as a JSON list in `Kansmith-Warnings`.
    """
    model = (await load_requested_model(request)).model
    options = _DEFAULT_OPTIONS
    if request.scope["query_string"]:
        options = parse_options(PredictOptions, request.query_params.multi_items())
    if request.media_type != MEDIA_TYPES["json"] or isinstance(data := await request.json(), list):
        return await predict_upload(request, model)
    body = validate_document(PredictRequest, data)
    interval = body.interval or options.interval
    derivatives = body.derivatives or options.derivatives
    output_format = negotiate_format(request, options.output)
    if keep := body.keep or options.keep:
        return predict_records_keeping(
            model, body.rows, keep, interval, output_format, derivatives=derivatives
        )
    columns = transpose_records(model, body.rows)
    return respond_for_columns(model, columns, interval, output_format, derivatives=derivatives)


router.add_api_route(
    "/models/{model_id}/predict",
    predict,
    methods=["POST"],
    response_model=Predictions,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
    openapi_extra=_OPENAPI,
    route_class_override=BareRoute,
)
