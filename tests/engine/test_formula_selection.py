"""Building blocks under noise, constants that a category selects, and the form's certainty."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import kan_engine
from kan_engine.spec.metrics import Errors, Scores
from kan_engine.tasks.table.formula_baseline import is_undefeated
from tests.support.formulas import find_model, sample_noise


@pytest.mark.parametrize(
    "law", ["8.3*exp(-1.1*x) + 2.2*exp(-0.09*x)", "5.6*exp(-4.1*exp(-0.37*x))"]
)
def test_noisy_composite_law_extrapolates(law):
    frame, beyond = pd.DataFrame({"x": np.linspace(0.1, 15, 120)}), pd.DataFrame({"x": [-1, 40.0]})
    model = find_model(frame.assign(y=frame.eval(law) * (1 + sample_noise(120, 0.01))))
    np.testing.assert_allclose(model.predict(beyond).columns["y"], beyond.eval(law), rtol=0.1)
    assert model.card.formula.certainty["y"].probability > 0.5


def test_ambiguous_form_names_rival_and_next_measurement():
    frame = pd.DataFrame({"x": np.linspace(2, 5, 40)})
    card = find_model(frame.assign(y=frame.eval("3*x/(4 + x)") + sample_noise(40, 0.03))).card
    certainty = card.formula.certainty["y"]
    assert certainty.probability < 0.75
    assert certainty.probability + sum(rival.probability for rival in certainty.rivals) <= 1 + 1e-9
    measurement = certainty.next_measurement
    assert measurement.is_extrapolation
    texts = [card.formula.expressions["y"], *(rival.expression for rival in certainty.rivals)]
    expected = [pd.eval(text, local_dict=measurement.inputs) for text in texts]
    assert measurement.predictions == pytest.approx(expected)
    assert any(certainty.rivals[0].display in notice for notice in card.notices)


@pytest.mark.parametrize("noise_std", [0.0, 0.02])
def test_category_selects_one_constant(noise_std):
    rates = {"wild type": 2.0, "K12": 7.4, "mutant": 0.6}
    frame = pd.DataFrame({"S": np.geomspace(0.1, 20, 120), "enzyme": [*rates] * 40})
    frame["batch"] = np.random.default_rng(0).choice(["p", "q"], 120)
    exact = frame.enzyme.map(rates) * frame.S / (1.3 + frame.S)
    model = find_model(frame.assign(y=exact * (1 + sample_noise(120, noise_std))))
    model = kan_engine.load_model(model.to_bytes())
    formula = model.card.formula
    [selected] = formula.by_category
    values = {level: formula.constants[name].value for level, name in selected.constants.items()}
    assert selected.column == "enzyme"
    assert values == pytest.approx(rates, rel=1e-9 + noise_std)
    assert len(formula.constants) == 4
    predicted = model.predict(frame.drop(columns="batch")).columns["y"]
    np.testing.assert_allclose(predicted, exact, rtol=1e-9 + noise_std)
    unseen = model.predict(pd.DataFrame({"S": [1e9], "enzyme": ["other"]}))
    assert unseen.columns["y"][0] == pytest.approx(next(iter(values.values())))
    assert unseen.warnings


def test_typed_category_indicator_is_rejected():
    frame = pd.DataFrame({"S": np.linspace(1, 9, 20), "enzyme": ["wild type", "mutant"] * 10})
    formula = {"expressions": {"y": "(a + b*enzyme_wild_type)*S"}}
    request = {"task": {"kind": "regression", "targets": ["y"]}, "formula": formula}
    with pytest.raises(kan_engine.InputError) as error:
        kan_engine.fit(frame.assign(y=frame.S**2), request)
    assert error.value.code == "invalid_formula"


@pytest.mark.parametrize(
    ("row_count", "r2", "expected"), [(30, 0.997, True), (3000, 0.997, False), (30, 0.9, False)]
)
def test_nearly_exact_formula_loses_only_to_a_significantly_better_network(row_count, r2, expected):
    def make_model(rmse):
        scores = Scores(rows=row_count, columns={"y": Errors(rmse=rmse, r2=r2)})
        metrics = SimpleNamespace(held_out=scores)
        return SimpleNamespace(card=SimpleNamespace(metrics=metrics, parameters=3))

    assert is_undefeated(make_model(452.0), make_model(380.0)) is expected
