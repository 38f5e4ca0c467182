"""The edge listing of a network: its nodes, and its edges with their curves."""

from typing import Literal

from kan_engine.spec.base import Spec

MAX_LISTED_EDGES = 10_000


class Suggestion(Spec):
    """A library function fitted to an edge's curve."""

    function: str
    expression: str
    """`c f(a x + b) + d`, rounded, for the edge's `x`."""
    r2: float


class Edge(Spec):
    """The curve from a layer's input `source` to its sum `target`."""

    layer: int
    source: int
    position: int | None = None
    """In a convolution, the index within the kernel at which the channel `source` is read. In the
    layer after one, the index of that channel's position."""
    target: int
    node: int
    """The node that the sum feeds. It is `target`, except among a MultKAN layer's products."""
    multiplied: bool
    """Whether the edge, or its sum, is a factor of a product."""
    importance: float
    """The edge's RMS effect on the outputs, as a fraction of their standard deviation."""
    function: str | None
    """The function that it is fixed to, or null if it is learned."""
    expression: str | None
    """The expression of a fixed edge, in the format of a suggestion."""
    x: list[float]
    """Points over the training range. In the first layer, values of the input's `reads`."""
    y: list[float]
    suggestions: list[Suggestion]
    """Sorted best first, by fit and simplicity."""


class Node(Spec):
    """An input, a hidden node or an output."""

    index: int
    label: str | None
    """The column behind an input or output."""
    reads: str | None = None
    """Such as `mass` or `log(mass)`: the `x` of an input's edges, or an output up to its scale."""
    kind: Literal["input", "sum", "product"]
    importance: float | None
    """Defined as for an edge. Null for an output."""


class LayerView(Spec):
    """A layer's nodes and the edges that feed them. Removed edges are not listed."""

    layer: int
    kind: str
    nodes: list[Node]
    edges: list[Edge]


class Diagram(Spec):
    """One network of a model."""

    member: int
    members: int
    inputs: list[Node]
    layers: list[LayerView]
    edges: int
    """The total edge count. If it exceeds the limit, only the most important edges are listed."""
