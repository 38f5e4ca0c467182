"""A run's loss at each step, with its stages marked."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kan_engine.plots.canvas import (
    Palette,
    add_footnote,
    add_legend,
    create_panels,
    format_label,
    set_log_ticks,
)
from kan_engine.spec.base import InputError
from kan_engine.spec.metrics import StepMetrics

LOSS_FIELDS = {"Training": "train_loss", "Validation": "held_out_loss"}
MAX_STEPS_WITH_MARKERS = 100
AXIS_WIDTH_CHARACTERS = 110
"""The number of stage-label characters that fit across the axes."""


def draw_loss(steps: Sequence[StepMetrics], is_classification: bool, palette: Palette) -> Figure:
    if not steps:
        raise InputError("nothing_to_draw", "The run has reported no step yet.")
    figure, (axes,) = create_panels(1, width=7.5, height=3.6)
    lines: dict[str, Artist] = {}
    for index, (name, field) in enumerate(LOSS_FIELDS.items()):
        if points := _get_points(steps, field):
            marker = "." if len(points) <= MAX_STEPS_WITH_MARKERS else ""
            (lines[name],) = axes.plot(
                *np.transpose(points), marker=marker, c=palette.get_color(index)
            )
    axes.set(xlabel="Step", ylabel="Log loss" if is_classification else "Mean squared error")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=(1, 2, 5, 10)))
    axes.grid(False, axis="x")
    if lines:
        axes.set_yscale("log")
        set_log_ticks(axes.yaxis)
        add_legend(figure, lines)
    else:
        add_footnote(figure, palette, "No step has a loss that is finite and above zero.")
    _mark_stages(axes, steps, palette)
    return figure


def _get_points(steps: Sequence[StepMetrics], field: str) -> list[tuple[float, float]]:
    """Return (step, loss) for positive losses, with a NaN gap after each stage."""
    points: list[tuple[float, float]] = []
    for _, stage in groupby(steps, lambda step: step.stage):
        if segment := [(step.step, loss) for step in stage if (loss := getattr(step, field))]:
            points += [*segment, (np.nan, np.nan)]
    return points


def _mark_stages(axes: Axes, steps: Sequence[StepMetrics], palette: Palette) -> None:
    """Shade and label the stages that are wide enough for a label."""
    shaded = False
    for stage, group in groupby(steps, lambda step: step.stage):
        step_numbers = [step.step for step in group]
        start, end = step_numbers[0] - 0.5, step_numbers[-1] + 0.5
        max_characters = int(AXIS_WIDTH_CHARACTERS * (end - start) / steps[-1].step)
        if max_characters >= min(len(stage) + 1, 8):
            if shaded := not shaded:
                axes.axvspan(start, end, color=palette.grid, alpha=0.4, lw=0, zorder=0)
            style = {"ha": "center", "va": "bottom", "size": 7.5, "color": palette.muted}
            transform = axes.get_xaxis_transform()
            axes.text(
                (start + end) / 2,
                1.01,
                format_label(stage, max_characters),
                style,
                transform=transform,
            )
