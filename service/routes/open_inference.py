"""The Open Inference Protocol, version 2, over HTTP: what KServe and Triton clients speak."""

import math
from importlib.metadata import version
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import orjson
from fastapi import APIRouter, Header, Request, Response
from numpy.typing import NDArray
from pydantic import BaseModel, Field, NonNegativeInt

from kan_engine.spec.base import InputError, Spec
from service.bodies import parse_json
from service.model_cache import RequestedModel, resolve_model
from service.model_costs import estimate_description_cost, estimate_prediction_cost
from service.predicting import (
    check_output_size,
    count_outputs,
    get_input_columns,
    predict_missing_row,
)
from service.prediction_files import Interval
from service.routing import Route, RoutePolicy
from service.validation import validate_document

if TYPE_CHECKING:
    from kan_engine.models.base import Model

router = APIRouter(prefix="/v2", tags=["adapters"], route_class=Route)

MAX_OUTPUT_CELLS = 10_000_000
"""Outputs are whole tensors, so they cannot be computed in batches of rows."""

_NUMPY_TYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{name}{8 * size}": f"<{code}{size}"
    for name, code in (("INT", "i"), ("UINT", "u"))
    for size in (1, 2, 4, 8)
}


class Parameters(BaseModel):
    """Clients add parameters of their own, which are ignored."""

    interval: Interval | None = None
    binary_data_size: NonNegativeInt | None = None


class NamedTensor(Spec):
    name: str
    parameters: Parameters = Parameters()


class InputTensor(NamedTensor):
    """A column of shape [rows] or [rows, 1]; or all inputs, in order, as one of [rows, inputs]."""

    shape: list[NonNegativeInt] = Field(min_length=1, max_length=2)
    datatype: Literal[("BYTES", *_NUMPY_TYPES)]  # type: ignore[valid-type]
    data: list[Any] = Field(default_factory=list)


class Inference(Spec):
    id: str | None = None
    model_name: str | None = None
    """KServe's client sends it. The path names the model."""
    model_version: str | None = None
    parameters: Parameters = Parameters()
    inputs: list[InputTensor] = Field(min_length=1)
    outputs: list[NamedTensor] = Field(default_factory=list)


_EXAMPLE = {"inputs": [{"name": "x", "shape": [2], "datatype": "FP64", "data": [1.5, 2.5]}]}
_BODY = {"content": {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}}


@router.get("")
async def describe_server() -> dict[str, Any]:
    return {"name": "kansmith", "version": version("kansmith"), "extensions": []}


@router.get("/health/{state}")
async def server_health(state: Literal["live", "ready"]) -> dict[str, bool]:
    return {state: True}


@router.get("/models/{model_id}/ready")
async def model_ready(model_id: str, request: Request) -> dict[str, Any]:
    return {"name": (await resolve_model(request)).id, "ready": True}


@router.get("/models/{model_id}")
@RoutePolicy(cost=estimate_description_cost)
def describe_model(loaded: RequestedModel) -> dict[str, Any]:
    """A tensor for each column. Categories and dates are text."""
    inputs = get_input_columns(loaded.model)
    outputs = predict_missing_row(loaded.model).columns
    return {
        "name": loaded.id,
        "platform": "kansmith",
        "inputs": [_describe_tensor(column.name, column.type == "number", -1) for column in inputs],
        "outputs": [
            _describe_tensor(name, _is_numeric(values), -1) for name, values in outputs.items()
        ],
    }


@router.post("/models/{model_id}/infer", openapi_extra={"requestBody": _BODY})
@RoutePolicy(body="rows", read_only=True, cost=estimate_prediction_cost)
async def infer(
    request: Request,
    loaded: RequestedModel,
    inference_header_content_length: Annotated[NonNegativeInt | None, Header()] = None,
) -> Response:
    """Inputs may follow the JSON as binary data. Outputs are JSON; warnings are a parameter."""
    content = await request.body()
    json_size = inference_header_content_length or len(content)
    body = validate_document(Inference, parse_json(content[:json_size]))
    model, interval = loaded.model, body.parameters.interval
    columns = _read_columns(model, body.inputs, memoryview(content)[json_size:])
    row_count = max(tensor.shape[0] for tensor in body.inputs)
    check_output_size(row_count * count_outputs(model, interval), MAX_OUTPUT_CELLS)
    prediction = model.predict(columns, interval=interval)
    names = dict.fromkeys(output.name for output in body.outputs) or prediction.columns
    document = {
        "model_name": loaded.id,
        "outputs": [_build_output(prediction.columns, name) for name in names],
        "parameters": {"warnings": " ".join(prediction.warnings)},
    }
    if body.id is not None:
        document["id"] = body.id
    return Response(orjson.dumps(document), media_type="application/json")


def _read_columns(model: Model, tensors: list[InputTensor], binary: memoryview) -> dict[str, Any]:
    names, columns = [column.name for column in get_input_columns(model)], dict[str, Any]()
    for tensor in tensors:
        size = tensor.parameters.binary_data_size
        try:
            flat = (
                np.array(tensor.data, object)
                if size is None
                else _decode_binary(tensor, binary[:size])
            )
            values = flat.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))
        except ValueError, OverflowError:
            raise InputError(
                "invalid_tensor", f"The data of {tensor.name!r} do not fit its shape and datatype."
            ) from None
        binary = binary[size or 0 :]
        is_matrix = len(tensors) == 1 and tensor.name not in names and values.shape[1] == len(names)
        if not is_matrix and values.shape[1] != 1:
            raise InputError(
                "invalid_tensor",
                f"{tensor.name!r} has {values.shape[1]} columns. Send a tensor for each input, or "
                f"one with the {len(names)} inputs in this order: {names!r:.1000}.",
            )
        columns |= dict(zip(names if is_matrix else [tensor.name], values.T, strict=True))
    return columns


def _decode_binary(tensor: InputTensor, binary: memoryview) -> NDArray[Any]:
    if tensor.datatype != "BYTES":
        return np.frombuffer(binary, _NUMPY_TYPES[tensor.datatype])
    cells = []
    while binary:
        end = 4 + int.from_bytes(binary[:4], "little")
        if end > len(binary):
            raise ValueError(f"An element needs {end} bytes, but {len(binary)} remain.")
        cells.append(str(binary[4:end], "utf-8"))
        binary = binary[end:]
    return np.array(cells, object)


def _build_output(columns: dict[str, NDArray[Any]], name: str) -> dict[str, Any]:
    if name not in columns:
        raise InputError("unknown_output", f"No output is named {name!r}. There are {[*columns]}.")
    values = columns[name]
    return _describe_tensor(name, _is_numeric(values), len(values)) | {"data": values.tolist()}


def _is_numeric(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "fiu"


def _describe_tensor(name: str, numeric: bool, rows: int) -> dict[str, Any]:
    return {"name": name, "datatype": "FP64" if numeric else "BYTES", "shape": [rows]}
