"""An ODE model's open-loop simulation against the measurements: over time and in phase space."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from kan_engine.arrays import Array
from kan_engine.models.ode import OdeModel, Replay
from kan_engine.plots.axes import add_date_axis, needs_log_axis, set_log_axis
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
from kan_engine.plots.panels import Points, format_band_label
from kan_engine.plots.sampling import Recording
from kan_engine.plots.trajectory_curves import MAX_SERIES, Curve, simulate_curve
from kan_engine.plots.trajectory_panels import collect_points
from kan_engine.spec.base import InputError
from kan_engine.spec.figures import DEFAULT_BAND_COVERAGE

MAX_STATES = 8
MAX_CONTROLS = 3
MAX_MARKERS = 600
BAND_ALPHA = 0.2
MAX_OVERSHOOT = 1.0
"""How far an axis follows a simulation beyond the measurements, as a fraction of their range."""


class Trajectory(NamedTuple):
    replay: Replay
    curve: Curve
    outliers: Sequence[Points]
    """By state."""


def draw_trajectories(
    model: OdeModel, recording: Recording, palette: Palette, series_offset: int = 0
) -> Figure:
    """Plot up to `MAX_SERIES` trajectories, after skipping the first `series_offset`."""
    task = model.task
    replays = model.replay_trajectories(recording.frame, recording.split, MAX_SERIES, series_offset)
    if not replays:
        raise InputError(
            "no_such_series",
            f'The dataset has no series after {series_offset}. Lower "series_offset".',
        )
    series_count = replays[0].trajectory_count
    extrapolate = series_count == 1 and not (
        task.controls or task.constants or replays[0].held_out.any()
    )
    trajectories = [
        Trajectory(
            _remove_outliers(replay, points),
            simulate_curve(model, replay, extrapolate=extrapolate, interval=DEFAULT_BAND_COVERAGE),
            [each.select_points(each.is_outlier) for each in points],
        )
        for replay, points in zip(
            replays, collect_points(model, recording, replays, series_offset), strict=True
        )
    ]
    # Evenly spaced states, so that the panels of a field cover its whole grid.
    states = np.unique(np.linspace(0, len(task.states) - 1, MAX_STATES).round().astype(int))
    controls = task.controls[:MAX_CONTROLS]
    time_panel_count = len(states) + len(controls)
    figure, panels = _create_layout(time_panel_count + (len(states) > 1))
    for axes, state in zip(panels, states, strict=False):
        _draw_states(axes, trajectories, None, state, palette)
        axes.set_title(format_label(task.states[state]))
    for index, name in enumerate(controls):
        _draw_control(axes := panels[len(states) + index], trajectories, index, palette)
        axes.set_title(f"{format_label(name, 30)} (control)")
    has_timestamps = pd.api.types.is_datetime64_any_dtype(recording.frame[task.time])
    for axes in panels[:time_panel_count]:
        axes.set_xlabel(format_label(task.time))
        _scale_time_axis(axes, np.concatenate([r.times for r in replays]), has_timestamps)
    for axes, state in zip(panels, states, strict=False):
        for outliers in (trajectory.outliers[state] for trajectory in trajectories):
            draw_outliers(axes, outliers.x, outliers.y, palette)
    if len(states) > 1:
        _draw_states(panels[-1], trajectories, states[0], states[1], palette)
        x_name, y_name = (task.states[state] for state in states[:2])
        labels = {"xlabel": format_label(x_name, 30), "ylabel": format_label(y_name, 24)}
        panels[-1].set(title="Phase portrait", **labels)
    entries = _build_legend(trajectories, task.series, series_offset, palette)
    add_legend(figure, entries, max_columns=5)
    has_log_axis = any("log" in (axes.get_xscale(), axes.get_yscale()) for axes in panels)
    add_footnote(
        figure,
        palette,
        "Each line is an open-loop simulation from the first sample.",
        recording.caption,
        _describe_series_range(series_offset, len(replays), series_count),
        "A line that ends early diverged or reached the step limit."
        * any(curve.times[-1] < replay.times[-1] for replay, curve, _ in trajectories),
        describe_unmarked_outliers(model.card) * recording.is_training_data,
        "Logarithmic axes omit values of zero or below." * has_log_axis,
        describe_subset(len(states), len(task.states), "states"),
        describe_subset(len(controls), len(task.controls), "controls"),
    )
    return figure


def _remove_outliers(replay: Replay, points: Sequence[Points]) -> Replay:
    """Blank the samples that have a down-weighted measurement, which is drawn separately."""
    is_outlier = np.transpose([np.isin(replay.times, each.x[each.is_outlier]) for each in points])
    return replay._replace(observed=np.where(is_outlier, np.nan, replay.observed))


def _create_layout(panel_count: int) -> tuple[Figure, list[Axes]]:
    width, height = {1: (8.5, 3.4), 2: (4.8, 3.0), 3: (3.5, 2.7), 4: (4.8, 2.5)}.get(
        panel_count, (3.5, 2.3)
    )
    return create_panels(panel_count, width, height, max_columns=2 if panel_count == 4 else 3)


def _describe_series_range(offset: int, count: int, total: int) -> str:
    return f"Showing {offset + 1:,} to {offset + count:,} of {total:,} series." * (count < total)


def _draw_states(
    axes: Axes,
    trajectories: Sequence[Trajectory],
    x_state: int | None,
    y_state: int,
    palette: Palette,
) -> None:
    """Plot state `y_state` against state `x_state`, or against time if that is None."""

    def select_coordinates(times: Array, states: Array) -> tuple[Array, Array]:
        return times if x_state is None else states[:, x_state], states[:, y_state]

    observed = np.concatenate([replay.observed for replay, *_ in trajectories])
    marker_size = 2 if np.isfinite(observed[:, y_state]).sum() > MAX_MARKERS / 2 else 3.6
    has_several = len(trajectories) > 1
    for index, (replay, curve, _) in enumerate(trajectories):
        for held_out in (False, True):
            color = palette.get_color(index if has_several else held_out)
            is_measured = ~np.isnan(replay.observed[:, y_state])
            rows = np.flatnonzero((replay.held_out == held_out) & is_measured)
            rows = rows[:: len(rows) // MAX_MARKERS + 1]
            marker_color = color if has_several else palette.foreground
            points = select_coordinates(replay.times[rows], replay.observed[rows])
            (markers,) = axes.plot(*points, "o", color=marker_color, alpha=0.6, zorder=3)
            markers.set(markersize=marker_size, markeredgewidth=0.7 * held_out)
            markers.set_markerfacecolor("none" if held_out else marker_color)
            line = select_coordinates(curve.times, _mask_partition(curve, held_out))
            axes.plot(*line, "--" if held_out else "-", color=color, linewidth=1.3)
        if x_state is None and curve.bounds is not None:
            (lower, upper), color = curve.bounds[:, :, y_state], palette.get_color(index)
            axes.fill_between(curve.times, lower, upper, color=color, alpha=BAND_ALPHA, linewidth=0)
    axes.locator_params(nbins=5)
    _scale_state_axis(axes, "y", observed[:, y_state])
    if x_state is not None:
        _scale_state_axis(axes, "x", observed[:, x_state])


def _mask_partition(curve: Curve, is_forecast: bool) -> Array:
    """Return the states with NaN outside one partition. A forecast includes the point before it."""
    is_included = curve.is_forecast == is_forecast
    is_included[:-1] |= is_included[1:] & is_forecast
    return np.where(is_included[:, None], curve.states, np.nan)


def _draw_control(
    axes: Axes, trajectories: Sequence[Trajectory], control: int, palette: Palette
) -> None:
    for index, (_, curve, _) in enumerate(trajectories):
        color = palette.get_color(index) if len(trajectories) > 1 else palette.muted
        axes.plot(curve.times, curve.controls[:, control], color=color, linewidth=1)
    axes.locator_params(nbins=5)


def _scale_state_axis(axes: Axes, name: Literal["x", "y"], observed: Array) -> None:
    """Choose the scale, and limits that keep a diverging simulation from flattening the data."""
    values = observed[np.isfinite(observed)]
    if needs_log_axis(values):
        set_log_axis(axes, name, (values[values > 0].min() / 3, 3 * values.max()))
    elif len(values) and (margin := MAX_OVERSHOOT * np.ptp(values)):
        low, high = axes.get_xlim() if name == "x" else axes.get_ylim()
        if low < values.min() - margin or high > values.max() + margin:
            axes.set(**{f"{name}lim": (values.min() - margin / 2, values.max() + margin / 2)})


def _scale_time_axis(axes: Axes, times: Array, has_timestamps: bool) -> None:
    if has_timestamps:
        add_date_axis(axes)
    elif needs_log_axis(times):
        set_log_axis(axes, "x", (times[times > 0].min() / 1.5, 1.1 * axes.get_xlim()[1]))


def _build_legend(
    trajectories: Sequence[Trajectory], series: str | None, series_offset: int, palette: Palette
) -> dict[str, Artist]:
    has_several = len(trajectories) > 1
    fit_color, forecast_color = (palette.muted,) * 2 if has_several else palette.series[:2]
    marker = {"ls": "", "marker": "o", "ms": 3.6, "color": palette.foreground}
    entries: dict[str, Artist] = {
        "Measured": Line2D([], [], mew=0, **marker),  # type: ignore[arg-type]
        "Model": Line2D([], [], color=fit_color),
    }
    if any(np.isfinite(replay.observed[replay.held_out]).any() for replay, *_ in trajectories):
        entries["Held out"] = Line2D([], [], mfc="none", **marker)  # type: ignore[arg-type]
    if any(curve.is_forecast.any() for _, curve, _ in trajectories):
        entries["Forecast"] = Line2D([], [], ls="--", color=forecast_color)
    if any(curve.bounds is not None for _, curve, _ in trajectories):
        label = format_band_label(DEFAULT_BAND_COVERAGE, "confidence")
        entries[label] = Patch(color=fit_color, alpha=BAND_ALPHA, linewidth=0)
    if any(len(points.x) for trajectory in trajectories for points in trajectory.outliers):
        entries[OUTLIER_LABEL] = create_outlier_handle(palette)
    for index, (replay, *_) in enumerate(trajectories if has_several or series else ()):
        label = format_label(replay.label or str(series_offset + index + 1), 14)
        name = f"{format_label(series or 'Recording', 10)}: {label}"
        entries.setdefault(name, Line2D([], [], color=palette.get_color(index)))
    return entries
