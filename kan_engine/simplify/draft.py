"""A mutable representation of a network. Edits preserve its function as far as possible."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kan_engine.networks.edited_network import (
    LEARNED,
    REMOVED,
    EdgeTypes,
    EditedLayer,
    EditedNetwork,
    LayerParameters,
    as_edited,
    get_added_line_mask,
    get_factor_mask,
)
from kan_engine.networks.grid_extension import extend_grid
from kan_engine.networks.network import Network, make_layers, sample_rows
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.features import append_linspace_rows
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.spec.network import AddSpec, LayerSpec, LeanSpec, MultSpec, NetworkSpec

type Mask = Any
"""An array of booleans. It also indexes tensors, which torch's annotations do not allow for."""
type EdgeIndex = tuple[int, int, int]
"""The zero-based (layer, source, target) indices of an edge in an `EditableNetwork`."""


@dataclass
class EditableLayer:
    """One layer's spec and parameters, which its methods modify in place."""

    spec: NetworkSpec
    """The spec of a network that consists of this layer only."""
    center: Tensor
    radius: Tensor
    parameters: LayerParameters
    edge_types: EdgeTypes
    original_inputs: NDArray[Any]
    """Each input's index in the parent network. Edits refer to these indices."""
    original_sums: NDArray[Any]
    """Each sum's index in the parent network."""

    @classmethod
    def from_layer(cls, spec: NetworkSpec, layer: EditedLayer, weights: Tensor) -> Self:
        features = layer.base_layer.features
        original_indices = map(np.arange, layer.edge_types.shape)
        parameters = layer.unpack_weights(weights.detach())
        return cls(
            spec,
            features.center,
            features.radius,
            parameters,
            layer.edge_types.copy(),
            *original_indices,
        )

    @property
    def active_mask(self) -> Mask:
        return self.edge_types != REMOVED

    def build_base_layer(self) -> KanLayer:
        [base_layer] = make_layers(self.spec, len(self.edge_types), like=self.center)
        assert isinstance(base_layer, KanLayer)
        base_layer.features.center, base_layer.features.radius = self.center, self.radius
        return base_layer

    def build_layer(self) -> tuple[EditedLayer, Tensor]:
        """Return the layer and its weights, after moving linear intercepts to the offsets."""
        base_layer, (_, constants, offsets) = self.build_base_layer(), self.parameters
        intercepts = constants[:, 3] * torch.from_numpy(
            get_added_line_mask(base_layer, self.edge_types)
        ).to(offsets)
        offsets += intercepts.sum(dim=0)
        constants[:, 3] -= intercepts
        layer = EditedLayer(base_layer, self.edge_types.copy(), offsets != 0)
        return layer, layer.pack_weights(self.parameters)

    def compute_edges(self, x: Tensor) -> Tensor:
        layer, weights = self.build_layer()
        return layer.compute_edges(x, weights)

    def update_spec(self, **changes: int) -> None:
        layer = self.spec.layers[0].model_copy(update=changes)
        self.spec = self.spec.model_copy(update={"layers": (layer,)})

    def fix_edge(self, source: int, target: int, function: str, constants: Sequence[float]) -> None:
        self.edge_types[source, target] = function
        self.parameters.constants[source, :, target] = self.center.new_tensor(constants)

    def free_edge(self, source: int, target: int, x: Tensor) -> None:
        """Make an edge learned, initialised by a least-squares fit to its current curve."""
        points = append_linspace_rows(x)
        curve = self.compute_edges(points)[:, :, target, None].nan_to_num(0, 0, 0)
        fitted_weights = self.build_base_layer().features.fit_edge_weights(points, curve)
        self.parameters.coefficients[source, :, target] = fitted_weights[source, :, 0]
        self.edge_types[source, target] = LEARNED

    def remove_edges(self, mask: Mask, x: Tensor, tolerance: float) -> None:
        """Remove the edges in `mask`, and fold their means over `x` into the remaining edges."""
        means = self.compute_edges(x).mean(dim=0)
        factor_mask = get_factor_mask(self.build_base_layer())
        mask = mask & self.active_mask
        self.edge_types[mask] = REMOVED
        for target in np.flatnonzero(mask.any(axis=0)).tolist():
            target_mask = mask[:, target]
            added = target_mask & ~factor_mask[:, target]
            multiplied = target_mask & factor_mask[:, target]
            self.parameters.offsets[target] += means[added, target].sum()
            if multiplied.any():
                self._scale_product(target, float(means[multiplied, target].prod()), factor_mask)
        self._fold_offsets(x, factor_mask, tolerance)

    def extend_grid(self, grid: int, x: Tensor) -> None:
        coefficients = (
            self.parameters.coefficients
            * torch.from_numpy(self.edge_types == LEARNED).to(x)[:, None]
        )
        coarse = Network(self.spec, [self.build_base_layer()], coefficients.flatten())
        [(fine, weights)] = extend_grid(coarse, grid, x).split_weights()
        assert isinstance(fine, KanLayer)
        self.spec = self.spec.model_copy(update={"grid": grid})
        self.center, self.radius = fine.features.center, fine.features.radius
        self.parameters = self.parameters._replace(
            coefficients=fine.reshape_weights(weights.detach())
        )

    def take_inputs(self, indices: NDArray[Any]) -> None:
        """Keep only the inputs at `indices`, in that order."""
        layer = self.spec.layers[0]
        if isinstance(layer, LeanSpec) and layer.multiplied:
            self.update_spec(multiplied=int((indices < layer.multiplied).sum()))
        coefficients, constants, offsets = self.parameters
        self.parameters = LayerParameters(coefficients[indices], constants[indices], offsets)
        self.center, self.radius = self.center[indices], self.radius[indices]
        self.edge_types, self.original_inputs = (
            self.edge_types[indices],
            self.original_inputs[indices],
        )

    def take_nodes(self, indices: NDArray[Any]) -> None:
        """Keep only the nodes at `indices`, in that order, and their sums."""
        node_indices = self.build_base_layer().node_indices.cpu().numpy()
        layer = self.spec.layers[0]
        sums = np.concatenate([np.flatnonzero(node_indices == node) for node in indices])
        self.update_spec(width=len(indices))
        if isinstance(layer, MultSpec):
            self.update_spec(additive=int((indices < (layer.additive or 0)).sum()))
        self.parameters = LayerParameters(*(tensor[..., sums] for tensor in self.parameters))
        self.edge_types, self.original_sums = self.edge_types[:, sums], self.original_sums[sums]

    def _scale_product(self, target: int, scale: float, factor_mask: Mask) -> None:
        factor_indices = np.flatnonzero((factor_mask & self.active_mask)[:, target])
        if len(factor_indices):
            self.parameters.coefficients[factor_indices[0], :, target] *= scale
            self.parameters.constants[factor_indices[0], 2:, target] *= scale
        else:
            self.parameters.offsets[target] += scale

    def _fold_offsets(self, x: Tensor, factor_mask: Mask, tolerance: float) -> None:
        """Fold each offset into an additive edge of its sum, if the error is within `tolerance`."""
        coefficients, constants, offsets = self.parameters
        if not offsets.any():
            return
        points, features = append_linspace_rows(x), self.build_base_layer().features
        unit_coefficients = features.fit_edge_weights(
            points, torch.ones_like(points)[..., None], ridge=1e-13
        )[..., 0]
        # RBFs only approximate a constant, so select the edge with the lowest approximation error.
        approximation_error = (
            ((features(points) * unit_coefficients).sum(dim=2) - 1).abs().amax(dim=0).cpu().numpy()
        )
        addends = self.active_mask & (
            ~factor_mask | ((factor_mask & self.active_mask).sum(axis=0) == 1)
        )
        addends &= ~get_added_line_mask(self.build_base_layer(), self.edge_types)
        cost = np.where(
            addends, approximation_error[:, None] * (self.edge_types == LEARNED), np.inf
        )
        max_error = tolerance / offsets.abs().clamp(min=1e-30).cpu().numpy()
        for target in np.flatnonzero(cost.min(axis=0) <= max_error):
            source = cost[:, target].argmin()
            coefficients[source, :, target] += offsets[target] * unit_coefficients[source]
            constants[source, 3, target] += offsets[target]
            offsets[target] = 0


