"""Expressions as a `Function`, so that a formula is trained, stored and served as a network is."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kan_engine.arrays import as_array
from kan_engine.expressions import tensors
from kan_engine.kernels import tape
from kan_engine.networks.function import Function
from kan_engine.nn.derivatives import Linearization
from kan_engine.spec.expression import Expression, collect_constants, with_constants


class Formula(Function):
    """One expression per output, over inputs named `variables`. The weights are the constants."""

    def __init__(self, expressions: Sequence[Expression], variables: Sequence[str]) -> None:
        constants = collect_constants(expressions)
        weights = torch.tensor(list(constants.values()), dtype=torch.float64)
        super().__init__(len(variables), len(expressions), weights)
        self.variables = tuple(variables)
        self.constant_names = tuple(constants)
        self.tape = tape.compile_tape(expressions, variables)
        self._initial_expressions = tuple(expressions)

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """The expressions with the current weights as their constants."""
        values = dict(zip(self.constant_names, self.weights.tolist(), strict=True))
        return tuple(with_constants(tree, values) for tree in self._initial_expressions)

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        constants = dict(
            zip(self.constant_names, self.weights if weights is None else weights, strict=True)
        )
        variables = dict(zip(self.variables, x.unbind(dim=1), strict=True))
        outputs = (
            tensors.evaluate_expression(tree, variables, constants)
            for tree in self._initial_expressions
        )
        return torch.stack([output.to(x).expand(len(x)) for output in outputs], dim=1)

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if not x.is_cpu:
            return super().evaluate(x, weights)
        constants = as_array(self.weights if weights is None else weights)
        return torch.from_numpy(tape.run_tape(self.tape, constants, as_array(x.T)).T).to(x)

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        arrays = tape.differentiate_tape(self.tape, as_array(weights), as_array(x.T))
        values, input_jacobian, weight_jacobian = (
            torch.from_numpy(part).transpose(0, 1) for part in arrays
        )
        return Linearization(values.to(x), weight_jacobian.to(x), input_jacobian.to(x))
