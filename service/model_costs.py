"""Cost estimates for the routes of a model, from its summary and the request's size."""

import math
from contextlib import suppress
from datetime import datetime

import orjson

from service.bodies import LimitedRequest
from service.context import ModelSummary
from service.jobs.costs import MAX_INLINE_BYTES, PARSED_BYTES_PER_SECOND, Cost, CostEstimator
from service.model_cache import MAX_INLINE_MODEL_BYTES, resolve_model
from service.problems import OPEN_INFERENCE_PREFIX

MAX_INLINE_WORK = 200_000
"""Rows x parameters up to which predicting takes less time than handing it to a job process."""
MIN_ROW_WORK = 2_000
"""The cost of parsing and encoding one row, in parameters."""
WORK_PER_SECOND = 1e9
BYTES_PER_CELL = 8
LOADED_BYTES_PER_SECOND = 100e6
EVALUATIONS_PER_TRAINING_SPAN = 2_000
INTERVAL_SECONDS_PER_TIME, SECONDS_PER_EVENT = 1e-4, 2e-4
MAX_SOLVER_SECONDS = 5
"""About what the solver's own work limit allows for one start."""


def estimate_model_cost(seconds: float) -> CostEstimator:
    """Return an estimator for a route that loads its model in a job process and takes `seconds`."""

    async def estimate_cost(request: LimitedRequest) -> Cost:
        summary = await resolve_model(request)
        return Cost(seconds + summary.bytes / LOADED_BYTES_PER_SECOND, isolated=True)

    return estimate_cost


async def estimate_prediction_cost(request: LimitedRequest) -> Cost | None:
    """A few rows for a small model run on the event loop, and all else in a job process."""
    summary = await resolve_model(request)
    if request.body_size <= MAX_INLINE_BYTES and summary.bytes <= MAX_INLINE_MODEL_BYTES:
        body = await request.body()
        if _is_parsed_inline(request, body):
            row_count = _estimate_row_count(request, body, summary.input_count)
            if row_count * max(summary.parameters, MIN_ROW_WORK) <= MAX_INLINE_WORK:
                return None
    return Cost(_estimate_row_seconds(request, summary), isolated=True)


async def estimate_description_cost(request: LimitedRequest) -> Cost | None:
    """The cost of loading the model, which is served in the API unless it is large."""
    summary = await resolve_model(request)
    if summary.bytes <= MAX_INLINE_MODEL_BYTES:
        return None
    return Cost(summary.bytes / LOADED_BYTES_PER_SECOND, isolated=True)


async def estimate_simulation_cost(request: LimitedRequest) -> Cost:
    """The solver's work grows with the simulated span, measured in spans of the training data."""
    summary = await resolve_model(request)
    seconds = _estimate_row_seconds(request, summary)
    if request.body_size > MAX_INLINE_BYTES:
        return Cost(seconds + MAX_SOLVER_SECONDS, isolated=True)
    # A body that cannot be read here is refused by the route.
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        document = orjson.loads(await request.body())
        times, start_count = document["times"], len(document.get("starts", [None]))
        span_count = (_read_time(times[-1]) - _read_time(times[0])) / summary.time_span
        evaluations = EVALUATIONS_PER_TRAINING_SPAN * max(span_count, 1)
        solver_work = evaluations * max(summary.parameters, MIN_ROW_WORK)
        seconds += min(start_count * solver_work / WORK_PER_SECOND, MAX_SOLVER_SECONDS)
        seconds += start_count * len(times) * MIN_ROW_WORK / WORK_PER_SECOND
        if document.get("interval"):
            seconds += start_count * len(times) * INTERVAL_SECONDS_PER_TIME
        for event in document.get("events", ()):
            span = _read_time(times[-1]) - _read_time(event["time"])
            count = event.get("count") or max(span, 0) / (event.get("every") or math.inf) + 1
            seconds += min(start_count * max(count, 0) * SECONDS_PER_EVENT, MAX_SOLVER_SECONDS)
    return Cost(seconds, isolated=True)


def _estimate_row_seconds(request: LimitedRequest, summary: ModelSummary) -> float:
    row_count = request.body_size / (BYTES_PER_CELL * summary.input_count)
    return (
        request.body_size / PARSED_BYTES_PER_SECOND
        + summary.bytes / LOADED_BYTES_PER_SECOND
        + row_count * summary.parameters / WORK_PER_SECOND
    )


def _is_parsed_inline(request: LimitedRequest, body: bytes) -> bool:
    """Whether the body is a JSON object. Even a small file can expand, so none is read inline."""
    if request.scope["path"].startswith(OPEN_INFERENCE_PREFIX):
        return True
    return request.media_type == "application/json" and body.lstrip().startswith(b"{")


def _estimate_row_count(request: LimitedRequest, body: bytes, input_count: int) -> int:
    """Estimate from the punctuation of JSON, or from the size of binary tensors."""
    if "inference-header-content-length" in request.headers:
        return max(len(body) // (BYTES_PER_CELL * input_count), 1)
    is_open_inference = request.scope["path"].startswith(OPEN_INFERENCE_PREFIX)
    record_count = 0 if is_open_inference else body.count(b"{") - 1
    return max((body.count(b",") + 1) // input_count, record_count, 1)


def _read_time(value: float | str) -> float:
    return datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value
