"""What an optimiser provides to the training loop."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from kan_engine.archive import State
from kan_engine.optim.objective import Losses, PenalizedObjective


class StepResult(NamedTuple):
    weights: Tensor
    losses: list[float]
    """One for each step that was taken, without the penalty. The last is that of `weights`."""
    measured: Losses | None = None
    """Of `weights`, if the optimiser has computed them."""


class Optimizer(ABC):
    """An iterative minimiser. One instance can carry its state from stage to stage."""

    name: ClassVar[str]
    is_monotonic: ClassVar[bool] = True
    """Whether every step lowers the loss, so that a slow fall means convergence."""

    def __init__(self) -> None:
        self.state: State = {}
        """All that changes between steps, so that a checkpoint can hold it."""

    def begin_stage(self, steps: int) -> None:  # noqa: B027
        """Called before a stage of at most this many steps, whose loss may differ from the last."""

    def measure_losses(self, problem: PenalizedObjective, weights: Tensor) -> Losses:
        """Return the losses of the weights that a stage starts from."""
        return problem.measure_losses(weights)

    @abstractmethod
    def advance_weights(
        self, problem: PenalizedObjective, weights: Tensor, total_loss: float, max_steps: int
    ) -> StepResult | None:
        """Take from one to `max_steps` steps from weights whose penalised loss is `total_loss`.

        Returns None when no step helps. Never changes `weights` in place.
        """
