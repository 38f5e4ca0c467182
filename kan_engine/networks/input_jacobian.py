"""The derivatives of any function's outputs by its inputs, without those by its weights."""

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array, as_array
from kan_engine.kernels.jacobian.inputs import differentiate_inputs
from kan_engine.networks.ensemble import Ensemble
from kan_engine.networks.formula import Formula
from kan_engine.networks.function import Function
from kan_engine.networks.local_correction import LocalCorrection
from kan_engine.networks.network import Network


def compute_input_jacobian(function: Function, x: Tensor) -> tuple[Array, Array]:
    """Return the values (rows, outputs) and the Jacobian (inputs, outputs, rows) at CPU rows."""
    weights = function.weights.detach()
    if isinstance(function, LocalCorrection):
        values, jacobian = (
            function.base_weight * a for a in compute_input_jacobian(function.base, x)
        )
        return values + function.compute_corrections(x, jacobian=jacobian), jacobian
    if isinstance(function, Ensemble):
        values = np.zeros((len(x), function.output_count))
        jacobian = np.zeros((function.input_count, function.output_count, len(x)))
        for member, member_weight in zip(function.members, function.member_weights, strict=True):
            member_values, member_jacobian = compute_input_jacobian(member, x)
            values += member_weight * member_values
            jacobian += member_weight * member_jacobian
        return values, jacobian
    if isinstance(function, Network) and (plan := function.backend.plan):
        return differentiate_inputs(plan, x, function.backend.to_plan_weights(weights))
    if isinstance(function, Formula):
        linearization = function.linearize(x, weights)
        return linearization.values.numpy(), linearization.input_jacobian.numpy()
    return _differentiate_by_autograd(function, x, weights)


@torch.enable_grad()
def _differentiate_by_autograd(
    function: Function, x: Tensor, weights: Tensor
) -> tuple[Array, Array]:
    """Rows are independent, so the gradient of a column's sum holds each row's derivatives."""
    leaf = x.detach().requires_grad_()
    values = function.forward(leaf, weights)
    gradients = [
        torch.autograd.grad(total, leaf, retain_graph=True, materialize_grads=True)[0].T
        for total in values.sum(dim=0)
    ]
    return as_array(values), as_array(torch.stack(gradients, dim=1))
