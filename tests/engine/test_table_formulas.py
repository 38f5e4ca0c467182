"""Formulas for tables: what is found, how it reads, and when none is offered."""

import gc
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sympy

import kan_engine
from kan_engine import Progress, RunSpec
from kan_engine.data.profile import profile_frame
from kan_engine.symbolic.candidate_library import CandidateLibrary
from kan_engine.tasks.table.dataset import compute_split

MINIMAL_NETWORK = {"network": {"layers": [{"kind": "add"}]}, "training": {"max_steps": 5}}


def sample_inputs(rows=200, seed=0, **ranges):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: rng.uniform(*bounds, rows) for name, bounds in ranges.items()})


def sample_noise(frame, size, seed=1):
    return size * np.random.default_rng(seed).standard_normal(len(frame))


def build_request(formula=True, targets=("y",), **spec):
    return (
        {"task": {"kind": "regression", "targets": targets}, "formula": formula}
        | MINIMAL_NETWORK
        | spec
    )


def run_search(frame, formula=True, **spec):
    return kan_engine.fit(frame, build_request(formula, **spec))


def find_expression(frame, formula=True):
    return run_search(frame, formula).formula_model.card.formula.expressions["y"]


def evaluate_with_sympy(formula, text, frame):
    """Evaluate `text` independently of the engine."""
    columns = {name: name for name in frame if name.isidentifier()} | formula.symbols
    symbols = {name: sympy.Symbol(f"v{index}") for index, name in enumerate(columns)}
    function = sympy.lambdify(list(symbols.values()), sympy.sympify(text, locals=symbols))
    return function(*(frame[column].to_numpy() for column in columns.values()))


@pytest.mark.parametrize(
    "law",
    [
        "0.5*a*b**2",
        "a*b/(4*pi*c**2)",
        "a*sin(b*c)",
        "a*exp(-b/c)",
        "sqrt(a**2 + b**2)",
        "2.7*a/(1 + 0.65*b) - 1.25*s",
        "a*tanh(1.7*s)",
        "1.3*a**0.37*b",
        "0.3*sqrt(a)*sin(0.9*c)/b**2",
        "1.7*s - 0.6*s**2",
        "0.2*a + 2*tanh(2.5*s - 1.3)",
    ],
)
def test_exact_law_is_recovered_in_shortest_form(law):
    frame = sample_inputs(s=(-2, 2), a=(1, 3), b=(1, 3), c=(1, 3))
    function = sympy.lambdify(sympy.symbols("s a b c"), sympy.sympify(law))
    found = sympy.sympify(find_expression(frame.assign(y=function(*frame.to_numpy().T))))
    wide = sample_inputs(s=(-9, 9), a=(0.1, 9), b=(0.1, 9), c=(0.1, 9)).to_numpy().T
    found_function = sympy.lambdify(sympy.symbols("s a b c"), found)
    np.testing.assert_allclose(found_function(*wide), function(*wide), rtol=1e-8, atol=1e-9)
    assert sympy.count_ops(found) <= sympy.count_ops(sympy.sympify(law)) + 1


