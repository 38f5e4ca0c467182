"""The cost of a run from a cost model instead of a clock, so that a seed fixes the model."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import torch

from kan_engine.optim.parallel import iterate_in_parallel
from kan_engine.optim.progress import Progress
from kan_engine.spec.metrics import StopReason


class CostModel(NamedTuple):
    """The seconds that Levenberg-Marquardt takes on one kind of device."""

    step_latency: float
    """Of a step, whatever its size. The members of a batch share it."""
    latency_per_weight: float
    """The sequential part of a factorisation. The members of a batch share it too."""
    round_latency: float
    """The host's work for one member between two rounds of steps."""
    jacobian_entry: float
    gram_product_float32: float
    gram_product_float64: float
    factor_product: float
    seed_count: int
    """How many seeds of each candidate a search trains as one batch."""

    def estimate_step_seconds(
        self,
        weight_count: int,
        residual_count: int,
        use_float32_jacobian: bool,
        batch_size: int = 1,
    ) -> float:
        """Return one member's part of a step: its Jacobian, Gram matrix and factorisation."""
        latency = (self.step_latency + self.latency_per_weight * weight_count) / batch_size
        product = self.gram_product_float32 if use_float32_jacobian else self.gram_product_float64
        gram = weight_count * weight_count * residual_count * product
        jacobian = self.jacobian_entry * weight_count * residual_count
        return latency + jacobian + gram + self.factor_product * weight_count**3


CPU_COSTS = CostModel(4e-4, 0.0, 0.0, 4e-9, 0.9e-11, 1.8e-11, 3e-11, seed_count=1)
"""One core of a present-day server."""
GPU_COSTS = CostModel(1.5e-3, 5e-6, 4e-3, 5e-11, 2e-13, 2e-13, 1e-12, seed_count=4)
"""Estimated from the peak rates of an H100, with a margin of three for slower GPUs."""


class _CostMeter(threading.local):
    spent = 0.0


class ComputeBudget:
    """Work is in the seconds that `costs` predicts."""

    def __init__(self, progress: Progress, device: torch.device) -> None:
        self.progress = progress
        self.costs = CPU_COSTS if device.type == "cpu" else GPU_COSTS
        self._meter = _CostMeter()
        self.stop_reason: StopReason | None = None
        """Set once the run's own limits have ended a phase."""

    @property
    def spent(self) -> float:
        """Inside a call of `run_calls`, the cost of that call alone."""
        return self._meter.spent

    def add_cost(self, seconds: float) -> None:
        self._meter.spent += seconds

    @contextmanager
    def limit_phase(self, fraction: float) -> Iterator[None]:
        """Limit the enclosed work to a fraction of the remaining steps and seconds."""
        with self.progress.limit_fraction(fraction):
            yield
            if reason := self.progress.stop_reason:
                self.stop_reason = reason

    def is_within(self, cost_limit: float) -> bool:
        return self.spent < cost_limit and not self.progress.stop_reason

    def run_calls[Result](
        self,
        calls: Sequence[Callable[[], Result]],
        cost_limit: float = math.inf,
        is_final: Callable[[Result], bool] = lambda _: False,
    ) -> list[Result]:
        """Return the results of the first `calls`, computed on the run's threads.

        The list ends after a result that `is_final`, at `cost_limit`, or at the run's limits.
        """
        results: list[Result] = []
        metered_calls = [partial(self._measure_cost, call) for call in calls]
        with closing(iterate_in_parallel(self.progress, metered_calls)) as outcomes:
            while len(results) < len(calls) and self.is_within(cost_limit):
                result, cost = next(outcomes)
                self.add_cost(cost)
                results.append(result)
                if is_final(result):
                    break
        return results

    def run_phases[Result](self, calls: Sequence[Callable[[], Result]]) -> list[Result]:
        """Return the results of all `calls`, which share the remaining steps and seconds."""

        def run_phase(index: int) -> tuple[Result, float]:
            with self.limit_phase(1 / (len(calls) - index)):
                return self._measure_cost(calls[index])

        phases = [partial(run_phase, index) for index in range(len(calls))]
        outcomes = list(iterate_in_parallel(self.progress, phases))
        self.add_cost(sum(cost for _, cost in outcomes))
        return [result for result, _ in outcomes]

    def _measure_cost[Result](self, call: Callable[[], Result]) -> tuple[Result, float]:
        outer_cost, self._meter.spent = self._meter.spent, 0.0
        try:
            return call(), self._meter.spent
        finally:
            self._meter.spent = outer_cost
