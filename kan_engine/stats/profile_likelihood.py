"""Profile likelihood intervals: root finding on the signed root of the deviance.

All endpoints advance together, so each iteration is one batch of constrained fits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kan_engine.arrays import Array, IndexArray

type ProfileFunction = Callable[[IndexArray, Array], tuple[Array, Array]]
"""Maps `(indices, starts)` to `(deviances, solutions)`.

For each row k of `starts` (batch, parameters), it holds parameter `indices[k]` at its start and
fits the others. A deviance is the increase of -2 log likelihood over the optimum, in units of the
estimated noise variance. It is infinite or NaN where the model is undefined.
"""


@dataclass(frozen=True)
class ProfileConfig:
    """Tolerances are fractions of the critical value."""

    wald_tolerance: float = 0.05
    """A Wald interval is kept if the root deviance at both its ends is this close."""
    tolerance: float = 0.005
    max_iterations: int = 30
    max_growth: float = 4.0
    """Of the distance from the estimate, in one iteration."""
    max_distance: float = 1e4
    """In Wald half-widths. A profile that stays below the critical value this far is unbounded."""
    zero_approach_factor: float = 8.0


DEFAULT_PROFILE_CONFIG = ProfileConfig()


class _Point(NamedTuple):
    value: float
    ratio: float
    """The root deviance divided by the critical value."""


class _EndpointSearch:
    """Extrapolates from the estimate until the endpoint is bracketed, then interpolates."""

    def __init__(
        self, index: int, optimum: Array, wald_step: Array, bound: float, config: ProfileConfig
    ) -> None:
        self.index, self._bound, self._config = index, bound, config
        self._estimate, self._wald_distance = float(optimum[index]), float(wald_step[index])
        self._solution, self._tangent = optimum, wald_step / wald_step[index]
        self._previous = self._inside = _Point(self._estimate, 0.0)
        self._outside: _Point | None = None
        self._has_probed_zero = False
        self.value = self._clip_value(self._estimate + self._wald_distance)
        self.is_done = self.value == self._estimate

    def list_starts(self) -> tuple[Array, Array]:
        """Return the last solution inside the interval, moved along the profile trace and not."""
        predicted = self._solution + (self.value - self._inside.value) * self._tangent
        unmoved = self._solution.copy()
        predicted[self.index] = unmoved[self.index] = self.value
        return predicted, unmoved

    def update(self, ratio: float, solution: Array) -> None:
        """Record the fit at `self.value`, and set the next value."""
        if abs(ratio - 1) <= self._config.tolerance or (ratio < 1 and self.value == self._bound):
            self.is_done = True
            return
        if ratio < 1 and self.value * self._inside.value < 0 and not self._has_probed_zero:
            # The step may have jumped over a pole, into another part of the confidence region.
            self.value = self._inside.value / self._config.zero_approach_factor**2
            self._has_probed_zero = True
            return
        if ratio < 1:
            self._tangent = (solution - self._solution) / (self.value - self._inside.value)
            self._previous, self._inside = self._inside, _Point(self.value, ratio)
            self._solution = solution
        else:
            self._outside = _Point(self.value, ratio)
        if self._outside:
            self.value = self._interpolate(self._outside)
            self.is_done = self.value in (self._inside.value, self._outside.value)
        elif (self.value - self._estimate) / self._wald_distance > self._config.max_distance:
            self.value, self.is_done = self._bound, True
        else:
            self.value = self._clip_value(self._extrapolate())

    def get_endpoint(self) -> float:
        return self.value if self.is_done or self._outside else self._bound

    def _extrapolate(self) -> float:
        previous, inside = self._previous, self._inside
        distance, gain = inside.value - self._estimate, inside.ratio - previous.ratio
        step = (1 - inside.ratio) * (inside.value - previous.value) / gain if gain > 0 else math.inf
        growth = min(1 + abs(step / distance), self._config.max_growth)
        return self._estimate + distance * growth

    def _interpolate(self, outside: _Point) -> float:
        inside = self._inside
        fraction = (1 - inside.ratio) / (outside.ratio - inside.ratio)
        # Far from the root, a profile is too curved for the secant.
        fraction = fraction if outside.ratio < 1.5 else min(max(fraction, 0.3), 0.7)
        if inside.value * outside.value > 0:
            return inside.value * (outside.value / inside.value) ** fraction
        is_rising = inside.ratio == 0 or inside.ratio - self._previous.ratio > 0.02
        if inside.value and outside.ratio > 2 and is_rising:
            # A scale factor's limit can lie decades below its estimate, and never cross zero.
            return inside.value / self._config.zero_approach_factor
        return inside.value + fraction * (outside.value - inside.value)

    def _clip_value(self, value: float) -> float:
        return min(value, self._bound) if self._wald_distance > 0 else max(value, self._bound)


def find_profile_intervals(
    profile: ProfileFunction,
    optimum: Array,
    covariance: Array,
    indices: Sequence[int],
    bounds: tuple[Array, Array],
    critical_value: float,
    config: ProfileConfig = DEFAULT_PROFILE_CONFIG,
) -> dict[int, tuple[float, float]]:
    """Return the interval of each parameter in `indices` whose Wald interval misleads.

    Args:
        covariance: NaN entries count as zero. Its diagonal is positive at `indices`.
        critical_value: The root deviance at an endpoint, such as a quantile of Student's t.
    """
    steps = critical_value * np.nan_to_num(covariance)
    searches = [
        _EndpointSearch(k, optimum, sign * steps[k] / math.sqrt(covariance[k, k]), bound[k], config)
        for k in indices
        for sign, bound in zip((-1, 1), bounds, strict=True)
    ]
    for iteration in range(config.max_iterations):
        if not (active := [search for search in searches if not search.is_done]):
            break
        ratios = _advance_searches(profile, active, bounds, critical_value)
        if iteration == 0:
            misleading = {
                search.index
                for search, ratio in zip(active, ratios, strict=True)
                if abs(ratio - 1) > config.wald_tolerance
            }
            searches = [search for search in searches if search.index in misleading]
    return {
        lower.index: (lower.get_endpoint(), upper.get_endpoint())
        for lower, upper in zip(searches[::2], searches[1::2], strict=True)
    }


def _advance_searches(
    profile: ProfileFunction,
    searches: Sequence[_EndpointSearch],
    bounds: tuple[Array, Array],
    critical_value: float,
) -> list[float]:
    """Fit at each search's value, and return the root deviances divided by `critical_value`."""
    indices = np.array([search.index for search in searches])
    starts = np.clip([search.list_starts() for search in searches], *bounds)
    deviances, solutions = profile(indices, starts[:, 0])
    deviances = np.where(np.isnan(deviances), np.inf, deviances)
    # A fit that ends in another basin would make the interval too narrow, so it is retried.
    max_deviance = (2 * critical_value) ** 2
    if len(retried := np.flatnonzero(deviances > max_deviance)):
        other_deviances, other_solutions = profile(indices[retried], starts[retried, 1])
        is_better = other_deviances < deviances[retried]
        deviances[retried[is_better]] = other_deviances[is_better]
        solutions[retried[is_better]] = other_solutions[is_better]
    ratios: list[float] = (np.sqrt(deviances.clip(min=0)) / critical_value).tolist()
    for search, ratio, solution in zip(searches, ratios, solutions, strict=True):
        search.update(ratio, solution)
    return ratios
