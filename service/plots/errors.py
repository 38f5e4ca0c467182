"""A comparison's held-out errors against parameters, with the Pareto front and fitted orders."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kan_engine.comparisons.lineup import KIND_NAMES
from kan_engine.plots.canvas import (
    Palette,
    add_footnote,
    add_legend,
    create_panels,
    describe_subset,
    set_log_ticks,
)
from kan_engine.spec.base import InputError
from kan_engine.spec.comparison import Order, Report, Result

KINDS = (*KIND_NAMES, "auto")
"""A kind's index selects its colour and marker, so they are the same in every comparison."""
MARKERS = "osD^XvP"
METRIC_LABELS = {"rmse": "Held-out RMSE", "log_loss": "Held-out log loss"}


def draw_errors(report: Report, palette: Palette) -> Figure:
    scored = [result for result in report.results if result.parameters and result.held_out_error]
    if not scored:
        raise InputError("nothing_to_draw", "No network has a held-out error above zero yet.")
    figure, (axes,) = create_panels(1, width=7.5, height=4.2)
    axes.set(xscale="log", yscale="log", xlabel="Parameters", ylabel=METRIC_LABELS[report.metric])
    orders = {order.kind: order for order in report.orders}
    entries: dict[str, Artist] = {}
    for index, kind in enumerate(KINDS):
        if results := [result for result in scored if result.kind == kind]:
            name, order = KIND_NAMES.get(kind, "Automatic"), orders.get(kind)
            name += f", order {order.order:.2f}" if order else ""
            entries[name] = _draw_kind(
                axes, results, order, palette.get_color(index), MARKERS[index]
            )
    if front := [result for result in scored if result.pareto]:
        entries["Pareto front"] = _draw_front(axes, front, palette)
    axes.margins(0.08)
    set_log_ticks(axes.xaxis)
    set_log_ticks(axes.yaxis)
    add_legend(figure, entries, max_columns=3 if orders else 5)
    add_footnote(
        figure,
        palette,
        "Points are medians over seeds, and bars span them.",
        "Dashed lines are the fitted power laws." if orders else "",
        describe_subset(len(scored), len(report.results), "networks"),
    )
    return figure


def _get_points(results: list[Result]) -> np.ndarray:
    """Return the rows (parameter counts, errors), sorted by parameter count."""
    return np.array(sorted((r.parameters, r.held_out_error) for r in results), dtype=float).T


def _draw_kind(
    axes: Axes, results: list[Result], order: Order | None, color: str, marker: str
) -> Artist:
    for result in results:
        extremes = [result.held_out.minimum, result.held_out.maximum]
        span = np.array([end or result.held_out_error for end in extremes])
        axes.plot(np.full(2, result.parameters), span, color=color, linewidth=1, alpha=0.55)
    parameter_counts, errors = _get_points(results)
    if order:
        parameter_grid = np.geomspace(parameter_counts[0], parameter_counts[-1], 50)
        fitted = order.coefficient * parameter_grid**-order.order
        # The order is fitted to the kind's own front, so clip the line to its error range.
        in_range = (fitted > errors.min() / 1.5) & (fitted < errors.max() * 1.5)
        axes.plot(parameter_grid[in_range], fitted[in_range], "--", color=color, linewidth=1)
    return axes.plot(parameter_counts, errors, marker, color=color, markersize=5.5, zorder=3)[0]


def _draw_front(axes: Axes, front: list[Result], palette: Palette) -> Artist:
    marker_style = {
        "marker": "o",
        "markersize": 12,
        "markerfacecolor": "none",
        "markeredgewidth": 0.8,
    }
    (line,) = axes.step(*_get_points(front), where="post", color=palette.muted, linewidth=0.8)
    line.update(marker_style)
    return line
