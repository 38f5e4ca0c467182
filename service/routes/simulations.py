"""Simulate an ODE model, and evaluate its rates."""

from typing import TYPE_CHECKING, Annotated

from fastapi import Body, Response
from pydantic import BaseModel

from kan_engine.spec.simulation import (
    Rates,
    RatesSpec,
    Simulation,
    Simulations,
    SimulationSpec,
    SimulationsSpec,
)
from service.model_cache import LoadedModel, RequestedModel
from service.model_costs import estimate_simulation_cost
from service.routing import RoutePolicy, create_router

if TYPE_CHECKING:
    from kan_engine.models.base import SupportsSimulation

router = create_router("predictions")

_POLICY = RoutePolicy(body="rows", read_only=True, cost=estimate_simulation_cost)
_EXAMPLE_TIMES = {"times": [0, 0.5, 1]}
_EXAMPLE_STATE = {"u": 1.0}

# These endpoints run in a job process that serves nothing else, so they need no thread.


@router.post("/models/{model_id}/simulate", response_model=Simulation)
@_POLICY
async def simulate(
    loaded: RequestedModel,
    body: Annotated[SimulationSpec, Body(examples=[{"initial": _EXAMPLE_STATE} | _EXAMPLE_TIMES])],
) -> Response:
    """The path from `initial`, which holds at `times[0]`, or from the end of a `history`."""
    return _build_response(_require_simulation(loaded).simulate(body))


@router.post("/models/{model_id}/simulations", response_model=Simulations)
@_POLICY
async def simulate_many(
    loaded: RequestedModel,
    body: Annotated[
        SimulationsSpec, Body(examples=[{"starts": [_EXAMPLE_STATE]} | _EXAMPLE_TIMES])
    ],
) -> Response:
    """A path from each start."""
    return _build_response(_require_simulation(loaded).simulate_many(body))


@router.post("/models/{model_id}/rates", response_model=Rates)
@_POLICY
async def rates(
    loaded: RequestedModel, body: Annotated[RatesSpec, Body(examples=[{"rows": [_EXAMPLE_STATE]}])]
) -> Response:
    """Each state's rate of change, at the states in each row."""
    return _build_response(_require_simulation(loaded).rates(body))


def _require_simulation(loaded: LoadedModel) -> SupportsSimulation:
    from kan_engine.models.base import SupportsSimulation  # It imports torch.

    if not isinstance(loaded.model, SupportsSimulation):
        raise loaded.model.make_wrong_kind_error("simulate")
    return loaded.model


def _build_response(document: BaseModel) -> Response:
    return Response(document.model_dump_json(), media_type="application/json")
