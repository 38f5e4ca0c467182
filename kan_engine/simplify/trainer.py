"""The interface through which the editor trains and scores a network."""

from typing import Protocol

from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.optim.objective import Penalty


class EditTrainer(Protocol):
    """Trains and scores edited networks. A shallow copy must be a valid snapshot of its state."""

    x: Tensor
    """The network's inputs for all training rows, (rows, inputs)."""
    penalty_scale: float
    """The approximate loss of a unit error in the outputs. Penalties are multiplied by it."""

    def train_network(
        self, network: Network, steps: int | None, stage: str, penalty: Penalty | None
    ) -> Tensor:
        """Return trained weights. `steps` counts Levenberg-Marquardt steps; None is a full run."""

    def compute_error(self, network: Network) -> float:
        """Return the root mean loss in scaled units, including any held-out data."""
