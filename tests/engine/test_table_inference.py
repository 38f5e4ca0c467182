"""Derivatives, optimisation and intervals of table models."""

import copy

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.models.pointwise import PointwiseModel
from kan_engine.networks.ensemble import Ensemble
from kan_engine.spec.optimization import OptimizationSpec

QUICK = {"network": {"layers": [{"kind": "add", "width": 2}, {"kind": "add"}]}}
QUICK["training"] = {"max_steps": 25}


def make_table(row_count=200):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, row_count), 10 ** rng.uniform(-2, 2, row_count)
    kind = rng.choice(["p", "q", "r"], row_count)
    y = np.exp(-3 * (a - 0.3) ** 2 + np.log(b) + (kind == "q") + rng.normal(0, 0.02, row_count))
    day = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.uniform(0, 900, row_count), "D")
    grade = np.digitize(a + rng.normal(0, 0.3, row_count), [-0.3, 0.3]).astype(str)
    columns = {"a": a, "b": b, "kind": kind, "day": day, "y": y, "z": 50 - 20 * a, "grade": grade}
    return pd.DataFrame(columns | {"is_high": np.where(grade == "2", "yes", "no")})


TABLE = make_table()


def fit_network(inputs=("a", "b", "kind"), **task):
    task = {"kind": "regression", "inputs": inputs} | task
    return kan_engine.fit(TABLE, {"task": task} | QUICK).model


def fit_formula(expression, frame):
    spec = {"task": {"kind": "regression", "targets": ["y"]}}
    return kan_engine.fit(frame, spec | {"formula": {"expressions": {"y": expression}}}).model


def optimize(model, **request):
    return model.optimize(OptimizationSpec(**request))


@pytest.fixture(scope="module")
def network():
    return fit_network(targets=["y"])


@pytest.fixture(scope="module")
def parabola():
    x = np.linspace(0, 4, 40)
    y = 5 - (x - 1.5) ** 2 + np.random.default_rng(0).normal(0, 0.05, 40)
    return fit_formula("c - a*(x - m)**2", pd.DataFrame({"x": x, "y": y}))


def assert_matches_differences(model, names=("a", "b")):
    rows = TABLE[:20]
    prediction = model.predict(rows, derivatives=True)
    for name, values in model.predict(rows).columns.items():
        assert prediction.columns[name].tolist() == pytest.approx(values.tolist())
    for name in names:
        step = pd.Timedelta(seconds=10) if name == "day" else 1e-6 * rows[name].abs()
        low, high = (model.predict(rows.assign(**{name: rows[name] + s})) for s in (-step, step))
        for output, derivatives in prediction.derivatives.items():
            change = high.columns[output] - low.columns[output]
            expected = change / (20 if name == "day" else 2 * step.to_numpy())
            assert "kind" not in derivatives
            assert derivatives[name] == pytest.approx(expected, abs=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    "task",
    [
        {"targets": ["y", "z"]},
        {"kind": "classification", "target": "grade"},
        {"kind": "classification", "target": "is_high"},
    ],
)
def test_network_derivatives_match_differences(task):
    assert_matches_differences(fit_network(("a", "b", "kind", "day"), **task), ("a", "b", "day"))


def test_ensemble_and_formula_derivatives_match_differences(network):
    ensemble, member = copy.copy(network), network.function
    ensemble.function = Ensemble([member, member.with_weights(0.9 * member.weights)], [0.7, 0.3])
    assert_matches_differences(ensemble)
    assert_matches_differences(fit_formula("c*b*exp(-k*(a - m)**2)", TABLE[["a", "b", "y"]]))


def test_default_jacobian_matches_exact_one(parabola):
    cells = np.array([[0.5], [3.0]])
    expected = parabola.linearize_cells(cells)[1]
    assert PointwiseModel.linearize_cells(parabola, cells)[1] == pytest.approx(expected)


def test_derivative_at_missing_cell_is_nan(network):
    rows = {"a": [None], "b": [1.0], "kind": ["p"]}
    derivatives = network.predict(rows, derivatives=True).derivatives["y"]
    assert np.isnan(derivatives["a"]).all()
    assert derivatives["b"] > 0


def test_maximum_selects_category_and_bound(network):
    optimum = optimize(network, maximize="y", bounds={"b": [None, 10]})
    assert optimum.inputs == {"a": pytest.approx(0.3, abs=0.1), "b": 10, "kind": "q"}
    assert (optimum.at_bounds, optimum.warnings) == (("b",), ())
    rows = {name: [value] for name, value in optimum.inputs.items()}
    expected = {k: v[0] for k, v in network.predict(rows, interval=0.95).columns.items()}
    assert optimum.prediction == pytest.approx(expected)


