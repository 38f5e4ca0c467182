"""Plot layout and contents, checked on the matplotlib figures."""

import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.collections import LineCollection

import kan_engine
from kan_engine.plots.canvas import PALETTES, format_label, format_number
from kan_engine.plots.fit import draw_fit
from kan_engine.plots.sampling import read_recording, sample_table
from kan_engine.plots.trajectories import draw_trajectories
from kan_engine.spec.edges import Diagram, Edge, LayerView, Node
from kan_engine.spec.training import SplitSpec
from service.plots.network import draw_network
from service.plots.network_layout import MAX_NODES, TILE_SIZE, compute_layout
from tests.support import jobs

LIGHT = PALETTES["light"]


def write_parquet(frame):
    frame.to_parquet(file := io.BytesIO())
    return pq.ParquetFile(pa.BufferReader(file.getvalue()))


def build_diagram(widths):
    """Sums only. A node's and an edge's importance rises with its index."""

    def nodes(count):
        return [Node(index=i, label="n", kind="sum", importance=i + 1) for i in range(count)]

    def edge(layer, source, target):
        blank = {"function": None, "expression": None, "suggestions": [], "multiplied": False}
        ends = {"layer": layer, "source": source, "target": target, "node": target}
        return Edge(**blank, **ends, importance=source + 1, x=[0, 1, 2], y=[0, 1, 4])

    layers = [
        LayerView(
            layer=layer,
            kind="add",
            nodes=nodes(widths[layer]),
            edges=[edge(layer, *ends) for ends in np.ndindex(*widths[layer - 1 : layer + 1])],
        )
        for layer in range(1, len(widths))
    ]
    edges = sum(len(layer.edges) for layer in layers)
    return Diagram(member=0, members=1, inputs=nodes(widths[0]), layers=layers, edges=edges)


@settings(max_examples=25)
@given(st.lists(st.integers(1, 25), min_size=2, max_size=3))
def test_layout_tiles_do_not_overlap(widths):
    layout = compute_layout(build_diagram(widths))
    kept = np.minimum(widths, MAX_NODES)
    assert [column[0][0].index for column in layout.columns] == list(widths - kept)
    tiles = np.array([edge_path.tile for edge_path in layout.edge_paths])
    assert len(tiles) == (kept[1:] * kept[:-1]).sum()
    overlaps = (np.abs(tiles[:, None] - tiles) < TILE_SIZE).all(axis=2)
    assert overlaps.sum() == len(tiles)


def test_curve_shape_and_opacity():
    (axes,) = draw_network(build_diagram([3, 1]), LIGHT).axes
    curves = [one for one in axes.collections if isinstance(one, LineCollection)][-1]
    assert np.diff(curves.get_colors()[:, 3]).min() > 0
    assert axes.yaxis_inverted()
    increments = -np.diff(curves.get_segments()[0][:, 1])
    assert increments[0] > 0
    assert increments[1] == pytest.approx(3 * increments[0])


@pytest.mark.parametrize("polish", [False, True])
def test_held_out_rows_exclude_refitted_rows(polish):
    frame, split = jobs.create_table(100), SplitSpec(test=0.2)
    spec = {"task": jobs.TASK, "network": jobs.NETWORK, "split": split}
    model = kan_engine.fit(frame, spec | {"training": {"max_steps": 30, "polish": polish}}).model
    figure = draw_fit(model, sample_table(write_parquet(frame), model.card, split), LIGHT)
    trained, held_out = (line.get_xydata() for line in figure.axes[0].lines[:2])
    assert (len(trained), len(held_out)) == ((80, 20) if model.card.metrics.polished else (64, 36))
    error = np.sqrt(np.mean(np.diff(trained) ** 2))
    assert error == pytest.approx(model.card.metrics.train.rmse)


def test_forecast_matches_true_trajectory():
    times = np.linspace(0, 7, 50)
    frame = pd.DataFrame({"t": times, "x": np.cos(times), "v": -np.sin(times)})
    task = {"kind": "ode", "time": "t", "states": ["x", "v"]}
    spec = {"task": task, "network": {"layers": [{"kind": "add"}]}}
    model = kan_engine.fit(frame, spec).model
    figure = draw_trajectories(model, read_recording(write_parquet(frame), model.card, None), LIGHT)
    forecast, portrait = (
        points[np.isfinite(points).all(axis=1)].T
        for points in (figure.axes[panel].lines[-1].get_xydata() for panel in (0, 2))
    )
    assert (forecast[0, 0], forecast[0, -1]) == pytest.approx((7, 14))
    np.testing.assert_allclose(forecast[1], np.cos(forecast[0]), atol=0.03)
    np.testing.assert_allclose(np.hypot(*portrait), 1, atol=0.03)


@given(st.text(st.characters(), max_size=200))
def test_labels_are_short_and_valid_xml(name):
    (element := ElementTree.Element("text")).text = format_label(name)
    assert len(ElementTree.fromstring(ElementTree.tostring(element)).text or "") <= 40


def test_tick_number_format():
    values = (0, 0.00123, 45600, 1e-5, 2.5e12)
    assert [format_number(value) for value in values] == [
        "0",
        "0.00123",
        "45,600",
        "10⁻⁵",
        "2.5×10¹²",
    ]
