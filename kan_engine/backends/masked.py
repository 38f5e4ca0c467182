"""A backend for a pruned network: the whole network's backend, with removed weights at zero."""

from torch import Tensor

from kan_engine.backends.base import Backend
from kan_engine.nn.derivatives import Linearization, Pullback, WeightPullback


class MaskedBackend(Backend):
    """`indices` locates each remaining weight among the `weight_count` of the whole network."""

    def __init__(self, base_backend: Backend, indices: Tensor, weight_count: int) -> None:
        self.plan, self.capturable = base_backend.plan, base_backend.capturable
        self._base_backend, self._indices, self._weight_count = base_backend, indices, weight_count

    def to_plan_weights(self, weights: Tensor) -> Tensor:
        active_count = len(self._indices)
        expanded = weights.new_zeros(self._weight_count + len(weights) - active_count)
        expanded[self._weight_count :] = weights.detach()[active_count:]
        return expanded.index_copy_(0, self._indices, weights.detach()[:active_count])

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._base_backend.evaluate(x, self.to_plan_weights(weights))

    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
        values, base_pullback = self._base_backend.differentiate(x, self.to_plan_weights(weights))

        def pullback(cotangent: Tensor) -> tuple[Tensor, Tensor]:
            weight_gradient, input_gradient = base_pullback(cotangent)
            return weight_gradient[self._indices], input_gradient

        return values, pullback

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        values, pullback = self._base_backend.differentiate_weights(
            x, self.to_plan_weights(weights)
        )
        return values, lambda cotangent: pullback(cotangent)[self._indices]

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        linearization = self._base_backend.linearize(x, self.to_plan_weights(weights))
        return linearization._replace(weight_jacobian=linearization.weight_jacobian[self._indices])
