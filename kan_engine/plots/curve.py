"""Draw measurements with their error bars, the fitted curve, its bands, and the residuals."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kan_engine.arrays import Array
from kan_engine.plots.axes import (
    add_date_axis,
    needs_log_axis,
    set_log_axis,
    set_log_axis_with_zero,
)
from kan_engine.plots.canvas import Palette, add_footnote, add_legend
from kan_engine.plots.outliers import OUTLIER_LABEL, create_outlier_handle, draw_outliers
from kan_engine.plots.panels import CurvePanels, Panel, Points, format_axis_label
from kan_engine.spec.base import InputError
from kan_engine.spec.card import ModelCard
from kan_engine.spec.figures import CurveSpec

PANEL_SIZES = {1: (5.2, 3.9), 2: (3.6, 3.3), 3: (3.1, 3.0)}
"""In inches, by the number of columns."""
CHARACTER_WIDTH, LEGEND_HANDLE_WIDTH = 0.065, 0.4
"""In inches, to estimate how many legend entries fit in a row."""
MARKERS = "osD^vP"
"""One for each series, so that they can be told apart in greyscale."""
BAND_ALPHAS = (0.14, 0.24)
MAX_OVERSHOOT = 0.3
"""How far the y axis follows a curve or band beyond the points, as a fraction of their range."""


def draw_curves(card: ModelCard, content: CurvePanels, spec: CurveSpec, palette: Palette) -> Figure:
    panels = content.panels
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count, (width, height) = math.ceil(len(panels) / column_count), PANEL_SIZES[column_count]
    figure = Figure(figsize=(column_count * width, row_count * height + 0.5), layout="constrained")
    grid = figure.add_gridspec(2 * row_count, column_count, height_ratios=[3, 1] * row_count)
    omits_points = False
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        axes = figure.add_subplot(grid[2 * row, column])
        residual_axes = figure.add_subplot(grid[2 * row + 1, column], sharex=axes)
        omits_points |= _draw_panel(axes, residual_axes, card, panel, spec, palette)
    figure.align_ylabels()
    entries = _build_legend(panels, palette)
    entry_width = CHARACTER_WIDTH * max(map(len, entries)) + LEGEND_HANDLE_WIDTH
    add_legend(figure, entries, max_columns=max(int(figure.get_figwidth() / entry_width), 1))
    omission = "Logarithmic axes omit values of zero or below." * omits_points
    add_footnote(figure, palette, *content.notes, omission)
    return figure


@np.errstate(all="ignore")
def _draw_panel(
    axes: Axes,
    residual_axes: Axes,
    card: ModelCard,
    panel: Panel,
    spec: CurveSpec,
    palette: Palette,
) -> bool:
    """Return whether a logarithmic axis omits a point."""
    points = Points(*map(np.concatenate, zip(*(s.points for s in panel.series), strict=True)))
    inliers, outliers = (points.select_points(points.is_outlier == flag) for flag in (False, True))
    is_date = any(c.name == panel.x_name and c.type == "datetime" for c in card.columns)
    has_log_x = not is_date and (
        spec.xscale == "log" or (spec.xscale == "auto" and _is_dilution_series(points.x))
    )
    has_log_y = spec.yscale == "log" or (spec.yscale == "auto" and needs_log_axis(inliers.y))
    has_sigma, has_several = bool(np.isfinite(points.sigma).any()), len(panel.series) > 1

    def scale_residuals(part: Points) -> Array:
        if has_sigma:
            return part.residuals / part.sigma
        return 100 * part.residuals / abs(part.y - part.residuals) if has_log_y else part.residuals

    for index, series in enumerate(panel.series):
        color = palette.get_color(index)
        for band, alpha in zip(series.bands, BAND_ALPHAS[-len(series.bands) :], strict=False):
            lower = band.lower.clip(min=np.finfo(float).tiny) if has_log_y else band.lower
            alpha *= 0.7 if has_several else 1
            axes.fill_between(series.x, lower, band.upper, color=color, alpha=alpha, linewidth=0)
        axes.plot(series.x, series.y, color=color, zorder=2.5)
        shown = series.points.select_points(~series.points.is_outlier)
        style = (color if has_several else palette.foreground, index, len(points.x))
        _draw_points(axes, shown, *style)
        residuals = shown._replace(y=scale_residuals(shown), sigma=shown.sigma * np.nan)
        _draw_points(residual_axes, residuals, *style)
    residual_label = "Residual / SD" if has_sigma else "Residual" + " (%)" * has_log_y
    axes.set_ylabel(format_axis_label(card, panel.y_name))
    residual_axes.set(xlabel=format_axis_label(card, panel.x_name), ylabel=residual_label)
    _scale_y_axis(axes, panel, inliers if len(inliers.y) else points, has_log_y)
    _scale_residual_axis(residual_axes, scale_residuals(inliers), palette)
    _scale_x_axis(residual_axes, panel, points.x, has_log_x, is_date)
    for each in (axes, residual_axes):
        each.grid(False)
    axes.tick_params(labelbottom=False)
    draw_outliers(axes, outliers.x, outliers.y, palette)
    draw_outliers(residual_axes, outliers.x, scale_residuals(outliers), palette)
    return bool((has_log_x and (points.x < 0).any()) or (has_log_y and (inliers.y <= 0).any()))


def _is_dilution_series(x: Array) -> bool:
    """Whether the distinct values are spaced about geometrically. A blank at zero is allowed."""
    return needs_log_axis(np.unique(x), min_ratio=50, max_median_fraction=0.15)


def _draw_points(axes: Axes, points: Points, color: str, index: int, total_count: int) -> None:
    size, alpha = (4.2, 0.9) if total_count <= 150 else (3, 0.6) if total_count <= 600 else (2, 0.4)
    if np.isfinite(points.sigma).any():
        cap_size = 1.5 * (total_count <= 150)
        style = {"ecolor": color, "elinewidth": 0.7, "capthick": 0.7, "capsize": cap_size}
        axes.errorbar(points.x, points.y, points.sigma, fmt="none", alpha=0.7 * alpha, **style)  # type: ignore[arg-type]
    for is_held_out in (False, True):
        part = points.select_points(points.is_held_out == is_held_out)
        (markers,) = axes.plot(part.x, part.y, MARKERS[index % len(MARKERS)], color=color, zorder=3)
        markers.set(markersize=size, alpha=alpha, markeredgewidth=0.8 * is_held_out)
        markers.set_markerfacecolor("none" if is_held_out else color)


def _get_positive_range(values: Array, name: str) -> tuple[float, float]:
    positive = values[values > 0]
    if not len(positive):
        detail = f"{name!r} has no value above 0, so its axis cannot be logarithmic."
        raise InputError("nothing_to_draw", detail)
    return float(positive.min()), float(positive.max())


def _scale_y_axis(axes: Axes, panel: Panel, points: Points, is_log: bool) -> None:
    """Cover the points, and the curves and bands as far as they stay near the points."""
    if not len(points.y):
        return
    if is_log:
        _get_positive_range(points.y, panel.y_name)
    transform = np.log if is_log else np.asarray
    sigma = np.nan_to_num(points.sigma)
    values = transform(np.concatenate([points.y, points.y - sigma, points.y + sigma]))
    low, high = values[np.isfinite(values)].min(), values[np.isfinite(values)].max()
    span = high - low or abs(high) or 1.0
    lines = [s.y for s in panel.series] + [e for s in panel.series for b in s.bands for e in b[1:]]
    drawn = transform(np.concatenate(lines))
    drawn = drawn[np.isfinite(drawn)].clip(low - MAX_OVERSHOOT * span, high + MAX_OVERSHOOT * span)
    limits = drawn.min(initial=low) - 0.05 * span, drawn.max(initial=high) + 0.05 * span
    if is_log:
        set_log_axis(axes, "y", tuple(np.exp(limits)))
    else:
        axes.set_ylim(limits)
        axes.locator_params("y", nbins=6)


def _scale_residual_axis(axes: Axes, residuals: Array, palette: Palette) -> None:
    limit = 1.25 * np.abs(residuals[np.isfinite(residuals)]).max(initial=0) or 1.0
    axes.axhline(0, color=palette.muted, linewidth=0.7, zorder=1)
    axes.set_ylim(-limit, limit)
    axes.locator_params("y", nbins=4, symmetric=True)


def _scale_x_axis(axes: Axes, panel: Panel, x: Array, is_log: bool, is_date: bool) -> None:
    if is_date:
        add_date_axis(axes)
    elif not is_log:
        axes.locator_params("x", nbins=6)
    else:
        low, high = _get_positive_range(x, panel.x_name)
        if (x == 0).any():
            set_log_axis_with_zero(axes, low, high)
        else:
            margin = max(high / low, 2) ** 0.05
            set_log_axis(axes, "x", (low / margin, high * margin))


def _build_legend(panels: Sequence[Panel], palette: Palette) -> dict[str, Artist]:
    all_series = [series for panel in panels for series in panel.series]
    longest = max((panel.series for panel in panels), key=len)
    color = palette.muted if len(longest) > 1 else palette.get_color(0)

    def create_marker(face_color: str) -> Artist:
        style = {"mec": palette.foreground, "mfc": face_color}
        return Line2D([], [], ls="", marker="o", ms=4, mew=0.8, **style)  # type: ignore[arg-type]

    has_sigma = any(np.isfinite(series.points.sigma).any() for series in all_series)
    entries = {"Measured" + " ± SD" * has_sigma: create_marker(palette.foreground)}
    if any(series.points.is_held_out.any() for series in all_series):
        entries["Held out"] = create_marker("none")
    if any(series.points.is_outlier.any() for series in all_series):
        entries[OUTLIER_LABEL] = create_outlier_handle(palette)
    entries["Fit"] = Line2D([], [], color=color)
    bands = max((series.bands for series in all_series), key=len)
    for band, alpha in zip(bands, BAND_ALPHAS[-len(bands) :], strict=False):
        entries[band.label] = Patch(color=color, alpha=1.3 * alpha, linewidth=0)
    for index, series in enumerate(longest):
        if series.label:
            marker, series_color = MARKERS[index % len(MARKERS)], palette.get_color(index)
            entries[series.label] = Line2D([], [], marker=marker, ms=4, color=series_color)
    return entries
