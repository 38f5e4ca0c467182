"""Runs a stack of KAN layers through the float32 kernels, with more threads for more work."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from kan_engine.arrays import Array
from kan_engine.kernels.banded import create_banded_passes
from kan_engine.kernels.passes import SLOT_STRIDE, Operands
from kan_engine.kernels.plan import Plan, create_plan, has_kernels
from kan_engine.kernels.tiled import MAX_TILED_FEATURES, create_tiled_passes
from kan_engine.nn.derivatives import Pullback
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.kan import KanLayer

CHUNK_ROWS = 4096
MIN_COST_PER_THREAD = 2_000_000
"""The minimum work (edges times rows) that amortises the overhead of a thread."""


class Float32Stack:
    def __init__(self, layers: Sequence[KanLayer]) -> None:
        self.layers = layers
        self.weight_offsets = np.cumsum([layer.weight_count for layer in layers[:-1]], dtype=int)
        self.plan = create_plan(layers, banded=layers[0].features.size > MAX_TILED_FEATURES)

    def evaluate(self, x: Tensor, weights: Tensor) -> Tensor:
        chunks = x.split(CHUNK_ROWS)
        return torch.cat([self.differentiate(chunk, weights)[0] for chunk in chunks])

    def differentiate(
        self, x: Tensor, weights: Tensor, to_inputs: bool = True
    ) -> tuple[Tensor, Pullback]:
        """Without `to_inputs`, the input gradient is empty."""
        self.plan.check_shapes(x, weights)
        passes, nodes = [], _to_float32_array(x).T
        for index, weight_slice in enumerate(
            np.split(_to_float32_array(weights), self.weight_offsets)
        ):
            passes.append(_LayerPass(self.plan, index, self.layers[index], nodes, weight_slice))
            nodes = passes[-1].nodes
        values = torch.from_numpy(nodes.T)

        def pullback(output_gradient: Tensor) -> tuple[Tensor, Tensor]:
            weight_gradient = _allocate_aligned(len(weights))
            node_gradient = _to_float32_array(output_gradient.expand_as(values)).T
            for layer_pass, weight_slice in zip(
                passes[::-1], np.split(weight_gradient, self.weight_offsets)[::-1], strict=True
            ):
                node_gradient = layer_pass.backward(
                    node_gradient,
                    weight_slice.reshape(-1, layer_pass.layer.sum_count),
                    to_inputs or layer_pass is not passes[0],
                )
            return torch.from_numpy(weight_gradient), torch.from_numpy(node_gradient.T).to(x.dtype)

        return values.to(x.dtype), pullback


def create_float32_stack(layers: Sequence[Layer]) -> Float32Stack | None:
    kan_layers = [layer for layer in layers if isinstance(layer, KanLayer)]
    return (
        Float32Stack(kan_layers)
        if len(kan_layers) == len(layers) and has_kernels(kan_layers)
        else None
    )


class _LayerPass:
    """One layer's forward pass, and what its backward pass needs. Nodes are (nodes, rows)."""

    @np.errstate(all="ignore")  # The training loop detects and reports divergence.
    def __init__(self, plan: Plan, index: int, layer: KanLayer, x: Array, weights: Array) -> None:
        self.plan, self.index, self.layer, self.x = plan, index, layer, np.ascontiguousarray(x)
        record, row_count = plan.layers[index], x.shape[1]
        use_tiled = layer.features.size <= MAX_TILED_FEATURES
        self.kernels = (
            create_tiled_passes(layer.sum_count)
            if use_tiled
            else create_banded_passes(int(record["nonzero_count"]), layer.sum_count)
        )
        self.padding = -layer.sum_count % self.kernels.sum_alignment
        self.weights = self._pad_columns(weights.reshape(-1, layer.sum_count))
        thread_count = min(
            torch.get_num_threads(), max(1, x.size * layer.sum_count // MIN_COST_PER_THREAD)
        )
        self.row_ranges = list(
            pairwise(row_count * thread // thread_count for thread in range(thread_count + 1))
        )
        shape = (
            (layer.sum_count, row_count)
            if self.kernels.rows_last
            else (row_count, self.weights.shape[1])
        )
        sums = _allocate_aligned(*shape)
        self.products = _allocate_aligned(shape[0] if record["multiplied_count"] else 0, shape[1])
        self.products.fill(1)
        self._run_kernel(self.kernels.forward, [(sums,)] * thread_count)
        if record["multiplied_count"]:
            sums += self.products
        self.nodes = sums if self.kernels.rows_last else sums.T[: layer.sum_count]
        self.sums = (
            torch.from_numpy(self.nodes.T)[:, None] if layer.sum_count != layer.width else None
        )
        if self.sums is not None:
            self.nodes = layer.combine_edges(self.sums).numpy().T

    @np.errstate(all="ignore")
    def backward(self, node_gradient: Array, weight_gradient: Array, to_inputs: bool) -> Array:
        """Add to `weight_gradient`. Return the input gradient, empty without `to_inputs`."""
        if self.sums is not None:
            edge_derivatives = self.layer.compute_edge_derivatives(self.sums)[:, 0].numpy().T
            node_gradient = node_gradient[self.layer.node_indices.numpy()] * edge_derivatives
        sum_gradient = self._pad_columns(
            node_gradient if self.kernels.rows_last else node_gradient.T
        )
        input_gradient = np.zeros_like(self.x if to_inputs else self.x[:0])
        direct_buffers = [] if self.padding else [weight_gradient]
        extra_buffers = [
            _allocate_aligned(*self.weights.shape) for _ in self.row_ranges[len(direct_buffers) :]
        ]
        self._run_kernel(
            self.kernels.backward,
            [(sum_gradient, buffer, input_gradient) for buffer in direct_buffers + extra_buffers],
        )
        for buffer in extra_buffers:
            weight_gradient += buffer[:, : self.layer.sum_count]
        return input_gradient

    def _pad_columns(self, matrix: Array) -> Array:
        if not self.padding:
            return np.ascontiguousarray(matrix)
        padded = _allocate_aligned(len(matrix), matrix.shape[1] + self.padding)
        padded[:, : matrix.shape[1]] = matrix
        return padded

    def _run_kernel(
        self, kernel: Callable[..., None], outputs: Sequence[tuple[Array, ...]]
    ) -> None:
        def run_row_range(row_range: tuple[int, int], arrays: tuple[Array, ...]) -> None:
            workspace = _allocate_aligned(self.kernels.slot_count, SLOT_STRIDE)
            operands = Operands(self.weights, self.x, self.products, workspace)
            kernel(self.plan, self.index, *row_range, operands, *arrays)

        list(
            (_get_thread_pool().map if len(self.row_ranges) > 1 else map)(
                run_row_range, self.row_ranges, outputs
            )
        )


def _to_float32_array(tensor: Tensor) -> Array:
    return tensor.detach().float().numpy()


def _allocate_aligned(*shape: int) -> Array:
    """Return float32 zeros aligned to a cache line, which PyTorch guarantees and NumPy does not."""
    return torch.zeros(shape, dtype=torch.float32, device="cpu").numpy()


@cache
def _get_thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="kan_engine")
