"""The interface between a network and the code that computes it."""

from abc import ABC, abstractmethod

from torch import Tensor

from kan_engine.kernels.plan import Plan
from kan_engine.nn.derivatives import CHUNK_ROWS, Linearization, Pullback, WeightPullback


class MemberBatch(ABC):
    """Networks of one architecture that are computed together, each on its own rows.

    Inputs are (members, rows, inputs) and weights are (members, weights).
    """

    grids: Tensor
    """(members, 2, nodes): the centre and radius of each node's grid, which depend on the seed."""

    @abstractmethod
    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the values, (members, rows, outputs)."""

    @abstractmethod
    def compute_jacobian(self, x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        """Write the Jacobian (members, weights, outputs, rows) to `out`, and return the values."""


class Backend(ABC):
    """Computes the values and derivatives of one layer stack. Arguments are as in `Function`."""

    plan: Plan | None = None
    """The layout for the compiled CPU loops, through which ODE rollouts call the network."""
    batch: MemberBatch | None = None
    """The stack as a batch of one member, if the backend can compute batches."""
    capturable: bool = False
    """Whether its calls neither read from nor copy to the device, as a CUDA graph requires."""
    chunk_rows: int = CHUNK_ROWS
    """The maximum number of rows to pass in one call."""

    @abstractmethod
    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor: ...

    @abstractmethod
    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]: ...

    @abstractmethod
    def differentiate_weights(
        self, x: Tensor, weights: Tensor
    ) -> tuple[Tensor, WeightPullback]: ...

    @abstractmethod
    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        """Return exact derivatives with the dtype of `x`."""

    def to_plan_weights(self, weights: Tensor) -> Tensor:
        """Return the weights in the order of `plan`, followed by any that came after them."""
        return weights
