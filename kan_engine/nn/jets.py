"""Taylor-mode differentiation of layers with respect to the coordinates of a PDE.

A jet is a truncated multivariate Taylor series. Its first dimension, the channel, lists the
coefficients: the derivative with the multi-index `orders`, divided by the factorials of `orders`.
"""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import product
from math import factorial, prod
from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.dense import ACTIVATIONS, DenseLayer
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.nn.layers.mult import MultLayer
from kan_engine.spec.pde_equations import Orders


class JetSpace:
    """The channels of some derivatives and of every lower one. Channel 0 is the value."""

    def __init__(self, coordinate_count: int, derivatives: Iterable[Orders] = ()) -> None:
        lower_orders = {
            lower
            for orders in ((0,) * coordinate_count, *derivatives)
            for lower in product(*(range(order + 1) for order in orders))
        }
        self.channels = tuple(sorted(lower_orders, key=lambda orders: (sum(orders), orders)))
        self.max_order = sum(self.channels[-1])
        self.products = tuple(
            (left, right, self.channels.index(total))
            for (left, first), (right, second) in product(enumerate(self.channels), repeat=2)
            if (total := tuple(map(sum, zip(first, second, strict=True)))) in lower_orders
        )
        """Triples of channels: the first times the second contributes to the third."""

    def get_factorial(self, orders: Orders) -> int:
        """Return the factor from a channel's coefficient to its derivative."""
        return prod(map(factorial, orders))

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the truncated product of two jets."""
        terms: list[list[Tensor]] = [[] for _ in self.channels]
        for left_channel, right_channel, channel in self.products:
            terms[channel].append(left[left_channel] * right[right_channel])
        return torch.stack([reduce(torch.add, each) for each in terms])

    def compose(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return the jet of `function(x)`. It acts on each element, and may append a dimension."""
        # The increment's value is 0 but keeps its graph, so one more term gives exact gradients.
        max_order = self.max_order + x.requires_grad
        value, *derivatives = _compute_derivatives(function, x[0], max_order)
        x = x[..., None] if value.dim() == x.dim() else x
        power = increment = torch.cat([x[:1] - x[:1].detach(), x[1:]])
        result = torch.cat([value[None], value.new_zeros(len(x) - 1, *value.shape)])
        for order, derivative in enumerate(derivatives, start=1):
            power = self.multiply(power, increment) if order > 1 else power
            result = result + power * (derivative / factorial(order))
        return result


class LayerJets(NamedTuple):
    """One layer's pass. Each tensor begins with the dimensions (channels, rows)."""

    features: Tensor
    """(..., inputs, features)"""
    edges: Tensor
    """(..., inputs, sums), which is linear in the weights."""
    nodes: Tensor
    """(..., width)"""


def propagate_jets(space: JetSpace, layer: Layer, x: Tensor, weights: Tensor) -> LayerJets:
    """Apply a layer to the jets `x`, (channels, rows, inputs)."""
    if isinstance(layer, DenseLayer):
        bias_input = torch.zeros_like(x[..., :1])
        bias_input[0] = 1
        features = torch.cat([x, bias_input], dim=-1)[..., None]
        edges = features * layer.reshape_weights(weights)
        nodes = space.compose(ACTIVATIONS[layer.activation][0], edges.sum(dim=2))
        return LayerJets(features, edges, nodes)
    assert isinstance(layer, KanLayer)
    features = space.compose(layer.features, x)
    edges = torch.einsum("crif,ifs->cris", features, layer.reshape_weights(weights))
    if isinstance(layer, LeanLayer):
        factors, addends = edges.tensor_split([layer.multiplied_count], dim=2)
        nodes = reduce(space.multiply, factors.unbind(dim=2)) + addends.sum(dim=2)
    elif isinstance(layer, MultLayer):
        sums, factors = edges.sum(dim=2).tensor_split([layer.additive_count], dim=2)
        groups = [factors[..., index :: layer.order] for index in range(layer.order)]
        nodes = torch.cat([sums, reduce(space.multiply, groups)], dim=2)
    else:
        nodes = edges.sum(dim=2)
    return LayerJets(features, edges, nodes)


def _compute_derivatives(
    function: Callable[[Tensor], Tensor], x: Tensor, max_order: int
) -> list[Tensor]:
    """Return the derivatives of orders 0 to `max_order`, without a graph.

    A pullback is linear in its cotangent, so differentiating it by that cotangent gives the
    derivative of every output element at once.
    """
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        derivatives = [function(x)]
        cotangent = torch.zeros_like(derivatives[0]).requires_grad_()
        for _ in range(max_order):
            pulled = _differentiate((derivatives[-1] * cotangent).sum(), x)
            derivatives.append(_differentiate(pulled.sum(), cotangent))
    return [derivative.detach() for derivative in derivatives]


def _differentiate(total: Tensor, leaf: Tensor) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(total, leaf, create_graph=True, materialize_grads=True)[0]
