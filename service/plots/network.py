"""Plot a network with each edge's curve. Opacity increases with the edge's importance."""

from collections.abc import Callable

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from kan_engine.comparisons.lineup import KIND_NAMES
from kan_engine.plots.canvas import Palette, describe_subset, format_label
from kan_engine.spec.edges import Diagram, Edge, Node
from service.plots.network_layout import TILE_SIZE, EdgePath, Layout, Point, compute_layout

MIN_OPACITY = 0.16
LABEL_GAP = 0.2
LINE_HEIGHT = 0.17
CENTRED = {"ha": "center", "va": "center"}

type Color = tuple[float, float, float, float]


def draw_network(diagram: Diagram, palette: Palette) -> Figure:
    layout = compute_layout(diagram)
    footnotes = _build_footnotes(diagram, layout)
    figure, axes = _create_figure(layout, footnotes, palette)
    _draw_edges(axes, layout, palette)
    _draw_nodes(axes, layout, palette)
    for number, layer in enumerate(diagram.layers):
        middle, title = (
            sum(layout.column_positions[number : number + 2]) / 2,
            f"{number + 1} · {KIND_NAMES[layer.kind]}",
        )
        axes.text(middle, -0.24, title, CENTRED, size=8, color=palette.muted)
    return figure


def _create_figure(layout: Layout, footnotes: list[str], palette: Palette) -> tuple[Figure, Axes]:
    """Create axes in inches, with margins for the node labels and the footnotes."""
    left_margin, right_margin = (
        max(
            _measure_text_width(_format_node_label(node), rcParams["font.size"])
            for node, _ in column
        )
        + 2 * LABEL_GAP
        for column in (layout.columns[0], layout.columns[-1])
    )
    content_width = left_margin + layout.column_positions[-1] + right_margin
    width = max(content_width, *(_measure_text_width(text, 7.5) + LABEL_GAP for text in footnotes))
    left, top = -left_margin - (width - content_width) / 2, -0.45
    bottom = layout.height + LINE_HEIGHT * (len(footnotes) + 1.5)
    figure = Figure(figsize=(width, bottom - top))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, left + width), ylim=(bottom, top))
    axes.set_axis_off()
    for line, text in enumerate(footnotes):
        baseline = layout.height + LINE_HEIGHT * (line + 1.3)
        axes.text(left + width / 2, baseline, text, CENTRED, size=7.5, color=palette.muted)
    return figure, axes


def _measure_text_width(text: str, size: float) -> float:
    font = FontProperties(size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] / 72


def _build_footnotes(diagram: Diagram, layout: Layout) -> list[str]:
    multiplies = layout.factors or any(edge_path.edge.multiplied for edge_path in layout.edge_paths)
    has_grid = any(edge_path.in_row for edge_path in layout.edge_paths)
    member = f"Network {diagram.member + 1} of {diagram.members}, which are averaged."
    footnotes = [
        "Stronger edges matter more." + (" Orange edges are multiplied." if multiplies else ""),
        "A column of curves feeds the node whose number heads it." if has_grid else "",
        describe_subset(
            len(layout.edge_paths), diagram.edges, "edges, those between the most important nodes"
        ),
        member if diagram.members > 1 else "",
    ]
    return [text for text in footnotes if text]


def _draw_edges(axes: Axes, layout: Layout, palette: Palette) -> None:
    max_importance: dict[int, float] = {}
    for edge_path in layout.edge_paths:
        max_importance[edge_path.edge.layer] = max(
            max_importance.get(edge_path.edge.layer, 0), edge_path.edge.importance
        )

    def get_edge_color(edge: Edge, min_opacity: float = MIN_OPACITY) -> Color:
        fraction = edge.importance / (max_importance[edge.layer] or 1)
        return to_rgba(
            palette.get_color(int(edge.multiplied)), min_opacity + (1 - min_opacity) * fraction**0.7
        )

    paths = [path for edge_path in layout.edge_paths for path in _get_segments(edge_path)]
    colors = [
        get_edge_color(edge_path.edge, MIN_OPACITY / 3)
        for edge_path in layout.edge_paths
        for _ in _get_segments(edge_path)
    ]
    axes.add_collection(LineCollection(paths, colors=colors, linewidths=1, zorder=2))
    row_lines = dict.fromkeys(
        (edge_path.start, edge_path.bend) for edge_path in layout.edge_paths if edge_path.in_row
    )
    connectors = [*row_lines, *layout.factors]
    axes.add_collection(LineCollection(connectors, colors=palette.muted, linewidths=0.8, zorder=1))
    _draw_tiles(axes, layout, get_edge_color, palette)


