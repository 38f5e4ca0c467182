"""Backends for the derivatives of a layer stack by its inputs, which the residuals of a PDE read.

Jets have the shape (channels, nodes, rows), in the channels of a `JetSpace`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from kan_engine.kernels.jets import network as kernel
from kan_engine.kernels.jets.plan import create_plan, create_workspace
from kan_engine.kernels.plan import has_kernels
from kan_engine.nn.jets import JetSpace, LayerJets, propagate_jets
from kan_engine.nn.layers.base import Layer


class JetBackend(ABC):
    """Computes the jets of one layer stack in float64. It is not safe to share between threads."""

    @abstractmethod
    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return the jets of the outputs, for the jets `x` of the inputs."""

    @abstractmethod
    def compute_jacobian(
        self, x: Tensor, weights: Tensor, seeds: Tensor, out: Tensor, column: int
    ) -> None:
        """Write the weight gradients of some residuals, each a function of one row's output jets.

        Args:
            seeds: (residuals, channels, outputs, rows): their derivatives by those jets.
            out: A contiguous matrix with a row for each weight, and possibly further rows.
            column: The first of the `residuals * rows` columns to write.
        """


class TorchJetBackend(JetBackend):
    """The definition, on any device."""

    def __init__(self, layers: Sequence[Layer], space: JetSpace) -> None:
        self.layers, self.space = tuple(layers), space

    @torch.no_grad()
    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._propagate(x, weights)[-1].nodes.mT

    def compute_jacobian(
        self, x: Tensor, weights: Tensor, seeds: Tensor, out: Tensor, column: int
    ) -> None:
        # Rows are independent, so one reverse pass gives the adjoints of every row's edges.
        with torch.enable_grad():
            passes = self._propagate(x, weights.detach().requires_grad_())
        edges, row_count = [each.edges for each in passes], x.shape[2]
        for index, seed in enumerate(seeds):
            adjoints = torch.autograd.grad(passes[-1].nodes, edges, seed.mT, retain_graph=True)
            blocks = [
                torch.einsum("crif,cris->ifsr", each.features.detach(), adjoint).flatten(0, 2)
                for each, adjoint in zip(passes, adjoints, strict=True)
            ]
            start = column + index * row_count
            out[: len(weights), start : start + row_count] = torch.cat(blocks)

    def _propagate(self, x: Tensor, weights: Tensor) -> list[LayerJets]:
        passes: list[LayerJets] = []
        parts = weights.split([layer.weight_count for layer in self.layers])
        for layer, part in zip(self.layers, parts, strict=True):
            inputs = passes[-1].nodes if passes else x.mT
            passes.append(propagate_jets(self.space, layer, inputs, part))
        return passes


class NumbaJetBackend(JetBackend):
    def __init__(self, layers: Sequence[Layer], space: JetSpace) -> None:
        self._plan = create_plan(layers, space)
        self._workspace = create_workspace(self._plan)
        self._input_shape = len(space.channels), layers[0].input_count
        self._output_shape = len(space.channels), layers[-1].width
        self._weight_count = sum(layer.weight_count for layer in layers)

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        self._check_shapes(x, weights)
        out = x.new_empty(*self._output_shape, x.shape[2])
        arrays = (each.contiguous().numpy() for each in (x, weights, out))
        kernel.evaluate_jets(self._plan, self._workspace, *arrays)
        return out

    def compute_jacobian(
        self, x: Tensor, weights: Tensor, seeds: Tensor, out: Tensor, column: int
    ) -> None:
        self._check_shapes(x, weights)
        min_shape = len(weights), column + len(seeds) * x.shape[2]
        is_large_enough = len(out) >= min_shape[0] and out.shape[1] >= min_shape[1]
        if seeds.shape[1:] != (*self._output_shape, x.shape[2]) or not is_large_enough:
            raise ValueError(
                f"seeds must have shape (*, {self._output_shape}, {x.shape[2]}) and out at least "
                f"{min_shape}, got {tuple(seeds.shape)} and {tuple(out.shape)}."
            )
        arrays = (each.contiguous().numpy() for each in (x, weights, seeds))
        matrix = out.view(-1).numpy().reshape(out.shape)  # Raises unless `out` is contiguous.
        kernel.compute_jacobian(self._plan, self._workspace, *arrays, matrix, column)

    def _check_shapes(self, x: Tensor, weights: Tensor) -> None:
        if x.shape[:2] != self._input_shape or weights.shape != (self._weight_count,):
            raise ValueError(
                f"x must have shape ({self._input_shape}, *) and weights ({self._weight_count},), "
                f"got {tuple(x.shape)} and {tuple(weights.shape)}."
            )


def create_jet_backend(layers: Sequence[Layer], space: JetSpace, weights: Tensor) -> JetBackend:
    """Return the compiled backend if it implements these layers on the device of `weights`."""
    is_compiled = weights.is_cpu and has_kernels(layers)
    return (NumbaJetBackend if is_compiled else TorchJetBackend)(layers, space)
