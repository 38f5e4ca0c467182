"""The curve figure and the report, checked on the matplotlib figures and the page's text."""

import html
import json

import numpy as np
import pandas as pd
import pytest

import kan_engine
from examples.make_data import generate_dose_response
from kan_engine.plots.canvas import PALETTES
from kan_engine.plots.figures import prepare_curves
from kan_engine.plots.fit import draw_fit
from kan_engine.plots.sampling import find_training_split, read_recording, sample_table
from kan_engine.plots.trajectories import draw_trajectories
from kan_engine.report.mathml import typeset_equation
from kan_engine.spec.figures import CurveSpec
from tests.support import jobs

LIGHT = PALETTES["light"]
HILL = {
    "task": {"kind": "regression", "targets": ["viability"], "sigma": {"viability": "sd"}},
    "formula": {"expressions": {"viability": "low + (top - low)/(1 + (dose/ic50)**hill)"}},
}


def draw_curves(model, frame, **options):
    split = find_training_split(model, frame)
    return prepare_curves(model, frame, split, CurveSpec(**options))(LIGHT)


def get_points(axes, marker):
    points = [line.get_xydata() for line in axes.lines if line.get_marker() == marker]
    return np.concatenate([np.empty((0, 2)), *points])


@pytest.fixture(scope="module")
def hill_model():
    return kan_engine.fit(generate_dose_response(), HILL).model


def test_dose_response_shows_zero_dose_and_marks_typo(hill_model):
    frame = generate_dose_response()
    axes, residual_axes = draw_curves(hill_model, frame).axes
    inliers = frame.drop(16)
    assert axes.get_xscale() == "symlog"
    assert axes.get_xlim()[0] < 0
    assert axes.get_ylim()[1] < 150
    np.testing.assert_allclose(get_points(axes, "o"), inliers[["dose", "viability"]])
    assert get_points(axes, "x").tolist() == [[10, axes.get_ylim()[1]]]
    residuals = inliers["viability"] - hill_model.predict(inliers).columns["viability"]
    np.testing.assert_allclose(get_points(residual_axes, "o")[:, 1], residuals / inliers["sd"])
    sample = sample_table(frame, hill_model.card, find_training_split(hill_model, frame))
    assert len(get_points(draw_fit(hill_model, sample, LIGHT).axes[1], "x")) == 1


def test_other_dataset_has_no_marks_and_needs_no_sigma(hill_model):
    frame = generate_dose_response(seed=2).drop(columns="sd")
    axes, _ = draw_curves(hill_model, frame, xscale="linear", yscale="log").axes
    assert (axes.get_xscale(), axes.get_yscale()) == ("linear", "log")
    assert (len(get_points(axes, "o")), len(get_points(axes, "x"))) == (30, 0)
    assert kan_engine.plot_curve(hill_model, frame, format="pdf").startswith(b"%PDF")


def test_each_input_has_curve_through_adjusted_points():
    frame = jobs.create_table()
    spec = {"task": jobs.TASK, "formula": {"expressions": {"y": "p*sin(2*a) + q*b**2"}}}
    figure = draw_curves(kan_engine.fit(frame, spec).model, frame)
    assert {axes.get_xlabel() for axes in figure.axes[1::2]} == {"a", "b"}
    for axes in figure.axes[::2]:
        x, y = get_points(axes, "o").T
        np.testing.assert_allclose(y, np.interp(x, *axes.lines[0].get_xydata().T), atol=1e-3)


def test_ode_figures_follow_doses_and_have_band():
    times = np.arange(16.0)
    exact = np.exp(-times / 4) + (times >= 8) * np.exp(-(times - 8) / 4)
    values = exact + np.random.default_rng(0).normal(0, 0.01, 16) + 5 * (times == 4)
    frame = pd.DataFrame({"t": times, "u": values})
    frame = pd.concat(
        [frame.drop(8), pd.DataFrame({"t": [8.0], "amount": [1.0]})], ignore_index=True
    )
    fields = {"known": {"u": "-k*u"}, "learned": [], "events": [{"column": "amount", "state": "u"}]}
    model = kan_engine.fit(frame, {"task": jobs.ODE_TASK | fields}).model
    recording = read_recording(frame, model.card, find_training_split(model, frame))
    for figure in (draw_curves(model, frame), draw_trajectories(model, recording, LIGHT)):
        axes = figure.axes[0]
        line = next(line for line in axes.lines if line.get_linestyle() == "-").get_xydata()
        assert np.interp(10, *line.T) == pytest.approx(exact[10], abs=0.03)
        assert get_points(axes, "x")[:, 0].tolist() == [4]
        assert "95% confidence band" in [text.get_text() for text in figure.legends[0].get_texts()]


def test_report_rebuilds_request_without_dataset(hill_model):
    page = kan_engine.build_report(kan_engine.load_model(hill_model.to_bytes()))
    request = json.loads(html.unescape(page.partition('id="request">')[2].partition("</pre>")[0]))
    constants = kan_engine.fit(generate_dose_response(), request).model.card.formula.constants
    assert constants["ic50"].value == pytest.approx(hill_model.card.formula.constants["ic50"].value)
    assert f"{constants['ic50'].value:.4g}" in page
    assert "<img" not in page


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a - (b + c)", "y=a−(b+c)"), ("(-a)**2*-b", "y=(−a)2·(−b)"), ("1e-05*x_1", "y=1×10−5·<x>")],
)
def test_typeset_equation_keeps_parentheses(text, expected):
    assert "".join(typeset_equation("y", text, {"x_1": "<x>"}, None).itertext()) == expected