def _draw_tiles(
    axes: Axes, layout: Layout, get_edge_color: Callable[[Edge], Color], palette: Palette
) -> None:
    tiles = [(edge_path, edge_path.tile) for edge_path in layout.edge_paths if edge_path.tile]
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * TILE_SIZE / 2
    frames = [corners + centre for _, centre in tiles]
    axes.add_collection(
        PolyCollection(frames, fc=palette.background, ec=palette.grid, lw=0.9, zorder=3)
    )
    curves = [_scale_curve(edge_path.edge) + centre for edge_path, centre in tiles]
    colors = [get_edge_color(edge_path.edge) for edge_path, _ in tiles]
    axes.add_collection(LineCollection(curves, colors=colors, linewidths=1.4, zorder=4))
    _caption_tiles(axes, tiles, palette)


def _caption_tiles(axes: Axes, tiles: list[tuple[EdgePath, Point]], palette: Palette) -> None:
    """Name the functions of fixed edges, and head each column of curves with its node."""
    text_style = {"size": 6.5, "color": palette.muted, "zorder": 5}
    headers: dict[float, tuple[float, int]] = {}
    for edge_path, (x, y) in tiles:
        top = y - TILE_SIZE[1] / 2
        if edge_path.in_row:
            headers.setdefault(x, (top, edge_path.edge.node))
        if name := edge_path.edge.function:
            axes.text(
                x - TILE_SIZE[0] / 2 + 0.03,
                top + 0.03,
                format_label(name, 10),
                text_style,
                va="top",
            )
    for x, (top, node) in headers.items():
        axes.text(x, top - 0.07, str(node), text_style | CENTRED)


def _get_segments(edge_path: EdgePath) -> list[list[Point]]:
    outgoing = [edge_path.bend, edge_path.end]
    if edge_path.tile is None or edge_path.in_row:
        return [outgoing]
    return [[edge_path.start, (edge_path.tile[0] - TILE_SIZE[0] / 2, edge_path.tile[1])], outgoing]


def _scale_curve(edge: Edge) -> np.ndarray:
    """The edge's points, scaled to fill a tile around the origin. A constant stays flat."""
    points = np.array([edge.x, edge.y], dtype=float).T
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return points
    low, high = points.min(axis=0), points.max(axis=0)
    span = np.maximum(high - low, 1e-6 * np.abs(points).max(axis=0) + np.finfo(float).tiny)
    return (points - (low + high) / 2) / span * np.multiply(TILE_SIZE, (0.84, -0.76))


def _draw_nodes(axes: Axes, layout: Layout, palette: Palette) -> None:
    def draw_markers(points: list[Point], size: float, marker: str, color: str) -> None:
        x, y = np.reshape(points, (-1, 2)).T
        axes.plot(x, y, "o", ms=size, mfc=palette.background, mec=color, mew=0.9, zorder=6)
        axes.plot(x, y, ls="", marker=marker, ms=0.42 * size, c=color, mew=1.1, zorder=7)

    draw_markers([point for point, _ in layout.factors], 8, "+", palette.foreground)
    positioned = [entry for column in layout.columns for entry in column]
    for kind, marker in {"input": "", "sum": "+", "product": "x"}.items():
        color = palette.get_color(1) if kind == "product" else palette.foreground
        draw_markers([point for node, point in positioned if node.kind == kind], 14, marker, color)
    for node, (x, y) in layout.columns[0]:
        axes.text(x - LABEL_GAP, y, _format_node_label(node), ha="right", va="center")
    for node, (x, y) in layout.columns[-1]:
        axes.text(x + LABEL_GAP, y, _format_node_label(node), ha="left", va="center")
    for node, (x, y) in (entry for column in layout.columns[1:-1] for entry in column):
        axes.text(x, y - 0.18, str(node.index), CENTRED, size=6.5, color=palette.muted, zorder=7)


def _format_node_label(node: Node) -> str:
    """An input is named for what its curves are drawn against, such as `log(mass)`."""
    return format_label(node.reads or node.label or "")
