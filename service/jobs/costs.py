"""Cost estimates, which decide where a request runs and how much may wait behind it."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from service.bodies import LimitedRequest

MAX_INLINE_BYTES = 64 * 2**10
"""The largest body that is parsed on the event loop without being checked elsewhere first."""
PARSED_BYTES_PER_SECOND = 30e6
QUERY_SECONDS = 0.02


class Cost(NamedTuple):
    seconds: float
    """The expected CPU time. The order of magnitude is enough."""
    isolated: bool = False
    """Whether the work needs a job process, since it can hold the GIL or take much memory."""


type CostEstimator = Callable[[LimitedRequest], Awaitable[Cost | None]]
"""Returns None for a request that is cheaper to serve than to queue."""


async def estimate_query_cost(request: LimitedRequest) -> Cost:
    """The cost of a route that reads or checks a bounded number of database rows."""
    return Cost(QUERY_SECONDS)


def estimate_fixed_cost(seconds: float) -> CostEstimator:
    """Return an estimator for a route that takes `seconds`, plus parsing, in a job process."""

    async def estimate_cost(request: LimitedRequest) -> Cost:
        return Cost(seconds + request.body_size / PARSED_BYTES_PER_SECOND, isolated=True)

    return estimate_cost
