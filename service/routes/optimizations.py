"""Find the inputs that maximise, minimise or match a model's prediction."""

from typing import Annotated

from fastapi import Body

from kan_engine.spec.optimization import OptimizationSpec, Optimum
from service.bodies import LimitedRequest
from service.jobs.costs import Cost
from service.model_cache import RequestedModel, resolve_model
from service.model_costs import LOADED_BYTES_PER_SECOND, MIN_ROW_WORK, WORK_PER_SECOND
from service.routing import RoutePolicy, create_router

router = create_router("predictions")

EVALUATED_ROWS = 10_000
"""About how many predictions one search takes, with each derivative counted as three."""


async def _estimate_cost(request: LimitedRequest) -> Cost:
    summary = await resolve_model(request)
    search_seconds = EVALUATED_ROWS * max(summary.parameters, MIN_ROW_WORK) / WORK_PER_SECOND
    return Cost(search_seconds + summary.bytes / LOADED_BYTES_PER_SECOND, isolated=True)


@router.post("/models/{model_id}/optimize")
@RoutePolicy(read_only=True, cost=_estimate_cost)
async def optimize(
    loaded: RequestedModel,
    body: Annotated[OptimizationSpec, Body(examples=[{"maximize": "y", "bounds": {"x": [1, 2]}}])],
) -> Optimum:
    """The inputs within `bounds` that maximise, minimise or match a prediction."""
    # This runs in a job process that serves nothing else, so it needs no thread.
    return loaded.model.optimize(body)
