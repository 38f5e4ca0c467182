"""A backend of explicit forward and backward passes over a batch of members.

It serves CUDA, and on a CPU the float64 networks that are too large for `kernels.block`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kan_engine.backends.base import Backend, MemberBatch
from kan_engine.backends.layer_pass import DeviceKernels, LayerPass, PassLayer
from kan_engine.nn.derivatives import Linearization, Pullback, WeightPullback
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.kan import KanLayer

MAX_CHUNK_ROWS = 2**18


class PassBatch(MemberBatch):
    def __init__(self, layers: Sequence[PassLayer], grids: Tensor) -> None:
        self.layers, self.grids = tuple(layers), grids
        self._input_counts = [pass_layer.layer.input_count for pass_layer in layers]
        self._weight_counts = [pass_layer.layer.weight_count for pass_layer in layers]

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.run_forward(x, weights)[-1].nodes.mT

    def compute_jacobian(self, x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
        passes = self.run_forward(x, weights)
        self.run_backward(passes, None, out, to_inputs=False)
        return passes[-1].nodes.mT

    def run_forward(self, x: Tensor, weights: Tensor) -> list[LayerPass]:
        expected = self._input_counts[0], sum(self._weight_counts)
        if (x.shape[2], weights.shape[1]) != expected:  # The kernels check no bounds.
            raise ValueError(
                f"The network takes {expected[0]} inputs and {expected[1]} weights, "
                f"got {x.shape[2]} and {weights.shape[1]}."
            )
        nodes, passes = x.detach().to(weights.dtype).mT, []
        grids = self.grids.split_with_sizes(self._input_counts, dim=2)
        weight_slices = weights.detach().split_with_sizes(self._weight_counts, dim=1)
        for layer, layer_grids, layer_weights in zip(
            self.layers, grids, weight_slices, strict=True
        ):
            passes.append(LayerPass(layer, nodes, layer_grids, layer_weights))
            nodes = passes[-1].nodes
        return passes

    def run_backward(
        self, passes: Sequence[LayerPass], seed: Tensor | None, out: Tensor, to_inputs: bool
    ) -> Tensor:
        """Write the gradient of `seed` (members, outputs, rows) to `out`, or else the Jacobian.

        With `to_inputs`, return the inputs' cotangent, (members, inputs, outputs or 1, rows).
        """
        values = passes[-1].nodes
        if seed is None:
            identity = torch.eye(values.shape[1], dtype=values.dtype, device=values.device)
            cotangent = identity[:, :, None].expand(len(values), -1, -1, values.shape[2])
        else:
            cotangent = seed.to(values.dtype)[:, :, None]
        blocks = out.split_with_sizes(self._weight_counts, dim=1)
        for index in reversed(range(len(passes))):
            cotangents = passes[index].distribute_cotangent(cotangent)
            write = passes[index].write_jacobian if seed is None else passes[index].write_gradient
            write(cotangents, blocks[index])
            if index or to_inputs:
                cotangent = passes[index].pull_back(cotangents)
        return cotangent


class PassBackend(Backend):
    """One network is a batch of one member."""

    def __init__(self, layers: Sequence[Layer], weights: Tensor, kernels: DeviceKernels) -> None:
        grids = torch.cat([_read_grids(layer, weights) for layer in layers], dim=1)
        pass_layers = [PassLayer(layer, kernels) for layer in layers]
        self._batch = PassBatch(pass_layers, grids[None])
        shapes = (pass_layer.table_shape for pass_layer in pass_layers)
        row_features = sum(inputs * size + sums for inputs, size, sums in shapes)
        row_features += sum(
            pass_layer.factor_count * pass_layer.layer.width for pass_layer in pass_layers
        )
        self.chunk_rows = max(1, min(kernels.chunk_features // row_features, MAX_CHUNK_ROWS))

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        chunks = x.split(self.chunk_rows)
        values = [self._batch.evaluate(chunk[None], weights[None])[0] for chunk in chunks]
        return (torch.cat(values) if len(values) > 1 else values[0]).to(x.dtype)

    def differentiate(
        self, x: Tensor, weights: Tensor, to_inputs: bool = True
    ) -> tuple[Tensor, Pullback]:
        passes = self._batch.run_forward(x[None], weights[None])
        values = passes[-1].nodes[0].T

        def pullback(cotangent: Tensor) -> tuple[Tensor, Tensor]:
            gradient, seed = torch.empty_like(weights), cotangent.expand_as(values).T[None]
            input_cotangent = self._batch.run_backward(passes, seed, gradient[None], to_inputs)
            return gradient, input_cotangent[0, :, 0].T.to(x.dtype)

        return values.to(x.dtype), pullback

    def differentiate_weights(self, x: Tensor, weights: Tensor) -> tuple[Tensor, WeightPullback]:
        values, pullback = self.differentiate(x, weights, to_inputs=False)
        return values, lambda cotangent: pullback(cotangent)[0]

    def linearize(self, x: Tensor, weights: Tensor) -> Linearization:
        passes = self._batch.run_forward(x[None], weights[None])
        values = passes[-1].nodes[0].T
        jacobian = x.new_empty(len(weights), values.shape[1], len(x))
        input_cotangent = self._batch.run_backward(passes, None, jacobian[None], to_inputs=True)
        return Linearization(values.to(x.dtype), jacobian, input_cotangent[0].to(x.dtype))


def _read_grids(layer: Layer, like: Tensor) -> Tensor:
    if isinstance(layer, KanLayer):
        return torch.stack([layer.features.center, layer.features.radius])
    return like.new_zeros(2, layer.input_count)