def test_fixed_inputs_and_choices_are_respected(network):
    optimum = optimize(network, minimize="y", fixed={"kind": "q"}, choices={"b": [5, 2, 9]})
    assert (optimum.inputs["kind"], optimum.inputs["b"]) == ("q", 2)


def test_global_maximum_of_ten_multimodal_inputs():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (60, 10))).add_prefix("x")
    frame["y"] = (np.cos(9 * frame) - frame**2).sum(axis=1)
    terms = " + ".join(f"cos(9*x{k}) - x{k}**2" for k in range(10))
    optimum = optimize(fit_formula(f"c*({terms})", frame), maximize="y")
    assert optimum.prediction["y"] == pytest.approx(10)


def test_match_lists_each_solution(parabola):
    optimum = optimize(parabola, match={"y": 4})
    roots = [each["x"] for each in (optimum.inputs, *optimum.alternatives)]
    assert roots == pytest.approx([0.5, 2.5], abs=0.03)
    assert optimum.prediction["y"] == pytest.approx(4, rel=1e-10)
    assert len(optimum.warnings) == 1


def test_calibration_interval_ends_where_band_leaves_target(parabola):
    optimum = optimize(parabola, match={"y": 4}, bounds={"x": [1.5, 4]}, interval=0.9)
    columns = parabola.predict({"x": optimum.input_intervals["x"]}, interval=0.9).columns
    assert [columns["y_lower"][0], columns["y_upper"][1]] == pytest.approx([4, 4], abs=1e-5)
    assert not optimum.warnings


def test_unreachable_match_returns_closest_point(parabola):
    optimum = optimize(parabola, match={"y": 9})
    assert optimum.inputs["x"] == pytest.approx(1.5, abs=0.02)
    assert (len(optimum.warnings), optimum.input_intervals) == (1, {})


@pytest.mark.parametrize(
    ("request_fields", "code"),
    [
        ({"maximize": "a"}, "unknown_column"),
        ({"maximize": "y", "fixed": {"y": 1}}, "unknown_column"),
        ({"maximize": "y", "bounds": {"a": [2, None]}}, "invalid_optimization"),
        ({"maximize": "y", "bounds": {"kind": [0, 1]}}, "invalid_optimization"),
        ({"maximize": "y", "fixed": {"kind": "s"}}, "invalid_optimization"),
        ({"maximize": "y", "fixed": {"a": "high"}}, "text_in_number_column"),
    ],
)
def test_invalid_optimization_is_refused(network, request_fields, code):
    with pytest.raises(kan_engine.InputError) as error:
        optimize(network, **request_fields)
    assert error.value.code == code


def compute_widths(model, rows):
    columns = model.predict(rows, interval=0.9).columns
    return (columns["y_upper"] - columns["y_lower"]) / np.abs(columns["y"])


def test_network_intervals_widen_only_away_from_data(network):
    stored, without_posterior = kan_engine.load_model(network.to_bytes()), copy.copy(network)
    without_posterior.posterior = None
    ratios = compute_widths(stored, TABLE) / compute_widths(without_posterior, TABLE)
    assert ratios.min() >= 1 - 1e-12
    assert np.median(ratios) == pytest.approx(1)
    outside = TABLE.assign(a=2.5)
    assert (
        np.median(compute_widths(stored, outside) / compute_widths(without_posterior, outside)) > 2
    )
    [expected], [actual] = (
        model.predict(outside, interval=0.9).warnings for model in (stored, without_posterior)
    )
    assert actual.startswith(f"{expected} ")


def test_line_extrapolates_with_textbook_interval():
    x = np.linspace(0, 1, 50)
    y = 1 + x + np.random.default_rng(0).normal(0, 0.1, 50)
    model = fit_formula("a + b*x", pd.DataFrame({"x": x, "y": y}))
    columns = model.predict({"x": [30.5]}, interval=0.9).columns
    expected = 1.677 * 30 * model.card.formula.constants["b"].standard_error
    assert columns["y_upper"] - columns["y"] == pytest.approx(expected, rel=0.1)
    lower, upper = model.compute_confidence_bounds(np.array([[30.5]]), 0.9)
    assert (upper - lower).item() / 2 == pytest.approx(expected, rel=0.1)


def test_outlier_does_not_widen_typed_interval():
    x = np.linspace(1, 2, 30)
    y = (50 * x + np.random.default_rng(0).normal(0, 2, 30)) * np.where(np.arange(30) == 9, 10, 1)
    model = fit_formula("a*x", pd.DataFrame({"x": x, "y": y}))
    columns = model.predict({"x": [1.5]}, interval=0.95).columns
    assert columns["y_upper"] - columns["y_lower"] < 15
