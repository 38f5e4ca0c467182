"""Count the parameters of networks without training them."""

from typing import Annotated, Any

from fastapi import Body
from pydantic import Field

from kan_engine.spec.base import InputError, Spec
from kan_engine.spec.network import NetworkSpec, ParameterCount
from service.jobs.costs import estimate_query_cost
from service.routing import RoutePolicy, create_router
from service.schemas import ResponseModel

router = create_router("networks")

Size = Annotated[int, Field(ge=1, le=1_000_000)]

_EXAMPLE: Any = {
    "inputs": 2,
    "outputs": 2,
    "networks": [{"grid": 5, "layers": [{"kind": "add", "width": 10}, {"kind": "lean"}]}],
}


class CountRequest(Spec):
    inputs: Size
    outputs: Size
    networks: tuple[NetworkSpec, ...] = Field(min_length=1, max_length=1_000)


class Counts(ResponseModel):
    data: list[ParameterCount]


@router.post("/parameter-counts")
@RoutePolicy(read_only=True, cost=estimate_query_cost)
def count_parameters(request: Annotated[CountRequest, Body(examples=[_EXAMPLE])]) -> Counts:
    """One count for each network, in order, with each layer's share."""
    counts = []
    for number, network in enumerate(request.networks, start=1):
        try:
            counts.append(network.count_parameters(request.inputs, request.outputs))
        except InputError as error:
            raise InputError(error.code, f"Network {number}: {error.detail}") from None
    return Counts(data=counts)
