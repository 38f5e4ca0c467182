"""A token bucket for each workspace."""

import time

from service.problems import Problem


class RateLimiter:
    """Allows bursts of `per_second` requests. Use it on the event loop only."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._buckets: dict[str, tuple[float, float]] = {}

    def consume_token(self, workspace_id: str) -> None:
        rate, now = self._per_second, time.monotonic()
        tokens, updated_at = self._buckets.get(workspace_id, (rate, now))
        tokens = min(rate, tokens + (now - updated_at) * rate)
        if tokens < 1:
            raise Problem(
                429,
                "too_many_requests",
                f"A workspace may send {rate:,} requests a second. Slow down, or send more rows "
                "in each request.",
                {"Retry-After": "1"},
            )
        self._buckets[workspace_id] = (tokens - 1, now)
