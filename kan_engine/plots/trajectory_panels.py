"""An ODE model's simulated states over time, with the measurement of each row."""

from collections.abc import Sequence

import numpy as np

from kan_engine.data.trajectory_splits import read_and_split
from kan_engine.models.ode import OdeModel, Replay
from kan_engine.plots.canvas import describe_subset, format_label
from kan_engine.plots.outliers import describe_unmarked_outliers, list_outlier_rows
from kan_engine.plots.panels import (
    MAX_PANELS,
    Band,
    CurvePanels,
    Panel,
    Points,
    Series,
    format_band_label,
    select_names,
)
from kan_engine.plots.sampling import MAX_SAMPLED_ROWS, Recording
from kan_engine.plots.trajectory_curves import MAX_SERIES, simulate_curve
from kan_engine.spec.figures import CurveSpec


def build_trajectory_panels(model: OdeModel, recording: Recording, spec: CurveSpec) -> CurvePanels:
    task = model.task
    select_names("x", spec.x, [task.time])
    names = select_names("y", spec.y, task.states)
    replays = model.replay_trajectories(recording.frame, recording.split, MAX_SERIES)
    curves = [simulate_curve(model, replay, interval=spec.interval) for replay in replays]
    points = collect_points(model, recording, replays)
    band_label, panels = format_band_label(spec.interval, "confidence"), []
    for name in names[:MAX_PANELS]:
        state, series = task.states.index(name), []
        for replay, curve, state_points in zip(replays, curves, points, strict=True):
            label = (
                f"{format_label(task.series or '', 14)} = {format_label(replay.label or '', 14)}"
            )
            bands = [] if curve.bounds is None else [Band(band_label, *curve.bounds[:, :, state])]
            shown = _thin_points(state_points[state], MAX_SAMPLED_ROWS // len(replays))
            values = curve.states[:, state]
            series.append(Series(label if task.series else None, shown, curve.times, values, bands))
        panels.append(Panel(task.time, name, series))
    notes = [
        "Each line is an open-loop simulation from the first sample.",
        recording.caption,
        describe_subset(len(replays), replays[0].trajectory_count, "series"),
        describe_subset(len(panels), len(names), "states"),
        describe_unmarked_outliers(model.card) * recording.is_training_data,
    ]
    return CurvePanels(panels, notes)


def collect_points(
    model: OdeModel, recording: Recording, replays: Sequence[Replay], series_offset: int = 0
) -> list[list[Points]]:
    """Return the measurements by replay and state. Replicates are separate points."""
    parsed, _ = read_and_split(recording.frame, model.task, recording.split)
    observations, points = parsed.observations, []
    outlier_rows = [list_outlier_rows(model.card, name) for name in model.task.states]
    for replay, span in zip(replays, list(parsed.data.slices)[series_offset:], strict=False):
        positions = observations.sample_indices - span.start
        in_trajectory, by_state = (positions >= 0) & (positions < len(replay.times)), []
        for state, rows in enumerate(outlier_rows):
            mask = in_trajectory & (observations.state_indices == state)
            samples, values = positions[mask], observations.values[mask]
            by_state.append(
                Points(
                    replay.times[samples],
                    values,
                    values - replay.simulated[samples, state],
                    observations.sigma[mask] * (1 if recording.has_sigma else np.nan),
                    replay.held_out[samples],
                    np.isin(observations.row_indices[mask], rows) & recording.is_training_data,
                )
            )
        points.append(by_state)
    return points


def _thin_points(points: Points, max_count: int) -> Points:
    """Keep evenly spaced points, and every outlier."""
    is_kept = np.arange(len(points.x)) % (len(points.x) // max_count + 1) == 0
    return points.select_points(is_kept | points.is_outlier)
