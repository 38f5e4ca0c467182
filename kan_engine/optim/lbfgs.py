"""L-BFGS on the full batch, with a line search for the weak Wolfe conditions."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from kan_engine.backends.replay import GraphedFunction
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.optim.objective import Losses, PenalizedObjective
from kan_engine.optim.optimizer import Optimizer, StepResult

MAX_HISTORY_LENGTH = 50
MAX_HISTORY_ELEMENTS = 20_000_000
"""Large networks keep a shorter history, to stay within this many numbers."""
MAX_LINE_SEARCH_STEPS = 25


class _History(NamedTuple):
    """The latest steps s and gradient changes y, oldest first."""

    steps: Tensor
    changes: Tensor
    products: Tensor
    """The upper triangle of s y'."""

    def compute_direction(self, gradient: Tensor, scales: Tensor) -> Tensor:
        """The two-loop recursion as two triangular solves, so that its cost is a few calls."""
        s, y, products = self
        if not len(s):
            return -scales * gradient / (gradient @ (scales * gradient)).sqrt().clamp(min=1.0)
        alpha = torch.linalg.solve_triangular(products, (s @ gradient)[:, None], upper=True)[:, 0]
        r = scales * (gradient - alpha @ y) * (products[-1, -1] / (y[-1] @ (scales * y[-1])))
        target = products.diagonal() * alpha - y @ r
        beta = torch.linalg.solve_triangular(products.T, target[:, None], upper=False)[:, 0]
        return -(r + beta @ s)

    def append_pair(self, step: Tensor, change: Tensor) -> "_History":
        older = self.keep_latest(_get_capacity(len(step)) - 1)
        s, y = torch.cat([older.steps, step[None]]), torch.cat([older.changes, change[None]])
        products = s.new_zeros(len(s), len(s))
        products[:-1, :-1], products[:, -1] = older.products, s @ change
        return _History(s, y, products)

    def keep_latest(self, count: int) -> "_History":
        return _History(self.steps[-count:], self.changes[-count:], self.products[-count:, -count:])

    def pad_to_capacity(self) -> "_History":
        """Prepend zero pairs, which do not change the direction. A graph needs fixed shapes."""
        missing = _get_capacity(self.steps.shape[1]) - len(self.steps)
        if not missing:
            return self
        products = pad(self.products, (missing, 0, missing, 0))
        products.diagonal()[:missing].fill_(1.0)
        s, y = (pad(part, (0, 0, missing, 0)) for part in self[:2])
        return _History(s, y, products)


class _Trial(NamedTuple):
    """One point of the line search."""

    weights: Tensor
    gradient: Tensor
    get_history: Callable[[], _History]
    """Returns the history that follows if this point is accepted."""
    loss: float
    penalty: float
    initial_slope: float
    """The directional derivative at step length 0, and `slope` that at this point."""
    slope: float


