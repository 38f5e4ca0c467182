"""Listing of a model's nodes, edges and edge curves. It needs no dataset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kan_engine.expressions.printing import to_text
from kan_engine.models.attribution import LayerAttribution
from kan_engine.models.base import Model
from kan_engine.models.structure import Port
from kan_engine.networks.edited_network import (
    LEARNED,
    REMOVED,
    EditedLayer,
    call_library_function,
    get_factor_mask,
)
from kan_engine.networks.network import Network
from kan_engine.nn.layers.base import Layer
from kan_engine.nn.layers.dense import DenseLayer
from kan_engine.nn.layers.features import make_linspace_rows
from kan_engine.nn.layers.kan import KanLayer
from kan_engine.nn.layers.mult import MultLayer
from kan_engine.simplify.channels import EdgeSource, list_edge_ports, locate_sources
from kan_engine.simplify.matching import build_edge_expression, match_functions, sample_points
from kan_engine.spec.base import InputError
from kan_engine.spec.edges import MAX_LISTED_EDGES, Diagram, Edge, LayerView, Node, Suggestion
from kan_engine.spec.expression import Number, Variable

CURVE_POINTS = 49
MAX_SUGGESTED_EDGES = 200
"""Matching takes about 5 ms per edge, so only the most important edges get suggestions."""


@torch.no_grad()
def list_edges(
    model: Model,
    member: int = 0,
    *,
    suggestions: int = 0,
    functions: Sequence[str] | None = None,
    limit: int = MAX_LISTED_EDGES,
) -> Diagram:
    """Return the `limit` most important edges, each with up to `suggestions` matches."""
    inspection = model.describe_structure()
    if not inspection.networks:
        raise InputError("no_edges", "This model is a formula, which has no edges.")
    if not 0 <= member < len(inspection.networks):
        last_index = len(inspection.networks) - 1
        raise InputError(
            "no_such_member", f"The model has the members 0 to {last_index}, not {member}."
        )
    network = inspection.networks[member]
    attributions = _validate_attribution(model.attributions[member : member + 1], network)
    ports = list_edge_ports(network, inspection.inputs)
    layers = [
        _LayerListing(
            layer_index + 1,
            layer.edge_layer,
            weights,
            attributions[layer_index],
            None if layer_index else ports,
            locate_sources(network, layer_index),
        )
        for layer_index, (layer, weights) in enumerate(
            network.split_weights(network.weights.detach())
        )
    ]
    ranks = _rank_edges(layers)
    layer_views = []
    for layer, rank, spec in zip(layers, ranks, network.spec.layers, strict=True):
        is_hidden = layer.number < len(layers)
        nodes = layer.list_nodes(
            layers[layer.number].source_importance if is_hidden else None, inspection.outputs
        )
        suggestions_by_edge = layer.suggest_functions(
            rank < min(limit, MAX_SUGGESTED_EDGES), suggestions, functions
        )
        edges = layer.list_edges(rank < limit, suggestions_by_edge)
        layer_views.append(LayerView(layer=layer.number, kind=spec.kind, nodes=nodes, edges=edges))
    inputs = [
        Node(
            index=index,
            label=port.label,
            reads=port.expression,
            kind="input",
            importance=importance,
        )
        for index, (port, importance) in enumerate(
            zip(ports, layers[0].source_importance.tolist(), strict=False)
        )
    ]
    edge_count = sum(int(np.isfinite(rank).sum()) for rank in ranks)
    member_count = len(inspection.networks)
    return Diagram(
        member=member, members=member_count, inputs=inputs, layers=layer_views, edges=edge_count
    )


class _LayerListing:
    """One layer's nodes and edges. Curves are computed only for the edges that are listed."""

    def __init__(
        self,
        number: int,
        layer: Layer,
        weights: Tensor,
        attribution: LayerAttribution,
        inputs: Sequence[Port] | None,
        sources: list[EdgeSource],
    ) -> None:
        self._sources = sources
        self.number, self.attribution, self.width = number, attribution, layer.width
        self.inputs = inputs
        """The network's input ports, or None for any layer but the first."""
        base_layer = layer.base_layer if isinstance(layer, EditedLayer) else layer
        self._kan_layer = base_layer if isinstance(base_layer, KanLayer) else None
        shape = _get_edge_shape(layer)
        if isinstance(layer, EditedLayer):
            self.edge_types = layer.edge_types
            self._coefficients, self._constants, _ = layer.unpack_weights(weights)
        elif isinstance(layer, DenseLayer):
            self.edge_types = np.full(shape, "linear", dtype=object)
            slopes = layer.reshape_weights(weights)[:-1]
            self._constants = torch.stack([slopes * 0 + 1, slopes * 0, slopes, slopes * 0], dim=1)
        else:
            assert isinstance(layer, KanLayer)
            self.edge_types = np.full(shape, LEARNED, dtype=object)
            self._coefficients = layer.reshape_weights(weights)
        self._node_indices = (
            self._kan_layer.node_indices.numpy() if self._kan_layer else np.arange(shape[1])
        )
        self._factor_mask = self._find_multiplied_edges()

    @property
    def source_importance(self) -> Tensor:
        """The importance of each node that the layer reads, over all of its positions."""
        nodes = torch.tensor([source.node for source in self._sources])
        return nodes.bincount(self.attribution.input_importance.square()).sqrt()

    def list_nodes(self, importance: Tensor | None, outputs: Sequence[Port]) -> list[Node]:
        product_nodes = set(self._node_indices[self._factor_mask.any(axis=0)].tolist())
        return [
            Node(
                index=index,
                label=outputs[index].label if importance is None else None,
                reads=outputs[index].expression if importance is None else None,
                kind="product" if index in product_nodes else "sum",
                importance=None if importance is None else float(importance[index]),
            )
            for index in range(self.width)
        ]

    def list_edges(
        self, edge_mask: np.ndarray, suggestions_by_edge: dict[tuple[int, int], list[Suggestion]]
    ) -> list[Edge]:
        sources, targets = np.nonzero(edge_mask)
        points = make_linspace_rows(
            self.attribution.quantiles[0], self.attribution.quantiles[-1], CURVE_POINTS
        )
        x = self._unscale_points(points).T.numpy()
        y = self._evaluate_edges(points, sources, targets).T.numpy()
        edges = []
        for source, target, curve in zip(sources.tolist(), targets.tolist(), y, strict=True):
            # Rounding can put an end of the range just outside a fixed edge's domain.
            finite_mask, function, expression = np.isfinite(curve), None, None
            if self.edge_types[source, target] != LEARNED:
                function = self.edge_types[source, target]
                constants = self._constants[source, :, target].tolist()
                expression = self._format_edge(function, constants, source)
            edges.append(
                Edge(
                    layer=self.number,
                    source=self._sources[source].node,
                    position=self._sources[source].position,
                    target=target,
                    node=self._node_indices[target],
                    multiplied=self._factor_mask[source, target],
                    importance=float(self.attribution.edge_importance[source, target]),
                    function=function,
                    expression=expression,
                    x=x[source, finite_mask].tolist(),
                    y=curve[finite_mask].tolist(),
                    suggestions=suggestions_by_edge.get((source, target), []),
                )
            )
        return edges

    def suggest_functions(
        self, edge_mask: np.ndarray, max_suggestions: int, functions: Sequence[str] | None
    ) -> dict[tuple[int, int], list[Suggestion]]:
        sources, targets = np.nonzero(edge_mask)
        if not max_suggestions or not len(sources):
            return {}
        points = sample_points(self.attribution.quantiles)
        edge_matches = match_functions(
            points[:, sources].T, self._evaluate_edges(points, sources, targets).T, functions
        )
        return {
            (source, target): [
                Suggestion(
                    function=match.function,
                    expression=self._format_edge(match.function, match.constants, source),
                    r2=match.r2,
                )
                for match in matches[:max_suggestions]
            ]
            for source, target, matches in zip(
                sources.tolist(), targets.tolist(), edge_matches, strict=True
            )
        }

    def _evaluate_edges(self, points: Tensor, sources: np.ndarray, targets: np.ndarray) -> Tensor:
        """Evaluate the edges (sources[k], targets[k]) at points (rows, inputs) to (rows, edges)."""
        curves = points.new_zeros(len(points), len(sources))
        edge_types = self.edge_types[sources, targets]
        for edge_type in set(edge_types):
            indices = np.flatnonzero(edge_types == edge_type)
            source, target = sources[indices], targets[indices]
            if self._kan_layer and edge_type == LEARNED:
                weights = self._coefficients[source, :, target]
                # Evaluating row by row keeps the feature array no larger than the weights.
                rows = (self._kan_layer.features(row)[0, source] for row in points.split(1))
                curves[:, indices] = torch.stack([(row * weights).sum(dim=1) for row in rows])
            else:
                a, b, c, d = self._constants[source, :, target].T
                curves[:, indices] = (
                    c * call_library_function(edge_type, a * points[:, source] + b) + d
                )
        return curves

    def _unscale_points(self, points: Tensor) -> Tensor:
        if self.inputs is None:
            return points
        shifts, scales = points.new_tensor([(port.shift, port.scale) for port in self.inputs]).T
        return points * scales + shifts

    def _format_edge(self, function: str, constants: Sequence[float], source: int) -> str:
        a, b, c, d = constants
        if self.inputs is not None:
            a /= self.inputs[source].scale
            b -= a * self.inputs[source].shift
        if function == "linear":
            c, d = c * a, d + c * b
        curve = build_edge_expression(function, [Number(n) for n in (a, b, c, d)], Variable("x"))
        return to_text(curve, {"x": "x"}, digits=6)

    def _find_multiplied_edges(self) -> np.ndarray:
        """Return the (inputs, sums) mask of factors in products with two or more active factors."""
        active_mask = self.edge_types != REMOVED
        if self._kan_layer is None:
            return ~active_mask
        if isinstance(self._kan_layer, MultLayer):
            factor_counts = np.bincount(self._node_indices, weights=active_mask.any(axis=0))
            return active_mask & (factor_counts[self._node_indices] > 1)
        factors = get_factor_mask(self._kan_layer) & active_mask
        return factors & (factors.sum(axis=0) > 1)


