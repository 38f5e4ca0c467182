"""A table model's predictions against the actual values, or its confusion matrix."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kan_engine.data import cells
from kan_engine.models.base import Model
from kan_engine.plots.canvas import (
    Palette,
    add_footnote,
    add_legend,
    create_panels,
    describe_subset,
    format_label,
)
from kan_engine.plots.outliers import (
    OUTLIER_LABEL,
    create_outlier_handle,
    describe_unmarked_outliers,
    draw_outliers,
)
from kan_engine.plots.sampling import Sample
from kan_engine.spec.base import InputError
from kan_engine.spec.tables import ClassificationTask, RegressionTask
from kan_engine.validation.residuals import read_numbers

MAX_TARGETS = 6
MAX_CLASSES = 20


def draw_fit(model: Model, sample: Sample, palette: Palette) -> Figure:
    task, predicted = model.card.task, model.predict(sample.frame).columns
    caption = [sample.caption, describe_subset(len(sample.frame), sample.total_rows, "rows")]
    if isinstance(task, ClassificationTask):
        return _draw_confusion(task.target, predicted[task.target], sample, caption, palette)
    assert isinstance(task, RegressionTask)
    targets = [name for name in task.targets if name in sample.frame][:MAX_TARGETS]
    figure, axes = create_panels(
        2 * len(targets), 2.9, 2.6, max_columns=2 if len(targets) < 3 else 4
    )
    entries: dict[str, Artist] = {}
    for name, parity, residual in zip(targets, axes[::2], axes[1::2], strict=True):
        actual = read_numbers(sample.frame, name)
        is_outlier = sample.get_outlier_mask(name)
        for index, (group, rows) in enumerate(sample.groups.items()):
            style = _get_marker_style(len(actual), palette.get_color(index))
            x, y = actual[rows & ~is_outlier], predicted[name][rows & ~is_outlier]
            (entries[group],) = parity.plot(x, y, **style)
            residual.plot(y, x - y, **style)
        _label_axes(parity, residual, name, palette)
        if is_outlier.any():
            x, y = actual[is_outlier], predicted[name][is_outlier]
            draw_outliers(parity, x.clip(*parity.get_xlim()), y, palette)
            draw_outliers(residual, y.clip(*residual.get_xlim()), x - y, palette)
            entries[OUTLIER_LABEL] = create_outlier_handle(palette)
    caption.append(describe_unmarked_outliers(model.card) * bool(sample.outlier_masks))
    if len(entries) > 1:
        add_legend(figure, entries)
    add_footnote(
        figure, palette, *caption, describe_subset(len(targets), len(task.targets), "targets")
    )
    return figure


def _get_marker_style(count: int, color: str) -> dict[str, Any]:
    size, alpha = (4.5, 0.75) if count <= 500 else (3, 0.5)
    return {"ls": "", "marker": "o", "ms": size, "mew": 0, "alpha": alpha, "color": color}


def _label_axes(parity: Axes, residual: Axes, name: str, palette: Palette) -> None:
    extremes = (*parity.get_xlim(), *parity.get_ylim())
    limits = (min(extremes), max(extremes))
    parity.plot(limits, limits, color=palette.muted, linewidth=0.7, zorder=1)
    parity.set(
        title=format_label(name, 30), xlabel="Actual", ylabel="Predicted", xlim=limits, ylim=limits
    )
    residual.axhline(0, color=palette.muted, linewidth=0.7, zorder=1)
    residual.set(title="Residuals", xlabel="Predicted", ylabel="Actual − predicted")
    for axes in (parity, residual):
        axes.locator_params(nbins=5)


def _draw_confusion(
    target: str, predicted: NDArray[Any], sample: Sample, caption: list[str], palette: Palette
) -> Figure:
    labeled = sample.frame[target].notna().to_numpy()
    if not labeled.any():
        raise InputError("nothing_to_draw", f"Column {target!r} is blank in these rows.")
    actual, predicted_labels = (
        pd.Series(map(cells.format_label, values[labeled]))
        for values in (sample.frame[target].to_numpy(), predicted)
    )
    counts = pd.concat([actual, predicted_labels]).value_counts()
    classes = sorted(counts.index[:MAX_CLASSES], key=_natural_sort_key)
    panel_size = (
        2.2 + 0.3 * max(len(classes), 3) + 0.05 * max(len(format_label(c, 20)) for c in classes)
    )
    figure, axes = create_panels(len(sample.groups), panel_size + 0.6, panel_size - 0.3)
    for panel, (group, rows) in zip(axes, sample.groups.items(), strict=True):
        table = pd.crosstab(actual[rows[labeled]], predicted_labels[rows[labeled]])
        _draw_matrix(panel, table.reindex(index=classes, columns=classes, fill_value=0), palette)
        panel.set(
            title=f"{format_label(target, 24)}: {group.lower()}",
            xlabel="Predicted",
            ylabel="Actual",
        )
    add_footnote(figure, palette, *caption, describe_subset(len(classes), len(counts), "classes"))
    return figure


def _natural_sort_key(name: str) -> tuple[int, str]:
    """Sorts 2 before 10."""
    return len(name) if name.isdigit() else 0, name


def _draw_matrix(axes: Axes, table: pd.DataFrame, palette: Palette) -> None:
    """Draw the counts, shaded by their fraction of the actual class."""
    counts, names = table.to_numpy(), [format_label(name, 20) for name in table.index]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    colormap = LinearSegmentedColormap.from_list("", [palette.background, palette.get_color(0)])
    indices = np.arange(len(names))
    axes.pcolormesh(
        indices, indices, fractions, cmap=colormap, vmin=0, vmax=1, ec=palette.grid, lw=0.5
    )
    for row, column in zip(*counts.nonzero(), strict=True):
        color = palette.background if fractions[row, column] > 0.6 else palette.foreground
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color)
    rotated: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(indices, names, **(rotated if max(map(len, names)) > 3 else {}))
    axes.set_yticks(indices, names)
    axes.invert_yaxis()
    axes.grid(False)
