"""Solve a PDE window by window in time, where one network cannot cover the whole time axis."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kan_engine.data.pde_scaling import PdeScaling
from kan_engine.models.pde import PdeModel
from kan_engine.spec.lineage import make_mismatch_error
from kan_engine.tasks.pde.architectures import (
    Architecture,
    DeepArchitecture,
    GivenArchitecture,
    SeparableArchitecture,
    recognize_architecture,
)
from kan_engine.tasks.pde.scale_estimation import estimate_scaling
from kan_engine.tasks.pde.search import WindowSearch
from kan_engine.tasks.pde.solution import Solution
from kan_engine.tasks.pde.trial import TrainingContext

WINDOW_DIVISOR = 3
MIN_DIVISION_GAIN = 3.0
"""If no length is promising, a shorter window must lower the residual by this factor."""
MAX_EASY_RESIDUAL = 3e-5
"""The window after one whose race ends below this is longer."""


def solve_windows(context: TrainingContext) -> list[WindowSearch]:
    """Return the finished search of each window, starting at the initial time."""
    if isinstance(context.job.parent, PdeModel):
        return _continue_windows(context, context.job.parent)
    return _TimeMarching(context).solve_windows()


class _TimeMarching:
    """Positions on the time axis are fractions of it, measured from the initial time."""

    def __init__(self, context: TrainingContext) -> None:
        self.context, self.problem, spec = context, context.problem, context.job.spec
        self.scaling = estimate_scaling(self.problem, context.measured)
        self.architectures = _list_architectures(context)
        is_size_fixed = (spec.network and spec.network.layers) or spec.training.max_parameters
        is_divisible = self.problem.time_axis is not None and not is_size_fixed
        self.min_length = 1 / self.problem.config.search.max_windows if is_divisible else 1.0
        self.searches: list[WindowSearch] = []
        self.position = 0.0

    def solve_windows(self) -> list[WindowSearch]:
        length, progress = 1.0, self.context.job.progress
        while (remaining := 1 - self.position) > 1e-9:
            # Equal windows leave no short one at the end.
            count = 1 if progress.stop_reason else math.ceil(remaining / length - 1e-6)
            with progress.limit_fraction(1 / count):
                search = self._choose_window(remaining / count)
            length = search.fraction * (1 + (search.best.score < MAX_EASY_RESIDUAL))
            with progress.limit_fraction(min(search.fraction / remaining, 1.0)):
                search.refine_best()
            self.searches.append(search)
            self.position += search.fraction
        return self.searches

    def _choose_window(self, length: float) -> WindowSearch:
        """Shorten the window until its race is promising, unless shortening does not help."""
        previous = [self.searches[-1].best.architecture] if self.searches else self.architectures
        attempts = [self._race_window(length, previous)]
        while length / WINDOW_DIVISOR >= self.min_length:
            if self.context.job.progress.stop_reason:
                break
            if attempts[-1].is_promising:
                return attempts[-1]
            length /= WINDOW_DIVISOR
            attempts.append(self._race_window(length, self.architectures))
        if (
            len(attempts) > 1
            and not self.context.job.progress.stop_reason
            and attempts[-1].is_promising
        ):
            return attempts[-1]
        # The difficulty is not the window's length: it may be a discontinuous condition.
        self.min_length = max(self.min_length, attempts[0].fraction if len(attempts) > 1 else 0)
        best_score = min(each.best.score for each in attempts)
        return next(each for each in attempts if each.best.score <= MIN_DIVISION_GAIN * best_score)

    def _race_window(self, length: float, architectures: Sequence[Architecture]) -> WindowSearch:
        problem = self.problem
        previous = self.searches[-1].best.solution if self.searches else None
        window = problem.create_window(self._restrict_scaling(length, previous), previous)
        label = f"window {len(self.searches) + 1}: " if length < 1 else ""
        search = WindowSearch(self.context, window, length, label)
        search.race_architectures(architectures, problem.initial_values, previous is None)
        self.scaling = replace(search.window.scaling, limits=self.scaling.limits)
        return search

    def _restrict_scaling(self, length: float, previous: Solution | None) -> PdeScaling:
        if (axis := self.problem.time_axis) is None:
            return self.scaling
        first, last = limits = self.scaling.limits[axis]
        is_forward = self.problem.initial_time == first
        first, last = limits if is_forward else limits[::-1]
        start = previous.scaling.limits[axis][is_forward] if previous else first
        fraction = self.position + length
        end = last if fraction > 1 - 1e-9 else first + fraction * (last - first)
        return self.scaling.with_limits(axis, min(start, end), max(start, end))


def _continue_windows(context: TrainingContext, parent: PdeModel) -> list[WindowSearch]:
    """Train the parent's networks further, on this task's equations."""
    problem, windows = context.problem, parent.windows
    axis, total = problem.time_axis, parent.scaling.limits[problem.time_axis or 0]
    if len(windows) > 1 and (
        axis is None or problem.system.coordinates[axis] != parent.report.time
    ):
        raise make_mismatch_error(
            f"The parent has {len(windows)} windows in {parent.report.time}, so it can only "
            "continue on an initial value problem in that coordinate, without measurements."
        )
    if axis is not None and problem.initial_time != total[0]:
        windows = windows[::-1]
    fitted = {name: estimate.value for name, estimate in parent.report.constants.items()}
    starts = problem.initial_constants | fitted | problem.task.guesses
    constants = problem.to_tensor([starts[name] for name in problem.constant_names])
    constants = constants.clamp(problem.lower_bounds, problem.upper_bounds)
    searches: list[WindowSearch] = []
    for index, (network, scaling) in enumerate(windows):
        window = problem.create_window(scaling, searches[-1].best.solution if searches else None)
        lower, upper = scaling.limits[axis or 0]
        label = f"window {index + 1}: " if len(windows) > 1 else ""
        search = WindowSearch(context, window, (upper - lower) / (total[1] - total[0]), label)
        network = network.with_weights(network.weights).to(problem.device)
        search.add_trial(recognize_architecture(network.spec), network, constants)
        with context.job.progress.limit_fraction(1 / (len(windows) - index)):
            search.refine_best()
        searches.append(search)
    return searches


def _list_architectures(context: TrainingContext) -> list[Architecture]:
    network, max_parameters = context.job.spec.network, context.job.spec.training.max_parameters
    if network and network.layers:
        return [GivenArchitecture(network)]
    deep = DeepArchitecture(network, max_parameters or math.inf)
    return [deep] if network or max_parameters else [SeparableArchitecture(), deep]
