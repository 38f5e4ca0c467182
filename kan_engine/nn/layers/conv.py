"""A convolution: any other layer, applied with the same weights to every patch of its input."""

import math

import torch
from torch import Tensor

from kan_engine.nn.derivatives import MAX_JACOBIAN_ELEMENTS
from kan_engine.nn.layers.base import Layer
from kan_engine.spec.network import PatchLayout

MAX_INITIALIZATION_VALUES = 2_000_000


class ConvLayer(Layer):
    """Inputs and nodes are flattened from (*positions, channels).

    If `width` is the filter's, each channel is averaged over its positions.
    """

    patch_indices: Tensor
    """(positions, patch size): the input that each of the filter's inputs reads."""

    def __init__(self, filter_layer: Layer, patches: PatchLayout, width: int) -> None:
        super().__init__()
        self.filter_layer = filter_layer
        self.input_count = math.prod(patches.input_shape) * patches.channel_count
        self.width = width
        self.weight_count = filter_layer.weight_count
        self.position_count = math.prod(patches.output_shape)
        self.is_pooled = width == filter_layer.width
        indices = torch.arange(self.input_count).view(*patches.input_shape, -1)
        for axis, count in enumerate(patches.output_shape):
            # A remainder of the stride lengthens some steps, or the last inputs would go unread.
            last_start = patches.input_shape[axis] - patches.kernel
            starts = torch.arange(count) * last_start // max(count - 1, 1)
            indices = indices.unfold(axis, patches.kernel, 1).index_select(axis, starts)
        indices = indices.reshape(self.position_count, patches.patch_size)
        self.register_buffer("patch_indices", indices, persistent=False)

    @property
    def edge_layer(self) -> Layer:
        return self.filter_layer

    def gather_edge_inputs(self, x: Tensor) -> Tensor:
        """Return the patches, (rows * positions, patch size)."""
        patches = x.index_select(1, self.patch_indices.flatten())
        return patches.reshape(-1, self.filter_layer.input_count)

    def scatter_patch_gradient(self, gradient: Tensor) -> Tensor:
        """The transpose of `gather_edge_inputs`."""
        gradient = gradient.reshape(-1, self.patch_indices.numel())
        total = gradient.new_zeros(len(gradient), self.input_count)
        return total.index_add_(1, self.patch_indices.flatten(), gradient)

    def collect_nodes(self, channels: Tensor) -> Tensor:
        """Map the filter's values, (rows * positions, channels), to (rows, width)."""
        channels = channels.reshape(-1, self.position_count, self.filter_layer.width)
        return channels.mean(dim=1) if self.is_pooled else channels.flatten(1)

    def distribute_node_gradient(self, gradient: Tensor) -> Tensor:
        """The transpose of `collect_nodes`."""
        if self.is_pooled:
            gradient = (gradient / self.position_count)[:, None].expand(-1, self.position_count, -1)
        return gradient.reshape(-1, self.filter_layer.width)

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.collect_nodes(self.filter_layer(self.gather_edge_inputs(x), weights))

    def apply_chain_rule(
        self, x: Tensor, weights: Tensor, node_jacobian: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sum the filter's Jacobian over the positions, in chunks of rows that bound its size."""
        output_count = node_jacobian.shape[1]
        row_size = self.weight_count * output_count * self.position_count
        chunk_rows = max(1, MAX_JACOBIAN_ELEMENTS // (4 * row_size))
        weight_blocks, input_blocks = [], []
        for rows, jacobian in zip(
            x.split(chunk_rows), node_jacobian.split(chunk_rows, dim=2), strict=True
        ):
            channel_jacobian = self.distribute_node_gradient(jacobian.flatten(1).T)
            weight_jacobian, patch_jacobian = self.filter_layer.apply_chain_rule(
                self.gather_edge_inputs(rows),
                weights,
                channel_jacobian.T.unflatten(1, (output_count, -1)).contiguous(),
            )
            weight_blocks.append(weight_jacobian.unflatten(2, (len(rows), -1)).sum(dim=3))
            input_jacobian = self.scatter_patch_gradient(patch_jacobian.flatten(1).T)
            input_blocks.append(input_jacobian.T.unflatten(1, (output_count, -1)))
        return torch.cat(weight_blocks, dim=2), torch.cat(input_blocks, dim=2)

    def initialize_weights(
        self, x: Tensor, generator: torch.Generator, is_first_layer: bool
    ) -> Tensor:
        stride = 1 + len(x) * self.patch_indices.numel() // MAX_INITIALIZATION_VALUES
        patches = self.gather_edge_inputs(x[::stride])
        return self.filter_layer.initialize_weights(patches, generator, is_first_layer)
