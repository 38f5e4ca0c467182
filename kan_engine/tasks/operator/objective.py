"""The objective of the branch's correction network."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.networks.deep_operator import DeepOperator
from kan_engine.networks.function import Function
from kan_engine.networks.network import Network
from kan_engine.nn.derivatives import Linearization, WeightPullback
from kan_engine.optim.rows import Rows
from kan_engine.optim.squared_error import SquaredError
from kan_engine.tasks.operator.problem import BranchProblem, Examples

CHUNK_ROWS = 2_048


class ProjectedBranch(Function):
    """Multiplies a network's outputs by each sample's R, whose index is the last input."""

    def __init__(self, network: Network, factors: Tensor) -> None:
        super().__init__(network.input_count + 1, network.output_count, network.weights.detach())
        self.network = network
        self.factors = factors

    @property
    def capturable(self) -> bool:
        return self.network.capturable

    @property
    def chunk_rows(self) -> int:
        return CHUNK_ROWS

    def forward(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        weights = self.weights if weights is None else weights
        return self._multiply_factors(x, self.network(x[:, :-1], weights))

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        weights = self.weights if weights is None else weights
        return self._multiply_factors(x, self.network.evaluate(x[:, :-1].contiguous(), weights))

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        values, pullback = self.network.differentiate_weights(x[:, :-1].contiguous(), weights)
        return self._multiply_factors(x, values), lambda gradient: pullback(
            self._multiply_factors(x, gradient, is_transposed=True)
        )

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        values, by_weights, by_inputs = self.network.linearize(x[:, :-1].contiguous(), weights)
        factors = self.factors[x[:, -1].long()]
        by_inputs = torch.cat([by_inputs, torch.zeros_like(by_inputs[:1])])
        jacobians = (
            torch.einsum("rjk,wkr->wjr", factors, each) for each in (by_weights, by_inputs)
        )
        return Linearization(
            self._multiply_factors(x, values), *(j.contiguous() for j in jacobians)
        )

    def _multiply_factors(self, x: Tensor, values: Tensor, is_transposed: bool = False) -> Tensor:
        factors = self.factors if is_transposed else self.factors.mT
        if len(factors) == 1:
            return values @ factors[0]
        return torch.bmm(values[:, None], factors[x[:, -1].long()])[:, 0]


def build_objective(
    problem: BranchProblem,
    operator: DeepOperator,
    network: Network,
    training: Examples,
    validation: Examples | None,
) -> SquaredError:
    """Return the loss of `network` as the correction to the linear map of `operator`."""
    like, linear_operator = network.weights, operator._replace(correction=None)

    def build_rows(examples: Examples) -> Rows:
        residuals = problem.compute_residuals(linear_operator, examples)
        arrays = (
            np.column_stack([examples.features, examples.factor_indices]),
            residuals / operator.correction_scale,
            np.sqrt(examples.weights)[:, None],
        )
        return Rows(*(torch.from_numpy(each).to(like) for each in arrays))

    scalings = [problem.dataset.scalings[name] for name in problem.dataset.task.targets]
    target_variance = float(np.mean([scaling.scale**2 for scaling in scalings]))
    return SquaredError(
        ProjectedBranch(network, torch.from_numpy(problem.factors).to(like)),
        build_rows(training),
        validation and build_rows(validation),
        loss_scale=target_variance * operator.correction_scale**2 * network.output_count,
    )
