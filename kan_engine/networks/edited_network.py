"""Networks in which some edges are removed, and some are c f(a x + b) + d."""

from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kan_engine.backends import create_backend
from kan_engine.backends.base import Backend
from kan_engine.backends.masked import MaskedBackend
from kan_engine.expressions.tensors import evaluate_expression
from kan_engine.networks.network import Network
from kan_engine.nn.derivatives import MAX_JACOBIAN_ELEMENTS, Linearization
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.kan import KanLayer, evaluate_edges
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.spec.expression import LIBRARY, Variable

LEARNED, REMOVED = "learned", "removed"
DEFAULT_CONSTANTS = (1.0, 0.0, 0.0, 0.0)
"""The untrained values of a, b, c, d. A linear edge trains c, and d if it is a factor."""

type EdgeTypes = NDArray[Any]
"""(inputs, sums): `LEARNED`, `REMOVED` or the name of a function in `LIBRARY`, for each edge."""


class LayerParameters(NamedTuple):
    """All parameters of a layer, including those that are not trained."""

    coefficients: Tensor
    """(inputs, features, sums)"""
    constants: Tensor
    """(inputs, 4, sums)"""
    offsets: Tensor
    """(sums,)"""

    def flatten(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])


class EditedLayer(Layer):
    """A KAN layer with a type per edge. Its weights are only the trained parameters.

    A sum has an offset for the intercepts of its linear edges and the means of its removed edges,
    unless another edge has absorbed them.
    """

    trained_indices: Tensor
    """The index of each weight in `LayerParameters.flatten()`."""
    default_parameters: Tensor
    fixed_edges: Tensor
    """(2, edges): each fixed edge's source and target, in the order of `function_counts`."""
    neutral_values: Tensor
    """(inputs, sums): one for a factor that was removed from a product, otherwise zero."""

    def __init__(self, base_layer: KanLayer, edge_types: EdgeTypes, offset_mask: Tensor) -> None:
        super().__init__()
        shape = (base_layer.input_count, base_layer.sum_count)
        if edge_types.shape != shape or offset_mask.shape != shape[1:]:
            raise ValueError(
                f"edge_types and offset_mask must have shapes {shape} and {shape[1:]}, "
                f"got {edge_types.shape} and {tuple(offset_mask.shape)}."
            )
        self.base_layer = base_layer
        self.edge_types = edge_types
        self.offset_mask = offset_mask.cpu().bool()
        self.input_count, self.width = base_layer.input_count, base_layer.width
        self.has_learned_edges = LEARNED in edge_types
        names = sorted(set(edge_types.flat) - {LEARNED, REMOVED})
        self.function_counts = {name: int((edge_types == name).sum()) for name in names}
        """The number of edges fixed to each function."""
        if unknown := self.function_counts.keys() - LIBRARY.keys():
            raise ValueError(f"An edge has the unknown function {unknown.pop()!r}.")
        edge_indices = [
            index for name in names for index in np.argwhere(edge_types == name).tolist()
        ]
        like = base_layer.features.center
        removed_mask = edge_types == REMOVED
        factor_mask = get_factor_mask(base_layer)
        defaults = make_default_parameters(like.new_zeros(base_layer.weight_count), base_layer)
        neutral_mask = removed_mask & factor_mask & (factor_mask & ~removed_mask).any(axis=0)
        self.register_buffer(
            "neutral_values", torch.from_numpy(neutral_mask).to(like), persistent=False
        )
        self.register_buffer("default_parameters", defaults.flatten(), persistent=False)
        self.register_buffer(
            "trained_indices", self._find_trained_indices().to(like.device), persistent=False
        )
        fixed = torch.tensor(edge_indices, dtype=torch.long, device=like.device).view(-1, 2).T
        self.register_buffer("fixed_edges", fixed, persistent=False)
        self.parameter_shapes = [part.shape for part in defaults]
        self.weight_count = len(self.trained_indices)

    def unpack_weights(self, weights: Tensor) -> LayerParameters:
        flat = self.default_parameters.index_put((self.trained_indices,), weights)
        parts = flat.split([shape.numel() for shape in self.parameter_shapes])
        return LayerParameters(
            *(part.view(shape) for part, shape in zip(parts, self.parameter_shapes, strict=True))
        )

    def pack_weights(self, parameters: LayerParameters) -> Tensor:
        return parameters.flatten()[self.trained_indices]

    def compute_terms(self, x: Tensor, weights: Tensor) -> Tensor:
        """Return (rows, inputs + 1, sums): the edge values, then the offsets as a last addend."""
        coefficients, constants, offsets = self.unpack_weights(weights)
        edges = self.neutral_values.repeat(len(x), 1, 1)
        if self.has_learned_edges:
            edges += evaluate_edges(self.base_layer.features(x), coefficients)
        if self.function_counts:
            sources, sums = self.fixed_edges
            a, b, c, d = constants[sources, :, sums].T
            edges[:, sources, sums] = c * self._call_functions(a * x[:, sources] + b) + d
        return torch.cat([edges, offsets.expand(len(x), 1, -1)], dim=1)

    def compute_edges(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.compute_terms(x, weights)[:, :-1]

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.base_layer.combine_edges(self.compute_terms(x, weights))

    def apply_chain_rule(
        self, x: Tensor, weights: Tensor, node_jacobian: Tensor
    ) -> tuple[Tensor, Tensor]:
        coefficients, constants, _ = self.unpack_weights(weights)
        edge_derivatives = self.base_layer.compute_edge_derivatives(
            self.compute_terms(x, weights)
        ).permute(1, 2, 0)
        term_jacobian = edge_derivatives[:, :, None] * node_jacobian[self.base_layer.node_indices]
        input_derivatives = evaluate_edges(
            self.base_layer.features.compute_derivatives(x), coefficients
        )
        constant_derivatives = x.new_zeros(len(x), *constants.shape)
        if self.function_counts:
            sources, sums = self.fixed_edges
            a, b, c, _ = constants[sources, :, sums].T
            value, derivative = self._call_with_derivative(a * x[:, sources] + b)
            input_derivatives[:, sources, sums] = a * c * derivative
            partials = (
                c * derivative * x[:, sources],
                c * derivative,
                value,
                torch.ones_like(value),
            )
            constant_derivatives[:, sources, :, sums] = torch.stack(partials, dim=2).transpose(0, 1)
        edge_jacobian, features = term_jacobian[:-1], self.base_layer.features(x)
        parameter_jacobians = [
            (features.permute(1, 2, 0)[:, :, None, None] * edge_jacobian[:, None]).flatten(0, 2),
            (
                constant_derivatives.permute(1, 2, 3, 0)[:, :, :, None] * edge_jacobian[:, None]
            ).flatten(0, 2),
            term_jacobian[-1],
        ]
        input_jacobian = (edge_jacobian * input_derivatives.permute(1, 2, 0)[:, :, None]).sum(dim=1)
        return torch.cat(parameter_jacobians)[self.trained_indices], input_jacobian

    def initialize_weights(
        self, x: Tensor, generator: torch.Generator, is_first_layer: bool
    ) -> Tensor:
        return self.pack_weights(
            make_default_parameters(
                self.base_layer.initialize_weights(x, generator, is_first_layer), self.base_layer
            )
        )

    def _call_functions(self, arguments: Tensor) -> Tensor:
        parts = zip(
            self.function_counts,
            arguments.split([*self.function_counts.values()], dim=1),
            strict=True,
        )
        return torch.cat([call_library_function(name, part) for name, part in parts], dim=1)

    @torch.enable_grad()
    def _call_with_derivative(self, arguments: Tensor) -> tuple[Tensor, Tensor]:
        arguments = arguments.detach().requires_grad_()
        values = self._call_functions(arguments)
        return values.detach(), torch.autograd.grad(values.sum(), arguments)[0]

    def _find_trained_indices(self) -> Tensor:
        learned = torch.from_numpy(self.edge_types == LEARNED)
        symbolic = torch.from_numpy(self.edge_types != REMOVED) & ~learned
        nonlinear = symbolic & torch.from_numpy(self.edge_types != "linear")
        coefficients = learned[:, None].expand(-1, self.base_layer.features.size, -1)
        has_intercept = symbolic & ~torch.from_numpy(
            get_added_line_mask(self.base_layer, self.edge_types)
        )
        constants = torch.stack([nonlinear, nonlinear, symbolic, has_intercept], dim=1)
        return LayerParameters(coefficients, constants, self.offset_mask).flatten().nonzero()[:, 0]


class EditedNetwork(Network):
    """A network of edited layers. `spec` gives its shape before any edge is removed."""

    layers: tuple[EditedLayer, ...]

    @cached_property
    def backend(self) -> Backend:
        """The unedited network's backend with a mask, if zero weights can express every edit."""
        if any(
            layer.function_counts or layer.offset_mask.any() or layer.neutral_values.any()
            for layer in self.layers
        ):
            return create_backend(self.layers, self.weights)
        base_layers = [layer.base_layer for layer in self.layers]
        *offsets, weight_count = accumulate(
            (layer.weight_count for layer in base_layers), initial=0
        )
        indices = [
            layer.trained_indices + offset
            for layer, offset in zip(self.layers, offsets, strict=True)
        ]
        return MaskedBackend(
            create_backend(base_layers, self.weights), torch.cat(indices), weight_count
        )

    def evaluate(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        if self.backend.plan:
            return super().evaluate(x, weights)
        return torch.cat([Network.evaluate(self, chunk, weights) for chunk in self._split_rows(x)])

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        parts = (
            self.backend.linearize(chunk, weights)
            for chunk in self._split_rows(x, self.output_count)
        )
        values, *jacobians = zip(*parts, strict=True)
        return Linearization(torch.cat(values), *(torch.cat(part, dim=2) for part in jacobians))

    def _split_rows(self, x: Tensor, output_count: int = 1) -> tuple[Tensor, ...]:
        """Split `x` into chunks by the count of all parameters, since untrained ones use memory
        too.
        """
        element_count = sum(len(layer.default_parameters) for layer in self.layers) * output_count
        return x.split(1 + MAX_JACOBIAN_ELEMENTS // element_count)


def make_default_parameters(weights: Tensor, base_layer: KanLayer) -> LayerParameters:
    """Return the parameters of an unedited layer with `weights`."""
    constants = weights.new_tensor(DEFAULT_CONSTANTS)[:, None].repeat(
        base_layer.input_count, 1, base_layer.sum_count
    )
    return LayerParameters(
        base_layer.reshape_weights(weights), constants, weights.new_zeros(base_layer.sum_count)
    )


def as_edited(layer: Layer) -> EditedLayer:
    """Return a KAN layer as an `EditedLayer` that takes the same weights in the same order."""
    if isinstance(layer, EditedLayer):
        return layer
    assert isinstance(layer, KanLayer)
    edge_types = np.full((layer.input_count, layer.sum_count), LEARNED, dtype=object)
    return EditedLayer(layer, edge_types, torch.zeros(layer.sum_count))


def get_factor_mask(base_layer: KanLayer) -> NDArray[np.bool_]:
    """Return the (inputs, sums) mask of edges that are factors. Only LeanKAN has them."""
    factor_mask = np.zeros((base_layer.input_count, base_layer.sum_count), dtype=bool)
    if isinstance(base_layer, LeanLayer) and base_layer.multiplied_count > 1:
        factor_mask[: base_layer.multiplied_count] = True
    return factor_mask


def get_added_line_mask(base_layer: KanLayer, edge_types: EdgeTypes) -> NDArray[np.bool_]:
    """Return the mask of additive linear edges, whose intercept d is their sum's offset."""
    return (edge_types == "linear") & ~get_factor_mask(base_layer)


def call_library_function(name: str, argument: Tensor) -> Tensor:
    """Evaluate `LIBRARY[name]` elementwise."""
    return evaluate_expression(LIBRARY[name](Variable("x")), {"x": argument})
