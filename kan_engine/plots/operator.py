"""An operator's predictions against the data, for its best, median and worst samples."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from kan_engine.arrays import FloatArray
from kan_engine.data.operator.samples import SampleTable
from kan_engine.data.sources import Source, check_columns, count_rows, read_rows
from kan_engine.models.operator import OperatorModel
from kan_engine.plots.canvas import (
    Palette,
    add_footnote,
    add_legend,
    create_panels,
    describe_subset,
    format_label,
    format_number,
)
from kan_engine.spec.base import InputError
from kan_engine.spec.run import RunSpec
from kan_engine.spec.training import SplitSpec
from kan_engine.tasks.operator.dataset import read_labeled_samples, split_samples

MAX_CELLS = 20_000_000
MAX_RANKED_SAMPLES = 200
MAX_TARGETS = 3
MAX_DRAWN_POINTS = 2_500


def draw_samples(
    model: OperatorModel, source: Source, split: SplitSpec | None, palette: Palette
) -> Figure:
    """`split` is the model's, if `source` is its own dataset."""
    frame, table, caption = _read_samples(model, source, split)
    predicted = model.predict(frame.iloc[table.rows]).columns
    is_surface = len(model.task.coordinates) == 2
    targets = model.task.targets[: 1 if is_surface else MAX_TARGETS]
    errors = _measure_relative_errors(table, targets[0], predicted[targets[0]])
    order = np.argsort(np.nan_to_num(errors, nan=np.inf))[: max(np.isfinite(errors).sum(), 1)]
    ranks = {order[-1]: "Worst", order[len(order) // 2]: "Median", order[0]: "Best"}
    figure, axes = create_panels(
        len(ranks) * (3 if is_surface else len(targets)), 3.3, 2.6, len(ranks)
    )
    entries: dict[str, Artist] = {}
    for column, (sample, rank) in enumerate(reversed(ranks.items())):
        rows = np.flatnonzero(table.sample_indices == sample)
        rows = rows[np.argsort(table.coordinates[rows, 0], kind="stable")]
        if len(rows) > MAX_DRAWN_POINTS:
            rows = rows[
                np.sort(np.random.default_rng(0).choice(len(rows), MAX_DRAWN_POINTS, False))
            ]
        panels, points = axes[column :: len(ranks)], table.coordinates[rows]
        if is_surface:
            name = targets[0]
            _draw_surfaces(panels, model, points, table.values[name][rows], predicted[name][rows])
        else:
            for panel, name in zip(panels, targets, strict=True):
                style: dict[str, Any] = {"ms": 3.5, "mew": 0, "color": palette.get_color(1)}
                (entries["Data"],) = panel.plot(points, table.values[name][rows], "o", **style)
                (entries["Model"],) = panel.plot(
                    points, predicted[name][rows], color=palette.get_color(0)
                )
                panel.set(xlabel=format_label(model.task.coordinates[0]), ylabel=format_label(name))
        label = format_label(table.describe_sample(int(sample)).removeprefix("Sample "), 14)
        panels[0].set_title(
            f"{rank}: sample {label}, error {format_number(float(f'{errors[sample]:.2g}'))}"
        )
    if entries:
        add_legend(figure, entries)
    ranking = f"Ranked by the relative L2 error of {format_label(targets[0])}."
    subset = describe_subset(len(targets), len(model.task.targets), "targets")
    add_footnote(figure, palette, caption, ranking, subset)
    return figure


def _read_samples(
    model: OperatorModel, source: Source, split: SplitSpec | None
) -> tuple[pd.DataFrame, SampleTable, str]:
    """Return the dataset, the samples to rank, and a sentence that says which they are."""
    names = RunSpec(task=model.task, split=split or SplitSpec()).columns
    check_columns(source, names)
    if count_rows(source) * len(names) > MAX_CELLS:
        detail = f'This plot reads {MAX_CELLS:,} cells at most. Give a smaller "dataset_id".'
        raise InputError("too_large_to_plot", detail)
    frame = read_rows(source, names)
    table = read_labeled_samples(frame, model.task)
    if not table.sample_count:
        raise InputError("nothing_to_draw", "No sample of this dataset has target values.")
    samples, noun = (
        np.arange(table.sample_count),
        "samples" if split is None else "training samples",
    )
    if split:
        parts = split_samples(frame, table, split)
        held_out = parts.test if model.card.metrics.polished else np.concatenate(parts[1:])
        if len(held_out):
            samples, noun = held_out, "held-out samples"
    ranked = samples[:: -(-len(samples) // MAX_RANKED_SAMPLES)]
    return frame, table.select_samples(ranked), f"From {len(ranked):,} {noun}."


def _measure_relative_errors(table: SampleTable, name: str, predicted: FloatArray) -> FloatArray:
    errors, norms = (
        np.bincount(table.sample_indices, np.nan_to_num(np.square(part)))
        for part in (predicted - table.values[name], table.values[name])
    )
    return np.sqrt(errors / np.where(norms > 0, norms, np.nan))


def _draw_surfaces(
    panels: list[Axes],
    model: OperatorModel,
    points: FloatArray,
    actual: FloatArray,
    predicted: FloatArray,
) -> None:
    """Draw the data, the model and their difference. Markers suit grids and meshes alike."""
    name, limit = (
        format_label(model.task.targets[0], 16),
        np.nan_to_num(np.abs(predicted - actual)).max(),
    )
    shared = Normalize(np.nanmin([actual, predicted]), np.nanmax([actual, predicted]))
    layers = (
        (f"{name}, data", actual, shared, "viridis"),
        (f"{name}, model", predicted, shared, "viridis"),
        ("Model − data", predicted - actual, Normalize(-limit, limit), "coolwarm"),
    )
    for panel, (label, values, norm, colormap) in zip(panels, layers, strict=True):
        size = min(20_000 / len(points), 200)
        markers = panel.scatter(
            points[:, 0],
            points[:, 1],
            size,
            values,
            marker="s",
            cmap=colormap,
            norm=norm,
            lw=0,
            rasterized=True,
        )
        panel.figure.colorbar(markers, ax=panel, label=label)
        xlabel, ylabel = map(format_label, model.task.coordinates)
        panel.set(xlabel=xlabel, ylabel=ylabel)
        panel.grid(False)
