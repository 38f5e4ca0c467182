"""Mark the measurements that a robust fit down-weighted."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from kan_engine.arrays import Array, IndexArray
from kan_engine.plots.canvas import Palette, format_number
from kan_engine.spec.card import ModelCard

OUTLIER_LABEL = "Down-weighted"
MAX_LABELED_OUTLIERS = 5


def list_outlier_rows(card: ModelCard, name: str | None = None) -> IndexArray:
    """Return the indices, in the training dataset, of the listed outliers of `name` or of all."""
    summaries = [summary for key, summary in card.likelihoods.items() if name in (None, key)]
    return np.array([outlier.row - 1 for each in summaries for outlier in each.outliers], np.intp)


def describe_unmarked_outliers(card: ModelCard) -> str:
    """Return a footnote sentence if the card lists only some of its outliers."""
    total = sum(summary.outlier_count for summary in card.likelihoods.values())
    count = len(list_outlier_rows(card))
    return f"{count:,} of {total:,} down-weighted values are marked." * (count < total)


def create_outlier_handle(palette: Palette) -> Artist:
    return Line2D([], [], ls="", marker="x", ms=6, mew=1.3, color=palette.alert)


def draw_outliers(axes: Axes, x: Array, y: Array, palette: Palette) -> None:
    """Draw crosses within the current limits, and on the edge, with its value, a `y` beyond."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    low, high = axes.get_ylim()
    shown = y.clip(low, high)
    if len(x):
        (markers,) = axes.plot(x, shown, "x", ms=6, mew=1.3, color=palette.alert, zorder=5)
        markers.set(clip_on=False, in_layout=False)
    outside = np.flatnonzero((y < low) | (y > high))
    for index in outside if len(outside) <= MAX_LABELED_OUTLIERS else ():
        is_above = y[index] > high
        axes.annotate(
            f"{'↑' if is_above else '↓'}{format_number(y[index])}",
            (x[index], shown[index]),
            xytext=(5, 0 if is_above else 2),
            textcoords="offset points",
            va="center" if is_above else "bottom",
            size=7.5,
            color=palette.alert,
            annotation_clip=False,
        )
