"""Analysis of comparison scores: spread over seeds, Pareto front and scaling order."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import linear_regression, median
from typing import Literal

import numpy as np

from kan_engine.spec.comparison import Order, Report, Result, Saving, Spread
from kan_engine.spec.metrics import Metrics
from kan_engine.spec.training import TrainingSpec

type Point = tuple[int, float]
"""(parameter count, error)"""

MIN_SIZES_FOR_SCALING = 3
MIN_TRAINED_STEPS = 5
"""A run that a time limit stops earlier measures the machine's load, not the network."""


def is_cut_short(metrics: Metrics, training: TrainingSpec) -> bool:
    """Return whether a run diverged or ended at a limit. A default step count is no limit."""
    if metrics.stop_reason == "max_steps":
        return training.max_steps is not None
    return metrics.stop_reason not in ("converged", "early_stop")


def is_trained(metrics: Metrics) -> bool:
    """Return whether a run got far enough for its error to say something of its network."""
    if metrics.stop_reason in ("converged", "early_stop"):
        return True
    min_steps = 1 if metrics.stop_reason == "max_steps" else MIN_TRAINED_STEPS
    return metrics.steps >= min_steps and (metrics.train.r2 is None or metrics.train.r2 > 0)


def compute_spread(errors: Sequence[float | None]) -> Spread:
    values = [math.inf if error is None else error for error in errors] or [math.inf]
    median_error, low, high = (
        value if value < math.inf else None
        for value in (statistic(values) for statistic in (median, min, max))
    )
    return Spread(median=median_error, minimum=low, maximum=high)


def build_report(results: Sequence[Result], metric: Literal["rmse", "log_loss"]) -> Report:
    pareto_front = find_pareto_front(_collect_points(results))
    fronts = {}
    for kind in dict.fromkeys(result.kind for result in results):
        points = _collect_points([result for result in results if result.kind == kind])
        kind_front = [point for point in find_pareto_front(points) if point[1] > 0]
        if len({size for size, _ in points}) >= MIN_SIZES_FOR_SCALING and len(kind_front) > 1:
            fronts[kind] = np.log(kind_front)
    savings = (_compute_saving(*pair) for pair in combinations(fronts.items(), 2))
    return Report(
        metric=metric,
        results=tuple(
            result.model_copy(
                update={"pareto": (result.parameters, result.held_out_error) in pareto_front}
            )
            for result in results
        ),
        orders=tuple(_fit_scaling_order(kind, log_points) for kind, log_points in fronts.items()),
        savings=tuple(saving for saving in savings if saving),
    )


def find_pareto_front(points: Sequence[Point]) -> list[Point]:
    """Return the non-dominated points in order of increasing parameter count."""
    front: list[Point] = []
    for point in sorted(points):
        if not front or point[1] < front[-1][1]:
            front.append(point)
    return front


def _collect_points(results: Sequence[Result]) -> list[Point]:
    return [
        (result.parameters, result.held_out_error)
        for result in results
        if result.parameters and result.held_out_error is not None
    ]


def _fit_scaling_order(kind: str, log_points: np.ndarray) -> Order:
    slope, intercept = linear_regression(*log_points.T.tolist())
    return Order(
        kind=kind, order=-slope, coefficient=math.exp(min(intercept, 700)), points=len(log_points)
    )


def _compute_saving(first: tuple[str, np.ndarray], second: tuple[str, np.ndarray]) -> Saving | None:
    """Compare two fronts' parameter counts at the midpoint of their common log-error range."""
    fronts = dict((first, second))
    min_log_error = max(log_points[-1, 1] for log_points in fronts.values())
    max_log_error = min(log_points[0, 1] for log_points in fronts.values())
    if min_log_error > max_log_error:
        return None
    log_error = (min_log_error + max_log_error) / 2
    (smaller_log_size, kind), (larger_log_size, other_kind) = sorted(
        (np.interp(log_error, log_points[::-1, 1], log_points[::-1, 0]), kind)
        for kind, log_points in fronts.items()
    )
    return Saving(
        kind=kind,
        than=other_kind,
        factor=math.exp(larger_log_size - smaller_log_size),
        error=math.exp(log_error),
    )
