"""Comparison lineups, and the analysis of their scores."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kan_engine.comparisons.analysis import build_report, compute_spread, find_pareto_front
from kan_engine.comparisons.lineup import build_lineup, get_network_kind
from kan_engine.spec.comparison import LineupSpec, Result


def count_lineup_parameters(inputs, outputs, **spec):
    networks = build_lineup(LineupSpec(**spec), inputs, outputs)
    return {
        get_network_kind(network): network.count_parameters(inputs, outputs).parameters
        for network in networks
    }


def make_result(kind, parameters, error):
    spread = compute_spread([error])
    unused_fields = dict.fromkeys(("network", "edges", "bytes", "seconds", "model_id"))
    scores = {"held_out_error": error, "held_out": spread, "train": spread}
    runs = {"succeeded": 1, "failed": 0, "run_ids": ()}
    return Result(label=kind, kind=kind, parameters=parameters, **unused_fields, **scores, **runs)


def test_equal_shape_lineup_matches_lean_kan_paper():
    assert count_lineup_parameters(2, 2, widths=[10]) == {
        "add": 240,
        "mult": 300,
        "lean": 240,
        "dense": 242,
    }


@given(st.integers(1, 20), st.integers(1, 5), st.integers(300, 5000))
def test_equal_count_lineup_is_within_half_a_node(inputs, outputs, parameters):
    largest_node = 6 * (2 * inputs + outputs)
    counts = count_lineup_parameters(inputs, outputs, parameters=[parameters]).values()
    assert all(abs(count - parameters) <= largest_node / 2 for count in counts)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), max_size=12))
def test_pareto_front_is_nondominated_set(points):
    def is_dominated(point):
        return any(
            other != point and other[0] <= point[0] and other[1] <= point[1] for other in points
        )

    assert set(find_pareto_front(points)) == {point for point in points if not is_dominated(point)}


def test_power_law_order_and_saving():
    sizes = (50, 100, 200, 400, 800)
    lean = [make_result("lean", size, 7 * size**-2.5) for size in sizes]
    mult = [make_result("mult", size, 7 * (size / 3) ** -2.5) for size in sizes]
    report = build_report(lean + mult, "rmse")
    assert [order.order for order in report.orders] == pytest.approx([2.5, 2.5])
    [saving] = report.savings
    assert (saving.kind, saving.than, saving.factor) == ("lean", "mult", pytest.approx(3))
    assert [row.pareto for row in report.results] == [True] * 5 + [False] * 5


def test_no_saving_for_disjoint_error_ranges():
    rows = [
        make_result(k, n, level / n) for k, level in (("add", 1), ("dense", 1e3)) for n in (1, 2, 4)
    ]
    assert build_report(rows, "rmse").savings == ()


def test_nonfinite_seed_ranks_last():
    assert dict(compute_spread([1.0, 2.0, None])) == {
        "median": 2.0,
        "minimum": 1.0,
        "maximum": None,
    }
    assert compute_spread([1.0, None, None]).median is None