class EditableNetwork:
    """The editable layers of a KAN, and a sample `x` of its inputs."""

    def __init__(self, network: Network, x: Tensor) -> None:
        network = copy.deepcopy(network).to(x)
        self.x = sample_rows(x)
        self.layers = [
            _convert_dense_layer(network.spec, layer, weights.detach(), self.x)
            if isinstance(layer, DenseLayer)
            else EditableLayer.from_layer(
                _make_single_layer_spec(network.spec, spec), as_edited(layer), weights
            )
            for spec, (layer, weights) in zip(
                network.spec.layers, network.split_weights(), strict=True
            )
        ]

    @property
    def edge_count(self) -> int:
        return sum(int(layer.active_mask.sum()) for layer in self.layers)

    def find_edges(self, edge_type: str) -> list[EdgeIndex]:
        return [
            (layer_index, source, target)
            for layer_index, layer in enumerate(self.layers)
            for source, target in np.argwhere(layer.edge_types == edge_type).tolist()
        ]

    def get_edge_type(self, edge_index: EdgeIndex) -> str:
        return self.layers[edge_index[0]].edge_types[edge_index[1:]]

    def copy(self) -> Self:
        return copy.deepcopy(self)

    def build_network(self) -> Network:
        """Return a `Network` if no edge is edited, for its kernels, or else an `EditedNetwork`."""
        specs = tuple(layer.spec.layers[0] for layer in self.layers)
        spec = self.layers[0].spec.model_copy(update={"layers": specs})
        layers, weights = zip(*(layer.build_layer() for layer in self.layers), strict=True)
        if all(
            (layer.edge_types == LEARNED).all() and not layer.offset_mask.any() for layer in layers
        ):
            return Network(spec, [layer.base_layer for layer in layers], torch.cat(weights))
        return EditedNetwork(spec, layers, torch.cat(weights))

    def set_weights(self, weights: Tensor) -> None:
        """Set the parameters from `weights`, which has the layout of `build_network().weights`."""
        for layer, (edited_layer, layer_weights) in zip(
            self.layers, self.build_network().split_weights(weights), strict=True
        ):
            layer.parameters = as_edited(edited_layer).unpack_weights(layer_weights.detach())

    def iter_layer_inputs(self) -> Iterator[tuple[EditableLayer, Tensor]]:
        """Yield each layer and its inputs, which reflect changes to the layers already yielded."""
        x = self.x
        for layer in self.layers:
            yield layer, x
            edited_layer, weights = layer.build_layer()
            x = edited_layer(x, weights)

    def compute_layer_inputs(self, layer_index: int) -> Tensor:
        return next(
            x for index, (_, x) in enumerate(self.iter_layer_inputs()) if index == layer_index
        )

    def remove_edges(self, masks: Sequence[Mask], tolerance: float = 1e-5) -> None:
        """Remove the edges in `masks`, and the hidden nodes left without inputs or outputs.

        Edge means are preserved to within `tolerance`, if necessary by an additional offset
        parameter.
        """
        has_input_mask = np.ones(self.x.shape[1], dtype=bool)
        for (layer, x), edges in zip(self.iter_layer_inputs(), masks, strict=True):
            layer.remove_edges(edges | ~has_input_mask[:, None], x, tolerance)
            node_indices = layer.build_base_layer().node_indices.cpu().numpy()
            has_input_mask = np.bincount(node_indices, weights=layer.active_mask.any(axis=0)) > 0
        for layer, next_layer in zip(self.layers[-2::-1], self.layers[:0:-1], strict=True):
            used_indices = np.flatnonzero(next_layer.active_mask.any(axis=1))
            # The network is constant, but a layer needs at least one node.
            if not len(used_indices):
                used_indices, layer.edge_types[:], layer.parameters.offsets[:] = (
                    np.array([0]),
                    REMOVED,
                    0,
                )
            layer.take_nodes(used_indices)
            next_layer.take_inputs(used_indices)

    def make_empty_masks(self) -> list[Mask]:
        """Return an all-false (inputs, sums) mask for each layer."""
        return [np.zeros(layer.edge_types.shape, dtype=bool) for layer in self.layers]

    def take_inputs(self, input_indices: NDArray[Any]) -> None:
        """Keep only the inputs at `input_indices`. The others must have no active edges."""
        self.layers[0].take_inputs(input_indices)
        self.x = self.x[:, input_indices]

    def extend_grid(self, grid: int) -> None:
        for layer, x in self.iter_layer_inputs():
            layer.extend_grid(grid, x)


def _convert_dense_layer(
    network: NetworkSpec, dense: DenseLayer, weights: Tensor, x: Tensor
) -> EditableLayer:
    """Convert a dense layer without an activation to an AddKAN layer with linear edges."""
    spec = _make_single_layer_spec(network, AddSpec(width=dense.width))
    coefficients = dense.reshape_weights(weights)
    [base_layer] = make_layers(spec, dense.input_count, like=x)
    layer = EditableLayer.from_layer(
        spec, as_edited(base_layer), x.new_zeros(base_layer.weight_count)
    )
    layer.edge_types[:] = "linear"
    layer.parameters.constants[:, 2], layer.parameters.constants[0, 3] = (
        coefficients[:-1],
        coefficients[-1],
    )
    return layer


def _make_single_layer_spec(network: NetworkSpec, layer: LayerSpec) -> NetworkSpec:
    return network.model_copy(update={"layers": (layer,)})
