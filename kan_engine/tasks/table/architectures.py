"""Candidate architectures for a table, their sizing, and the widening of a trained network."""

from typing import NamedTuple

import torch
from torch import Tensor

from kan_engine.networks.network import Network
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.lean import LeanLayer
from kan_engine.spec.base import InputError
from kan_engine.spec.network import (
    MAX_PARAMETERS,
    AddSpec,
    DenseSpec,
    LayerSpec,
    LeanSpec,
    NetworkSpec,
)
from kan_engine.tasks.table.problem import TableProblem

MAX_HIDDEN_WIDTH = 24
MAX_NONLINEAR_INPUTS = 100
"""A first layer mixes more inputs than this linearly, since a curve for each would overfit."""


class Architecture(NamedTuple):
    """Layers by kind: `add`, `lean`, `product` (lean, all multiplied) or `mix` (linear)."""

    kinds: tuple[str, ...]
    widths: tuple[int, ...] = ()
    """Of the hidden layers."""
    basis: NetworkSpec = NetworkSpec()

    def build_spec(
        self, problem: TableProblem, widths: tuple[int, ...] | None = None
    ) -> NetworkSpec:
        """Return the network spec. A run's network without layers supplies the basis."""
        widths = widths or self.widths
        sizes = zip(
            self.kinds, (len(problem.encoding.features), *widths), (*widths, None), strict=True
        )
        layers = tuple(_make_layer_spec(*size) for size in sizes)
        return (problem.job.spec.network or self.basis).model_copy(update={"layers": layers})

    def fit_to_parameter_limit(
        self, problem: TableProblem, max_parameters: float, max_growth: float = 1
    ) -> NetworkSpec | None:
        """Return the widest spec within `max_parameters`, growing widths by up to `max_growth`."""
        first = self.widths[0] if self.widths else 1
        for width in range(min(round(first * max_growth), MAX_HIDDEN_WIDTH), 0, -1):
            spec = self.build_spec(
                problem, tuple(-(-each * width // first) for each in self.widths)
            )
            if count_parameters(problem, spec) <= max_parameters:
                return spec
        return None


def count_parameters(problem: TableProblem, spec: NetworkSpec) -> int:
    return spec.count_parameters(
        len(problem.encoding.features), len(problem.decoding.output_names)
    ).parameters


def choose_default_network(problem: TableProblem) -> NetworkSpec:
    """Return one network spec sized to the table, for runs without a search."""
    parameter_cap = problem.job.spec.training.max_parameters
    is_large = len(problem.dataset.split.train) > 10_000 or len(problem.decoding.output_names) > 4
    max_parameters, max_growth = parameter_cap or MAX_PARAMETERS, 3 if is_large else 1
    has_many_inputs = len(problem.encoding.features) > MAX_NONLINEAR_INPUTS
    preferred = (
        Architecture(("mix", "add", "add"), (8, 8))
        if has_many_inputs
        else Architecture(("add", "add"), (8,))
    )
    for each in (
        preferred,
        Architecture(("add",)),
        Architecture(("mix", "add"), (8,)),
        Architecture(("mix",)),
    ):
        if spec := each.fit_to_parameter_limit(problem, max_parameters, max_growth):
            return spec
    raise InputError(
        "too_few_parameters",
        f"Even a linear model of these columns has more than {max_parameters:,} parameters. "
        'Raise "max_parameters", or name fewer "inputs".',
    )


@torch.no_grad()
def widen_network(network: Network, problem: TableProblem, seed: int) -> Network:
    """Return the same function with more hidden nodes, whose outgoing edges are neutral."""
    layers, added_count = [], 0
    for layer, old_layer in zip(network.spec.layers, network.layers, strict=True):
        changes = {}
        if isinstance(layer, LeanSpec) and layer.multiplied == old_layer.input_count:
            changes["multiplied"] = old_layer.input_count + added_count
        added_count = 0 if old_layer is network.layers[-1] else 1 + old_layer.width // 4
        layers.append(layer.model_copy(update=changes | {"width": old_layer.width + added_count}))
    spec = network.spec.model_copy(update={"layers": tuple(layers)})
    widened = Network.build(spec, problem.train.x, network.output_count, seed)
    for (old, old_weights), (new, weights) in zip(
        network.split_weights(), widened.split_weights(), strict=True
    ):
        if isinstance(old, KanLayer) and isinstance(new, KanLayer):
            _copy_edges(old, old_weights, new, weights)
        else:  # A dense layer is only ever the first, so it has no new inputs.
            weights.view(-1, new.width)[:, : old.width] = old_weights.view(-1, old.width)
    return widened


def _copy_edges(old: KanLayer, old_weights: Tensor, new: KanLayer, weights: Tensor) -> None:
    """Edges from new nodes to old ones are 0 in a sum and 1 in a product."""
    edge_weights = new.reshape_weights(weights)[..., : old.width]
    edge_weights[: old.input_count], edge_weights[old.input_count :] = (
        old.reshape_weights(old_weights),
        0.0,
    )
    new.features.center[: old.input_count] = old.features.center
    new.features.radius[: old.input_count] = old.features.radius
    if isinstance(new, LeanLayer) and new.multiplied_count > old.input_count:
        points = torch.linspace(-4, 4, 200).to(edge_weights)[:, None].expand(-1, new.input_count)
        ones = new.features.fit_edge_weights(
            points, torch.ones_like(points)[..., None], ridge=1e-10
        )
        edge_weights[old.input_count :] = ones[old.input_count :]


def _make_layer_spec(kind: str, input_count: int, width: int | None) -> LayerSpec:
    if kind == "mix":
        return DenseSpec(width=width, activation="none")
    if kind == "add":
        return AddSpec(width=width)
    return LeanSpec(width=width, multiplied=input_count if kind == "product" else None)
