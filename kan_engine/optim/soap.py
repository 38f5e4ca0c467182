"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., 2024)."""

import torch
from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.optim.adam import Adam

MOMENTUM = 0.95
SECOND_MOMENT_DECAY = 0.99
EPSILON = 1e-8
MAX_DIRECTION = 2.0
"""Adam's own bound, which fails here when a basis rotates away from its second moments."""
BASIS_UPDATE_INTERVAL = 20
INITIAL_BASIS_UPDATES = 10
"""The bases are updated at each of the first steps, while the statistics change quickly."""
MAX_PRECONDITIONED_SIZE = 512
"""A longer side of a weight matrix keeps the identity basis."""


class Soap(Adam):
    """Preconditions each layer's weight matrix on both sides, with decoupled weight decay.

    It suits networks with many outputs, where a Levenberg-Marquardt step is too expensive. The
    gradient is normalised, so the steps do not shrink as the loss falls by orders of magnitude.
    """

    name = "soap"

    def __init__(
        self,
        network: Network,
        batch_size: int,
        *,
        seed: int = 0,
        learning_rate: float | None = None,
        rate_factor: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        """`rate_factor` multiplies `learning_rate`, or Adam's schedule if that is None."""
        super().__init__(learning_rate, batch_size, seed)
        self.rate_factor = rate_factor
        self.weight_decay = weight_decay
        self._weight_counts = network.weight_counts
        self._column_counts = [
            layer.sum_count if isinstance(layer, KanLayer) else layer.width
            for layer in network.layers
        ]

    def update_weights(self, weights: Tensor, gradient: Tensor) -> None:
        mean, square = self.get_moments(weights)
        self.state["step"] += 1
        step, rate = self.state["step"], self.rate_factor * self.get_learning_rate()
        gradient = gradient / gradient.norm().clamp(min=1e-30)
        mean.lerp_(gradient, 1 - MOMENTUM)
        weights.mul_(1 - rate * self.weight_decay)
        step_size = rate * (1 - SECOND_MOMENT_DECAY**step) ** 0.5 / (1 - MOMENTUM**step)
        layers = zip(*map(self._split_matrices, (weights, gradient, mean, square)), strict=True)
        for index, (matrix, layer_gradient, layer_mean, layer_square) in enumerate(layers):
            bases = [
                self._update_basis(f"{index}.left", layer_gradient, layer_square),
                self._update_basis(f"{index}.right", layer_gradient.T, layer_square.T),
            ]
            transposes = [None if basis is None else basis.T for basis in bases]
            rotated_gradient = _rotate_matrix(layer_gradient, *bases)
            layer_square.lerp_(rotated_gradient.square(), 1 - SECOND_MOMENT_DECAY)
            direction = _rotate_matrix(layer_mean, *bases) / layer_square.sqrt().add_(EPSILON)
            direction.clamp_(-MAX_DIRECTION, MAX_DIRECTION)
            matrix.sub_(_rotate_matrix(direction, *transposes), alpha=step_size)

    def _split_matrices(self, vector: Tensor) -> list[Tensor]:
        parts = zip(vector.split(self._weight_counts), self._column_counts, strict=True)
        return [part.view(-1, column_count) for part, column_count in parts]

    def _update_basis(self, key: str, gradient: Tensor, square: Tensor) -> Tensor | None:
        """Return the eigenvectors of the running mean of `gradient @ gradient.T`."""
        if len(gradient) > MAX_PRECONDITIONED_SIZE:
            return None
        state, statistic_key, basis_key = self.state, f"{key}.statistic", f"{key}.basis"
        if statistic_key not in state:
            state[statistic_key] = (1 - SECOND_MOMENT_DECAY) * gradient @ gradient.T
            vectors = torch.linalg.eigh(state[statistic_key].double().nan_to_num(0, 0, 0))[1]
            state[basis_key] = vectors.flip(1).to(gradient).contiguous()
        else:
            state[statistic_key].addmm_(
                gradient, gradient.T, beta=SECOND_MOMENT_DECAY, alpha=1 - SECOND_MOMENT_DECAY
            )
            if state["step"] < INITIAL_BASIS_UPDATES or state["step"] % BASIS_UPDATE_INTERVAL == 0:
                # One step of orthogonal iteration, with the second moments kept in the same order.
                product = state[statistic_key] @ state[basis_key]
                order = (state[basis_key] * product).sum(dim=0).argsort(descending=True)
                square.copy_(square[order])
                state[basis_key] = torch.linalg.qr(product[:, order])[0].contiguous()
        basis: Tensor = state[basis_key]
        return basis


def _rotate_matrix(matrix: Tensor, left: Tensor | None, right: Tensor | None) -> Tensor:
    """Return `left.T @ matrix @ right`, where None is the identity."""
    matrix = matrix if left is None else left.T @ matrix
    return matrix if right is None else matrix @ right