class Lbfgs(Optimizer):
    """Given the function, it scales each layer's steps by the layer's shape.

    The curvature along a layer's weights is proportional to its input count over its width, which
    a short history is slow to estimate.
    """

    name = "lbfgs"

    def __init__(self, function: Function | None = None) -> None:
        super().__init__()
        layers = function.layers if isinstance(function, Network) else ()
        shapes = [
            torch.full((layer.weight_count,), layer.width / layer.input_count) for layer in layers
        ]
        self._layer_scales = torch.cat([torch.zeros(0), *shapes])
        self._preconditioner: Tensor | None = None
        self._graphed_trial: GraphedFunction | None = None

    def begin_stage(self, steps: int) -> None:
        self.state, self._preconditioner, self._graphed_trial = {}, None, None

    def advance_weights(
        self, problem: PenalizedObjective, weights: Tensor, total_loss: float, max_steps: int
    ) -> StepResult | None:
        if not self.state:
            self._reset_history(problem.compute_gradient(weights)[1])
        gradient = self.state["gradient"]
        history = _History(*(self.state[name] for name in _History._fields))
        is_graphed = problem.capturable and len(history.steps) > 0
        prepare = self._prepare_graphed_trials if is_graphed else self._prepare_trials
        accepted = _search_line(prepare(problem, weights, gradient, history), total_loss)
        if accepted:
            self.state = {"gradient": accepted.gradient} | accepted.get_history()._asdict()
            measured = Losses(
                accepted.loss,
                accepted.penalty,
                problem.objective.compute_validation_loss(accepted.weights),
            )
            return StepResult(accepted.weights, [accepted.loss], measured)
        if len(history.steps):
            self._reset_history(gradient)
            return self.advance_weights(problem, weights, total_loss, max_steps)
        return None

    def _prepare_trials(
        self, problem: PenalizedObjective, weights: Tensor, gradient: Tensor, history: _History
    ) -> Callable[[float], _Trial]:
        direction = history.compute_direction(gradient, self._get_scales(gradient))
        initial_slope = float(gradient @ direction)

        def try_length(length: float) -> _Trial:
            point = weights + length * direction
            loss, new_gradient = problem.compute_gradient(point)

            def get_history() -> _History:
                pair = point - weights, new_gradient - gradient
                return history if _lacks_curvature(*pair) else history.append_pair(*pair)

            scalars = float(loss), problem.compute_penalty(point), initial_slope
            return _Trial(
                point, new_gradient, get_history, *scalars, float(new_gradient @ direction)
            )

        return try_length

    def _prepare_graphed_trials(
        self, problem: PenalizedObjective, weights: Tensor, gradient: Tensor, history: _History
    ) -> Callable[[float], _Trial]:
        """Each trial is one graph replay and one host read."""
        if self._graphed_trial is None:
            scales = self._get_scales(gradient)
            self._graphed_trial = GraphedFunction(partial(_compute_trial, problem, scales))
        compute, padded = self._graphed_trial, history.pad_to_capacity()

        def try_length(length: float) -> _Trial:
            arguments = weights, gradient, weights.new_full((), length), *padded
            point, new_gradient, summary, *updated = compute(*arguments)
            lacks_curvature, *scalars = summary.tolist()

            def get_history() -> _History:
                count = len(history.steps) + 1
                return history if lacks_curvature else _History(*updated).keep_latest(count)

            return _Trial(point, new_gradient, get_history, *scalars)

        return try_length

    def _get_scales(self, gradient: Tensor) -> Tensor:
        if self._preconditioner is None:
            # Any weights after the network's, such as a known term's constants, are not scaled.
            missing = len(gradient) - len(self._layer_scales)
            self._preconditioner = pad(self._layer_scales.to(gradient), (0, missing), value=1.0)
        return self._preconditioner

    def _reset_history(self, gradient: Tensor) -> None:
        empty = gradient.new_zeros(0, len(gradient))
        history = _History(empty, empty, gradient.new_zeros(0, 0))
        self.state = {"gradient": gradient} | history._asdict()


def _search_line(try_length: Callable[[float], _Trial], total_loss: float) -> _Trial | None:
    """Return the longest trial with sufficient decrease from the penalised loss `total_loss`."""
    low, high, length, accepted = 0.0, math.inf, 1.0, None
    for _ in range(MAX_LINE_SEARCH_STEPS):
        trial = try_length(length)
        if not trial.initial_slope < 0:
            break
        if trial.loss + trial.penalty < total_loss + 1e-4 * length * trial.initial_slope:
            low, accepted = length, trial
            if trial.slope >= 0.9 * trial.initial_slope:
                break
        else:
            high = length
        length = 2 * length if high == math.inf else low + 0.4 * (high - low)
    return accepted


def _compute_trial(
    problem: PenalizedObjective,
    scales: Tensor,
    weights: Tensor,
    gradient: Tensor,
    length: Tensor,
    *parts: Tensor,
) -> tuple[Tensor, ...]:
    """All the device's work for one trial, including the history update in case it is accepted."""
    history = _History(*parts)
    direction = history.compute_direction(gradient, scales)
    point = weights + length * direction
    loss, new_gradient = problem.compute_gradient(point)
    penalty = problem.penalty.compute_loss(point) if problem.penalty else torch.zeros_like(loss)
    pair = point - weights, new_gradient - gradient
    scalars = _lacks_curvature(*pair), loss, penalty, gradient @ direction, new_gradient @ direction
    summary = torch.stack([scalar.double() for scalar in scalars])
    return point, new_gradient, summary, *history.append_pair(*pair)


def _lacks_curvature(step: Tensor, change: Tensor) -> Tensor:
    return step @ change <= 1e-10 * step.norm() * change.norm()


def _get_capacity(weight_count: int) -> int:
    return max(3, min(MAX_HISTORY_LENGTH, MAX_HISTORY_ELEMENTS // (2 * weight_count)))