def _get_edge_shape(layer: Layer) -> tuple[int, int]:
    """(inputs, sums)"""
    base_layer = layer.base_layer if isinstance(layer, EditedLayer) else layer
    return layer.input_count, base_layer.sum_count if isinstance(
        base_layer, KanLayer
    ) else layer.width


def _validate_attribution(
    stored: Sequence[Sequence[LayerAttribution]], network: Network
) -> Sequence[LayerAttribution]:
    """Return the stored attribution after checking its shapes, since model files are untrusted."""
    try:
        [attributions] = stored
        layers = (layer.edge_layer for layer in network.layers)
        for layer, (quantiles, edges, sources) in zip(layers, attributions, strict=True):
            shapes = (quantiles[0].shape, edges.shape, sources.shape)
            if shapes != ((layer.input_count,), _get_edge_shape(layer), (layer.input_count,)):
                raise ValueError
    except (ValueError, TypeError, AttributeError, RuntimeError, LookupError):
        detail = "The model's file does not say what ranges its nodes saw. Retrain it."
        raise InputError("no_edges", detail) from None
    return attributions


def _rank_edges(layers: Sequence[_LayerListing]) -> list[np.ndarray]:
    """Return each edge's network-wide rank by importance, or infinity for a removed edge."""
    importances = [
        np.where(layer.edge_types == REMOVED, np.nan, layer.attribution.edge_importance.numpy())
        for layer in layers
    ]
    flat_importances = np.concatenate([importance.ravel() for importance in importances])
    ranks = np.where(
        np.isnan(flat_importances), np.inf, np.argsort(np.argsort(-flat_importances, kind="stable"))
    )
    parts = np.split(ranks, np.cumsum([importance.size for importance in importances])[:-1])
    return [
        part.reshape(importance.shape) for part, importance in zip(parts, importances, strict=True)
    ]
