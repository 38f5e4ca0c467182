"""Positions of nodes, edges and curves in the network plot, in inches from the top left."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kan_engine.spec.edges import Diagram, Edge, Node

MAX_NODES = 20
"""The most inputs, nodes or sums drawn for one layer, selected by importance."""

TILE_SIZE = (0.56, 0.40)
TILE_SPACING = (0.61, 0.48)
MAX_STACKED_TILES = 12
"""Up to this many, a layer's curves form one column; beyond it, a row for each of its inputs."""
SUM_OFFSET = 0.42

type Point = tuple[float, float]


class EdgePath(NamedTuple):
    """An edge runs from `start` through its curve's `tile`, and from `bend` on to `end`."""

    edge: Edge
    start: Point
    tile: Point | None
    bend: Point
    end: Point
    in_row: bool


class Layout(NamedTuple):
    columns: list[list[tuple[Node, Point]]]
    """The inputs, then each layer's nodes."""
    edge_paths: list[EdgePath]
    factors: list[tuple[Point, Point]]
    """Each sum that a product node multiplies, and that node."""
    height: float

    @property
    def column_positions(self) -> list[float]:
        """The x coordinate of each column."""
        return [x for (_, (x, _)), *_ in self.columns]


def compute_layout(diagram: Diagram) -> Layout:
    nodes = [_select_nodes(diagram.inputs, MAX_NODES)]
    nodes += [_select_nodes(layer.nodes, MAX_NODES) for layer in diagram.layers]
    edges = [
        _select_edges(layer.edges, *nodes[i : i + 2]) for i, layer in enumerate(diagram.layers)
    ]
    rows = max(3, *map(len, nodes), *(len(e) for e in edges if len(e) <= MAX_STACKED_TILES))
    layout = Layout([], [], [], rows * TILE_SPACING[1])
    layout.columns.append(_position_nodes(nodes[0], 0, layout.height))
    for layer, layer_edges, targets in zip(diagram.layers, edges, nodes[1:], strict=True):
        _add_layer(layout, layer.kind, layer_edges, targets, in_rows=len(layer_edges) > rows)
    return layout


def _add_layer(
    layout: Layout, kind: str, edges: list[Edge], nodes: list[Node], in_rows: bool
) -> None:
    sources = {node.index: point for node, point in layout.columns[-1]}
    slots = {target: slot for slot, target in enumerate(sorted({e.target for e in edges}))}
    left, fan_width = layout.column_positions[-1], max(0.9, layout.height / 7)
    if kind == "dense":
        first = last = left + fan_width / 2
    elif in_rows:
        first = left + TILE_SPACING[0]
        last = first + (len(slots) - 1) * TILE_SPACING[0]
    else:
        first = last = left + fan_width + TILE_SIZE[0] / 2
    right = last + TILE_SIZE[0] / 2 + fan_width + (SUM_OFFSET if kind == "mult" else 0)
    layout.columns.append(_position_nodes(nodes, right, layout.height))
    ends = _locate_sums(layout, kind, edges)
    for edge, offset in zip(edges, _space_evenly(len(edges), layout.height), strict=True):
        start, end = sources[edge.source], ends[edge.target]
        if kind == "dense":
            layout.edge_paths.append(EdgePath(edge, start, None, start, end, in_row=False))
            continue
        tile = (
            (first + slots[edge.target] * TILE_SPACING[0], start[1]) if in_rows else (first, offset)
        )
        layout.edge_paths.append(
            EdgePath(edge, start, tile, (last + TILE_SIZE[0] / 2, tile[1]), end, in_rows)
        )


def _locate_sums(layout: Layout, kind: str, edges: list[Edge]) -> dict[int, Point]:
    """Map each sum to where its edges meet: its node, or just before it if it is a factor."""
    ends = {}
    for node, (x, y) in layout.columns[-1]:
        targets = sorted({edge.target for edge in edges if edge.node == node.index})
        span = min(0.8 * layout.height / len(layout.columns[-1]), 0.4 * len(targets))
        for target, offset in zip(targets, _space_evenly(len(targets), span), strict=True):
            ends[target] = (x, y)
            if kind == "mult" and node.kind == "product":
                ends[target] = (x - SUM_OFFSET, y - span / 2 + offset)
                layout.factors.append((ends[target], (x, y)))
    return ends


def _space_evenly(count: int, height: float) -> list[float]:
    return [(index + 0.5) * height / count for index in range(count)]


def _position_nodes(nodes: list[Node], x: float, height: float) -> list[tuple[Node, Point]]:
    return [
        (node, (x, y)) for node, y in zip(nodes, _space_evenly(len(nodes), height), strict=True)
    ]


def _select_nodes(nodes: Sequence[Node], count: int) -> list[Node]:
    return sorted(sorted(nodes, key=lambda n: -(n.importance or 0))[:count], key=lambda n: n.index)


def _select_edges(edges: Sequence[Edge], sources: list[Node], nodes: list[Node]) -> list[Edge]:
    starts, ends = ({node.index for node in side} for side in (sources, nodes))
    # A convolution joins two channels at several positions. The most important edge is drawn.
    by_endpoints = {(e.source, e.target): e for e in sorted(edges, key=lambda e: e.importance)}
    connecting = [e for e in by_endpoints.values() if e.source in starts and e.node in ends]
    importances: dict[int, float] = defaultdict(float)
    for edge in connecting:
        importances[edge.target] += edge.importance
    targets = set(sorted(importances, key=lambda target: -importances[target])[:MAX_NODES])
    return sorted(
        (e for e in connecting if e.target in targets), key=lambda e: (e.source, e.target)
    )
