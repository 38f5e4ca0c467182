"""The trajectory plot draws the model's own simulation, for every series, on suitable axes."""

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.plots.canvas import PALETTES
from kan_engine.plots.sampling import Recording
from kan_engine.plots.trajectories import draw_trajectories
from kan_engine.spec.base import InputError
from kan_engine.spec.training import SplitSpec


def fit_known_terms(frame, **task_fields):
    task = {"kind": "ode", "time": "t", "states": ["u"], "learned": [], **task_fields}
    return kan_engine.fit(frame, {"task": task}).model


def draw_plot(model, frame, series_offset=0):
    recording = Recording(frame, SplitSpec(validation=0), "")
    return draw_trajectories(model, recording, PALETTES["light"], series_offset)


def get_finite_points(line):
    points = line.get_xydata()
    return points[np.isfinite(points).all(axis=1)].T


@pytest.fixture(scope="module")
def decay_model():
    times = np.linspace(0, 1, 20)
    frame = pd.DataFrame({"t": times, "u": np.exp(-3 * times), "subject": 0})
    return fit_known_terms(frame, series="subject", known={"u": "-k*u"})


def test_curve_follows_simulation_between_sparse_samples(decay_model):
    times = np.array([0, 0.05, 0.1, 2.0])
    frame = pd.DataFrame({"t": times, "u": np.exp(-3 * times), "subject": 0})
    curve_times, values = get_finite_points(draw_plot(decay_model, frame).axes[0].lines[1])
    assert np.diff(curve_times).max() < 0.01
    np.testing.assert_allclose(values, np.exp(-3 * curve_times), atol=1e-3)


def test_series_offset_reaches_every_series(decay_model):
    subject, times = np.repeat(np.arange(8), 5), np.tile(np.linspace(0, 1, 5), 8)
    frame = pd.DataFrame({"t": times, "u": (1 + subject) * np.exp(-3 * times), "subject": subject})
    figure = draw_plot(decay_model, frame, series_offset=6)
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels[-2:] == ["subject: 6", "subject: 7"]
    initial_values = [line.get_ydata()[0] for line in figure.axes[0].lines[1::4]]
    assert initial_values == pytest.approx([7, 8], rel=1e-2)
    with pytest.raises(InputError, check=lambda error: error.code == "no_such_series"):
        draw_plot(decay_model, frame, series_offset=8)


@pytest.mark.parametrize(
    ("times", "scales"),
    [
        (np.linspace(0, 1, 20), ("linear", "linear")),
        (np.linspace(0, 5, 20), ("linear", "log")),
        (np.append(0, np.geomspace(1e-5, 1, 20)), ("log", "linear")),
    ],
)
def test_axes_are_logarithmic_where_data_spans_decades(decay_model, times, scales):
    frame = pd.DataFrame({"t": times, "u": np.exp(-3 * times), "subject": 0})
    (axes,) = draw_plot(decay_model, frame).axes
    assert (axes.get_xscale(), axes.get_yscale()) == scales


def test_held_control_is_drawn_and_drives_curve():
    times = np.arange(12.0)
    inflow = times % 3
    frame = pd.DataFrame({"t": times, "inflow": inflow, "u": 2 * (np.cumsum(inflow) - inflow)})
    task_fields = {"controls": ["inflow"], "interpolation": "hold", "known": {"u": "gain*inflow"}}
    state_axes, control_axes = draw_plot(fit_known_terms(frame, **task_fields), frame).axes
    curve_times, control = get_finite_points(control_axes.lines[0])
    np.testing.assert_array_equal(control, np.floor(curve_times) % 3)
    curve_times, values = get_finite_points(state_axes.lines[1])
    np.testing.assert_allclose(values, np.interp(curve_times, times, frame["u"]), atol=1e-2)
