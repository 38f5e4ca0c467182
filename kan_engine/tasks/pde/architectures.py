"""The networks that a PDE search tries, and how each grows without changing its function."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from kan_engine.networks.grid_extension import extend_grid
from kan_engine.networks.network import Network
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.spec.network import AddSpec, DenseSpec, LeanSpec, NetworkSpec

GRID_LIMIT = 1.5
"""A separable network's RBF centres extend this far, since accuracy falls near the last ones."""


class Architecture(ABC):
    """A family of networks. `x` is a sample (rows, inputs) of the scaled domain."""

    name: ClassVar[str]
    min_rounds: ClassVar[int]
    """Of its first stage, before a plateau counts as a stall."""
    race_rounds: ClassVar[int]
    """The most rounds of its first stage."""
    stall_rounds: ClassVar[int] = 4
    """The rounds over which its progress is measured."""

    @abstractmethod
    def build_network(self, x: Tensor, output_count: int, seed: int) -> Network: ...

    def grow_network(self, network: Network, x: Tensor, factor: float, seed: int) -> Network | None:
        """Return a larger network with the same function, or None if the size is fixed."""
        return None


class GivenArchitecture(Architecture):
    name, min_rounds, race_rounds = "given", 16, 40

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec = spec

    def build_network(self, x: Tensor, output_count: int, seed: int) -> Network:
        return Network.build(self.spec, x, output_count, seed)


class DeepArchitecture(Architecture):
    """Three narrow AddKAN layers on a coarse grid. Composition resolves shocks and thin layers."""

    name, min_rounds, race_rounds = "deep", 10, 16

    def __init__(self, template: NetworkSpec | None, max_parameters: float) -> None:
        """`template` has the basis that the run asks for."""
        self.template = template or NetworkSpec(grid=4)
        self.max_parameters = max_parameters

    def build_network(self, x: Tensor, output_count: int, seed: int) -> Network:
        # Hidden nodes drift while they train, so their grids need a bounded input.
        normalizer = self.template.normalizer or "tanh"
        for width in range(max(5, x.shape[1] + 3, output_count + 2), 0, -1):
            layers = (*[AddSpec(width=width)] * 3, AddSpec())
            spec = self.template.model_copy(update={"layers": layers, "normalizer": normalizer})
            if spec.count_parameters(x.shape[1], output_count).parameters <= self.max_parameters:
                break
        return Network.build(spec, x, output_count, seed)

    def grow_network(self, network: Network, x: Tensor, factor: float, seed: int) -> Network:
        return widen_network(network, x, factor, seed)


class SeparableArchitecture(Architecture):
    """A sum of products of one fine-grid edge for each input. It resolves high frequencies."""

    name, min_rounds, race_rounds = "separable", 3, 8
    stall_rounds = 2
    INITIAL_GRID = 36

    def build_network(self, x: Tensor, output_count: int, seed: int) -> Network:
        products = LeanSpec(width=3 + output_count, multiplied=x.shape[1])
        spec = NetworkSpec(
            grid=self.INITIAL_GRID, spread=1.5, normalizer="none", layers=(products, DenseSpec())
        )
        return Network.build(spec, _add_margin(x), output_count, seed)

    def grow_network(self, network: Network, x: Tensor, factor: float, seed: int) -> Network:
        x, grid = _add_margin(x), round(factor * network.spec.grid)
        return widen_network(extend_grid(network, grid, x), x, factor, seed)


def recognize_architecture(spec: NetworkSpec) -> Architecture:
    """Return the family in which a parent model's network can grow."""
    match spec.layers:
        case (LeanSpec(), DenseSpec()) if spec.grid >= SeparableArchitecture.INITIAL_GRID:
            return SeparableArchitecture()
        case (AddSpec(), AddSpec(), AddSpec(), AddSpec()):
            return DeepArchitecture(spec, math.inf)
    return GivenArchitecture(spec)


def widen_network(network: Network, x: Tensor, factor: float, seed: int) -> Network:
    """Add random hidden nodes whose outgoing weights are 0. The layers that read them must add."""
    *hidden, last = network.spec.layers
    layers = [
        each.model_copy(update={"width": round(factor * (each.width or 0) + 0.1)})
        for each in hidden
    ]
    spec = network.spec.model_copy(update={"layers": (*layers, last)})
    wider = Network.build(spec, x, network.output_count, seed)
    weights = wider.weights.detach().clone()
    for (old, old_weights), (new, new_weights) in zip(
        network.split_weights(network.weights.detach()), wider.split_weights(weights), strict=True
    ):
        assert isinstance(old, KanLayer | DenseLayer)
        assert isinstance(new, KanLayer | DenseLayer)
        source, target = old.reshape_weights(old_weights), new.reshape_weights(new_weights)
        count = old.input_count
        target[count:, ..., : old.width] = 0
        target[:count, ..., : old.width] = source[:count]
        if isinstance(old, KanLayer) and isinstance(new, KanLayer):
            new.features.center[:count] = old.features.center
            new.features.radius[:count] = old.features.radius
        else:
            target[-1, : old.width] = source[-1]
    return Network(wider.spec, wider.layers, weights)


def _add_margin(x: Tensor) -> Tensor:
    """Append the two rows to which the first layer's grid must extend."""
    return torch.cat([x, torch.full_like(x[:1], -GRID_LIMIT), torch.full_like(x[:1], GRID_LIMIT)])
