"""The interface of everything that is trained: a map from rows to rows, with one weight vector."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from kan_engine.nn.derivatives import (
    CHUNK_ROWS,
    Linearization,
    Pullback,
    WeightPullback,
    differentiate_by_autograd,
)


class Function(nn.Module, ABC):
    """Maps (rows, inputs) to (rows, outputs).

    `forward` is the definition: plain PyTorch, differentiable, on any device. The other methods
    give the same numbers without a graph, and subclasses speed them up. Each takes the weights
    as an argument, so an optimiser can try weights without changing the function.
    """

    def __init__(self, input_count: int, output_count: int, weights: Tensor) -> None:
        super().__init__()
        self.input_count = input_count
        self.output_count = output_count
        self.weights = nn.Parameter(weights)

    @property
    def capturable(self) -> bool:
        """Whether its calls neither read from nor copy to the device, as a CUDA graph requires."""
        return False

    @property
    def chunk_rows(self) -> int:
        """The maximum number of rows to pass in one call, which bounds memory."""
        return CHUNK_ROWS

    @abstractmethod
    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor: ...

    @torch.no_grad()
    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        return self.forward(x, weights)

    def differentiate(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Pullback]:
        """Return the values and their pullback (vector-Jacobian product), callable only once."""
        return differentiate_by_autograd(self.forward, x, weights)

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        """Like `differentiate`, but the pullback returns only the weight gradient."""
        values, pullback = self.differentiate(x, weights)
        return values, lambda gradient: pullback(gradient)[0]

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        def evaluate_row(weights: Tensor, x: Tensor) -> Tensor:
            return self.forward(x[None], weights)[0]

        jacobians = torch.vmap(torch.func.jacrev(evaluate_row, argnums=(0, 1)), in_dims=(None, 0))
        weight_jacobian, input_jacobian = (
            jacobian.permute(2, 1, 0) for jacobian in jacobians(weights.detach(), x)
        )
        return Linearization(
            self.evaluate(x, weights), weight_jacobian.contiguous(), input_jacobian
        )

    def with_weights(self, weights: Tensor) -> Self:
        """Return a shallow copy with other `weights`."""
        clone = copy.copy(self)
        clone._parameters = {"weights": nn.Parameter(weights.detach())}
        return clone

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Deep-copy shared state before `to`, `cpu` or `float`, to protect shallow copies."""
        if fn(self.weights) is not self.weights:
            function_type = type(self)
            self.__dict__ = copy.deepcopy(
                {
                    name: value
                    for name, value in vars(self).items()
                    if not isinstance(getattr(function_type, name, None), cached_property)
                }
            )
        return super()._apply(fn, recurse)
