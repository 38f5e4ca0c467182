"""What is minimised: an objective from the data, and optionally a penalty on the weights."""

from abc import ABC, abstractmethod
from functools import reduce
from operator import add
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from kan_engine.optim.quadratic import Quadratic, add_shift


class Losses(NamedTuple):
    """The training loss, penalty and validation loss of one weight vector."""

    training: float
    penalty: float
    validation: float | None


class Objective(ABC):
    """A mean loss as a function of one weight vector.

    It keeps no state that depends on earlier calls, since a resumed run skips them.
    """

    row_count: int
    """How many units (rows, or pieces of trajectory) Adam draws its batches from."""
    loss_scale: float = 1.0
    """Turns a loss into the user's units, for reports."""
    capturable: bool = False
    """Whether `compute_gradient` makes no host-device transfer, as a CUDA graph requires."""

    @abstractmethod
    def compute_loss(self, weights: Tensor) -> float: ...

    @abstractmethod
    def compute_gradient(
        self, weights: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss and its gradient, over all rows or over those that `batch` indexes."""

    @abstractmethod
    def linearize(self, weights: Tensor) -> Quadratic:
        """Return the Gauss-Newton model of the loss."""

    def compute_validation_loss(self, weights: Tensor) -> float | None:
        """Return the loss on the validation rows, or None if there are none."""
        return None


class Penalty(ABC):
    """A term added to the loss."""

    is_quadratic_form: bool = False
    """Whether it is w'Aw, where `compute_half_hessian` gives the constant matrix A."""
    capturable: bool = False
    """See `Objective.capturable`."""

    @abstractmethod
    def compute_loss(self, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        """Half of the gradient."""

    @abstractmethod
    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        """Half of a positive semi-definite Hessian: a matrix, its diagonal, or a scalar."""


class Ridge(Penalty):
    """w'Aw, where A is a scalar tensor, a diagonal or a symmetric matrix."""

    capturable = True

    def __init__(self, strength: Tensor) -> None:
        self.strength = strength

    def compute_loss(self, weights: Tensor) -> Tensor:
        return weights @ self.compute_half_gradient(weights)

    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        return self.strength @ weights if self.strength.dim() == 2 else self.strength * weights

    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        return self.strength


class PenalizedObjective(NamedTuple):
    """An objective plus a penalty, as the optimisers see them."""

    objective: Objective
    penalty: Penalty | None

    @property
    def capturable(self) -> bool:
        return self.objective.capturable and (self.penalty is None or self.penalty.capturable)

    def measure_losses(self, weights: Tensor, loss: float | None = None) -> Losses:
        """`loss` is the objective's, if it is already known."""
        loss = self.objective.compute_loss(weights) if loss is None else loss
        return Losses(
            loss, self.compute_penalty(weights), self.objective.compute_validation_loss(weights)
        )

    def compute_penalty(self, weights: Tensor) -> float:
        return float(self.penalty.compute_loss(weights)) if self.penalty else 0.0

    def compute_total_loss(self, weights: Tensor) -> float:
        return self.objective.compute_loss(weights) + self.compute_penalty(weights)

    def compute_gradient(
        self, weights: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The objective's loss alone, and the gradient of the total."""
        loss, gradient = self.objective.compute_gradient(weights, batch)
        if self.penalty:
            gradient = gradient.add(self.penalty.compute_half_gradient(weights), alpha=2)
        return loss, gradient


class LeadingWeightsPenalty(Penalty):
    """Penalties on the first `weight_count` unknowns. Later ones are unpenalised."""

    def __init__(self, weight_count: int, *penalties: Penalty) -> None:
        self.weight_count = weight_count
        self.penalties = penalties
        self.capturable = all(part.capturable for part in penalties)

    def compute_loss(self, weights: Tensor) -> Tensor:
        return reduce(
            add, (part.compute_loss(weights[: self.weight_count]) for part in self.penalties)
        )

    def compute_half_gradient(self, weights: Tensor) -> Tensor:
        half_gradient = reduce(
            add,
            (part.compute_half_gradient(weights[: self.weight_count]) for part in self.penalties),
        )
        return pad(half_gradient, (0, len(weights) - self.weight_count))

    def compute_half_hessian(self, weights: Tensor) -> Tensor:
        """Return the half Hessian, with one last row of zeros for all unpenalised unknowns."""
        parts = (part.compute_half_hessian(weights[: self.weight_count]) for part in self.penalties)
        first, *rest = sorted(parts, key=Tensor.dim, reverse=True)
        half_hessian = reduce(add_shift if first.dim() == 2 else add, rest, first)
        if len(weights) == self.weight_count:
            return half_hessian
        half_hessian = (
            half_hessian if half_hessian.dim() else half_hessian.expand(self.weight_count)
        )
        return pad(half_hessian, (0, 1) * half_hessian.dim())