@pytest.mark.parametrize("law", ["log(1 + a**2)/a", "a**-12 - a**-6", "b**2*log(1 + 2*a/b**2)"])
@pytest.mark.slow
def test_single_index_law_is_recovered(law):
    frame = sample_inputs(a=(1, 3), b=(1, 3))
    frame = frame.assign(y=frame.eval(law))
    found = find_expression(frame if "b" in law else frame.drop(columns="b"))
    wide = sample_inputs(a=(0.2, 9), b=(0.2, 9))
    np.testing.assert_allclose(wide.eval(found), wide.eval(law), rtol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_nested_function_is_recovered(seed):
    frame = sample_inputs(300, seed, a=(-1, 1), b=(-1, 1))
    found = find_expression(frame.assign(y=np.exp(np.sin(np.pi * frame.a) + frame.b**2)))
    assert sympy.sympify(found) == sympy.sympify("exp(sin(pi*a) + b**2)")


@pytest.fixture(scope="module")
def gas():
    """Unscaled units, names that need symbols, an unused column, and relative noise."""
    ranges = {"E": (-1, 1), "N": (0.1, 5), "temp %": (200, 900), "lambda": (1e-3, 0.1)}
    frame = sample_inputs(400, **ranges)
    pressure = 8.314 * frame.N * frame["temp %"] / frame["lambda"]
    frame["Δp"] = pressure * (1 + sample_noise(frame, 0.01))
    return frame, run_search(frame, targets=["Δp"])


def test_noisy_law_uses_column_names_and_units(gas):
    formula = gas[1].formula_model.card.formula
    assert formula.templates == {"Δp": "c1*N*temp/lambda_"}
    assert formula.symbols == {"temp": "temp %", "lambda_": "lambda"}
    assert gas[1].model is gas[1].formula_model


def test_standard_errors_follow_relative_noise(gas):
    constant = gas[1].model.card.formula.constants["c1"]
    assert constant.standard_error == pytest.approx(8.314 * 0.01 / np.sqrt(320), rel=0.25)
    assert abs(constant.value - 8.314) < 3 * constant.standard_error


def test_scores_match_returned_text(gas):
    frame, fitted = gas
    card, spec = fitted.model.card, RunSpec(**build_request(targets=["Δp"]))
    held_out = frame.iloc[
        compute_split(frame, spec.resolve_columns(profile_frame(frame))).validation
    ]

    def compute_rmse(text):
        return np.sqrt(
            np.mean((evaluate_with_sympy(card.formula, text, held_out) - held_out["Δp"]) ** 2)
        )

    assert compute_rmse(card.formula.expressions["Δp"]) == pytest.approx(card.metrics.held_out.rmse)
    options = card.formula.alternatives["Δp"]
    assert [option.rmse for option in options] == pytest.approx(
        [compute_rmse(o.expression) for o in options]
    )
    assert [o.expression for o in options if o.recommended] == [card.formula.expressions["Δp"]]
    assert len(options) > 1
    assert [option.size for option in options] == sorted(option.size for option in options)


def test_reloaded_formula_predicts_without_unused_columns(gas):
    frame, fitted = gas
    model = kan_engine.load_model(fitted.model.to_bytes())
    formula, new = model.card.formula, frame.drop(columns=["E", "Δp"]).iloc[:, ::-1] * 2
    expected = evaluate_with_sympy(formula, formula.expressions["Δp"], new)
    np.testing.assert_allclose(model.predict(new).columns["Δp"], expected, rtol=1e-13)


def test_same_seed_gives_same_formula(gas):
    assert run_search(gas[0], targets=["Δp"]).model.card.formula == gas[1].model.card.formula


@pytest.mark.parametrize(("factor", "template"), [(2.0, "2*a*b"), (2.02, "c1*a*b")])
def test_constant_snaps_only_within_standard_error(factor, template):
    frame = sample_inputs(a=(1, 3), b=(1, 3))
    fitted = run_search(frame.assign(y=factor * frame.a * frame.b + sample_noise(frame, 0.05)))
    assert fitted.model.card.formula.templates["y"] == template


def test_small_coefficient_of_large_column_is_kept():
    frame = sample_inputs(big=(5e5, 2e6), a=(1, 3))
    formula = run_search(frame.assign(y=3e-7 * frame.big + frame.a**2)).model.card.formula
    assert formula.display["y"] == "3e-07*big + a**2"


def test_pure_noise_gives_no_formula():
    frame = sample_inputs(a=(1, 3), b=(-1, 1))
    fitted = run_search(frame.assign(y=sample_noise(frame, 1.0)))
    assert fitted.formula_model is None
    assert fitted.model is fitted.network_model
    assert fitted.model.card.notices


def test_poor_formula_is_not_offered():
    frame = sample_inputs(a=(-1, 1))
    frame["y"] = np.sin(4 * frame.a)
    fitted = run_search(frame, {"functions": [], "max_size": 3}, training={"max_steps": 30})
    assert fitted.formula_model is None
    assert fitted.model.card.metrics.held_out.r2 > 0.9


def test_search_uses_only_allowed_functions():
    frame = sample_inputs(60, a=(0, 1.5))
    text = find_expression(
        frame.assign(y=np.sin(frame.a) + sample_noise(frame, 0.01)), {"functions": ["tanh"]}
    )
    assert sympy.sympify(text).atoms(sympy.Function) <= set(sympy.sympify(text).atoms(sympy.tanh))


def test_multiple_targets_with_missing_values_weights_and_categories():
    frame = sample_inputs(a=(1, 3), b=(1, 3), w=(0.5, 2)).assign(
        kind=pd.Categorical(["p", "q"] * 100)
    )
    frame = frame.assign(y=1.7 * frame.a / frame.b, z=0.3 * frame.b**2)
    frame.loc[::9, "a"], frame.loc[::7, "z"] = np.nan, np.nan
    task = {"kind": "regression", "targets": ["y", "z"], "weight": "w"}
    card = run_search(frame, task=task).formula_model.card
    assert card.formula.expressions == {"y": "1.7*a/b", "z": "0.3*b**2"}
    assert not card.formula.by_category


def test_relevant_columns_are_selected():
    frame = sample_inputs(300, **{f"x{k}": (1, 3) for k in range(30)})
    assert find_expression(frame.assign(y=frame.x21 * frame.x28**2)) == "x21*x28**2"


def test_extreme_inputs_give_finite_formula():
    frame = sample_inputs(100, a=(0, 4), huge=(1e150, 1e151), negative=(-3, -1)).assign(same=7.0)
    frame.loc[:4, "a"] = 0.0
    frame["y"] = np.sqrt(frame.a) / frame.negative
    model = run_search(frame).formula_model
    np.testing.assert_allclose(model.predict(frame).columns["y"], frame.y, atol=1e-9)


@pytest.mark.slow
def test_memory_is_linear_in_row_count():
    frame = sample_inputs(1_000_000, a=(1, 3), b=(1, 3))
    frame["y"] = frame.a / frame.b
    tracemalloc.start()
    text = run_search(frame, training={"max_steps": 1}).formula_model.card.formula.expressions["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert text == "a/b"
    assert peak < 12 * frame.memory_usage().sum()


def test_search_tables_are_freed_without_garbage_collection():
    frame = sample_inputs(60, a=(1, 3)).assign(y=lambda rows: rows.a + sample_noise(rows, 0.01))
    gc.collect()
    gc.disable()
    try:
        run_search(frame)
        assert not any(type(each) is CandidateLibrary for each in gc.get_objects())
    finally:
        gc.enable()


def test_canceled_search_returns_network():
    frame = sample_inputs(a=(1, 3)).assign(y=lambda rows: np.sin(rows.a**3))
    fitted = kan_engine.fit(frame, build_request(), progress=Progress(canceled=lambda: True))
    assert fitted.formula_model is None
    assert fitted.model.card.metrics.stop_reason == "canceled"


@pytest.mark.parametrize("rows", [2, 3, 6])
@pytest.mark.parametrize("level", [0.0, 5.0])
def test_few_rows_and_constant_target(rows, level):
    frame = sample_inputs(rows, a=(-1, 1)).assign(z=lambda rows: rows.a**2)
    frame["y"] = level + np.arange(rows) // (rows - 1) * 1e-9
    predicted = run_search(frame).model.predict(frame).columns["y"]
    np.testing.assert_allclose(predicted, frame.y, atol=1e-8)


def test_sine_cosine_product_becomes_double_angle():
    a, b = np.random.default_rng(1).uniform(1, 3, (2, 200))
    frame = pd.DataFrame({"a": a, "b": b, "y": np.sqrt(a) * np.sin(2 * b)})
    task = {"kind": "regression", "targets": ["y"]}
    formula = kan_engine.fit(frame, {"task": task, "formula": True}).model.card.formula
    assert formula.expressions == {"y": "sqrt(a)*sin(2*b)"}
